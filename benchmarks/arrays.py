"""Arrays within an error bound, beside SZ3 and ZFP, on the fields of two Debian packages.

Bounds are shares of a field's range. The peers get the same absolute bound, and their defaults.
"""

import statistics
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
from harness import Rows, figure, main, take_turns, timed
from harness.processes import TARE, THREADS, time_command

from tare.array import Reader, compress, decompress, peers

FERRET, NCAR = Path("/usr/share/ferret-vis/data"), Path("/usr/share/ncarg/data")
# None has missing values, which the peers would take for data.
FIELDS = {
    "Zonal wind": (FERRET / "monthly_navy_winds.cdf", "UWND"),
    "Meridional wind": (FERRET / "monthly_navy_winds.cdf", "VWND"),
    "World relief": (FERRET / "etopo5.cdf", "ROSE"),
    "Terrain": (NCAR / "cdf/trinidad.nc", "data"),
    "Sea ice": (NCAR / "cdf/fice.nc", "fice"),
    "Air temperature": (NCAR / "cdf/vinth2p.nc", "T"),
    "Geopotential height": (NCAR / "cdf/hgt.nc", "HGT"),
    "Humidity": (NCAR / "nug/rectilinear_grid_3D.nc", "rhumidity"),
}
SHARES = (1e-2, 1e-3, 1e-4)


def load(name: str) -> Any:
    path, variable = FIELDS[name]
    if not path.exists():
        sys.exit("Install Debian's ferret-datasets and libncarg-data.")
    with scipy.io.netcdf_file(path, mmap=False) as file:
        return np.squeeze(file.variables[variable].data).astype(np.float32)


def fields(*, rounds: int = 5) -> Rows:
    """Size and speed on one thread, and the bytes of loose reads from the finest file."""
    programs = peers.programs(threads=1)
    if len(programs) < 3:
        sys.exit("Install pysz and zfpy.")
    rows = []
    for name in FIELDS:
        values = load(name)
        finest = Reader(compress(values, rel_error=SHARES[-1]))
        for share in SHARES:
            bound = share * finest.range
            own, sz3, zfp = peers.measure(programs, values, bound, rounds).values()
            assert (
                max(own["error"], peers.largest_error(values, finest.read(rel_error=share)))
                <= bound
            )
            row = {
                "Ratio": values.nbytes / own["bytes"],
                "Size / SZ3's": own["bytes"] / sz3["bytes"],
                "Loose read / SZ3's": finest.bytes_read / sz3["bytes"],
                "Size / ZFP's": own["bytes"] / zfp["bytes"],
            }
            for way, step in (("In", "compress"), ("Out", "decompress")):
                key = f"{step}_bytes_per_second"
                row[f"{way}, GB/s"] = own[key] / 1e9
                row[f"{way} / SZ3's"] = own[key] / sz3[key]
                row[f"{way} / ZFP's"] = own[key] / zfp[key]
            rows.append(row)
            yield {"Field": name, "Bound": f"{share:g}"} | {k: figure(row[k], ".2f") for k in row}
    for label, summary in (
        ("Geometric mean", statistics.geometric_mean),
        ("Least", min),
        ("Most", max),
    ):
        summaries = {key: figure(summary([row[key] for row in rows]), ".2f") for key in rows[0]}
        yield {"Field": label, "Bound": ""} | summaries


def between(*, shares: Sequence[float] = (2e-3, 5e-3, 9e-3)) -> Rows:
    """Loose reads of a file made for 1e-4, at bounds that lie between its precisions."""
    sz3 = peers.programs(threads=1)["SZ3"]
    for share in shares:
        ratios = []
        for values in map(load, FIELDS):
            reader = Reader(compress(values, rel_error=1e-4))
            reader.read(rel_error=share)
            ratios.append(reader.bytes_read / len(sz3.compress(values, share * reader.range)))
        yield {"Bound": f"{share:g}", "Loose read / SZ3's": figure(ratios, ".2f", spread=True)}


def interfaces(*, rounds: int = 5) -> Rows:
    """World relief at 1e-3 through each interface in memory, beside a plain copy."""
    import zarr

    values = load("World relief")
    bound = 1e-3 * float(np.ptp(values))
    serializer = {"name": "tare", "configuration": {"abs_error": bound}}

    def direct(part: Any, threads: int) -> dict[str, float]:
        writing, data = timed(compress, part, abs_error=bound, threads=threads)
        reading, _ = timed(decompress, data, threads=threads)
        return {"In, GB/s": part.nbytes / writing / 1e9, "Out, GB/s": part.nbytes / reading / 1e9}

    def through_zarr() -> dict[str, float]:
        options = {"chunks": (1024, 1024), "serializer": serializer, "compressors": None}
        writing, array = timed(zarr.create_array, {}, data=values, **options)
        reading, _ = timed(array.__getitem__, ...)
        return {
            "In, GB/s": values.nbytes / writing / 1e9,
            "Out, GB/s": values.nbytes / reading / 1e9,
        }

    contenders = {
        "One thread": partial(direct, values, 1),
        f"{THREADS} threads": partial(direct, values, THREADS),
        "F64, one thread": partial(direct, values.astype(float), 1),
        "Column-major, one thread": partial(direct, np.asfortranarray(values), 1),
        "64 x 64 values": partial(direct, values[1000:1064, :64].copy(), 1),
        "Zarr, chunks of 1024 x 1024": through_zarr,
        "A copy into new memory": lambda: {
            way: values.nbytes / timed(values.copy)[0] / 1e9 for way in ("In, GB/s", "Out, GB/s")
        },
    }
    for name, samples in take_turns(contenders, rounds, warm_up=1).items():
        yield {"Interface": name} | {way: figure(each, ".2f") for way, each in samples.items()}


def scaling(*, copies: Sequence[int] = (1, 10, 40)) -> Rows:
    """The time and peak memory of `tare pack` and `unpack`, on copies of world relief at 1e-3."""
    values = load("World relief")
    for count in copies:
        with tempfile.TemporaryDirectory() as folder:
            source, packed, restored = (Path(folder, name) for name in ("x.npy", "x.tare", "y.npy"))
            with source.open("wb") as file:
                shape = (count * len(values), values.shape[1])
                header = {"descr": "<f4", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines([values.data] * count)
            row = {"File, MB": figure(source.stat().st_size / 1e6, ",.0f")}
            for step, *words in (
                ("pack", source, packed, "--rel-error", 1e-3),
                ("unpack", packed, restored),
            ):
                cost = time_command(*TARE, step, *words)
                row[f"{step}, s"] = figure(cost["seconds"], ".2f")
                row[f"{step}, peak MB"] = figure(cost["peak_mb"], ".0f")
            yield row


def tensors(*, device: str = "cuda", copies: int = 16, rounds: int = 5) -> Rows:
    """Copies of world relief on a GPU. The stored bytes lie on the host. The goal is 100 GB/s."""
    import torch

    values = torch.from_numpy(load("World relief")).to(device).repeat(copies, 1)

    def once(share: float) -> dict[str, float]:
        writing, data = timed(compress, values, rel_error=share)
        reading, restored = timed(decompress, data, device=device)
        assert (restored.double() - values).abs().max() <= share * Reader(data).range
        return {
            "In, GB/s": values.nbytes / writing / 1e9,
            "Out, GB/s": values.nbytes / reading / 1e9,
        }

    contenders = {share: partial(once, share) for share in SHARES}
    for share, samples in take_turns(contenders, rounds, warm_up=1).items():
        yield {"Bound": f"{share:g}"} | {way: figure(each) for way, each in samples.items()}


if __name__ == "__main__":
    main(fields, between, interfaces, scaling, tensors)

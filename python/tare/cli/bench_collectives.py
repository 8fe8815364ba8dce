"""tare bench collectives: times each operation, codec and size beside the plain engine."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tare import _native, ranks
from tare.cli import flags
from tare.cli.collectives_plot import plot_of
from tare.cli.output import describe_bytes, say, write_json, write_table
from tare.cli.plots import expect_new

_OPERATIONS = ["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "send"]
_CODECS = ["auto", "lossless", "fp8", "int8", "int4", "topk"]
_SIZES = ["1K", "32K", "1M", "16M"]
_UNITS = {"": 0, "K": 10, "M": 20, "G": 30}


def _several(text: str, usual: list[str]) -> Any:
    return typer.Option(help=f"{text} Repeat it, or use commas.", show_default=",".join(usual))


def collectives(
    operation: Annotated[list[str] | None, _several("An operation.", _OPERATIONS)] = None,
    codec: Annotated[list[str] | None, _several("A codec, or none.", _CODECS)] = None,
    size: Annotated[list[str] | None, _several("Bytes in the larger tensor.", _SIZES)] = None,
    dtype: Literal["bf16", "f16", "f32"] = "bf16",
    algorithm: Annotated[
        Literal["auto", "one-shot", "two-shot", "two-level", "native"],
        typer.Option("--algorithm", "--recipe", help="auto takes the cheapest."),
    ] = "auto",
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="Where tensors lie.")] = "cpu",
    transport: Annotated[
        Literal["mpi", "nccl"] | None,
        typer.Option(help="Under mpirun. By default, NCCL for a GPU's tensors."),
    ] = None,
    repeats: Annotated[int, typer.Option(help="Runs, of which the median is taken.", min=1)] = 5,
    plot: Annotated[Path | None, typer.Option(help="A new SVG file to draw the times in.")] = None,
    json: flags.Json = False,
) -> None:
    """Time collectives among the ranks of mpirun, and measure what their codecs lose."""
    sizes = [_bytes_in(text) for text in _listed(size, _SIZES)]
    expect_new(plot)
    ends = _transports(transport or ("nccl" if device == "cuda" else "mpi"), bool(transport))
    measure = functools.partial(
        _native.bench_collectives,
        device=_native.Device[device],
        operations=[name.replace("-", "_") for name in _listed(operation, _OPERATIONS)],
        codecs=_listed(codec, _CODECS),
        sizes=sizes,
        dtype=dtype.upper(),
        recipe=algorithm,
        repeats=repeats,
    )
    with ThreadPoolExecutor(len(ends)) as pool:
        timings = next(pool.map(measure, ends))
    if ends[0].rank != 0:
        return
    engine, count = ends[0].name, ends[0].size
    if json:
        setting = {"transport": engine, "ranks": count, "device": device, "dtype": dtype}
        write_json({**setting, "timings": timings})
    else:
        heads = ["operation", "codec", "algorithm", "size", "time", f"plain {engine}", "speed-up"]
        rows = [[*heads, "sent", "max error", "PSNR"], *map(_cells, timings)]
        write_table(rows, text_columns=3)
    if plot:
        drawing = plot_of(timings, f"{count} ranks over {engine}, {dtype.upper()}")
        _native.write_file(plot, drawing.encode(), False)


def _transports(name: str, is_asked_for: bool) -> list[_native.Transport]:
    """Those of the ranks in this process."""
    if ranks.launched() == 1 and not is_asked_for:
        say("tare: timing two threads; for a real link, use `mpirun -n 2 tare bench collectives`")
        return _native.open_threads(2)
    host = ranks.open_mpi()
    return [_native.open_nccl(host) if name == "nccl" else host]


def _listed(given: list[str] | None, usual: list[str]) -> list[str]:
    return [item.strip() for text in given or usual for item in text.split(",")]


def _bytes_in(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,10}) ?([KMG]?)I?B?", text.upper())
    count = int(match[1]) << _UNITS[match[2]] if match else 0
    if not 0 < count < 2 << 30:
        raise typer.BadParameter(f"expected a size such as 4096, 64K or 1M, below 2G, not {text!r}")
    return count


def _cells(timing: dict[str, Any]) -> list[str]:
    plain, seconds = timing["plain_seconds"], timing["seconds"]
    chosen = f", {timing['used_codec']}" if timing["used_codec"] != timing["codec"] else ""
    return [
        timing["operation"],
        timing["codec"],
        timing["recipe"] + chosen,
        describe_bytes(timing["bytes"]),
        f"{seconds * 1e6:,.1f} us",
        f"{plain * 1e6:,.1f} us" if plain else "",
        f"{plain / seconds:.2f}x" if plain else "",
        describe_bytes(timing["bytes_sent"]),
        f"{timing['max_error']:.2g}",
        "exact" if timing["psnr"] is None else f"{timing['psnr']:.1f} dB",
    ]

"""tare bench array: size and speed against error, beside SZ3 and ZFP where they are installed."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tare import _native
from tare.cli import flags, plots
from tare.cli.output import describe_bytes, say, write_json, write_table
from tare.errors import TareError, first_line


def array(
    file: Annotated[
        Path | None, typer.Argument(help="A .npy file of F32 or F64. By default, made-up waves.")
    ] = None,
    rel_error: Annotated[
        list[float] | None,
        typer.Option(help="A share of the range. Give it once for each; by default 1e-1 to 1e-5."),
    ] = None,
    repeats: Annotated[int, typer.Option(help="Runs, of which the median is taken.", min=1)] = 3,
    threads: Annotated[int, typer.Option(help="Tare's threads. The peers have one.", min=1)] = 1,
    plot: Annotated[Path | None, typer.Option(help="Draw size against error in a new SVG.")] = None,
    json: flags.Json = False,
) -> None:
    """Compare arrays within an error bound with SZ3 (pysz) and ZFP (zfpy)."""
    from tare.array import Reader, compress, peers

    plots.expect_new(plot)
    shares = sorted(set(rel_error or [1e-1, 1e-2, 1e-3, 1e-4, 1e-5]), reverse=True)
    if not all(0 < share < math.inf for share in shares):
        raise TareError(f"--rel-error must be finite and above 0, not {rel_error}")
    values = _load(file) if file else peers.made_up_field()
    finest = compress(values, rel_error=shares[-1])
    span = Reader(finest).range
    if span == 0:
        raise TareError(f"{file}: its values have no range, so there is no error to compare")
    contenders = peers.programs(threads)
    if len(contenders) < 3:
        say("tare: for both peers, run: pip install pysz zfpy==1.0.1")
    results: list[dict[str, Any]] = []
    for share in shares:
        for name, figures in peers.measure(contenders, values, share * span, repeats).items():
            if name == "Tare" and figures["error"] > share * span:
                raise TareError(f"the bound {share:g} was not kept", "system")
            results.append({"program": name, "rel_error": share, **figures})
        reader = Reader(finest)
        error = peers.largest_error(values, reader.read(rel_error=share))
        loose = {"rel_error": share, "bytes": reader.bytes_read, "error": error}
        results.append({"program": "Tare, stored once", **loose})
    title = file.name if file else "made-up waves"
    if plot:
        _native.write_file(plot, _plot(title, results, values.size).encode(), False)
    if json:
        field = {"field": title, "shape": values.shape, "bytes": values.nbytes, "range": span}
        write_json(field | {"threads": threads, "results": results})
        return
    heading = ["program", "bound", "error", "size", "ratio", "compress", "decompress"]
    write_table([heading, *(_row(result, values.nbytes, span) for result in results)])


def _load(file: Path) -> Any:
    import numpy as np

    try:
        with file.open("rb") as opened:
            values = np.lib.format.read_array(opened)
    except (OSError, ValueError) as error:
        raise TareError(f"{file}: cannot be read as a .npy file: {first_line(error)}") from None
    if values.dtype.name not in ("float32", "float64"):
        raise TareError(f"{file}: holds {values.dtype.name}; expected float32 or float64")
    return np.ascontiguousarray(values, values.dtype.name)


def _row(result: dict[str, Any], original: int, span: float) -> list[str]:
    speeds = (result.get(f"{step}_bytes_per_second") for step in ("compress", "decompress"))
    return [
        result["program"],
        f"{result['rel_error']:g}",
        f"{result['error'] / span:.2g}",
        describe_bytes(result["bytes"]),
        f"{original / result['bytes']:.1f}",
        *(f"{describe_bytes(speed)}/s" if speed else "" for speed in speeds),
    ]


def _plot(title: str, results: Sequence[dict[str, Any]], values: int) -> str:
    """Both axes are logarithmic."""
    left, right, top, bottom = 60, 480, 40, 300
    lines: dict[str, list[tuple[float, float]]] = {}
    for result in results:
        point = math.log10(result["rel_error"]), math.log10(8 * result["bytes"] / values)
        lines.setdefault(result["program"], []).append(point)
    errors, sizes = (
        range(math.floor(min(axis)), max(math.ceil(max(axis)), math.floor(min(axis)) + 1) + 1)
        for axis in zip(*(point for line in lines.values() for point in line), strict=True)
    )

    def place(power: float, powers: range, first: int, last: int) -> float:
        return round(first + (power - powers[0]) / (len(powers) - 1) * (last - first), 1)

    parts = [
        plots.label(10, 18, f"{title}: bits a value, by the bound's share of the range", "start")
    ]
    for power in sizes:
        y = place(power, sizes, bottom, top)
        parts.append(f'<path d="M{left} {y}H{right}" stroke="#ddd"/>')
        parts.append(plots.label(left - 6, y + 4, f"{10.0**power:g}", "end"))
    parts += [plots.label(place(p, errors, left, right), bottom + 18, f"1e{p}") for p in errors]
    for index, (name, line) in enumerate(lines.items()):
        colour = plots.COLOURS[index]
        points = [(place(x, errors, left, right), place(y, sizes, bottom, top)) for x, y in line]
        path = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="2" fill="{colour}"/>' for x, y in points]
        parts.append(plots.label(right + 16, top + 16 * index, name, "start", colour))
    return plots.document(right + 130, bottom + 30, parts)

"""tare bench sparse: times each sparse kernel beside its peers, and divides up a layer's step."""

import importlib
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tare import _native
from tare.cli import flags
from tare.cli.output import write_json, write_table
from tare.cli.plots import bar_chart, expect_new
from tare.errors import TareError

_PARTS = {
    "sparse kernels": ("tare::", "aten::index", "aten::scatter", "aten::gather"),
    "dense products": ("aten::mm", "aten::addmm", "aten::bmm"),
    "the rest": ("",),
}


def sparse(
    file: Annotated[Path, typer.Argument(help="A Matrix Market file.")],
    width: Annotated[
        list[int] | None,
        typer.Option(help="Features. May be repeated.", min=1, max=4096, show_default="64"),
    ] = None,
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="Where features lie.")] = "cpu",
    repeats: Annotated[int, typer.Option(help="Turns, of which the median is taken.", min=1)] = 5,
    plot: Annotated[Path | None, typer.Option(help="A new SVG file to draw the times in.")] = None,
    json: flags.Json = False,
) -> None:
    """Time the sparse kernels on a matrix, beside the peers that are installed."""
    from tare.cli import sparse_contenders
    from tare.sparse import Matrix, sources
    from tare.sparse.arrays import device_options

    expect_new(plot)
    matrix = sources.read_matrix_market(str(file)).tocsr().astype("float32")
    figures = _native.probe(device_options(device))
    report = {key: figures[key] for key in ("device_description", "read_bytes_per_second")}
    wait = waiting_for(device)
    report["planning_seconds"] = take_turns({"": lambda: Matrix(matrix).nbytes}, repeats)[""]
    timings: list[dict[str, Any]] = []
    for features in width or [64]:
        for name, least_bytes, calls in sparse_contenders.kernels(matrix, features, device):
            peers = take_turns(calls, repeats, wait)
            timing = {"kernel": name, "width": features, "seconds": peers.pop("Tare")}
            limit = least_bytes / report["read_bytes_per_second"]
            timings.append({**timing, "peers": peers, "limit_seconds": limit})
    has_layers = sparse_contenders.is_installed("torch") and matrix.shape[0] == matrix.shape[1]
    steps = _steps(Matrix(matrix), (width or [64])[0], device) if has_layers else {}
    title = f"{file.name}: {matrix.shape[0]:,} x {matrix.shape[1]:,}, {matrix.nnz:,} entries"
    if json:
        write_json({**report, "entries": matrix.nnz, "timings": timings, "steps": steps})
    else:
        _write(title, report, timings, steps)
    if plot:
        panels: dict[str, Any] = {}
        for measured in timings:
            seconds = {"Tare": measured["seconds"], **measured["peers"]}
            seconds["memory limit"] = measured["limit_seconds"]
            bars = {name: {"kernel": value} for name, value in seconds.items()}
            panels[f"{measured['kernel']}, width {measured['width']}"] = bars
        panels |= {"A layer's step": steps} if steps else {}
        _native.write_file(plot, bar_chart(title, panels).encode(), False)


def take_turns(
    calls: Mapping[str, Callable[[], Any]], turns: int, wait: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """The median seconds of each. In its turn, a quick call is repeated for a while."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(-1, turns):
        for name, call in calls.items():
            time.sleep(0.01)  # The last contender's threads spin for a while.
            count = 1 if turn < 0 else int(0.03 / seconds[name][-1]) + 1
            start = time.perf_counter()
            for _ in range(count):
                call()
            wait()
            seconds[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(samples[1:]) for name, samples in seconds.items()}


def waiting_for(device: str) -> Callable[[], None]:
    if device == "cpu":
        return lambda: None
    if not importlib.util.find_spec("torch"):
        raise TareError("--device cuda needs PyTorch")
    return importlib.import_module("torch").cuda.synchronize  # type: ignore[no-any-return]


def _steps(a: Any, width: int, device: str) -> dict[str, dict[str, float]]:
    """The seconds in each part of one forward and backward pass, by PyTorch's profiler."""
    import torch

    from tare.cli.sparse_contenders import has_room_for_edges

    libraries = {"": "tare.sparse.nn"}
    libraries |= {", PyG": "torch_geometric.nn"} if has_room_for_edges(a, width) else {}
    edges = torch.stack([torch.from_numpy(each) for each in a.entries()[1::-1]]).to(device).long()
    x = torch.randn(a.shape[0], width, device=device, requires_grad=True)
    steps = {}
    for name in ("GCNConv", "GATConv", "TransformerConv"):
        for suffix, library in libraries.items():
            options = {"cached": True} if name == "GCNConv" else {}
            layer = getattr(importlib.import_module(library), name)(width, width, **options)
            layer.to(device)(x, edges).sum().backward()
            with torch.autograd.profiler.profile(
                use_device=None if device == "cpu" else device
            ) as profile:
                layer(x, edges).backward(x.detach())
            parts: Counter[str] = Counter()
            for event in profile.key_averages():
                part = next(part for part in _PARTS if event.key.startswith(_PARTS[part]))
                parts[part] += (
                    event.self_cpu_time_total if device == "cpu" else event.self_device_time_total
                )
            steps[name + suffix] = {part: parts[part] / 1e6 for part in _PARTS}
    return steps


def _write(
    title: str, report: dict[str, Any], timings: list[dict[str, Any]], steps: dict[str, Any]
) -> None:
    speed = f"reading {report['read_bytes_per_second'] / 1e9:.1f} GB/s"
    write_table([[f"{title}, planned in {report['planning_seconds'] * 1e3:.2f} ms"]])
    print(f"{report['device_description']}, {speed}")
    names = list(dict.fromkeys(name for timing in timings for name in timing["peers"]))
    rows = [["kernel", "width", "ms", "of limit", *names, "vs best"]]
    for timing in timings:
        seconds, peers = timing["seconds"], timing["peers"]
        row = [timing["kernel"], str(timing["width"]), f"{seconds * 1e3:.3f}"]
        row += [f"{timing['limit_seconds'] / seconds:.0%}"]
        row += [f"{peers[name] * 1e3:.3f}" if name in peers else "" for name in names]
        rows.append([*row, f"{min(peers.values()) / seconds:.2f}x" if peers else ""])
    write_table(rows)
    if steps:
        print()
        cells = ([name, *(f"{each * 1e3:.2f}" for each in steps[name].values())] for name in steps)
        write_table([["a layer's step, ms", *_PARTS], *cells])

"""tare bench stencil: times tare.iterate."""

import importlib.util
import math
import re
import statistics
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

import tare
from tare.cli import flags
from tare.cli.output import describe_bytes, write_json, write_table
from tare.errors import TareError

#: Of the second derivative, for each radius, from the centre outwards.
WEIGHTS = {
    1: (-2, 1),
    2: (-5 / 2, 4 / 3, -1 / 12),
    3: (-49 / 18, 3 / 2, -3 / 20, 1 / 90),
    4: (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560),
}
RATE = 0.05


def star(at: Callable[[int, int], Any], rank: int, radius: int, centre: float, scale: float) -> Any:
    """centre * u + scale * the Laplacian of u, where at(axis, shift) reads u."""
    total = (centre + scale * rank * WEIGHTS[radius][0]) * at(0, 0)
    for distance, weight in enumerate(WEIGHTS[radius][1:], 1):
        first, *rest = (at(axis, shift) for axis in range(rank) for shift in (-distance, distance))
        total = total + scale * weight * sum(rest, first)
    return total


def inside(u: Any, radius: int) -> Callable[[int, int], Any]:
    """Reads all of a tensor but its border, shifted along one axis."""

    def at(axis: int, shift: int) -> Any:
        firsts = [radius + shift * (axis == other) for other in range(u.ndim)]
        return u[tuple(slice(first, first - 2 * radius or None) for first in firsts)]

    return at


def diffusion(radius: int) -> Callable[[Any], Any]:
    """The heat equation, with a fixed border."""

    def step(u: Any) -> Any:
        new = u.clone()
        inside(new, radius)(0, 0).copy_(star(inside(u, radius), u.ndim, radius, 1, RATE))
        return new

    return step


def stencil(
    grid: Annotated[str, typer.Argument(help="The sides of the grid.")] = "256x256x256",
    radius: Annotated[
        int, typer.Option(help="In 3-D, 1 has 7 points and 4 has 25.", min=1, max=4)
    ] = 1,
    steps: Annotated[int, typer.Option(help="Time steps.", min=1)] = 20,
    repeats: Annotated[int, typer.Option(help="Runs, of which the median is taken.", min=1)] = 5,
    tune: Annotated[
        bool, typer.Option("--tune", help="First tune the tiling, and keep it.")
    ] = False,
    device: Annotated[str, flags.device_option("cpu, cuda or cuda:N.")] = "auto",
    threads: flags.Threads = None,
    json: flags.Json = False,
) -> None:
    """Time steps of the heat equation in F32, fused and one at a time. It needs PyTorch."""
    sides = (
        [int(side) for side in grid.split("x")]
        if re.fullmatch(r"\d{1,9}(x\d{1,9}){0,2}", grid)
        else [0]
    )
    if min(sides) <= 2 * radius:
        raise typer.BadParameter(
            f"expected one to three sides above {2 * radius}, such as 64x64, not {grid!r}"
        )
    if importlib.util.find_spec("torch") is None:
        raise TareError("tare bench stencil needs PyTorch: pip install torch")
    import torch

    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device != "cpu" and not torch.cuda.is_available():
        raise TareError(f"cannot use device {device}: PyTorch sees no GPU", "device")
    torch.set_num_threads(threads or torch.get_num_threads())
    try:
        field, step = torch.rand(sides, device=device), diffusion(radius)
    except RuntimeError:
        raise TareError(f"there is no room for a grid of {grid}", "system") from None

    def seconds(count: int) -> float:
        start = time.perf_counter()
        tare.iterate(step, field, count).view(-1)[0].item()  # It waits for a GPU.
        return time.perf_counter() - start

    is_exact = torch.equal(tare.iterate(step, field, 2), step(step(field)))
    tare.iterate(step, field, steps, tune=tune)
    with tare.torch.explain() as plan:
        tare.iterate(step, field, steps)
    seconds(1)
    fused = statistics.median(seconds(steps) for _ in range(repeats))
    apart = steps * statistics.median(seconds(1) for _ in range(repeats))
    moved = sum(kernel.read_bytes + kernel.written_bytes for kernel in plan.kernels)
    updates = steps * math.prod(sides) / fused
    report = {
        "device": device,
        "grid": sides,
        "points": 2 * radius * len(sides) + 1,
        "steps": steps,
        "plan": plan.kernels[0].work.partition(":")[0],
        "moved_bytes": moved,
        "seconds": fused,
        "updates_per_second": updates,
        "step_by_step_seconds": apart,
        "equals_pytorch": is_exact,
    }
    if json:
        write_json(report)
        return
    rows = [
        ["stencil", f"{report['points']} points on {grid}, on {device}"],
        ["plan", f"{report['plan']}, moving {describe_bytes(moved)}"],
        ["fused", f"{fused * 1e3:.1f} ms, {updates / 1e9:.2f} billion updates/s"],
        ["a call for each step", f"{apart * 1e3:.1f} ms"],
        ["result", "PyTorch's, bit for bit" if is_exact else "differs from PyTorch's"],
    ]
    write_table(rows, text_columns=2)

"""tare.iterate beside pystencils, Halide, Devito and Inductor, on F32 grids with fixed borders.

Tare starts from the caller's tensor and returns a new one, in each call. The peers work in place,
between buffers that they already have. Each runs in the quickest of several configurations.
"""

import importlib.util
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from harness import Rows, figure, main, ratio, take_turns, timed
from harness.processes import THREADS

import tare
from tare.cli.bench_stencil import RATE, diffusion, inside, star

os.environ |= {
    "DEVITO_LANGUAGE": "openmp",
    "DEVITO_LOGGING": "ERROR",
    "HL_NUM_THREADS": str(THREADS),
}

warnings.filterwarnings("ignore", ".*interpreted as a float32 by Halide")

#: Takes the steps, and returns the last field.
Run = Callable[[], Any]


class Case(NamedTuple):
    sides: tuple[int, ...]
    radius: int
    is_wave: bool = False  # Of the second order in time, with a speed for each place.
    steps: int = 20

    def update(self, at: Callable[[int, int], Any], before: Any, speed: Any) -> Any:
        if not self.is_wave:
            return star(at, len(self.sides), self.radius, 1, RATE)
        return 2 * at(0, 0) - before + speed * star(at, len(self.sides), self.radius, 0, 1)

    def start(self, device: str = "cpu") -> tuple[torch.Tensor, torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        u, speed = (torch.rand(self.sides, generator=generator).to(device) for _ in range(2))
        return u, RATE * (1 + speed)

    def shifted(self, axis: int, shift: int) -> list[int]:
        return [shift * (axis == other) for other in range(len(self.sides))]


CASES = {
    "7-point": Case((256, 256, 256), 1),
    "25-point": Case((256, 256, 256), 4),
    "2-d": Case((4096, 4096), 1),
    "wave": Case((300, 280, 260), 2, is_wave=True, steps=30),
    "wave-25": Case((256, 256, 256), 4, is_wave=True),
    "small": Case((64, 64, 64), 1, steps=200),
}


def torch_step(case: Case, speed: torch.Tensor) -> Callable[..., Any]:
    def wave(u: torch.Tensor, before: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        new, others = u.clone(), (inside(x, case.radius)(0, 0) for x in (before, speed))
        inside(new, case.radius)(0, 0).copy_(case.update(inside(u, case.radius), *others))
        return new, u

    heat = diffusion(case.radius)
    return wave if case.is_wave else lambda *fields: (heat(*fields),)


def with_tare(case: Case, device: str = "cpu", tune: bool = False) -> Run:
    u, speed = case.start(device)
    run = partial(
        tare.iterate, torch_step(case, speed), (u, u.clone())[: 1 + case.is_wave], case.steps
    )
    run(tune=tune)
    return lambda: run()[0]


def in_place(
    case: Case, step: Callable[..., Any], wrap: Callable[..., Any], device: str = "cpu"
) -> Run:
    """For a step(new, u, speed), which finds the field before `u` in `new`."""
    u, speed = case.start(device)
    kept = [u, u.clone(), speed]
    first, second, speeds = map(wrap, kept)

    def run() -> torch.Tensor:
        for _ in range(case.steps // 2):
            step(second, first, speeds)
            step(first, second, speeds)
        return kept[0]

    return run


def inductor(case: Case, device: str = "cpu") -> Iterator[Run]:
    def step(new: torch.Tensor, u: torch.Tensor, speed: torch.Tensor) -> None:
        before, speed = (inside(x, case.radius)(0, 0) for x in (new, speed))
        before.copy_(case.update(inside(u, case.radius), before, speed))

    torch.compiler.reset()
    yield in_place(case, torch.compile(step, dynamic=False), lambda x: x, device)
    u, speed = case.start(device)
    compiled = torch.compile(torch_step(case, speed), dynamic=False)

    start = (u, u.clone())[: 1 + case.is_wave]

    def run(fields: Any = start) -> torch.Tensor:
        for _ in range(case.steps):
            fields = compiled(*fields)
        return fields[0]

    yield run


def pystencils(case: Case) -> Iterator[Run]:
    import pystencils as ps

    like = np.empty(case.sides, np.float32)
    new, u, speed = (ps.Field.create_from_numpy_array(name, like) for name in ("new", "u", "speed"))
    value = case.update(lambda *tap: u[tuple(case.shifted(*tap))], new.center, speed.center)
    for is_explicit, rows in [(False, 0), (True, 0), *([(True, 32)] if like.ndim == 3 else [])]:
        config = ps.CreateKernelConfig(target=ps.Target.CurrentCPU, default_dtype="float32")
        config.cpu.openmp.enable, config.cpu.vectorize.enable = True, is_explicit
        if rows:
            config.cpu.loop_blocking = (len(like) // THREADS, rows, None)
        kernel = ps.create_kernel(ps.Assignment(new.center, value), config).compile()
        yield in_place(
            case, lambda a, b, c, run=kernel: run(new=a, u=b, speed=c), torch.Tensor.numpy
        )


def halide(case: Case) -> Iterator[Run]:
    """One step a pass, in tiles of rows."""
    import halide as hl

    rank, radius = len(case.sides), case.radius
    places = [hl.Var() for _ in range(rank)]  # The innermost comes first.
    before, u, speed = (hl.ImageParam(hl.Float(32), rank) for _ in range(3))
    for rows in (16, 64):
        step, outer, inner = hl.Func(), hl.Var(), hl.Var()
        step[places] = case.update(partial(_halide_tap, u, places), before[places], speed[places])
        tail = hl.TailStrategy.GuardWithIf if case.is_wave else hl.TailStrategy.ShiftInwards
        step.split(places[1], outer, inner, rows, hl.TailStrategy.GuardWithIf)
        step.reorder(places[0], inner, *places[2:], outer).parallel(outer).vectorize(
            places[0], 16, tail
        )
        compiled = step.compile_to_callable([before, u, speed])

        def wrap(x: torch.Tensor) -> Any:
            inner = hl.Buffer(inside(x, radius)(0, 0).numpy())
            inner.set_min([radius] * rank)
            return hl.Buffer(x.numpy()), inner

        yield in_place(case, lambda new, u, c, run=compiled: run(new[0], u[0], c[0], new[1]), wrap)


def _halide_tap(field: Any, places: Sequence[Any], axis: int, shift: int) -> Any:
    return field[[place + shift * (axis == other) for other, place in enumerate(places)]]


def halide_fused(case: Case) -> Iterator[Run]:
    """A schedule written by hand, with several steps a pass in overlapping tiles."""
    import halide as hl

    rank, radius, sides = len(case.sides), case.radius, case.sides[::-1]
    for steps, width in [] if case.is_wave else [(5, 32), (10, 64)] if radius == 1 else [(2, 64)]:
        places, outer, inner = [hl.Var() for _ in range(rank)], hl.Var(), hl.Var()
        u = hl.ImageParam(hl.Float(32), rank)
        stages = [hl.BoundaryConditions.repeat_edge(u, [(0, side) for side in sides])]
        is_inside = hl.Expr(True)
        for place, side in zip(places, sides, strict=True):
            is_inside &= (place >= radius) & (place < side - radius)
        for _ in range(steps):
            at, stage = partial(_halide_tap, stages[-1], places), hl.Func()
            stage[places] = hl.select(is_inside, hl.likely(case.update(at, 0, 0)), at(0, 0))
            stages.append(stage)
        last = stages.pop()
        last.split(places[-2], outer, inner, width if rank == 3 else 1024)
        last.reorder(*places[:-2], inner, places[-1], outer).parallel(outer)
        lanes = hl.get_host_target().natural_vector_size(hl.Float(32))
        last.vectorize(places[0] if rank == 3 else inner, lanes)
        for stage in stages:
            stage.store_at(last, outer).compute_at(last, places[-1])
            stage.vectorize(stage.args()[0], lanes)
        compiled = last.compile_to_callable([u])
        passes = case._replace(steps=case.steps // steps)
        yield in_place(
            passes, lambda new, u, _, run=compiled: run(u, new), lambda x: hl.Buffer(x.numpy())
        )


def devito(case: Case) -> Iterator[Run]:
    import devito as dv

    start, speeds = case.start()
    radius, interior = case.radius, tuple(slice(case.radius, -case.radius) for _ in case.sides)
    grid = dv.Grid(shape=[side - 2 * radius for side in case.sides], dtype=np.float32)
    u = dv.TimeFunction(
        name="u", grid=grid, space_order=radius, time_order=1 + case.is_wave, save=dv.Buffer(2)
    )
    speed = dv.Function(name="speed", grid=grid, space_order=0)
    speed.data[:] = speeds[interior].numpy()

    def at(axis: int, shift: int) -> Any:
        places = zip(grid.dimensions, case.shifted(axis, shift), strict=True)
        return u[(grid.stepping_dim, *(place + by for place, by in places))]

    operator = dv.Operator(dv.Eq(u.forward, case.update(at, u.backward, speed)), opt="advanced")
    for x, y in [(8, 8), (64, 16), (32, 32)] if len(case.sides) == 3 else [(0, 0)]:
        blocks = {"x0_blk0_size": x, "y0_blk0_size": y} if x else {}
        u.data_with_halo[:] = start.numpy()
        # The arguments are prepared once, as in a long run.
        given = operator.arguments(time_m=0, time_M=case.steps - 1, **blocks)
        arguments = [given[parameter.name] for parameter in operator.parameters]

        def run(arguments: Any = arguments, _keep_alive: Any = given) -> torch.Tensor:
            operator.cfunction(*arguments)
            return torch.from_numpy(np.asarray(u.data_with_halo[0]))

        yield run


PEERS = {
    "pystencils": pystencils,
    "halide": halide,
    "devito": devito,
    "inductor": inductor,
    "halide_fused": halide_fused,
}


def seconds_of(run: Run) -> dict[str, float]:
    return {"seconds": timed(lambda: float(run()[0].flatten()[0]))[0]}  # It waits for a GPU.


def quickest(runs: Iterator[Run], expected: torch.Tensor) -> Run | None:
    """Of those configurations, each of which must give the expected field."""
    checked = []
    for run in runs:
        torch.testing.assert_close(run(), expected, atol=1e-3, rtol=1e-3)
        checked.append(run)
    times = take_turns({run: partial(seconds_of, run) for run in checked}, rounds=2)
    return min(checked, key=lambda run: min(times[run]["seconds"]), default=None)


def compare(
    cases: Sequence[str] = tuple(CASES),
    *,
    peers: Sequence[str] = tuple(PEERS),
    rounds: int = 5,
    tune: bool = False,
    device: str = "cpu",
) -> Rows:
    """Milliseconds for all steps. Peers that are not installed are left out, and on a GPU all but
    Inductor are."""
    makers = {"inductor": partial(inductor, device=device)} if device != "cpu" else PEERS
    present = [
        name
        for name in peers
        if name in makers and (name == "inductor" or importlib.util.find_spec(name.split("_")[0]))
    ]
    for name in cases:
        ours = with_tare(CASES[name], device, tune)
        runs = {peer: quickest(makers[peer](CASES[name]), ours()) for peer in present}
        runs = {"Tare": ours} | {peer: run for peer, run in runs.items() if run}
        found = take_turns(
            {peer: partial(seconds_of, run) for peer, run in runs.items()}, rounds, 1
        )
        times = {peer: [1e3 * each for each in found[peer]["seconds"]] for peer in runs}
        best = min(itertools.islice(times.values(), 1, None), key=np.median, default=times["Tare"])
        cells = {
            peer: figure(times[peer]) if peer in times else None for peer in ["Tare", *present]
        }
        yield {"Case": name, **cells, "Beside the best": ratio(best, times["Tare"])}


if __name__ == "__main__":
    main(compare)

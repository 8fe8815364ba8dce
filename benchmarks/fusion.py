"""torch.compile(backend="tare") beside Inductor and eager PyTorch."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from harness import Rows, figure, main, ratio, take_turns, timed
from harness.processes import call, json_from
from torch import Tensor
from torch.nn import functional

from tare.sparse import Matrix, spmm

#: A function that takes the compiler, and gives a step to time.
Case = Callable[[Callable[..., Any]], Callable[[], Any]]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    """As transformers writes it."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x + residual, weight.shape, weight, bias)


def softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return (scores * 0.125 + mask).softmax(-1)


def messages(x: Tensor, source: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add_(0, target, x[source] * weight[:, None])


def convolution(a: Matrix, x: Tensor, bias: Tensor) -> Tensor:
    return (spmm(a, x) + bias).relu()


def forward(function: Callable[..., Tensor], *inputs: Tensor) -> Case:
    return lambda compiler: partial(compiler(function), *inputs)


def both_ways(function: Callable[..., Tensor], *inputs: Tensor) -> Case:
    inputs = tuple(x.detach().requires_grad_(x.is_floating_point()) for x in inputs)
    seed, wanted = torch.randn_like(function(*inputs)), [x for x in inputs if x.requires_grad]

    def make(compiler: Callable[..., Any]) -> Callable[[], Any]:
        compiled = compiler(function)
        return lambda: torch.autograd.grad(compiled(*inputs), wanted, seed)

    return make


def adamw(*weights: Tensor) -> Case:
    def make(compiler: Callable[..., Any]) -> Callable[[], Any]:
        parameters = [each.clone().requires_grad_() for each in weights]
        for parameter, gradient in zip(parameters, weights, strict=True):
            parameter.grad = gradient.cos()
        optimiser = torch.optim.AdamW(parameters)
        step = compiler(lambda: optimiser.step())
        return lambda: (step(), parameters[0].detach())[1]

    return make


def cases(rows: int, device: str) -> dict[str, Callable[[], Case]]:
    torch.manual_seed(0)
    normal, number = partial(torch.randn, device=device), partial(torch.randint, device=device)

    def norm() -> list[Tensor]:
        return [normal(rows, 1024), normal(rows, 1024), normal(1024), normal(1024)]

    def loss() -> list[Tensor]:
        return [normal(rows // 16, 32000), number(32000, [rows // 16])]

    def graph() -> list[Tensor]:
        nodes, edges = 8 * rows, 64 * rows
        return [normal(nodes, 64), *number(nodes, [2, edges]), normal(edges)]

    def sparse() -> Case:
        x, source, target, weight = graph()
        a = Matrix(torch.stack([source, target]).cpu(), (len(x), len(x)), weight.cpu())
        return forward(partial(convolution, a), x, normal(64))

    return {
        "rms-norm": lambda: forward(rms_norm, normal(rows, 1024), normal(1024)),
        "rms-norm-bf16": lambda: forward(
            rms_norm, normal(rows, 1024).bfloat16(), normal(1024).bfloat16()
        ),
        "layer-norm": lambda: forward(layer_norm, *norm()),
        "layer-norm-backward": lambda: both_ways(layer_norm, *norm()),
        "softmax": lambda: forward(softmax, normal(rows // 256, 512, 512), normal(512, 512)),
        "cross-entropy": lambda: forward(functional.cross_entropy, *loss()),
        "cross-entropy-backward": lambda: both_ways(functional.cross_entropy, *loss()),
        "adamw": lambda: adamw(*(normal(rows // 4, 1024) for _ in range(4))),
        "messages": lambda: forward(messages, *graph()),
        "messages-backward": lambda: both_ways(messages, *graph()),
        "sparse-product": sparse,
    }


def compiler_of(backend: str) -> Callable[..., Any]:
    return (
        (lambda f: f)
        if backend == "eager"
        else partial(torch.compile, backend=backend, dynamic=False)
    )


def speed(
    names: Sequence[str] = (),
    *,
    rows: int = 8192,
    rounds: int = 7,
    device: str = "cpu",
    backends: Sequence[str] = ("eager", "inductor", "tare"),
) -> Rows:
    """Milliseconds a call. Most tensors have 1,024 columns. `rows` is a multiple of 256."""
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    repeats = max(1, 8192 // rows) * (1 if device == "cpu" else 20)

    def repeat(step: Callable[[], Any]) -> None:
        for _ in range(repeats):
            step()
        wait()

    every = cases(rows, device)
    for name in names or every:
        torch.compiler.reset()
        case = every[name]()
        steps = {backend: case(compiler_of(backend)) for backend in backends}
        expected, *others = (step() for step in steps.values())
        for found in others:
            tolerance = 3e-2 if "bf16" in name else 1e-3
            torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
        timers = {
            who: lambda s=step: {"ms": 1e3 * timed(repeat, s)[0] / repeats}
            for who, step in steps.items()
        }
        times = {who: found["ms"] for who, found in take_turns(timers, rounds, 1).items()}
        ratios = {
            f"Beside {who}": ratio(times[who], times["tare"]) for who in times if who != "tare"
        }
        yield {"Case": name, **{who: figure(ms, ",.2f") for who, ms in times.items()}, **ratios}


def first_calls(backend: str, names: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {
            "TARE_CACHE": f"{folder}/tare",
            "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        }
        every = cases(256, "cpu")
        made = (every[name]() for name in names)
        return [timed(lambda case=case: case(compiler_of(backend))())[0] for case in made]


def first(
    names: Sequence[str] = ("rms-norm", "softmax", "layer-norm", "cross-entropy", "adamw"),
) -> Rows:
    """Seconds of each case's first call, in turn, in a new process with empty caches."""
    found = [json_from(call(first_calls, backend, list(names))) for backend in ("inductor", "tare")]
    for name, theirs, ours in zip(names, *found, strict=True):
        yield {
            "Case": name,
            "Inductor": figure(theirs, ".2f"),
            "Tare": figure(ours, ".2f"),
            "Sooner": ratio([theirs], [ours]),
        }


if __name__ == "__main__":
    main(speed, first)

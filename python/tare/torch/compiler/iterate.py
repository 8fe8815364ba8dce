"""tare.iterate: many time steps in each pass over memory."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, fx

from tare._native import Stencil
from tare.errors import TareError, first_line
from tare.torch import kernels
from tare.torch.compiler import pages, plan
from tare.torch.compiler.expression import Graph, require
from tare.torch.compiler.nodes import lower, noting_repeats
from tare.torch.compiler.partition import compile_module
from tare.torch.compiler.region import gpu_of
from tare.torch.compiler.tracing import Trace

Fields = TypeVar("Fields", bound=Tensor | Sequence[Tensor])
Step = Callable[..., Sequence[Tensor]]

_MOST_STACKED = 8
_MOST_KEPT = 32
# Python sees Ctrl-C between calls, so one call updates only so many places: some seconds' worth.
_PLACES_A_CALL = 1 << 35


class _Stencil:
    """With `stacked`, each place along the first axis of a field is a field of its own."""

    def __init__(self, module: fx.GraphModule, trace: Trace, stacked: bool) -> None:
        self.count, self.stacked, device = len(trace.results), stacked, trace.inputs[0].device
        require(device.type in ("cpu", "cuda"), "a CPU or a CUDA device")
        require(all(each.device == device for each in trace.inputs), "tensors on one device")
        self.gpu = gpu_of(device)
        graph, values = Graph(), {}
        *nodes, output = module.graph.nodes
        for at, (node, tensor) in enumerate(zip(nodes, trace.inputs, strict=False)):
            value, *more = map(
                graph.argument, self._parts([tensor]) if at < self.count else [tensor]
            )
            value.node = (
                graph.concatenate([each.node for each in (value, *more)], 0) if more else value.node
            )
            values[node] = noting_repeats(value, node)
        lower(graph, nodes[len(trace.inputs) :], values)
        for value in map(values.__getitem__, output.args[0]):
            for part in range(value.shape[0] if stacked else 1):
                graph.output((value.slice(0, part, 1) if stacked else value).node, [])
        self.native = Stencil(graph, self.gpu >= 0)
        kernels.run(self.gpu, self.native.explain, 1)  # It fails if no tile fits.

    def _parts(self, fields: Sequence[Tensor]) -> list[Tensor]:
        return [part for each in fields for part in (each.split(1) if self.stacked else [each])]  # type: ignore[no-untyped-call]

    def __call__(self, inputs: Sequence[Tensor], steps: int, tune: bool) -> list[Tensor]:
        fields, others = inputs[: self.count], inputs[self.count :]
        outputs = [pages.empty(each.shape, each.dtype, each.device) for each in fields]
        workspace = pages.empty([self.native.workspace_bytes], torch.uint8, fields[0].device)
        read = [each.data_ptr() for each in (*self._parts(fields), *others)]
        operands = read, [each.data_ptr() for each in self._parts(outputs)], workspace.data_ptr()
        if tune:
            kernels.run(self.gpu, self.native.tune, *operands, steps)
        kernels.run(self.gpu, self.native.run, *operands, steps, (0, 0, 0, 0, 0))
        if plan.recording:
            found = kernels.run(self.gpu, self.native.explain, steps)
            tile = " x ".join(map(str, found["tile"]))
            passes = f"{steps} steps in {found['passes']} passes over tiles of {tile}"
            work = f"{passes}: {found['kernel']['work']}"
            plan.record(plan.Kernel(**found["kernel"] | {"work": work}))
        return outputs


class _StepByStep:
    """For a step that is no stencil. Its kernels are fused as torch.compile's are."""

    def __init__(self, module: fx.GraphModule, count: int, objection: str) -> None:
        self.step, self.count, self.objection = compile_module(module), count, objection

    def __call__(self, inputs: Sequence[Tensor], steps: int, tune: bool) -> list[Tensor]:
        plan.record(f"a loop over the steps, since {self.objection}")
        fields, others = list(inputs[: self.count]), inputs[self.count :]
        for _ in range(steps):
            # Views in the graph were traced for these strides.
            fields = [
                _laid_out_as(*pair)
                for pair in zip(self.step(*fields, *others), inputs, strict=False)
            ]
        return fields


def _laid_out_as(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.stride() == like.stride() else torch.empty_like(like).copy_(tensor)


_prepared: dict[str, _Stencil | _StepByStep] = {}


def _prepare(trace: Trace, step: Step, fields: Sequence[Tensor]) -> _Stencil | _StepByStep:
    if (known := _prepared.get(trace.key)) is not None:
        return known
    if Trace(step, fields).key != trace.key:
        raise TareError("the step does something else each time: make a time or a counter a field")
    module, objections = trace.module(), []
    may_stack = all(each.ndim > 1 and 1 < len(each) <= _MOST_STACKED for each in fields)
    for stacked in (True, False)[not may_stack :]:
        try:
            known = _Stencil(module, trace, stacked)
            break
        except TareError as error:
            if error.kind != "input":
                raise
            objections.append(str(error))
    if len(_prepared) >= _MOST_KEPT:
        _prepared.clear()
    _prepared[trace.key] = known or _StepByStep(module, len(fields), objections[-1])
    return _prepared[trace.key]


def _takes_fields_apart(step: Callable[..., Any]) -> bool:
    parameters = inspect.signature(getattr(step, "forward", step)).parameters.values()
    needed = [
        each for each in parameters if each.default is each.empty and each.kind < each.KEYWORD_ONLY
    ]
    return len(needed) != 1 or needed[0].kind == needed[0].VAR_POSITIONAL


class _MisfitError(TareError):
    """The step's results cannot be its next fields."""


def _checked(step: Callable[..., Any], field: Any) -> Step:
    """The step as a function from fields to a list of fields."""
    is_one = isinstance(field, Tensor)
    is_apart = is_one or _takes_fields_apart(step)

    def described(values: Any) -> list[str]:
        return [
            f"{x.dtype} {list(x.shape)} on {x.device}"
            if isinstance(x, Tensor)
            else type(x).__name__
            for x in values
        ]

    def checked(*fields: Tensor) -> Sequence[Tensor]:
        results = step(*fields) if is_apart else step(fields)
        results = list(results) if not is_one and isinstance(results, list | tuple) else [results]
        if (found := described(results)) != (expected := described(fields)):
            raise _MisfitError(
                f"the step returns {', '.join(found)}; expected {', '.join(expected)}"
            )
        return results

    return checked


def _in_pytorch(step: Step, fields: Sequence[Tensor], steps: int, why: str) -> Sequence[Tensor]:
    plan.record(f"the whole loop, since {why}")
    fields = [each.clone() for each in fields]
    for _ in range(steps):
        fields = step(*fields)
    return fields


def _iterate(step: Step, fields: Sequence[Tensor], steps: int, tune: bool) -> Sequence[Tensor]:
    gradients = "gradients are needed"
    if steps == 0 or (torch.is_grad_enabled() and any(each.requires_grad for each in fields)):
        return _in_pytorch(step, fields, steps, gradients if steps else "there are no steps")
    given, fields = fields, [each.detach().contiguous() for each in fields]
    try:
        trace = Trace(step, fields)
    except _MisfitError:
        raise
    except (TareError, RuntimeError, TypeError) as error:
        # If the mistake is the step's own, PyTorch raises it again, with a plain traceback.
        why = f"the step cannot be traced: {first_line(error)}"
    else:
        if trace.needs_gradient and torch.is_grad_enabled():
            return _in_pytorch(step, given, steps, gradients)
        run = _prepare(trace, step, fields)
        most = max(_PLACES_A_CALL // max(fields[0].numel(), 1), 64)
        for done in range(0, steps, most):
            inputs = [*fields, *trace.inputs[len(fields) :]]
            with torch.no_grad():
                fields = run(inputs, min(most, steps - done), tune and done == 0)
        return fields
    fields = _in_pytorch(step, given, steps, why)
    warnings.warn(f"tare.iterate ran in PyTorch, since {why}", stacklevel=3)
    return fields


def iterate(
    step: Callable[..., Any], field: Fields, steps: int = 1, *, tune: bool = False
) -> Fields:
    """The result of `for _ in range(steps): field = step(field)`. `field` is left as it is.

    Several fields are a tuple, which the step may take as one argument or as several. The step
    must do the same each time. `tune` first times tilings, and keeps the quickest in the cache.
    """
    fields = [field] if isinstance(field, Tensor) else field
    if not isinstance(fields, list | tuple) or not fields or not all(map(torch.is_tensor, fields)):
        raise TareError(f"field must be a tensor or a tuple of tensors, not {type(field).__name__}")
    if isinstance(steps, bool) or not hasattr(steps, "__index__") or steps < 0:
        raise TareError(f"steps must be a whole number of at least 0, not {steps!r}")
    results = _iterate(_checked(step, field), fields, int(steps), tune)
    return cast(Fields, results[0] if isinstance(field, Tensor) else tuple(results))

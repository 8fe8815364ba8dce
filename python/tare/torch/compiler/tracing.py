"""Records the operators of a time step.

A step may read any variable around it, so each call of tare.iterate records it again. That has to
take a millisecond or two, where PyTorch's own tracers take tens, and seconds to import.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from tare.errors import TareError
from tare.torch.compiler.decompositions import decompositions
from tare.torch.compiler.lowering import FREE

aten = torch.ops.aten

_MOST_TAPS = 125
_MOST_INFERENCES = 4096


class _Traced(Tensor):
    """It has a layout and a device, and no memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    number: int

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise TareError("a tensor of a time step was kept, and used after that step")


def _map(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_map(function, each) for each in value]
    if isinstance(value, dict):
        return {name: _map(function, each) for name, each in value.items()}
    return function(value) if isinstance(value, Tensor) else value


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _as_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


_inferred: dict[str, Any] = {}


def _infer(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The results on the meta device. Most of PyTorch's rules for that are slow Python."""
    key = repr((id(func), _map(_layout, (args, kwargs))))
    if (results := _inferred.get(key)) is None:
        if len(_inferred) >= _MOST_INFERENCES:
            _inferred.clear()
        takes_device = any(each.name == "device" for each in func._schema.arguments)
        args, kwargs = _map(_as_meta, (args, kwargs | ({"device": "meta"} if takes_device else {})))
        results = _inferred[key] = func(*args, **kwargs)
    return results


def _convolution(x: Tensor, weight: Tensor, bias: Any, stride: Any, *rest: Any) -> Any:
    """With one channel, it is a sum of shifted slices."""
    padding, dilation, is_transposed = rest[:3]
    sides = weight.shape[2:]
    if weight.numel() != math.prod(sides) or weight.numel() > _MOST_TAPS or is_transposed:
        return NotImplemented
    if {*stride, *dilation} != {1} or len(padding) != len(sides) or x.itemsize < 4:
        return NotImplemented
    x = aten.constant_pad_nd(x, [amount for amount in reversed(padding) for _ in range(2)])
    total = bias
    taps = itertools.product(*map(range, sides))
    for tap, factor in zip(taps, weight.flatten().unbind(), strict=True):
        window = [
            slice(first, first - side + 1 or None) for first, side in zip(tap, sides, strict=True)
        ]
        term = x[(..., *window)] * factor
        total = term if total is None else total + term
    return total


class Trace(TorchDispatchMode):
    """Equal keys mean equal graphs. What does not depend on the fields, and is much smaller than
    they are, is computed at once. It becomes an input, like any other tensor that is read."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To skip it, PyTorch would import it.

    def __init__(self, step: Callable[..., Sequence[Tensor]], fields: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._small = fields[0].device, fields[0].numel() // 4
        self._values: list[_Traced] = []
        #: For each value, its operator and arguments. An input has neither.
        self._calls: list[Any] = []
        self._captured: dict[int, _Traced] = {}
        self.inputs: list[Tensor] = []
        traced = [self._input(field) for field in fields]

        def on_copies(*given: Tensor) -> Sequence[Tensor]:
            return step(*(field.clone() for field in given))

        with self, torch.inference_mode(False), torch.no_grad():
            results = torch.func.functionalize(on_copies)(*traced)
        self.results = [self._traced(result) for result in results]
        calls = _map(lambda value: ("value", value.number), (self._calls, self.results))  # type: ignore[attr-defined]
        self.key = repr((calls, [(*_layout(each), each.device) for each in self.inputs]))

    def _append(self, like: Tensor, device: torch.device, call: Any) -> _Traced:
        value: _Traced = Tensor._make_wrapper_subclass(
            _Traced, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        value.number = len(self._values)
        self._values.append(value)
        self._calls.append(call)
        return value

    def _input(self, tensor: Tensor) -> _Traced:
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_neg()
        if not is_plain or tensor.layout != torch.strided or tensor.is_nested:
            raise TareError("it reads a tensor that is not plain and dense")
        self.inputs.append(tensor)
        return self._append(tensor, tensor.device, None)

    def _traced(self, tensor: Tensor) -> _Traced:
        if isinstance(tensor, _Traced):
            return tensor
        if id(tensor) not in self._captured:
            self._captured[id(tensor)] = self._input(tensor)
        return self._captured[id(tensor)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            raise TareError(f"{func} writes to a tensor that is not the step's own")
        tensors: list[Tensor] = []
        _map(tensors.append, (args, kwargs))
        self.needs_gradient |= any(each.requires_grad for each in tensors)
        is_fixed = torch.Tag.nondeterministic_seeded not in func.tags and not any(
            isinstance(each, _Traced) for each in tensors
        )
        if torch.Tag.data_dependent_output in func.tags:
            if not is_fixed:
                raise TareError("it depends on the values of its fields")
            return func(*args, **kwargs)
        rule = _convolution if func is aten.convolution.default else decompositions().get(func)
        if rule is not None and not is_fixed:
            with self:
                if (result := rule(*args, **kwargs)) is not NotImplemented:
                    return result
        results = _infer(func, args, kwargs)
        is_one = isinstance(results, Tensor)
        is_small = (results if is_one else results[0]).numel() <= self._small
        is_constant = not tensors and func.overloadpacket in FREE - {aten.arange}
        if (
            is_fixed
            and not is_constant
            and (is_small or not tensors or func is aten.lift_fresh.default)
        ):
            return func(*args, **kwargs)
        device: Any = kwargs.get("device") or max(
            (each.device for each in tensors), key=lambda d: d.type != "cpu", default="cpu"
        )
        call = func, _map(self._traced, args), _map(self._traced, kwargs)
        if is_one:
            return self._append(results, device, call)
        return type(results)(
            self._append(each, device, (*call, at)) for at, each in enumerate(results)
        )

    needs_gradient = False

    def module(self) -> fx.GraphModule:
        graph = fx.Graph()
        nodes = {
            value.number: graph.placeholder(f"input_{value.number}")
            for value, call in zip(self._values, self._calls, strict=True)
            if call is None
        }

        def node_of(value: Any) -> fx.Node:
            return nodes[value.number]

        for value, call in zip(self._values, self._calls, strict=True):
            if call is not None:
                func, args, kwargs, *part = call
                if not any(part):
                    whole = graph.call_function(
                        func, tuple(_map(node_of, args)), _map(node_of, kwargs)
                    )
                    whole.meta["val"] = [value]
                nodes[value.number] = (
                    graph.call_function(operator.getitem, (whole, *part)) if part else whole
                )
            node_of(value).meta["val"] = value
        graph.output([node_of(result) for result in self.results])
        graph.eliminate_dead_code()
        return fx.GraphModule(torch.nn.Module(), graph)

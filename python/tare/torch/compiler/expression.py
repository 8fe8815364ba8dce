"""The values of a TensorGraph, with Python's operators and PyTorch's types."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tare._native import Element, Function, TensorGraph
from tare.errors import TareError

_ELEMENTS = {getattr(torch, name): element for name, element in Element.__members__.items()}
_COMPARISONS = (Function.equal, Function.less, Function.less_equal)
# Kernels call the C library for these, one lane at a time. For F64 they do so for the others too.
_BY_LIBRARY = {Function.expm1, Function.sin, Function.cos, Function.pow}
_F64_BY_LIBRARY = {Function.exp, Function.log, Function.log1p, Function.tanh, Function.erf}


def require(condition: object, what: str) -> None:
    if not condition:
        raise TareError(f"generated kernels need {what}")


def element_of(dtype: torch.dtype) -> Element:
    if dtype not in _ELEMENTS:
        raise TareError(f"generated kernels do not compute with {dtype}")
    return _ELEMENTS[dtype]


def computed_as(dtype: torch.dtype) -> torch.dtype:
    """The type in which PyTorch does an operator's arithmetic, before it rounds the result."""
    if dtype in (torch.float16, torch.bfloat16):
        return torch.float32
    return torch.int32 if dtype == torch.bool else dtype


class Graph(TensorGraph):
    calls_library = False

    def argument(self, tensor: Any) -> "Expression":
        node = self.input(element_of(tensor.dtype), tensor.shape, tensor.stride())
        return Expression(self, node, tensor.dtype)

    def value(self, value: Any, dtype: torch.dtype) -> "Expression":
        """A number or an expression, in that type."""
        if isinstance(value, Expression):
            return value.to(dtype)
        if isinstance(value, float):
            return Expression(self, self.constant(value, element_of(dtype)), dtype)
        require(isinstance(value, int) and -(2**63) <= value < 2**63, "real numbers of 64 bits")
        return Expression(self, self.integer(int(value), element_of(dtype)), dtype)

    def count(self, size: int, axes_after: int = 0) -> "Expression":
        return Expression(self, self.iota(size), torch.int64).reshape([size] + [1] * axes_after)


def _operator(function: Function, swapped: bool = False) -> Callable[[Any, Any], "Expression"]:
    def apply(self: "Expression", other: Any) -> "Expression":
        if swapped:
            return self.graph.value(other, self.dtype).map(function, self)
        return self.map(function, other)

    return apply


class Expression:
    """An operator's other operand is converted to this one's type. Axes may be negative."""

    def __init__(self, graph: Graph, node: int, dtype: torch.dtype) -> None:
        self.graph, self.node, self.dtype = graph, node, dtype
        #: The axes along which it is known only to repeat itself.
        self.repeats: Sequence[int] = ()

    @property
    def shape(self) -> list[int]:
        return self.graph.shape(self.node)

    def axis(self, axis: int) -> int:
        require(self.shape, "a tensor with axes")
        return axis % len(self.shape)

    def then(self, method: Callable[..., int], *arguments: Any) -> "Expression":
        """The result of a method of TensorGraph, whose first argument is this value."""
        return Expression(self.graph, method(self.graph, self.node, *arguments), self.dtype)

    def to(self, dtype: torch.dtype) -> "Expression":
        return Expression(self.graph, self.graph.cast(self.node, element_of(dtype)), dtype)

    def widened(self) -> "Expression":
        return self.to(computed_as(self.dtype))

    def map(self, function: Function, *others: Any) -> "Expression":
        self.graph.calls_library |= function in _BY_LIBRARY or (
            self.dtype == torch.float64 and function in _F64_BY_LIBRARY
        )
        operands = [self.node, *(self.graph.value(each, self.dtype).node for each in others)]
        dtype = torch.bool if function in _COMPARISONS else self.dtype
        return Expression(self.graph, self.graph.map(function, operands), dtype)

    def where(self, condition: "Expression", otherwise: Any) -> "Expression":
        operands = [condition.node, self.node, self.graph.value(otherwise, self.dtype).node]
        return Expression(self.graph, self.graph.map(Function.select, operands), self.dtype)

    def reduce(self, function: Function, axes: Sequence[int]) -> "Expression":
        return Expression(self.graph, self.graph.reduce(function, self.node, axes), self.dtype)

    def reshape(self, shape: Sequence[int]) -> "Expression":
        return self.then(TensorGraph.reshape, shape)

    def broadcast(self, shape: Sequence[int]) -> "Expression":
        return self.then(TensorGraph.broadcast, shape)

    def slice(self, axis: int, first: int, count: int, step: int = 1) -> "Expression":
        return self.then(TensorGraph.slice, self.axis(axis), first, count, step)

    def without(self, axes: Sequence[int]) -> "Expression":
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in axes])

    def __neg__(self) -> "Expression":
        return self.map(Function.negate)

    def __invert__(self) -> "Expression":
        return self.map(Function.bit_not)

    __add__ = __radd__ = _operator(Function.add)
    __mul__ = __rmul__ = _operator(Function.multiply)
    __sub__, __rsub__ = _operator(Function.subtract), _operator(Function.subtract, True)
    __truediv__, __rtruediv__ = _operator(Function.divide), _operator(Function.divide, True)
    __and__, __or__ = _operator(Function.bit_and), _operator(Function.bit_or)
    __xor__ = _operator(Function.bit_xor)
    __lt__, __gt__ = _operator(Function.less), _operator(Function.less, True)
    __le__, __ge__ = _operator(Function.less_equal), _operator(Function.less_equal, True)
    equals = _operator(Function.equal)

"""PyTorch's operators as operations of a TensorGraph.

A lowering takes the result's description and then the operator's own arguments. It raises a
TareError for a case that it does not cover, which then runs in PyTorch.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from tare._native import Function, TensorGraph
from tare.torch.compiler.expression import Expression, Graph, computed_as, require

aten, prims = torch.ops.aten, torch.ops.prims

F = TypeVar("F", bound=Callable[..., Any])


class Result(NamedTuple):
    graph: Graph
    dtype: torch.dtype


#: By operator, with all its overloads, by overload, or by the name of one that is defined later.
LOWERINGS: dict[Any, Callable[..., Any]] = {}
#: Views and constants, which each of their readers repeats.
FREE: set[Any] = set()


def _lowers(*operators: Any, is_free: bool = False) -> Callable[[F], F]:
    def register(lowering: F) -> F:
        LOWERINGS.update(dict.fromkeys(operators, lowering))
        FREE.update(operators if is_free else ())
        return lowering

    return register


_free = partial(_lowers, is_free=True)

# Elementwise operators


def _promoted(out: Result, value: Any, common: torch.dtype) -> Any:
    """A tensor with axes is rounded to the common type, and a scalar is not."""
    if isinstance(value, Expression) and value.shape:
        value = value.to(common)
    return None if value is None else out.graph.value(value, computed_as(common))


def _arithmetic(formula: Callable[..., Expression], *operators: Any) -> None:
    @_lowers(*operators)
    def _(out: Result, *operands: Any, **options: Any) -> Expression:
        return formula(*(_promoted(out, each, out.dtype) for each in operands), **options)


def _scaled(x: Expression, factor: Any) -> Expression:
    return x if factor == 1 else x * factor


def _clamp(x: Expression, min: Any = None, max: Any = None) -> Expression:
    x = x if min is None else x.map(Function.max, min)
    return x if max is None else x.map(Function.min, max)


def _divide(a: Expression, b: Expression, rounding_mode: str | None = None) -> Expression:
    require(rounding_mode is None, "a true division")
    return a / b


def _rounded(x: Expression, function: Function) -> Expression:
    return x.map(function) if x.dtype.is_floating_point else x


for _name in ("abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"):
    _arithmetic(partial(Expression.map, function=Function[_name]), getattr(aten, _name))
_arithmetic(lambda a, b, alpha=1: a + _scaled(b, alpha), aten.add)
_arithmetic(lambda a, b, alpha=1: a - _scaled(b, alpha), aten.sub)
_arithmetic(lambda a, b, alpha=1: b - _scaled(a, alpha), aten.rsub)
_arithmetic(operator.mul, aten.mul)
_arithmetic(operator.neg, aten.neg)
_arithmetic(_divide, aten.div)
_arithmetic(lambda x: 1 / x, aten.reciprocal)
_arithmetic(lambda x: 1 / x.map(Function.sqrt), aten.rsqrt)
_arithmetic(lambda x: 1 / (1 + (-x).map(Function.exp)), aten.sigmoid)
_arithmetic(lambda x: x.map(Function.max, 0), aten.relu)
_arithmetic(lambda x: (x > 0).to(x.dtype) - (x < 0), aten.sign, aten.sgn)
_arithmetic(lambda x: _rounded(x, Function.floor), aten.floor)
_arithmetic(lambda x: -_rounded(-x, Function.floor), aten.ceil)
_arithmetic(lambda x: _rounded(x, Function.round), aten.round.default)
_arithmetic(lambda a, b: a.map(Function.max, b), aten.maximum, aten.clamp_min)
_arithmetic(lambda a, b: a.map(Function.min, b), aten.minimum, aten.clamp_max)
_arithmetic(_clamp, aten.clamp)
_arithmetic(lambda x, a, b, value=1: x + _scaled(a, value) * b, aten.addcmul)
_arithmetic(lambda x, a, b, value=1: x + _scaled(a, value) / b, aten.addcdiv)
_arithmetic(
    lambda a, b, w: (a + w * (b - a)).where(w.map(Function.abs) < 0.5, b - (b - a) * (1 - w)),
    aten.lerp,
)
_arithmetic(lambda a, b, c: a * b + c, "prims.fma.default")  # Dynamo writes addcmul_ with it.
_arithmetic(operator.and_, aten.bitwise_and)
_arithmetic(operator.or_, aten.bitwise_or)
_arithmetic(operator.xor, aten.bitwise_xor)
_lowers(aten.bitwise_not)(lambda out, x: ~x)
_lowers(aten.logical_not)(lambda out, x: ~x.to(torch.bool))
_lowers(aten.logical_and)(lambda out, a, b: a.to(torch.bool) & b)
_lowers(aten.logical_or)(lambda out, a, b: a.to(torch.bool) | b)
_lowers(aten.logical_xor)(lambda out, a, b: a.to(torch.bool) ^ b)
_lowers(aten.isnan)(lambda out, x: ~x.equals(x))
_lowers(aten.where.self)(lambda out, condition, a, b: a.to(out.dtype).where(condition, b))
_lowers(aten.masked_fill)(lambda out, x, mask, fill: out.graph.value(fill, x.dtype).where(mask, x))
_lowers(aten.copy)(lambda out, x, source, *_, **__: source.to(x.dtype).broadcast(x.shape))
_lowers(aten.clone, aten._to_copy, aten.lift_fresh_copy, prims.convert_element_type)(
    lambda out, x, *_, **__: x
)

_POWERS: dict[float, Callable[[Expression], Expression]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.map(Function.sqrt),
    -0.5: lambda x: 1 / x.map(Function.sqrt),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@_lowers(aten.pow)
def _power(out: Result, base: Any, exponent: Any) -> Expression:
    x: Expression = _promoted(out, base, out.dtype)
    if exponent in _POWERS and (out.dtype.is_floating_point or exponent > 0):
        return _POWERS[exponent](x)
    return x.map(Function.pow, _promoted(out, exponent, out.dtype))


def _compare(formula: Callable[..., Expression], out: Result, *operands: Any) -> Expression:
    stand_ins = [
        torch.empty([1] if x.shape else [], dtype=x.dtype, device="meta")
        if isinstance(x, Expression)
        else x
        for x in operands
    ]
    common = torch.result_type(*stand_ins)
    return formula(*(out.graph.value(each, common).widened() for each in operands))


for _name in ("lt", "le", "gt", "ge"):
    _lowers(getattr(aten, _name))(partial(_compare, getattr(operator, _name)))
_lowers(aten.eq)(partial(_compare, Expression.equals))
_lowers(aten.ne)(partial(_compare, lambda a, b: ~a.equals(b)))

# Constants


def _full(out: Result, shape: Sequence[int], value: Any, **_: Any) -> Expression:
    return out.graph.value(value, out.dtype).broadcast(shape)


def _empty(out: Result, shape: Sequence[int], *_: Any, **__: Any) -> Expression:
    element = out.graph.dtype(out.graph.value(0, out.dtype).node)
    return Expression(out.graph, out.graph.undefined(element, shape), out.dtype)


_FILLS: dict[str, Callable[..., Expression]] = {
    "full": _full,
    "zeros": partial(_full, value=0),
    "ones": partial(_full, value=1),
    "empty": _empty,
}
for _name, _lowering in _FILLS.items():
    _free(getattr(aten, _name))(_lowering)
    _free(getattr(aten, f"new_{_name}"))(lambda out, x, *rest, f=_lowering, **_: f(out, *rest))
    _free(getattr(aten, f"{_name}_like"))(
        lambda out, x, *rest, f=_lowering, **_: f(out, x.shape, *rest)
    )
_free(aten.empty_strided, aten.empty_permuted)(_empty)
_free(aten.scalar_tensor)(lambda out, value, **_: _full(out, [], value))
_free(aten.fill)(lambda out, x, value: _full(out, x.shape, value))
_free(aten.zero)(lambda out, x: _full(out, x.shape, 0))


@_free(aten.arange)
def _arange(out: Result, *bounds: Any, **_: Any) -> Expression:
    require(all(isinstance(each, int) for each in bounds), "whole bounds")
    places = range(*bounds)
    counted = _scaled(out.graph.count(len(places)), places.step)
    return counted + places.start if places.start else counted


# Views

_free(aten.alias, aten.detach)(lambda out, x: x)
_free(aten.permute)(lambda out, x, axes: x.then(TensorGraph.permute, [x.axis(a) for a in axes]))
_free(operator.getitem)(lambda out, parts, index: parts[index])


@_free(aten.view.default, aten._unsafe_view)
def _view(out: Result, x: Expression, shape: Sequence[int]) -> Expression:
    rest = math.prod(x.shape) // max(-math.prod(shape), 1)
    return x.reshape([rest if size == -1 else size for size in shape])


@_free(aten.expand)
def _expand(out: Result, x: Expression, shape: Sequence[int], **_: Any) -> Expression:
    return x.broadcast([x.shape[i - len(shape)] if n == -1 else n for i, n in enumerate(shape)])


@_free(aten.transpose, aten.t)
def _transpose(out: Result, x: Expression, a: int = 0, b: int = -1) -> Expression:
    axes = list(range(len(x.shape)))
    if axes:
        axes[a], axes[b] = axes[b], axes[a]
    return x.then(TensorGraph.permute, axes)


@_free(aten.unsqueeze)
def _unsqueeze(out: Result, x: Expression, axis: int) -> Expression:
    shape = x.shape
    shape.insert(axis % (len(shape) + 1), 1)
    return x.reshape(shape)


@_free(aten.squeeze)
def _squeeze(out: Result, x: Expression, axes: Any = None) -> Expression:
    return x if axes == [] else x.without([a for a in _axes(x, axes) if x.shape[a] == 1])


@_free(aten.slice.Tensor)
def _slice(
    out: Result, x: Expression, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Expression:
    places = range(x.shape[dim])[start:end:step]
    return x.slice(dim, places.start, len(places), step)


@_free(aten.select.int)
def _select(out: Result, x: Expression, axis: int, index: int) -> Expression:
    return x.slice(axis, index + x.shape[axis] * (index < 0), 1).without([x.axis(axis)])


@_free(aten.unbind)
def _unbind(out: Result, x: Expression, dim: int = 0) -> list[Expression]:
    return [_select(out, x, dim, index) for index in range(x.shape[dim])]


@_free(aten.split.Tensor, aten.split_with_sizes)
def _split(out: Result, x: Expression, sizes: Any, dim: int = 0) -> list[Expression]:
    if isinstance(sizes, int):
        require(x.shape[dim], "something to split")
        sizes = [min(sizes, x.shape[dim] - first) for first in range(0, x.shape[dim], sizes)]
    return [x.slice(dim, sum(sizes[:part]), size) for part, size in enumerate(sizes)]


# Copies in another arrangement


@_lowers(aten.slice_scatter)
def _slice_scatter(
    out: Result,
    x: Expression,
    patch: Expression,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Expression:
    require(step == 1, "a step of 1")
    first = range(x.shape[dim])[start:end].start
    return x.then(TensorGraph.overlay, patch.to(x.dtype).node, x.axis(dim), first)


@_lowers(aten.select_scatter)
def _select_scatter(
    out: Result, x: Expression, patch: Expression, axis: int, index: int
) -> Expression:
    return _slice_scatter(out, x, _unsqueeze(out, patch, axis), axis, index, index + 1 or None)


@_lowers(aten.cat)
def _concatenate(out: Result, parts: Sequence[Expression], dim: int = 0) -> Expression:
    parts = [part for part in parts if part.shape != [0]] or parts  # PyTorch skips those.
    require(len(parts) <= 8, "few parts, since each element chooses among them all")
    nodes = [part.to(out.dtype).node for part in parts]
    return Expression(out.graph, out.graph.concatenate(nodes, parts[0].axis(dim)), out.dtype)


@_lowers(aten.stack)
def _stack(out: Result, parts: Sequence[Expression], dim: int = 0) -> Expression:
    return _concatenate(out, [_unsqueeze(out, part, dim) for part in parts], dim)


def _paddings(x: Expression, amounts: Sequence[int]) -> list[tuple[int, int, int]]:
    return [(x.axis(-1 - i // 2), amounts[i], amounts[i + 1]) for i in range(0, len(amounts), 2)]


@_lowers(aten.constant_pad_nd)
def _pad(out: Result, x: Expression, amounts: Sequence[int], value: Any = 0) -> Expression:
    for padding in _paddings(x, amounts):
        x = x.then(TensorGraph.pad, *padding, out.graph.value(value, x.dtype).node)
    return x


def _pad_from_inside(reflects: bool, out: Result, x: Expression, amounts: Any) -> Expression:
    for axis, before, after in _paddings(x, amounts):
        last = x.shape[axis] - 1
        left = x.slice(axis, before * reflects, before, -reflects)
        right = x.slice(axis, last - reflects, after, -reflects)
        x = _concatenate(out, [left, x, right], axis)
    return x


for _rank in "123":
    _lowers(getattr(aten, f"reflection_pad{_rank}d"))(partial(_pad_from_inside, True))
    _lowers(getattr(aten, f"replication_pad{_rank}d"))(partial(_pad_from_inside, False))


@_lowers(aten.roll)
def _roll(out: Result, x: Expression, shifts: Any, dims: Sequence[int] = ()) -> Expression:
    rolled = x if dims else _view(out, x, [-1])
    for shift, axis in zip(shifts, dims or [0], strict=True):
        rolled = rolled.then(TensorGraph.roll, rolled.axis(axis), shift)
    return rolled.reshape(x.shape)


@_lowers(aten.flip)
def _flip(out: Result, x: Expression, axes: Sequence[int]) -> Expression:
    for axis in axes if x.shape else ():
        x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


# Reductions


def _axes(x: Expression, axes: Any) -> list[int]:
    """As most operators read them: none stands for all."""
    axes = [axes] if isinstance(axes, int) else axes
    return [x.axis(axis) for axis in axes] if axes and x.shape else list(range(len(x.shape)))


def _reduce(
    function: Function,
    out: Result,
    x: Expression,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Expression:
    reduced = x.to(out.dtype).widened().reduce(function, _axes(x, dim))
    return reduced if keepdim else reduced.without(_axes(x, dim))


_lowers(aten.sum)(partial(_reduce, Function.add))
_lowers(aten.prod)(partial(_reduce, Function.multiply))
_lowers(aten.amax, aten.max.default)(partial(_reduce, Function.max))
_lowers(aten.amin, aten.min.default)(partial(_reduce, Function.min))
_lowers(aten.any.default, aten.any.dim)(partial(_reduce, Function.bit_or))
_lowers(aten.all.default, aten.all.dim)(partial(_reduce, Function.bit_and))


@_lowers(aten.mean)
def _mean(out: Result, x: Expression, dim: Any = None, *rest: Any, **options: Any) -> Expression:
    wide = Result(out.graph, computed_as(out.dtype))
    total = _reduce(Function.add, wide, x, dim, *rest, **options)
    return total / math.prod(x.shape[axis] for axis in _axes(x, dim))


def _shifted_exponentials(x: Expression, axis: int) -> tuple[Expression, Expression, Expression]:
    x = x.widened()
    shifted = x - x.reduce(Function.max, _axes(x, axis))
    powers = shifted.map(Function.exp)
    return shifted, powers, powers.reduce(Function.add, _axes(x, axis))


@_lowers(aten._softmax)
def _softmax(out: Result, x: Expression, axis: int, half_to_float: bool) -> Expression:
    _, powers, total = _shifted_exponentials(x, axis)
    return powers * (1 / total)


@_lowers(aten._log_softmax)
def _log_softmax(out: Result, x: Expression, axis: int, half_to_float: bool) -> Expression:
    shifted, _, total = _shifted_exponentials(x, axis)
    return shifted - total.map(Function.log)


# Gathers and scatters


def _with_axes_after(index: Expression, count: int) -> Expression:
    return index.reshape(index.shape + [1] * count)


def _from_the_end(index: Expression, size: int) -> Expression:
    return (index + size).where(index < 0, index)


def _take(x: Expression, first: int, indices: Sequence[Expression]) -> Expression:
    """x[:, ..., *indices], for indices of consecutive axes."""
    before, after = x.shape[:first], x.shape[first + len(indices) :]
    between = max(len(index.shape) for index in indices) + len(after)
    coordinates = [
        *(x.graph.count(size, first - 1 - axis + between) for axis, size in enumerate(before)),
        *(_with_axes_after(index, len(after)) for index in indices),
        *(x.graph.count(size, len(after) - 1 - axis) for axis, size in enumerate(after)),
    ]
    return x.then(TensorGraph.gather, [each.node for each in coordinates])


def _consecutive(x: Expression, indices: Sequence[Any]) -> tuple[int, list[Expression]]:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    require(axes and axes[-1] - axes[0] == len(axes) - 1, "indices of consecutive axes")
    require(all(indices[axis].dtype != torch.bool for axis in axes), "indices, and not masks")
    return axes[0], [_from_the_end(indices[axis], x.shape[axis]) for axis in axes]


_lowers(aten.index.Tensor)(lambda out, x, indices: _take(x, *_consecutive(x, indices)))
_lowers(aten.index_select)(lambda out, x, axis, i: _take(x, x.axis(axis), [_view(out, i, [-1])]))
_lowers(aten.embedding)(lambda out, table, ids, *_, **__: _take(table, 0, [ids]))


@_lowers(aten.gather)
def _gather(out: Result, x: Expression, axis: int, index: Expression, **_: Any) -> Expression:
    rank = len(index.shape)
    coordinates = [out.graph.count(size, rank - 1 - i).node for i, size in enumerate(index.shape)]
    require(rank == len(x.shape), "an index with the tensor's axes")
    coordinates[x.axis(axis)] = index.node
    return x.then(TensorGraph.gather, coordinates)


@_lowers(aten.index_add)
def _index_add(
    out: Result, x: Expression, axis: int, index: Expression, source: Expression, alpha: Any = 1
) -> Expression:
    terms = _scaled(source.widened(), alpha)
    sums = terms.then(TensorGraph.scatter_add, x.axis(axis), index.node, x.shape[axis])
    return sums + x


@_lowers(aten.segment_reduce)
def _segment_reduce(
    out: Result, x: Expression, reduce: str, *, offsets: Expression, axis: int = 0, unsafe: Any = 0
) -> Expression:
    require(reduce == "sum", "a sum")
    return x.then(TensorGraph.segment_sum, x.axis(axis), offsets.node)


@_lowers(aten.index_put, aten._unsafe_index_put)
def _index_put(
    out: Result, x: Expression, indices: Any, values: Expression, accumulate: bool = False
) -> Expression:
    axis, (index, *others) = _consecutive(x, indices)
    require(accumulate and not others, "one index, and accumulation")
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    values = values.broadcast(before + index.shape + after)
    index = _view(out, index, [-1])
    return _index_add(out, x, axis, index, values.reshape(before + index.shape + after))


@_lowers(aten.scatter_add)
def _scatter_add(
    out: Result, x: Expression, axis: int, index: Expression, source: Expression
) -> Expression:
    others = [other for other in range(len(index.shape)) if other != x.axis(axis)]
    is_one_index = all(other in index.repeats or index.shape[other] == 1 for other in others)
    is_whole = index.shape == source.shape and all(index.shape[i] == x.shape[i] for i in others)
    require(is_one_index and is_whole, "one index for whole slices")
    for other in others:
        index = index.slice(other, 0, 1)
    return _index_add(out, x, axis, index.without(others), source)

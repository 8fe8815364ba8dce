"""The kernels as PyTorch operators, for autograd and for everything that traces.

A matrix is a handle and a flag that says whether it is transposed. Sizes are arguments because a
traced handle does not know its matrix.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tare._native import Reduce, SparseMatrix
from tare.sparse import calls
from tare.torch.handles import held_by
from tare.torch.kernels import run

_NAMES = {torch.float32: "F32", torch.float64: "F64", torch.bfloat16: "BF16", torch.int64: "I64"}


def sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Torch:
    def packed(self, array: Tensor) -> Tensor:
        if array.ndim == 2 and array.stride(1) == 1 and array.stride(0) >= array.shape[1]:
            return array.resolve_neg()
        return array.resolve_neg().contiguous()

    def rows(self, array: Tensor) -> calls.Rows:
        count, width = array.shape if array.ndim == 2 else (array.numel(), 1)
        stride = width if array.is_contiguous() else array.stride(0)
        return array.data_ptr(), _NAMES[array.dtype], count, width, stride

    def empty(self, like: Tensor, *shape: int, of_sums: bool = False) -> Tensor:
        return like.new_empty(shape, dtype=sum_type(like.dtype) if of_sums else like.dtype)

    def run(self, like: Tensor, method: Callable[..., None], *arguments: Any) -> None:
        run(like.get_device(), method, *arguments)


library = Torch()


def native(handle: Tensor, transposed: bool) -> SparseMatrix:
    a: SparseMatrix = held_by(handle)
    return a.transposed() if transposed else a


@torch.library.custom_op("tare::spmm", mutates_args=())
def spmm(
    x: Tensor,
    values: Tensor | None,
    sizes: Tensor | None,
    handle: Tensor,
    transposed: bool,
    rows: int,
) -> Tensor:
    """The sum or, given the sizes of the rows as [rows, 1] and at least 1, the mean."""
    reduce = Reduce.sum if sizes is None else Reduce.mean
    return calls.multiply(library, native(handle, transposed), x, values, reduce)  # type: ignore[no-any-return]


@spmm.register_fake
def _(x: Tensor, values: Any, sizes: Any, handle: Tensor, transposed: bool, rows: int) -> Tensor:
    return x.new_empty((rows, x.shape[1]))


def _save_spmm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, values, sizes, handle, ctx.transposed, _ = inputs
    ctx.columns = x.shape[0]
    ctx.save_for_backward(
        x if values is not None and values.requires_grad else None, values, sizes, handle
    )


def _spmm_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, values, sizes, handle = ctx.saved_tensors
    of_x = of_values = None
    if sizes is not None:
        gradient = (gradient / sizes).to(gradient.dtype)
    if ctx.needs_input_grad[0]:
        of_x = spmm(gradient, values, None, handle, not ctx.transposed, ctx.columns)
    if x is not None:
        of_values = sddmm(gradient, x, handle, ctx.transposed, values.shape[0]).to(values.dtype)
    return of_x, of_values, None, None, None, None


spmm.register_autograd(_spmm_gradients, setup_context=_save_spmm)


@torch.library.custom_op("tare::sddmm", mutates_args=())
def sddmm(x: Tensor, y: Tensor, handle: Tensor, transposed: bool, entries: int) -> Tensor:
    return calls.sample_product(library, native(handle, transposed), x, y)  # type: ignore[no-any-return]


@sddmm.register_fake
def _(x: Tensor, y: Tensor, handle: Tensor, transposed: bool, entries: int) -> Tensor:
    return x.new_empty(entries)


def _save_sddmm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.transposed = inputs[3]
    ctx.save_for_backward(*inputs[:3])


def _sddmm_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, y, handle = ctx.saved_tensors
    values = gradient.to(sum_type(x.dtype))
    of_x = of_y = None
    if ctx.needs_input_grad[0]:
        of_x = spmm(y, values, None, handle, ctx.transposed, x.shape[0])
    if ctx.needs_input_grad[1]:
        of_y = spmm(x, values, None, handle, not ctx.transposed, y.shape[0])
    return of_x, of_y, None, None, None


sddmm.register_autograd(_sddmm_gradients, setup_context=_save_sddmm)


@torch.library.custom_op("tare::spmm_max", mutates_args=())
def spmm_max(
    x: Tensor,
    values: Tensor | None,
    ends: Tensor | None,
    handle: Tensor,
    transposed: bool,
    rows: int,
) -> Tensor:
    """The gradient of the values needs `ends`, the entries' rows and columns."""
    return calls.multiply(library, native(handle, transposed), x, values, Reduce.max)  # type: ignore[no-any-return]


@spmm_max.register_fake
def _(x: Tensor, values: Any, ends: Any, handle: Tensor, transposed: bool, rows: int) -> Tensor:
    return x.new_empty((rows, x.shape[1]))


@torch.library.custom_op("tare::spmm_max_backward", mutates_args=())
def spmm_max_backward(
    x: Tensor, values: Tensor | None, out: Tensor, of_out: Tensor, handle: Tensor, transposed: bool
) -> tuple[Tensor, Tensor]:
    return calls.max_backward(library, native(handle, transposed), x, values, out, of_out)


@spmm_max_backward.register_fake
def _(x: Tensor, values: Any, out: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(out.shape)


def _save_max(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.transposed = inputs[4]
    ctx.save_for_backward(*inputs[:4], output)


def _max_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, values, ends, handle, out = ctx.saved_tensors
    if x.dtype == torch.bfloat16:  # A rounded maximum would equal no entry's product.
        x, gradient = x.float(), gradient.float()
        out = spmm_max(x, values, None, handle, ctx.transposed, out.shape[0])
    of_x, shares = spmm_max_backward(x, values, out, gradient, handle, ctx.transposed)
    of_values = None
    if ends is not None:
        gathered = x[ends[1]]
        wins = values[:, None] * gathered == out[ends[0]]
        of_values = torch.where(wins, gathered * shares[ends[0]], 0).sum(1)
    return of_x, of_values, None, None, None, None


spmm_max.register_autograd(_max_gradients, setup_context=_save_max)


@torch.library.custom_op("tare::sparse_attention", mutates_args=())
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    handle: Tensor,
    transposed: bool,
    heads: int,
    is_additive: bool,
    factor: float,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    scoring = calls.Scoring(heads, is_additive, factor, dropout)
    return calls.attend(library, native(handle, transposed), [q, k, v, bias], seed, scoring)


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    rows, heads = q.shape[0], others[4]
    return v.new_empty((rows, v.shape[1])), v.new_empty((rows, 2 * heads), dtype=sum_type(v.dtype))


@torch.library.custom_op("tare::sparse_attention_backward", mutates_args=())
def attention_backward(
    of_out: Tensor,
    saved: list[Tensor | None],
    handle: Tensor,
    transposed: bool,
    heads: int,
    is_additive: bool,
    factor: float,
    dropout: float,
) -> list[Tensor]:
    """`saved` is q, k, v, the bias, the two results and the seed."""
    a, scoring = native(handle, transposed), calls.Scoring(heads, is_additive, factor, dropout)
    return calls.attend_backward(library, a, saved[:6], saved[6], scoring, of_out)


@attention_backward.register_fake
def _(of_out: Tensor, saved: list[Tensor | None], *others: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in saved[:4] if each is not None]


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.constants = inputs[6:]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:4], *output, *inputs[4:6])


def _attention_gradients(ctx: Any, gradient: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    *saved, handle = ctx.saved_tensors
    found = [] if gradient is None else attention_backward(gradient, saved, handle, *ctx.constants)
    return *found, *[None] * (11 - len(found))


attention.register_autograd(_attention_gradients, setup_context=_save_attention)

"""The kernels as PyTorch operators, for autograd and for everything that traces.

Sizes are arguments because a traced handle does not know its matrix.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tare.errors import TareError
from tare.torch import kernels


class Packed(Protocol):
    """What the operators need of a packed weight."""

    handle: Tensor
    matrix_shape: tuple[int, int]


@torch.library.custom_op("tare::unpack", mutates_args=())
def unpack(handle: Tensor, rows: int, columns: int) -> Tensor:
    return kernels.unpack(handle)


@unpack.register_fake
def _(handle: Tensor, rows: int, columns: int) -> Tensor:
    return handle.new_empty((rows, columns), dtype=torch.bfloat16)


@torch.library.custom_op("tare::embedding", mutates_args=())
def embedding(ids: Tensor, handle: Tensor, columns: int) -> Tensor:
    return kernels.embedding(ids, handle)


@embedding.register_fake
def _(ids: Tensor, handle: Tensor, columns: int) -> Tensor:
    return handle.new_empty((*ids.shape, columns), dtype=torch.bfloat16)


@torch.library.custom_op("tare::product", mutates_args=())
def product(x: Tensor, handle: Tensor, bias: Tensor | None, width: int, direct: bool) -> Tensor:
    """x @ W.T + bias, or if `direct` x @ W + bias. Each is the other's backward pass, so that no
    compiler saves a dense W from one pass for the other."""
    rows, columns = kernels.shape_of(handle)
    if not kernels.fits_product(x, handle, bias, *((columns, rows) if direct else (rows, columns))):
        raise TareError(
            f"a packed {rows} x {columns} weight on {handle.device} cannot take "
            f"{x.dtype} {list(x.shape)} on {x.device}, or not with this bias"
        )
    return kernels.product(x, handle, bias, direct)


@product.register_fake
def _(x: Tensor, handle: Tensor, bias: Tensor | None, width: int, direct: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, handle, bias, _, ctx.was_direct = inputs
    ctx.width, ctx.has_bias = x.shape[-1], bias is not None
    ctx.save_for_backward(handle)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = product(gradient, ctx.saved_tensors[0], None, ctx.width, not ctx.was_direct)
    if ctx.has_bias and ctx.needs_input_grad[2]:
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
    return of_x, None, of_bias, None, None


product.register_autograd(_gradients, setup_context=_save)


def is_transformed() -> bool:
    """Under vmap, torch.func or forward-mode autograd, which need PyTorch's own operators."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def multiply(
    x: Tensor, weight: Packed, bias: Tensor | None, dtype: torch.dtype, direct: bool
) -> Tensor | None:
    """product() with the weight's whole matrix, or None if the kernels cannot take these arguments.
    `x` may be BF16, or of `dtype`."""
    handle = weight.handle
    outputs, inputs = reversed(weight.matrix_shape) if direct else weight.matrix_shape
    if x.dtype not in (torch.bfloat16, dtype) or is_transformed():
        return None
    if not kernels.fits_product(x, handle, bias, outputs, inputs):
        return None
    # The dispatcher costs as much as a small product, so calls that nothing watches go round it.
    if (
        type(x) is type(handle) is Tensor
        and (bias is None or type(bias) is Tensor or type(bias) is torch.nn.Parameter)
        and not (
            (x.requires_grad or (bias is not None and bias.requires_grad))
            and torch.is_grad_enabled()
        )
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._is_tracing()
    ):
        return kernels.product(x, handle, bias, direct)
    return product(x, handle, bias, outputs, direct)  # type: ignore[no-any-return]

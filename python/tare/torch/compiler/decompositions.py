"""Composite operators, in terms of those that have lowerings."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from tare.torch.compiler.expression import computed_as

aten = torch.ops.aten

# PyTorch has written these down itself.
_COMPOSITES = """
    _fused_rms_norm _fused_rms_norm_backward _log_softmax_backward_data _softmax_backward_data
    _native_batch_norm_legit_no_training binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits elu elu_backward embedding_dense_backward gelu gelu_backward
    glu hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward
    huber_loss huber_loss_backward isinf leaky_relu leaky_relu_backward linalg_vector_norm
    log_sigmoid_backward log_sigmoid_forward logsumexp mish mish_backward mse_loss mse_loss_backward
    nan_to_num native_dropout_backward native_group_norm native_group_norm_backward
    native_layer_norm native_layer_norm_backward nll_loss_forward select_backward sigmoid_backward
    silu silu_backward slice_backward smooth_l1_loss smooth_l1_loss_backward softplus
    softplus_backward tanh_backward threshold threshold_backward tril triu xlogy
"""
_FOR_EACH = """
    abs add addcdiv addcmul clamp_max clamp_min div lerp mul neg pow reciprocal rsqrt sign sqrt sub
"""


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    if not x.is_floating_point() or x.ndim == 0:
        return NotImplemented
    axes = list(dim or range(x.ndim))
    wide = x.to(computed_as(x.dtype))
    mean = wide.mean(axes, keepdim=True)
    centred = wide - mean
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    variance: Any = (centred * centred).sum(axes, keepdim=keepdim) / torch.sym_max(count, 0)
    return variance.to(x.dtype), (mean if keepdim else mean.squeeze(axes)).to(x.dtype)


def _var(*arguments: Any, **options: Any) -> Any:
    both = _var_mean(*arguments, **options)
    return both if both is NotImplemented else both[0]


def _std(*arguments: Any, **options: Any) -> Any:
    variance = _var(*arguments, **options)
    return variance if variance is NotImplemented else variance.sqrt()


def _nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Any:
    """By comparing each class with the target, where PyTorch scatters into a matrix of zeros."""
    if x.ndim != 2:
        return NotImplemented
    is_mean = reduction == 1
    each = -(gradient / total_weight if is_mean else gradient).expand(target.shape)[:, None]
    classes = torch.arange(x.shape[1], device=x.device)
    is_target = (classes == target[:, None]) & (target != ignored)[:, None]
    return torch.where(is_target, each if weight is None else each * weight, 0)


def _for_each(operator: Any, *arguments: Any, **options: Any) -> Any:
    count = len(next(each for each in arguments if isinstance(each, list | tuple)))
    columns = [each if isinstance(each, list | tuple) else [each] * count for each in arguments]
    if operator in (aten.addcmul, aten.addcdiv) and len(arguments) == 4:
        if isinstance(arguments[3], Tensor):
            return NotImplemented
        return [operator(*row[:3], value=row[3]) for row in zip(*columns, strict=True)]
    return [operator(*row, **options) for row in zip(*columns, strict=True)]


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = dict(
        get_decompositions(
            [getattr(aten, name) for name in _COMPOSITES.split() if hasattr(aten, name)]
        )
    )
    table[aten.var_mean.correction] = _var_mean
    table[aten.var.correction] = _var
    table[aten.std.correction] = _std
    table[aten.nll_loss_backward.default] = _nll_loss_backward
    for name in _FOR_EACH.split():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in (getattr(packet, each) for each in packet.overloads()):
            if not overload._schema.is_mutable:
                table[overload] = functools.partial(_for_each, getattr(aten, name))
    return table

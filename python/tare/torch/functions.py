"""What stands in for PyTorch's functions on a packed tensor, above autograd.

Arguments that a kernel cannot take go to PyTorch's own function, for its result or its error.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from tare.errors import TareError
from tare.torch import ops
from tare.torch.tensor import FUNCTIONS, PackedTensor, become

F = TypeVar("F", bound=Callable[..., Any])

CANNOT_TRAIN = (
    "a packed weight cannot be trained: freeze it with requires_grad_(False), "
    "or name its module in compress(skip=...)"
)


def _replaces(*functions: Any) -> Callable[[F], F]:
    def register(replacement: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, replacement))
        return replacement

    return register


def _as_autocast_does(tensor: Any) -> Any:
    casts = tensor is not None and tensor.dtype in (torch.float32, torch.float16)
    return tensor.bfloat16() if casts else tensor


@_replaces(functional.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, PackedTensor) and weight.is_matrix:
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(weight.device.type):
            if torch.get_autocast_dtype(weight.device.type) != torch.bfloat16:
                return functional.linear(input, weight.detach(), bias)
            input, bias = _as_autocast_does(input), _as_autocast_does(bias)
        if (out := ops.linear(input, weight.handle, bias, weight.matrix_shape)) is not None:
            return out
    return functional.linear(input, weight, bias)


@_replaces(functional.embedding)
def _embedding(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    # The other options concern only the weight's gradient.
    if (
        isinstance(weight, PackedTensor)
        and weight.is_matrix
        and options.get("max_norm") is None
        and input.dtype in (torch.int32, torch.int64)
        and input.device == weight.device
        and not input.is_nested
        and not ops.is_transformed()
    ):
        return ops.embedding(input, weight.handle, weight.matrix_shape[1])  # type: ignore[no-any-return]
    return functional.embedding(input, weight, **options)


@_replaces(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _require_grad(tensor: PackedTensor, requires_grad: bool = True) -> Tensor:
    # PyTorch sets the flag on its copies, too: before they are parameters, or while they are fake.
    if requires_grad and isinstance(tensor, nn.Parameter) and type(tensor.handle) is Tensor:
        raise TareError(CANNOT_TRAIN)
    return tensor.requires_grad_(requires_grad)


@_replaces(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(tensor: PackedTensor, value: Tensor) -> None:
    if (value.shape, value.dtype, value.device) == (tensor.shape, tensor.dtype, tensor.device):
        tensor.detach().copy_(value.detach())
    else:
        become(tensor, value)


@_replaces(Tensor.data_ptr)
def _data_ptr(tensor: PackedTensor) -> int:
    """Libraries tell tied weights by it. It is no valid address, so no kernel reads wrong data."""
    if type(tensor.handle) is not Tensor:
        return tensor.data_ptr()
    return 1 << 55 | tensor.handle.data_ptr()


@_replaces(Tensor.share_memory_)
def _share_memory(tensor: PackedTensor) -> Tensor:
    """A forked process reads the parent's pages as it is, and any other gets a pickle."""
    return tensor


@_replaces(Tensor.is_shared)
def _is_shared(tensor: PackedTensor) -> bool:
    return tensor.is_cuda


def _on_a_copy(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: method(tensor.unpack(), *args, **kwargs)


for _method in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__):
    FUNCTIONS[_method] = _on_a_copy(_method)


@_replaces(Tensor.__repr__)
def _repr(tensor: PackedTensor, **_: Any) -> str:
    return (
        f"PackedTensor(shape={tuple(tensor.shape)}, dtype={tensor.dtype}, device='{tensor.device}')"
    )

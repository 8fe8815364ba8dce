"""What stands in for PyTorch's functions on a packed tensor, above autograd.

Arguments that a kernel cannot take go to PyTorch's own function, for its result or its error.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from tare.errors import TareError
from tare.torch import ops
from tare.torch.tensor import FUNCTIONS, PackedTensor, become, can_pack, pack, warn_of_unpacking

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


def _as_autocast_does(tensor: Any, dtype: torch.dtype) -> Any:
    casts = tensor is not None and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return tensor.to(dtype) if casts else tensor


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, direct: bool) -> Tensor | None:
    if not isinstance(weight, PackedTensor) or not weight.is_matrix:
        return None
    dtype = weight.compute_dtype
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(weight.device.type):
        dtype = torch.get_autocast_dtype(weight.device.type)
        x, bias = _as_autocast_does(x, dtype), _as_autocast_does(bias, dtype)
    return ops.multiply(x, weight, bias, dtype, direct)


@_replaces(functional.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = _multiply(input, weight, bias, direct=False)
    return functional.linear(input, weight, bias) if out is None else out


@_replaces(torch.addmm)
def _addmm(*operands: Any, **options: Any) -> Tensor:
    """As transformers' Conv1D calls it."""
    out = None
    if len(operands) == 3 and not options and operands[1].ndim == 2:
        bias, x, weight = operands
        out = _multiply(x, weight, bias, direct=True)
    return torch.addmm(*operands, **options) if out is None else out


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
        rows = ops.embedding(input, weight.handle, weight.matrix_shape[1])
        return cast(Tensor, rows.to(weight.compute_dtype))
    return functional.embedding(input, weight, **options)


@_replaces(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _require_grad(tensor: PackedTensor, requires_grad: bool = True) -> Tensor:
    # PyTorch sets the flag on its copies, too: before they are parameters, or while they are fake.
    if requires_grad and isinstance(tensor, nn.Parameter) and type(tensor.handle) is Tensor:
        if not hasattr(tensor, "_tare_is_copy"):
            raise TareError(CANNOT_TRAIN)
        # A copy is made to be trained beside its frozen original, as by PEFT's modules_to_save.
        with torch.inference_mode(False):
            become(tensor, tensor.unpack().to(tensor.compute_dtype))
    return tensor.requires_grad_(requires_grad)


@_replaces(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(tensor: PackedTensor, value: Tensor) -> None:
    """A weight stays packed if BF16 holds its new values exactly, as after `data = data.float()`,
    and then computes in their type."""
    if (value.shape, value.dtype, value.device) == (tensor.shape, tensor.dtype, tensor.device):
        tensor.detach().copy_(value.detach())
        tensor.compute_dtype = getattr(value, "compute_dtype", tensor.compute_dtype)
    elif (narrowed := _narrowed(tensor, value)) is not None:
        become(tensor, pack(narrowed, value.device, value.dtype, tensor.is_held_transposed))
    else:
        warn_of_unpacking(value)
        become(tensor, value)


def _narrowed(tensor: PackedTensor, value: Tensor) -> Tensor | None:
    """The value in BF16, if that loses nothing. A weight that grows while it is trainable stays
    dense, since its new rows are there to be trained."""
    if type(value) not in (Tensor, nn.Parameter) or not value.is_floating_point():
        return None
    if tensor.requires_grad and value.shape != tensor.shape:
        return None
    narrowed = value.detach().bfloat16()
    if value.itemsize == 1 or not can_pack(narrowed, value.device):
        return None
    return narrowed if ((narrowed.to(value.dtype) == value) | value.isnan()).all() else None


@_replaces(Tensor.data_ptr)
def _data_ptr(tensor: PackedTensor) -> int:
    """Libraries find tied weights by this. It is an invalid address, so no kernel can read it."""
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

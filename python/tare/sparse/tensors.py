"""A matrix's work on PyTorch's tensors: its copy on each device, and the kernels' types."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from tare._native import Reduce
from tare.errors import TareError
from tare.sparse import calls, ops
from tare.torch.handles import new_handle
from tare.torch.kernels import run


class Sparse(Protocol):
    """What this module needs of a Matrix."""

    shape: tuple[int, int]
    _shared: SimpleNamespace
    _is_transposed: bool


def _derive(shared: SimpleNamespace, name: str, make: Callable[..., Any], *arguments: Any) -> None:
    if not hasattr(shared, name):
        with torch.inference_mode(False):
            setattr(shared, name, make(shared, *arguments))


# This is what torch.compiler.assume_constant_result does, without importing the compiler. It has
# the compiler call the function while it traces, and then it finds the attribute.
_derive._dynamo_marked_constant = True  # type: ignore[attr-defined]


def derived(a: Sparse, make: Callable[..., Any], *arguments: Any) -> Any:
    """make(what the matrix shares with its transpose, *arguments), which is called only once."""
    name = f"{make.__name__}{arguments}".replace(".", "_")
    _derive(a._shared, name, make, *arguments)
    return getattr(a._shared, name)


def _handle(shared: SimpleNamespace, device: str) -> Tensor:
    native, place = shared.sides[0], torch.device(device)
    if place.type == "cuda":
        native = run(
            place.index,
            native.on_gpu,
            lambda size: torch.empty(size, dtype=torch.uint8, device=place),
        )
    elif place.type != "cpu":
        raise TareError(f"the features are on {device}; expected the CPU or a CUDA GPU")
    return new_handle(native, place)


def _sizes(shared: SimpleNamespace, transposed: bool, device: str) -> Tensor:
    return torch.from_numpy(shared.sides[transposed].row_sizes()).to(device).clamp(min=1)[:, None]


def _ends(shared: SimpleNamespace, transposed: bool, device: str) -> Tensor:
    return torch.from_numpy(np.stack(shared.sides[transposed].list_entries()[:2])).to(device).long()


def _values(shared: SimpleNamespace, device: str) -> Tensor:
    return torch.from_numpy(shared.sides[0].list_entries()[2].astype(shared.dtype)).to(device)


def ends_of(a: Sparse, like: Tensor) -> Tensor:
    """The rows and the columns of the entries."""
    return derived(a, _ends, a._is_transposed, str(like.device))  # type: ignore[no-any-return]


def given_values(a: Sparse) -> Tensor | None:
    """The present values, if the matrix was made from a tensor that has a gradient."""
    learned: Tensor | None = a._shared.learned
    if learned is None or learned.layout == torch.strided:
        return learned
    return (learned.coalesce() if learned.is_sparse else learned).values()


def values_of(a: Sparse, like: Tensor) -> Tensor | None:
    """None if all are 1."""
    values = given_values(a)
    if values is None and a._shared.has_values:
        values = derived(a, _values, str(like.device))
    return None if values is None else values.to(like.device, ops.sum_type(like.dtype))


def _features(*tensors: Any) -> tuple[torch.dtype, list[Tensor]]:
    """The type of the result, and the tensors in the type in which kernels compute it."""
    dtype = tensors[0].dtype
    for each in tensors:
        if not isinstance(each, Tensor) or each.device != tensors[0].device:
            raise TareError(f"expected all features as tensors on {tensors[0].device}")
        if not each.is_floating_point() or each.layout != torch.strided:
            raise TareError(f"features are {each.layout} {each.dtype}; expected dense floats")
        dtype = torch.promote_types(dtype, each.dtype)
    computed = dtype if dtype in (torch.bfloat16, torch.float64) else torch.float32
    return dtype, [each if each.dtype == computed else each.to(computed) for each in tensors]


def _is_watched(*tensors: Tensor | None) -> bool:
    """The dispatcher costs as much as a small product, so calls that nothing watches skip it."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or any(
            type(each) is not Tensor or (each.requires_grad and torch.is_grad_enabled())
            for each in tensors
            if each is not None
        )
    )


def spmm(a: Sparse, given: Tensor, values: Tensor | None, reduce: str, out: Any) -> Tensor:
    dtype, (x,) = _features(given)
    device = str(x.device)
    values = given_values(a) if values is None else values
    values = None if values is None else values.to(x.device, ops.sum_type(x.dtype))
    matrix = derived(a, _handle, device), a._is_transposed
    is_watched = _is_watched(x, values)
    if out is not None and (
        is_watched
        or not isinstance(out, Tensor)
        or (out.dtype, out.device, out.ndim, out.requires_grad) != (x.dtype, x.device, 2, False)
        or ops.library.packed(out) is not out
        or any(
            each is not None and out.untyped_storage() is each.untyped_storage()
            for each in (x, values)
        )
    ):
        raise TareError(
            f"out must be a matrix of {x.dtype}, with contiguous rows, "
            "apart from x, and takes no gradients"
        )
    if not is_watched:
        product = calls.multiply(ops.library, ops.native(*matrix), x, values, Reduce[reduce], out)
        if out is not None:
            torch.autograd.graph.increment_version(out)
            return out
    elif reduce == "max":
        ends = ends_of(a, x) if values is not None and values.requires_grad else None
        product = ops.spmm_max(x, values, ends, *matrix, a.shape[0])
    else:
        sizes = derived(a, _sizes, a._is_transposed, device) if reduce == "mean" else None
        product = ops.spmm(x, values, sizes, *matrix, a.shape[0])
    return product.to(dtype)  # type: ignore[no-any-return]


def sddmm(a: Sparse, *given: Tensor) -> Tensor:
    dtype, (x, y) = _features(*given)
    handle = derived(a, _handle, str(x.device))
    dots = ops.sddmm(x, y, handle, a._is_transposed, a._shared.nnz)
    values = values_of(a, x)
    return (dots if values is None else dots * values).to(dtype)  # type: ignore[no-any-return]


def attention(a: Sparse, inputs: list[Any], scoring: calls.Scoring) -> Tensor:
    dtype, (q, k, v) = _features(*inputs[:3])
    bias = inputs[3]
    if bias is not None:
        bias = torch.as_tensor(bias).to(q.device, ops.sum_type(q.dtype))
    seed = torch.randint(1 << 62, (1,), device=q.device) if scoring.dropout > 0 else None
    handle = derived(a, _handle, str(q.device))
    out, _ = ops.attention(q, k, v, bias, seed, handle, a._is_transposed, *scoring)
    return out.to(dtype)  # type: ignore[no-any-return]

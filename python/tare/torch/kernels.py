"""Tare's kernels on real tensors, with PyTorch's memory, OpenMP threads and current stream."""

import ctypes
import math
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from tare._native import GuestMatrix
from tare.torch.handles import matrix_of, new_handle

T = TypeVar("T")

# Past so many rows, it is quicker to unpack for PyTorch's matmul. On a CPU that is so only where
# PyTorch has BF16 instructions to use.
FUSED_GPU_ROWS = 96
FUSED_GPU_UNTRANSPOSED_ROWS = 32
FUSED_CPU_ROWS = 256 if torch.cpu._is_avx512_bf16_supported() else 1 << 30
# The most weights that a product unpacks at once.
SLAB_GPU_WEIGHTS = 1 << 27
SLAB_CPU_WEIGHTS = 1 << 23


class _OpenMp:
    """The library that PyTorch has loaded. A pool of Tare's own would spin against its threads."""

    def __init__(self) -> None:
        entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
        self.parallel = ctypes.cast(entry, ctypes.c_void_p).value or 0
        # A child would wait for ever for its parent's threads.
        os.register_at_fork(after_in_child=lambda: setattr(self, "parallel", 0))


_openmp = _OpenMp()


def run(gpu: int, method: Callable[..., T], *arguments: Any) -> T:
    """Calls a method of a matrix with an executor. GPU -1 is the CPU."""
    if gpu < 0:
        return method(*arguments, (torch.get_num_threads(), _openmp.parallel, 0))
    if gpu == torch._C._cuda_getDevice():
        return method(*arguments, (1, 0, torch._C._cuda_getCurrentRawStream(gpu)))
    with torch.cuda.device(gpu):
        return run(gpu, method, *arguments)


def extent_of(tensor: Tensor) -> int:
    """The elements from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def _rows(tensor: Tensor) -> tuple[int, int, int]:
    """The address, row count and stride of a contiguous matrix."""
    return (tensor.data_ptr(), *tensor.shape)  # type: ignore[return-value]


# Each matrix's memory from PyTorch's allocator. Only the matrix keeps it alive.
_memory: weakref.WeakKeyDictionary[GuestMatrix, list[weakref.ref[Tensor]]] = (
    weakref.WeakKeyDictionary()
)


class _Transpose(GuestMatrix):
    """Holds the transpose of its weight W, so that x @ W is the product that kernels do best."""


def is_transposed(handle: Tensor) -> bool:
    return isinstance(matrix_of(handle), _Transpose)


def shape_of(handle: Tensor) -> tuple[int, int]:
    matrix = matrix_of(handle)
    return (matrix.columns, matrix.rows) if is_transposed(handle) else (matrix.rows, matrix.columns)


def pack(weights: Tensor, device: torch.device, transposed: bool = False) -> Tensor:
    """The handle of a BF16 matrix, packed on `device`. `transposed` changes only what is quick."""
    device = torch.empty(0, device=device).device  # With its index.
    weights = weights if weights.is_cpu else weights.to(device)
    weights = (weights.t() if transposed else weights).contiguous()

    lent = []

    def allocate(size: int) -> Tensor:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        lent.append(weakref.ref(memory))
        return memory

    gpu = device.index if device.type == "cuda" else -1
    kind = _Transpose if transposed else GuestMatrix
    matrix = run(gpu, kind, gpu >= 0, _rows(weights), weights.shape[1], allocate)
    _memory[matrix] = lent
    return new_handle(matrix, device)


def record_stream(handle: Tensor, stream: torch.Stream) -> None:
    for reference in _memory[matrix_of(handle)]:
        if (memory := reference()) is not None:
            memory.record_stream(stream)


def _unpack_rows(handle: Tensor, first: int, count: int) -> Tensor:
    """At most `count` rows, as a view of padded ones."""
    matrix = matrix_of(handle)
    shape = min(count, matrix.padded_rows - first), matrix.padded_columns
    padded = handle.new_empty(shape, dtype=torch.bfloat16)
    run(handle.get_device(), matrix.unpack, first, _rows(padded))
    return padded[: matrix.rows - first, : matrix.columns]


def unpack(handle: Tensor) -> Tensor:
    rows = _unpack_rows(handle, 0, matrix_of(handle).padded_rows)
    return (rows.t() if is_transposed(handle) else rows).contiguous()


def fits_product(x: Tensor, handle: Tensor, bias: Tensor | None, outputs: int, inputs: int) -> bool:
    device = handle.device
    return (
        x.layout is torch.strided
        and not x.is_nested
        and x.ndim > 0
        and x.shape[-1] == inputs
        and x.device == device
        and (bias is None or (bias.dtype, bias.shape, bias.device) == (x.dtype, (outputs,), device))
    )


def product(x: Tensor, handle: Tensor, bias: Tensor | None, direct: bool) -> Tensor:
    """x @ W.T + bias, or if `direct` x @ W + bias. The arguments must pass fits_product()."""
    matrix = matrix_of(handle)
    if direct == isinstance(matrix, _Transpose):
        return _linear(x, handle, matrix, bias)
    out = _untransposed(x.reshape(-1, matrix.rows), handle).view(*x.shape[:-1], matrix.columns)
    return out if bias is None else out.add_(bias)


def _linear(x: Tensor, handle: Tensor, matrix: GuestMatrix, bias: Tensor | None) -> Tensor:
    rows, padded, gpu = matrix.rows, matrix.padded_columns, handle.get_device()
    *batch, columns = x.shape
    count = math.prod(batch)
    if x.dtype is not torch.bfloat16 or count > (FUSED_CPU_ROWS if gpu < 0 else FUSED_GPU_ROWS):
        return _linear_unpacked(x.reshape(count, columns), handle, bias).view(*batch, rows)
    if padded != columns:
        x = functional.pad(x, (0, padded - columns))
    if not x.is_contiguous() or (gpu >= 0 and x.data_ptr() % 16 != 0):
        x = x.clone(memory_format=torch.contiguous_format)
    if bias is not None:
        bias = bias.contiguous()
    out = x.new_empty((*batch, rows))
    operand, product = (x.data_ptr(), count, padded), (out.data_ptr(), count, rows)
    run(gpu, matrix.multiply, operand, 0 if bias is None else bias.data_ptr(), product)
    return out


def _slabs(handle: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The held matrix, some rows at a time. Each slab must go before the next is asked for."""
    matrix = matrix_of(handle)
    most = SLAB_CPU_WEIGHTS if handle.is_cpu else SLAB_GPU_WEIGHTS
    step = max(most // matrix.columns // 256, 1) * 256
    for first in range(0, matrix.rows, step):
        yield slice(first, first + step), _unpack_rows(handle, first, step)


def _linear_unpacked(x: Tensor, handle: Tensor, bias: Tensor | None) -> Tensor:
    out = x.new_empty((x.shape[0], matrix_of(handle).rows))
    for rows, slab in _slabs(handle):
        if bias is None:
            torch.mm(x, slab.to(x.dtype).t(), out=out[:, rows])
        else:
            torch.addmm(bias[rows], x, slab.to(x.dtype).t(), out=out[:, rows])
        del slab
    return out


def _untransposed(x: Tensor, handle: Tensor) -> Tensor:
    """x @ the held matrix."""
    matrix, gpu = matrix_of(handle), handle.get_device()
    out = x.new_empty((x.shape[0], matrix.columns))
    fused = FUSED_CPU_ROWS if gpu < 0 else FUSED_GPU_UNTRANSPOSED_ROWS
    if x.dtype is torch.bfloat16 and x.shape[0] <= fused:
        x = x.contiguous()
        run(gpu, matrix.multiply_untransposed, _rows(x), _rows(out))
        return out
    earlier = None  # The sum over the slabs so far, in F32 at least.
    for rows, slab in _slabs(handle):
        torch.mm(x[:, rows], slab.to(x.dtype), out=out)
        del slab
        if earlier is not None:
            earlier += out
        elif rows.stop < matrix.rows:
            earlier = out.to(torch.promote_types(x.dtype, torch.float32), copy=True)
    return out if earlier is None else out.copy_(earlier)


def embedding(ids: Tensor, handle: Tensor) -> Tensor:
    if is_transposed(handle):
        return functional.embedding(ids, unpack(handle))
    matrix = matrix_of(handle)
    # PyTorch checks the ids as it would for a dense table: on a GPU, without waiting for it.
    every = torch.arange(matrix.rows, dtype=torch.int32, device=handle.device)
    checked = every.index_select(0, ids.reshape(-1))
    out = handle.new_empty((*ids.shape, matrix.columns), dtype=torch.bfloat16)
    rows = out.data_ptr(), ids.numel(), matrix.columns
    run(handle.get_device(), matrix.gather, checked.data_ptr(), rows)
    return out

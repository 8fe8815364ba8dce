"""NumPy's arrays and PyTorch's tensors, as the library takes them. Strides are kept."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tare import _native
from tare.archive.frameworks import NumPy, Torch, allocate, stored_type
from tare.core.values import assign
from tare.errors import TareError

View = tuple[int, str, list[int], list[int], _native.Device]


def array_options(
    abs_error: float | None = None,
    rel_error: float | None = None,
    fill_value: float | None = None,
    threads: int | None = None,
) -> _native.ArrayOptions:
    options = _native.ArrayOptions()
    assign(options.bound, abs_error=abs_error, rel_error=rel_error)
    assign(options, fill_value=fill_value, threads=threads)
    return options


@contextlib.contextmanager
def viewing(values: Any, options: _native.ArrayOptions) -> Iterator[View]:
    """While it lasts, a tensor's GPU is the current one, and the options have its stream."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(values, torch.Tensor):
        values = _numpy_array(values)
        dtype = stored_type("the array", values.dtype.name)
        strides = [stride // values.itemsize for stride in values.strides]
        yield values.ctypes.data, dtype, list(values.shape), strides, _native.Device.cpu
        return
    if values.layout != torch.strided or values.device.type not in ("cpu", "cuda"):
        raise TareError("expected a dense tensor on the CPU or a CUDA device")
    values = values.resolve_conj().resolve_neg()
    dtype = stored_type("the array", str(values.dtype).removeprefix("torch."))
    device = _native.Device[values.device.type]
    with torch.cuda.device(values.device) if values.is_cuda else contextlib.nullcontext():
        if values.is_cuda:
            options.use_stream(torch.cuda.current_stream().cuda_stream)
        yield values.data_ptr(), dtype, list(values.shape), list(values.stride()), device


def empty(shape: Sequence[int], dtype: str, device: Any) -> Any:
    """NumPy's without a device, and PyTorch's with one."""
    framework = NumPy(None) if device is None else Torch(device)
    nothing = framework.place(framework.view(allocate(0), dtype, [0]))
    try:
        return np.empty(shape, nothing.dtype) if device is None else nothing.new_empty(shape)
    except MemoryError:
        count = math.prod(shape)
        raise TareError(f"{count:,} values do not fit in memory: read a region", "system") from None


def with_four_axes(values: Any) -> Any:
    """Joins the axes beyond the fourth from the end to it."""
    if values.ndim <= 4:
        return values
    return values.reshape(math.prod(values.shape[:-3]), *values.shape[-3:])


def _numpy_array(values: Any) -> Any:
    """A copy is made only of values that are not aligned, or not in this machine's byte order."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise TareError(f"expected an array, found a ragged {type(values).__name__}") from None
    if array.dtype.kind in "OUSMm":
        raise TareError(f"expected an array of numbers, found {array.dtype.name}")
    is_whole = all(
        each % (array.itemsize or 1) == 0 for each in (array.ctypes.data, *array.strides)
    )
    return (
        array if is_whole and array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    )

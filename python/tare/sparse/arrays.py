"""NumPy's side of the calls, which runs on threads of Tare's own."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tare import _native
from tare.core.values import parse_device
from tare.sparse.calls import Rows

_NAMES = {
    np.dtype(f"{kind}{size}"): f"{kind.upper()}{8 * size}" for kind in "fi" for size in (4, 8)
}
_CACHE_LINE = 64


class NumPy:
    def __init__(self) -> None:
        self._executor: _native.Executor | None = None

    @property
    def executor(self) -> _native.Executor:
        return self._executor or self.set_threads(0)

    def set_threads(self, threads: int) -> _native.Executor:
        self._executor = _native.own_threads(threads)
        return self._executor

    def packed(self, array: NDArray[Any]) -> NDArray[Any]:
        flags, size = array.flags, array.itemsize
        if flags.aligned and (
            flags.c_contiguous
            or (
                array.ndim == 2
                and array.strides[1] == size
                and array.strides[0] >= size * array.shape[1]
            )
        ):
            return array
        return array.copy()

    def rows(self, array: NDArray[Any]) -> Rows:
        count, width = array.shape if array.ndim == 2 else (len(array), 1)
        stride = width if array.flags.c_contiguous else array.strides[0] // array.itemsize
        return array.ctypes.data, _NAMES[array.dtype], count, width, stride

    def empty(self, like: NDArray[Any], *shape: int, of_sums: bool = False) -> NDArray[Any]:
        count = math.prod(shape)
        if count < 1 << 16:
            return np.empty(shape, like.dtype)
        # Rows that begin on cache lines are quicker to write, and to gather in the next product.
        memory = np.empty(count + _CACHE_LINE, like.dtype)
        first = -memory.ctypes.data % _CACHE_LINE // like.itemsize
        return memory[first : first + count].reshape(shape)

    def run(self, like: Any, method: Callable[..., None], *arguments: Any) -> None:
        method(*arguments, self.executor)


numpy = NumPy()


def set_threads(threads: int) -> None:
    """The threads that work on NumPy's arrays. Zero, the default, takes all cores."""
    numpy.set_threads(threads)


def device_options(device: str) -> _native.DeviceOptions:
    """For a whole job."""
    options = _native.DeviceOptions()
    options.device, options.gpu = parse_device("device", device)
    options.threads = numpy.executor.threads
    return options

"""Large tensors on the host, in pages that earlier ones have given up.

Faulting in a grid's fresh pages takes as long as several time steps. Spare pages are marked as
free, so the system takes them back when it needs them.
"""

import collections
import contextlib
import math
import mmap
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

# The C library recycles smaller blocks itself.
_LEAST_BYTES = 16 << 20

_spare = collections.deque[mmap.mmap](maxlen=4)


def _give_up(pages: mmap.mmap) -> None:
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_FREE)
        _spare.append(pages)


def _take(size: int) -> mmap.mmap:
    for pages in _spare.copy():
        if len(pages) == size:
            with contextlib.suppress(ValueError):  # Another thread has taken them.
                _spare.remove(pages)
                return pages
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _LEAST_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    lent = memoryview(pages := _take(size))
    weakref.finalize(lent, _give_up, pages).atexit = False
    storage = torch.frombuffer(lent, dtype=dtype).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage).resize_(shape)

"""A handle is a one-element tensor that stands for a packed or sparse matrix, on its device.

Packed sizes and layouts vary with the weights, and torch.compile would specialise on them. Handles
all look alike. The matrix hangs on the handle's storage, and so lives exactly as long.
"""

import itertools
import secrets
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tare._native import GuestMatrix, SparseMatrix
from tare.errors import TareError

# A handle's value names its matrix, for the copies that PyTorch makes when it offloads tensors.
# Values are random, so that one from another process names nothing.
_by_value: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

# No address serves twice. torch.compile replays a CUDA graph whenever its parameters lie where they
# did, and that graph holds the addresses of the matrices that they stood for then.
_BLOCK_BYTES = 1 << 14
_offsets = itertools.count(step=16)
_blocks: dict[tuple[torch.device, int], torch.UntypedStorage] = {}


def _fresh_storage(device: torch.device) -> torch.UntypedStorage:
    number, offset = divmod(next(_offsets), _BLOCK_BYTES)
    block = torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device=device).untyped_storage()
    return _blocks.setdefault((device, number), block)[offset : offset + 8]  # type: ignore[no-any-return]


def new_handle(matrix: GuestMatrix | SparseMatrix, device: torch.device) -> Tensor:
    value = secrets.randbits(63)
    _by_value[value] = matrix
    with torch.inference_mode(False):
        handle = torch.empty(0, dtype=torch.int64, device=device)
        handle.set_(_fresh_storage(device), 0, (1,), (1,)).fill_(value)
    vars(handle.untyped_storage())["matrix"] = matrix
    return handle


def held_by(handle: Tensor) -> Any:
    matrix = getattr(handle.untyped_storage(), "matrix", None) or _by_value.get(int(handle))
    if matrix is None:
        raise TareError("this packed weight has been freed, or belongs to another process")
    return matrix


matrix_of: Callable[[Tensor], GuestMatrix] = held_by

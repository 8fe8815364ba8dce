"""What the planners measure: the size of a batch, and the time on a device."""

import math
import time

import torch
from torch import Tensor

from tare._native import BatchSize


def size_of(x: Tensor) -> BatchSize:
    """Of token ids [..., length], or of features [..., length, width]."""
    shape = x.shape[:-1] if x.is_floating_point() else x.shape
    return BatchSize(math.prod(shape), shape[-1] if shape else 1)


class Clock:
    """Reading a GPU's time waits for its stream. So only a few steps are timed there, and in the
    others the clock stands still."""

    def __init__(self, device: torch.device, step: int) -> None:
        self._device = device
        self.runs = device.type != "cuda" or step < 4 or step % 32 == 0

    def __call__(self) -> float:
        if not self.runs:
            return 0.0
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return time.perf_counter()

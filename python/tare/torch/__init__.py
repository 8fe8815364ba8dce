"""Packed weights inside any PyTorch model."""

from tare.torch.modules import Report, compress
from tare.torch.tensor import PackedTensor

__all__ = ["PackedTensor", "Report", "compress"]

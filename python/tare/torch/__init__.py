"""Packed weights inside any PyTorch model."""

from tare.archive import load_file, save_file
from tare.torch.modules import Report, compress
from tare.torch.tensor import PackedTensor

__all__ = ["PackedTensor", "Report", "compress", "load_file", "save_file"]

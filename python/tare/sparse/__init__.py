"""Sparse matrices for graphs. NumPy in gives NumPy out, and torch gives torch, with gradients."""

import importlib
from types import ModuleType

from tare.sparse.arrays import set_threads
from tare.sparse.matrix import Matrix, attention, sddmm, spmm

__all__ = ["Matrix", "attention", "sddmm", "set_threads", "spmm"]


def __getattr__(name: str) -> ModuleType:
    """tare.sparse.nn imports PyTorch, and so waits for its first use."""
    if name == "nn":
        return importlib.import_module("tare.sparse.nn")
    raise AttributeError(f"module 'tare.sparse' has no attribute {name!r}")

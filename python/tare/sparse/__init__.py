"""Sparse matrices and tensors. NumPy in gives NumPy out, and torch gives torch, with gradients."""

import importlib
from types import ModuleType

from tare.sparse.arrays import set_threads
from tare.sparse.decomposition import CP, Tensor, complete, cp
from tare.sparse.matrix import Matrix, attention, partition, sddmm, spmm
from tare.sparse.paths import shortest_paths

__all__ = [
    "CP",
    "Matrix",
    "Tensor",
    "attention",
    "complete",
    "cp",
    "partition",
    "sddmm",
    "set_threads",
    "shortest_paths",
    "spmm",
]


def __getattr__(name: str) -> ModuleType:
    """These modules import PyTorch, and so wait for their first use."""
    if name in ("distributed", "nn", "temporal"):
        return importlib.import_module(f"tare.sparse.{name}")
    raise AttributeError(f"module 'tare.sparse' has no attribute {name!r}")

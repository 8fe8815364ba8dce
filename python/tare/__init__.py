"""A runtime for large models that moves fewer bytes."""

import importlib
from typing import Any

from tare._native import version as __version__
from tare.archive import load_file, safe_open, save_file
from tare.core.libraries import prefer_the_environments_own
from tare.errors import TareError
from tare.llm.answer import Completion, Logprob, Piece
from tare.llm.api import LLM
from tare.llm.conversion import Conversion, convert
from tare.llm.prefix import Prefix
from tare.llm.quality import Quality
from tare.text.images import image_part

__all__ = [
    "LLM",
    "Completion",
    "Conversion",
    "Logprob",
    "Piece",
    "Prefix",
    "Quality",
    "TareError",
    "__version__",
    "convert",
    "image_part",
    "load_file",
    "safe_open",
    "save_file",
]

prefer_the_environments_own()


def __getattr__(name: str) -> Any:
    """These modules are imported on first use: tare.torch, for one, imports PyTorch."""
    if name in ("array", "numpy", "ranks", "retrieval", "sparse", "torch"):
        return importlib.import_module(f"tare.{name}")
    if name == "iterate":
        return importlib.import_module("tare.torch.compiler.iterate").iterate
    raise AttributeError(f"module 'tare' has no attribute {name!r}")

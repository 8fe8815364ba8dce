"""A runtime for large models that moves fewer bytes."""

from tare._native import version as __version__
from tare.answer import Completion, Piece
from tare.errors import TareError
from tare.llm import LLM

__all__ = ["LLM", "Completion", "Piece", "TareError", "__version__"]

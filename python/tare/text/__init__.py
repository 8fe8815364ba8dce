"""Text to token ids and back. Nothing here knows the engine.

`Tokenizer` and `Chat` may be shared between threads; a `TextStream` belongs to one answer.
"""

import os
from pathlib import Path

from tare.core.gguf import read_metadata


def has_tokenizer(model: Path) -> bool:
    """Whether a folder or a GGUF file has one. The answer needs no library for text."""
    if kind := read_metadata(model, "tokenizer.ggml.model").get(""):
        return kind not in ("none", "no_vocab")
    return os.path.lexists(model / "tokenizer.json")

"""A GGUF file's metadata, which stands in for the small files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from tare import _native


def read_metadata(model: Path, prefix: str) -> dict[str, Any]:
    """The keys that begin with `prefix`, without it. A folder has none."""
    if not _native.is_gguf(model):
        return {}
    metadata: dict[str, Any] = json.loads(_native.gguf_metadata(model, prefix))
    return metadata

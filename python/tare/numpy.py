"""Stands in for safetensors.numpy."""

from typing import Any

from tare import archive
from tare.archive import save_file
from tare.archive.options import PathLike

__all__ = ["load_file", "save_file"]


def load_file(
    filename: PathLike, *, base: PathLike | None = None, threads: int | None = None
) -> dict[str, Any]:
    """Every tensor of an archive or a safetensors file, as an array."""
    return archive.load_file(filename, framework="np", base=base, threads=threads)

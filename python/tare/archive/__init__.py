"""Archives from Python: safetensors' interface, packing in memory, and transformers."""

from tare.archive.memory import pack_bytes, unpack_bytes
from tare.archive.pretrained import enable_transformers
from tare.archive.tensors import load_file, safe_open, save_file

__all__ = [
    "enable_transformers",
    "load_file",
    "pack_bytes",
    "safe_open",
    "save_file",
    "unpack_bytes",
]

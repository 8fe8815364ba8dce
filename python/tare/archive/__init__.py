"""Archives from Python: safetensors' interface, and packing in memory."""

from tare.archive.memory import pack_bytes, unpack_bytes
from tare.archive.tensors import load_file, safe_open, save_file

__all__ = ["load_file", "pack_bytes", "safe_open", "save_file", "unpack_bytes"]

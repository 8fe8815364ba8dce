"""Arrays within an error bound: stored once, and read coarsely or finely, in part or whole."""

from tare.array.stored import Precision, Reader, compress, decompress

__all__ = ["Precision", "Reader", "compress", "decompress"]

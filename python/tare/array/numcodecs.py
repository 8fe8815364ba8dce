"""The codec "tare" of numcodecs, which Zarr's format 2 uses. It is found by its entry point."""

from typing import Any

import numpy as np
from numcodecs.abc import Codec
from numcodecs.compat import ensure_ndarray_like, ndarray_copy

from tare.array.chunks import encode_chunk
from tare.array.stored import compress, decompress
from tare.errors import TareError


class _Decoded(np.ndarray[Any, Any]):
    """Zarr's views and copies keep this type, and so bring it to the encoder."""


class Tare(Codec):  # type: ignore[misc]
    """Takes the options of `tare.array.compress`. `rel_error` refers to each chunk's range."""

    codec_id = "tare"

    def __init__(
        self,
        abs_error: float | None = None,
        rel_error: float | None = None,
        fill_value: float | None = None,
    ) -> None:
        compress(np.empty(0), abs_error=abs_error, rel_error=rel_error, fill_value=fill_value)
        self.abs_error, self.rel_error, self.fill_value = (
            None if value is None else float(value) for value in (abs_error, rel_error, fill_value)
        )

    def encode(self, buf: Any) -> bytes:
        values = ensure_ndarray_like(buf)
        if not values.dtype.isnative:  # Zarr takes what is decoded for bytes in its own order.
            raise TareError(f"the codec tare takes little-endian values, not {values.dtype.str}")
        # A decoder must give back the bytes in the order in which they lay.
        values = values.T if values.flags.f_contiguous and not values.flags.c_contiguous else values
        options = {name: value for name, value in vars(self).items() if value is not None}
        return encode_chunk(np.asarray(values), options, isinstance(values, _Decoded))

    def decode(self, buf: Any, out: Any = None) -> Any:
        return ndarray_copy(decompress(buf, threads=1).view(_Decoded), out)

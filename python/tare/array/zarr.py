"""The codec "tare" of Zarr's format 3, from arrays to bytes. It is found by its entry point.

Zarr's settings `tare.abs_error` and `tare.rel_error` make reads looser, and so shorter.
"""

import asyncio
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import zarr
from zarr.abc.codec import ArrayBytesCodec, ArrayBytesCodecPartialDecodeMixin
from zarr.abc.store import ByteGetter, RangeByteRequest
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import Buffer, NDBuffer, cpu
from zarr.storage import StorePath

from tare.array.chunks import encode_chunk
from tare.array.stored import Reader, Remote, compress
from tare.errors import TareError

# These wait for the store, which may need the event loop's own threads.
_READERS = ThreadPoolExecutor(thread_name_prefix="tare-zarr")


class _Decoded(cpu.NDBuffer):
    """Zarr's copies keep this type, and so bring it to the encoder."""


@dataclasses.dataclass(frozen=True)
class Tare(ArrayBytesCodec, ArrayBytesCodecPartialDecodeMixin):
    """Takes the options of `tare.array.compress`. `rel_error` refers to each chunk's range.

    Without a `fill_value`, the array's own is kept exactly, or else a chunk's outlying extreme.
    """

    abs_error: float | None = None
    rel_error: float | None = None
    fill_value: float | None = None
    is_fixed_size = False

    def __post_init__(self) -> None:
        compress(np.empty(0), **self._options())

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Tare":
        return cls(**data.get("configuration", {}))

    def to_dict(self) -> dict[str, Any]:
        return {"name": "tare", "configuration": self._options()}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError("the size depends on the values")

    async def _encode_single(self, input: NDBuffer, chunk_spec: ArraySpec) -> Buffer:
        values, options = input.as_numpy_array(), self._options()
        if values.dtype.kind == "f" and 0 < abs(chunk_spec.fill_value) < np.inf:
            options.setdefault("fill_value", float(chunk_spec.fill_value))
        data = await asyncio.to_thread(encode_chunk, values, options, isinstance(input, _Decoded))
        return chunk_spec.prototype.buffer.from_bytes(data)

    async def _decode_single(self, input: Buffer, chunk_spec: ArraySpec) -> NDBuffer:
        """Zarr comes here to change part of a chunk, so this never reads loosely."""
        whole = await asyncio.to_thread(_read, input.as_numpy_array(), ..., chunk_spec, {})
        return _Decoded(whole.as_numpy_array())  # type: ignore[arg-type]

    async def _decode_partial_single(
        self, byte_getter: ByteGetter, selection: Any, chunk_spec: ArraySpec
    ) -> NDBuffer | None:
        bound = dict(zarr.config.get("tare", {}))
        loop = asyncio.get_running_loop()

        def fetch(offset: int, size: int) -> bytes:
            request = byte_getter.get(chunk_spec.prototype, RangeByteRequest(offset, offset + size))
            found = asyncio.run_coroutine_threadsafe(request, loop).result()
            return b"" if found is None else found.to_bytes()

        source: Any
        if bound and isinstance(byte_getter, StorePath):
            try:
                size = await byte_getter.store.getsize(byte_getter.path)
            except FileNotFoundError:
                return None
            source = Remote(str(byte_getter), size, fetch)
        elif (whole := await byte_getter.get(chunk_spec.prototype)) is not None:
            source = whole.as_numpy_array()
        else:
            return None
        return await loop.run_in_executor(_READERS, _read, source, selection, chunk_spec, bound)

    def _options(self) -> dict[str, Any]:
        given = dataclasses.asdict(self).items()
        return {name: np.asarray(value).item() for name, value in given if value is not None}


def _read(source: Any, selection: Any, spec: ArraySpec, bound: dict[str, Any]) -> NDBuffer:
    if unknown := bound.keys() - {"abs_error", "rel_error"}:
        raise TareError(f"Zarr's settings have tare.abs_error and tare.rel_error, not {unknown}")
    reader = Reader(source)
    parts = selection if isinstance(selection, tuple) else ()
    if reader.shape == spec.shape and parts and all(isinstance(p, int | slice) for p in parts):
        values = reader.read(selection, **bound, threads=1)
    else:
        values = reader.read(**bound, threads=1).reshape(spec.shape)[selection]
    return spec.prototype.nd_buffer.from_numpy_array(np.asarray(values))

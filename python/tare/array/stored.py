"""Writing and reading stored arrays."""

import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tare import _native
from tare.array.views import array_options, empty, viewing
from tare.errors import TareError


def compress(
    values: Any,
    *,
    abs_error: float | None = None,
    rel_error: float | None = None,
    fill_value: float | None = None,
    threads: int | None = None,
) -> bytes:
    """Stores an array or a tensor of up to four axes. Without a bound, nothing is lost.

    `rel_error` is a share of the values' range. NaNs, infinities, huge fill values such as 1e35,
    and `fill_value` are kept exactly. So is the fill value that a masked array has in its holes.
    """
    if np.ma.is_masked(values):
        fill_value = float(values.fill_value) if fill_value is None else fill_value
        values = values.filled(fill_value)
    options = array_options(abs_error, rel_error, fill_value, threads)
    with viewing(values, options) as view:
        return _native.compress_array(view, options)


def decompress(
    data: Any,
    *,
    abs_error: float | None = None,
    rel_error: float | None = None,
    region: Any = ...,
    device: Any = None,
    threads: int | None = None,
) -> Any:
    """Reads bytes or a file once, as `Reader.read` does."""
    return Reader(data).read(
        region, abs_error=abs_error, rel_error=rel_error, device=device, threads=threads
    )


class Precision(NamedTuple):
    """A bound at which an array can be read, and the bytes that reading all of it then takes."""

    abs_error: float
    bytes: int


class Remote(NamedTuple):
    """Bytes that `fetch(offset, size)` gets from anywhere."""

    name: str
    size: int
    fetch: Callable[[int, int], bytes]


class Reader:
    """An array in bytes or a file. It keeps what it fetches, so a tighter read gets only the rest.

    `name` picks a tensor of a file that was packed from safetensors.
    """

    def __init__(self, source: Any, name: str | None = None) -> None:
        self._reader = _open(source)
        arrays = self._reader.arrays()
        names = [array["name"] for array in arrays]
        if name not in names and (name is not None or len(names) != 1):
            listed = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
            raise TareError(f"name must be one of the {len(names)} arrays ({listed}), not {name!r}")
        self._index = 0 if name is None else names.index(name)
        info = arrays[self._index]
        self.shape: tuple[int, ...] = tuple(info["shape"])
        self.dtype: str = info["dtype"]
        self.range: float = info["range"]
        self.precisions = [Precision(**each) for each in info["precisions"]]

    @property
    def bytes_read(self) -> int:
        return self._reader.bytes_read()

    def read(
        self,
        region: Any = ...,
        *,
        abs_error: float | None = None,
        rel_error: float | None = None,
        device: Any = None,
        threads: int | None = None,
    ) -> Any:
        """The values within that bound, or without one as finely as they were stored.

        `region` has integers and slices, as `np.s_[3, 10:20]` does. The result is NumPy's, or with
        a `device` a PyTorch tensor that is decoded there.
        """
        options = array_options(abs_error, rel_error, threads=threads)
        origin, shape, picks = _box_of(region, self.shape)
        values = empty(shape, self.dtype, device)
        with viewing(values, options) as view:
            self._reader.read(self._index, view, origin, options)
        if device is not None and any(isinstance(p, slice) and p.step < 0 for p in picks):
            raise TareError("a tensor's region cannot have a negative step")
        return values if region is ... else values[tuple(picks)]

    def __getitem__(self, region: Any) -> Any:
        return self.read(region)


def _open(source: Any) -> _native.ArrayReader:
    if isinstance(source, Remote):
        return _native.ArrayReader(*source)
    if isinstance(source, str | os.PathLike):
        return _native.ArrayReader(Path(source).expanduser())
    try:
        data = np.frombuffer(source, np.uint8)
    except (TypeError, ValueError, BufferError):
        raise TareError(f"expected bytes or a path, found {type(source).__name__}") from None
    return _native.ArrayReader(data)


def _box_of(region: Any, shape: tuple[int, ...]) -> tuple[list[int], list[int], list[int | slice]]:
    """The origin and shape of the box that holds a region, and what picks the region from it."""
    parts = list(region) if isinstance(region, tuple) else [region]
    gap = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    parts[gap : gap + 1] = [slice(None)] * (len(shape) - len(parts) + (gap < len(parts)))
    origin, lengths = [], []
    picks: list[int | slice] = []
    try:
        for part, length in zip(parts, shape, strict=True):
            taken = range(length)[part if isinstance(part, slice) else operator.index(part)]
            picks.append(0 if isinstance(taken, int) else slice(None, None, taken.step))
            ends = [taken] if isinstance(taken, int) else [*taken[:1], *taken[-1:]]
            origin.append(min(ends, default=0))
            lengths.append(max(ends, default=-1) + 1 - origin[-1])
    except (IndexError, TypeError, ValueError):
        raise TareError(f"an array of shape {shape} has no region {region!r}") from None
    return origin, lengths, picks

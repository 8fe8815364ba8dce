"""The interface of the safetensors package, on archives and on plain files."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from tare import _native
from tare.archive.frameworks import allocate, flatten, framework_named
from tare.archive.options import PathLike, archive_options
from tare.errors import TareError


class safe_open:  # noqa: N801
    """Reads single tensors. An archive of differences needs its `base`."""

    def __init__(
        self,
        filename: PathLike,
        framework: str = "pt",
        device: Any = "cpu",
        *,
        base: PathLike | None = None,
        threads: int | None = None,
    ) -> None:
        self._filename = filename
        self._framework = framework_named(framework, device)
        file = _native.TensorFile(filename, archive_options(base=base, threads=threads))
        self._file: _native.TensorFile | None = file
        self._stored = file.tensors()
        self._places = {tensor.name: place for place, tensor in enumerate(self._stored)}

    def __enter__(self) -> safe_open:
        return self

    def __exit__(self, *_: object) -> None:
        self._file = None

    def keys(self) -> list[str]:
        return sorted(self._places)

    def offset_keys(self) -> list[str]:
        """The names in the order of their data."""
        return list(self._places)

    def metadata(self) -> dict[str, str] | None:
        return self._open_file().metadata() or None

    def get_tensor(self, name: str) -> Any:
        return self._read([name])[name]

    def get_tensors(self) -> dict[str, Any]:
        """Every tensor. They are read in batches, within which all threads share the work."""
        tensors: dict[str, Any] = {}
        batch, size = [], 0
        for tensor in self._stored:
            batch.append(tensor.name)
            size += tensor.bytes
            if size >= 256 << 20:
                tensors |= self._read(batch)
                batch, size = [], 0
        return tensors | self._read(batch)

    def get_slice(self, name: str) -> Slice:
        return Slice(self, self._place_of(name))

    def _open_file(self) -> _native.TensorFile:
        if self._file is None:
            raise TareError(f"{self._filename}: is closed")
        return self._file

    def _place_of(self, name: str) -> int:
        if name not in self._places:
            raise TareError(f"{self._filename}: has no tensor {name!r}")
        return self._places[name]

    def _read(self, names: Iterable[str]) -> dict[str, Any]:
        tensors, reads = {}, []
        for name in names:
            place = self._place_of(name)
            stored = self._stored[place]
            data = allocate(stored.bytes)
            tensors[name] = self._framework.view(data, stored.dtype, stored.shape)
            reads.append((place, 0, data))
        self._open_file().read(reads)
        return {name: self._framework.place(tensor) for name, tensor in tensors.items()}


class Slice:
    """Indexing it reads only the rows that the first index spans."""

    def __init__(self, opened: safe_open, place: int) -> None:
        self._file = opened._open_file()
        self._framework = opened._framework
        self._place = place
        self._stored = opened._stored[place]

    def get_shape(self) -> list[int]:
        return self._stored.shape

    def get_dtype(self) -> str:
        return self._stored.dtype

    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        shape, offset, size = self._stored.shape, 0, self._stored.bytes
        # F4 rows need not be whole bytes.
        if index and size and shape and self._stored.dtype != "F4":
            rows, first_index = _rows_of(index[0], shape[0])
            row_bytes = size // shape[0]
            offset, size = rows.start * row_bytes, len(rows) * row_bytes
            shape, index = [len(rows), *shape[1:]], (first_index, *index[1:])
        data = allocate(size)
        self._file.read([(self._place, offset, data)])
        whole = self._framework.view(data, self._stored.dtype, shape)
        part = whole[index]
        if part.nbytes != whole.nbytes or not part.ndim:
            part = self._framework.compact(part)  # A view would keep all the rows alive.
        return self._framework.place(part)


def _rows_of(index: Any, count: int) -> tuple[range, Any]:
    """The rows that an index spans, and the same index counted from the first of them."""
    if isinstance(index, numbers.Integral) and not isinstance(index, bool):
        if not -count <= int(index) < count:
            raise IndexError(f"index {index} is out of bounds for {count} rows")
        row = int(index) % count
        return range(row, row + 1), 0
    if isinstance(index, slice) and (picked := range(count)[index]).step > 0:
        return range(picked[0], picked[-1] + 1) if picked else range(0), slice(0, None, picked.step)
    return range(count), index


def load_file(
    filename: PathLike,
    device: Any = "cpu",
    *,
    framework: str = "pt",
    base: PathLike | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Every tensor of an archive or a safetensors file."""
    with safe_open(filename, framework, device, base=base, threads=threads) as file:
        return file.get_tensors()


def save_file(
    tensors: Mapping[str, Any],
    filename: PathLike,
    metadata: Mapping[str, str] | None = None,
    *,
    force: bool = False,
    threads: int | None = None,
) -> None:
    """Writes PyTorch tensors or NumPy arrays as an archive, or plainly if named `*.safetensors`.

    A file that exists is replaced only with `force`.
    """
    metadata = dict(metadata or {})
    for text in (*tensors, *metadata, *metadata.values()):
        if not isinstance(text, str):
            raise TareError(f"names and metadata must be text, not {type(text).__name__}")
    flat = [(name, *flatten(name, tensor)) for name, tensor in tensors.items()]
    _native.save_tensors(filename, flat, metadata, archive_options(force=force, threads=threads))

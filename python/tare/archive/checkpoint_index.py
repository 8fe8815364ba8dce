"""The index of a training checkpoint, as docs/formats/checkpoint.md specifies it."""

import os
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tare import _native
from tare.archive.options import PathLike, archive_options
from tare.errors import TareError

INDEX_FILE = "index.safetensors.tare"
VERSION = 1
_MOST_BYTES = 1 << 30

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


class Shard(msgspec.Struct, array_like=True):
    rank: Count
    offsets: list[Count]
    sizes: list[Count]


class Entry(msgspec.Struct, omit_defaults=True):
    """A tensor, or without a `dtype` a plain value, whose one shard has no dimensions."""

    shards: list[Shard]
    dtype: str | None = None
    shape: list[Count] = []
    path: list[str | Count] | None = None


class _Versioned(msgspec.Struct):
    version: int


class Index(_Versioned):
    id: str
    base: str | None
    entries: dict[str, Entry]


def rank_file(rank: int) -> str:
    return f"rank-{rank:05}.safetensors.tare"


def stored_name(key: str, offsets: Any) -> str:
    return f"{key}@{','.join(map(str, offsets))}" if any(offsets or ()) else key


def write_index(folder: Path, index: Index) -> None:
    text: Any = memoryview(msgspec.json.encode(index))
    tensors = [("index", "U8", [len(text)], text)]
    _native.save_tensors(folder / INDEX_FILE, tensors, {}, archive_options())


def read_index(folder: Path) -> Index:
    path = folder / INDEX_FILE
    if not path.exists():
        cause = f"has no {INDEX_FILE}" if folder.exists() else "does not exist"
        raise TareError(f"{folder}: {cause}; expected what CheckpointWriter wrote")
    file = _native.TensorFile(path, archive_options())
    tensors = file.tensors()
    if [each.name for each in tensors] != ["index"] or tensors[0].bytes > _MOST_BYTES:
        raise TareError(f"{path}: is not the index of a checkpoint")
    text: Any = memoryview(bytearray(tensors[0].bytes))
    file.read([(0, 0, text)])
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise TareError(f"{path}: has version {version}, and this Tare reads {VERSION}")
        index = msgspec.json.decode(text, type=Index)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise TareError(f"{path}: is damaged: {error}") from None
    for key, entry in index.entries.items():
        if not all(_fits(shard, entry.shape) for shard in entry.shards):
            raise TareError(f"{path}: is damaged: a shard of {key!r} lies outside it")
    return index


def _fits(shard: Shard, shape: list[int]) -> bool:
    return len(shard.offsets) == len(shard.sizes) == len(shape) and all(
        first + size <= whole or not size
        for first, size, whole in zip(shard.offsets, shard.sizes, shape, strict=True)
    )


def base_of(folder: Path, index: Index, given: PathLike | None = None) -> Path | None:
    """The checkpoint from which this one holds differences: where it was, unless it is `given`."""
    if index.base is None:
        return None
    base = Path(given or os.path.normpath(os.path.join(os.path.realpath(folder), index.base)))
    if not os.path.exists(base / INDEX_FILE):
        raise TareError(f"{folder} holds differences from {base}, which is missing")
    return base

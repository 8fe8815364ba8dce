"""CheckpointReader."""

import io
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from tare import _native
from tare.archive import checkpoint_index as index
from tare.archive.frameworks import Torch, allocate
from tare.archive.options import PathLike, archive_options
from tare.errors import TareError
from tare.torch.checkpoints.values import from_bytes, to_bytes


def _type_called(name: str) -> torch.dtype:
    dtype: torch.dtype = Torch("cpu").view(allocate(0), name, [0]).dtype
    return dtype


def _describe(entry: index.Entry) -> dcp.STORAGE_TYPES:
    if entry.dtype is None:
        return dcp.BytesStorageMetadata()
    chunks = [
        dcp.ChunkStorageMetadata(torch.Size(shard.offsets), torch.Size(shard.sizes))
        for shard in entry.shards
    ]
    properties = dcp.TensorProperties(_type_called(entry.dtype))
    return dcp.TensorStorageMetadata(properties, torch.Size(entry.shape), chunks)


class CheckpointReader(StorageReader):
    """A `storage_reader` for `dcp.load`, at any number of ranks. Each decodes only the rows that it
    needs. `base` is for differences whose base has been moved."""

    def __init__(
        self, path: PathLike, *, base: PathLike | None = None, threads: int | None = None
    ) -> None:
        self.path, self._given_base = Path(path), base
        self._threads = torch.get_num_threads() if threads is None else threads

    @property
    def checkpoint_id(self) -> Path:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return Path(checkpoint_id, index.INDEX_FILE).exists()

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        self.path = Path(checkpoint_id or self.path)

    def read_metadata(self) -> dcp.Metadata:
        self._index = index.read_index(self.path)
        self._base = index.base_of(self.path, self._index, self._given_base)
        entries = self._index.entries
        paths = {key: tuple(entry.path) for key, entry in entries.items() if entry.path}
        return dcp.Metadata({key: _describe(entry) for key, entry in entries.items()}, paths)

    def set_up_storage_reader(self, metadata: dcp.Metadata, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        shards = {
            index.stored_name(key, shard.offsets): shard
            for key, entry in self._index.entries.items()
            for shard in entry.shards
        }
        by_rank = defaultdict(list)
        for item in plan.items:
            name = index.stored_name(item.storage_index.fqn, item.storage_index.offset)
            if name not in shards:
                raise TareError(f"{self.path}: has no {name!r}")
            by_rank[shards[name].rank].append((name, item))
        for rank, items in by_rank.items():
            file = self._open(rank)
            stored = {each.name: (place, each) for place, each in enumerate(file.tensors())}
            for name, item in items:
                dtype = self._index.entries[item.storage_index.fqn].dtype
                place, tensor = stored.get(name, (0, None))
                is_value = item.type == LoadItemType.BYTE_IO
                if is_value != (dtype is None):
                    raise TareError(
                        f"{name!r} is a tensor in only one of the state and {self.path}"
                    )
                if tensor is None or (
                    dtype and [tensor.dtype, tensor.shape] != [dtype, shards[name].sizes]
                ):
                    raise TareError(f"{self.path / index.rank_file(rank)}: lacks {name!r}")
                (_read_value if is_value else _read_tensor)(file, place, tensor, item, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _open(self, rank: int) -> _native.TensorFile:
        name, options = index.rank_file(rank), archive_options(threads=self._threads)
        file = _native.TensorFile(self.path / name, options)
        if file.metadata().get("checkpoint") != self._index.id:
            raise TareError(f"{self.path / name}: belongs to another checkpoint")
        if self._base is None or file.base_name() is None:
            return file
        options.base = self._base / name
        return _native.TensorFile(self.path / name, options)


def _read_value(
    file: _native.TensorFile,
    place: int,
    stored: _native.StoredTensor,
    item: ReadItem,
    planner: LoadPlanner,
) -> None:
    data = allocate(stored.bytes)
    file.read([(place, 0, data)])
    # The planner would unpickle anything, so it never sees the file's own bytes.
    planner.load_bytes(item, io.BytesIO(to_bytes(from_bytes(stored.name, data, "cpu"))))


def _read_tensor(
    file: _native.TensorFile,
    place: int,
    stored: _native.StoredTensor,
    item: ReadItem,
    planner: LoadPlanner,
) -> None:
    target: Tensor = planner.resolve_tensor(item).detach()
    dtype, shape = _type_called(stored.dtype), [*item.lengths[:1], *stored.shape[1:]]
    first_byte = sum(item.storage_offsets[:1]) * math.prod(shape[1:]) * dtype.itemsize
    fits = target.is_cpu and target.is_contiguous() and not (target.is_conj() or target.is_neg())
    in_place = fits and (target.dtype, list(target.shape)) == (dtype, shape)
    rows = target if in_place else torch.empty(shape, dtype=dtype, device="cpu")
    if rows.numel():
        flat = rows.as_strided([rows.numel()], [1]).view(torch.uint8)
        file.read([(place, first_byte, flat.numpy())])
    if not in_place:
        for dim in range(1, rows.dim()):
            rows = rows.narrow(dim, item.storage_offsets[dim], item.lengths[dim])
        target.copy_(rows)
    planner.commit_tensor(item, target)

"""CheckpointWriter."""

import copy
import dataclasses
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.distributed.tensor import DTensor
from torch.futures import Future

from tare import _native
from tare.archive import checkpoint_index as index
from tare.archive.frameworks import allocate, flatten, stored_type
from tare.archive.options import PathLike, archive_options
from tare.errors import TareError
from tare.torch.checkpoints.values import stored_value


@dataclasses.dataclass
class _Task:
    """What the coordinator tells a rank."""

    rank: int
    folder: Path
    id: str
    base: Path | None


def _snapshot(value: Any) -> Any:
    if isinstance(value, DTensor):
        return DTensor(_snapshot(value._local_tensor), value._spec, requires_grad=False)
    if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and value.numel():
        copied = torch.from_numpy(allocate(value.nbytes)).view(value.dtype).view(value.shape)
        return copied.copy_(value.detach())
    if isinstance(value, Mapping):
        return {key: _snapshot(each) for key, each in value.items()}
    return list(map(_snapshot, value)) if type(value) is list else copy.deepcopy(value)


class CheckpointWriter(StorageWriter, AsyncStager):
    """A `storage_writer` for `dcp.save` and `dcp.async_save`. The folder `path` appears only when
    every rank's file is on the disk, and all ranks must see it.

    With a `base`, an earlier checkpoint, it stores differences from that, or from that one's own
    base. By default it packs on as many `threads` as PyTorch computes on.
    """

    _synchronize_after_execute = False

    def __init__(
        self,
        path: PathLike,
        *,
        base: PathLike | None = None,
        overwrite: bool = False,
        threads: int | None = None,
    ) -> None:
        self.reset(path)
        self._base, self._overwrite = base, overwrite
        self._threads = torch.get_num_threads() if threads is None else threads
        self._staged: tuple[_native.CheckpointFolder, index.Index] | None = None

    @property
    def checkpoint_id(self) -> Path:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return bool(checkpoint_id) and "://" not in str(checkpoint_id)

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        if checkpoint_id is None:
            return
        if not self.validate_checkpoint_id(checkpoint_id):
            raise TareError(f"expected the path of a folder, not {checkpoint_id!r}")
        self.path = Path(checkpoint_id)

    def stage(self, state_dict: dict[str, Any]) -> Any:
        """The copy to host memory, which is all that `async_save` waits for."""
        return _snapshot(state_dict)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise TareError("CheckpointWriter needs collectives, to know when all ranks are done")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        base, place = self._whole_base(), self.path.resolve()
        if base == place:
            raise TareError(f"{self.path} cannot replace the base from which it holds differences")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        folder, name = _native.CheckpointFolder(self.path, self._overwrite), secrets.token_hex(8)
        relative = os.path.relpath(base, place) if base else None
        self._staged = folder, index.Index(index.VERSION, name, relative, {})
        return [
            dataclasses.replace(plan, storage_data=_Task(rank, folder.path, name, base))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        # A failure travels as a result, so that `finish` runs, and gives the disk's space back.
        outcome: int | Exception = plan.storage_data.rank
        try:
            self._write(plan, planner)
        except Exception as error:
            outcome = error
        written: Future[list[WriteResult]] = Future()
        written.set_result([WriteResult(item.index, 0, outcome) for item in plan.items])
        return written

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        assert self._staged is not None
        (folder, contents), self._staged = self._staged, None
        try:
            contents.entries = _entries_of(metadata, results)
            index.write_index(folder.path, contents)
            folder.commit()
        finally:
            del folder

    def _whole_base(self) -> Path | None:
        if self._base is None:
            return None
        base = Path(self._base)
        return (index.base_of(base, index.read_index(base)) or base).resolve()

    def _write(self, plan: SavePlan, planner: SavePlanner) -> None:
        task: _Task = plan.storage_data
        tensors = []
        for item in plan.items:
            name = index.stored_name(item.index.fqn, item.index.offset)
            data = planner.resolve_data(item)
            if isinstance(data, Tensor):
                tensors.append((name, *flatten(name, data)))
            else:
                tensors.append(stored_value(name, data.getbuffer()))
        if not tensors:
            return
        if not task.folder.exists():
            raise TareError(f"rank {task.rank} cannot see {self.path.parent}, as all ranks must")
        file, options = index.rank_file(task.rank), archive_options(threads=self._threads)
        if task.base and (task.base / file).exists():
            options.base, options.base_name = task.base / file, task.base.name
        _native.save_tensors(task.folder / file, tensors, {"checkpoint": task.id}, options)


def _entries_of(metadata: Metadata, results: list[list[WriteResult]]) -> dict[str, index.Entry]:
    ranks = {}
    for result in (result for of_rank in results for result in of_rank):
        if isinstance(result.storage_data, Exception):
            raise result.storage_data
        ranks[index.stored_name(result.index.fqn, result.index.offset)] = result.storage_data
    entries = {}
    for key, described in metadata.state_dict_metadata.items():
        if isinstance(described, TensorStorageMetadata):
            shards = [
                index.Shard(ranks[index.stored_name(key, c.offsets)], [*c.offsets], [*c.sizes])
                for c in described.chunks
            ]
            dtype = stored_type(key, str(described.properties.dtype).removeprefix("torch."))
            entries[key] = index.Entry(shards, dtype, list(described.size))
        else:
            entries[key] = index.Entry([index.Shard(ranks[key], [], [])])
        if isinstance(metadata.planner_data, Mapping) and key in metadata.planner_data:
            entries[key].path = list(metadata.planner_data[key])
    return entries

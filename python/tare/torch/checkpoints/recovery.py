"""Recovery: packed copies of each rank's state, in its own node's memory and in another's.

When one rank dies, torchrun restarts them all. So the copies are files in shared memory, which
outlive the processes, and a rank needs its peer's copy only if its node is lost.
"""

import mmap
import os
import re
import time
from collections.abc import Mapping, MutableMapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from tare import _native
from tare.archive import safe_open
from tare.archive.frameworks import flatten
from tare.archive.options import PathLike, archive_options
from tare.errors import TareError
from tare.torch.checkpoints.reader import CheckpointReader
from tare.torch.checkpoints.values import from_bytes, stored_value, to_bytes
from tare.torch.distributed.groups import require_group
from tare.torch.distributed.messenger import Messenger
from tare.torch.distributed.order import Queue

_VALUES = "plain values"


class _Copy(NamedTuple):
    """A file's name. Later copies are greater."""

    run: int  # When the ranks last started, so that two histories are never mixed.
    save: int
    owner: int
    owners: int

    def __str__(self) -> str:
        return f"run-{self.run}-save-{self.save}-rank-{self.owner}-of-{self.owners}.tare"


def _dictionaries(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: v.state_dict() if isinstance(v, Stateful) else v for key, v in state.items()}


def _local(tensor: Tensor) -> Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


class Recovery:
    """Every rank makes each call. `folder` is the job's own, in memory: /dev/shm/NAME.

    A state is what `dcp.save` takes. If it is `replicated`, the same on all ranks, then each rank's
    own copy serves the others too, and none is sent.
    """

    def __init__(self, folder: PathLike, *, replicated: bool = False) -> None:
        self._messenger = Messenger(require_group(None))
        self._rank, self._ranks = self._messenger.rank, self._messenger.size
        self._replicated = replicated
        # A restart may number the nodes anew, but not the ranks within one.
        self._folder = Path(folder, f"local-rank-{int(os.environ.get('LOCAL_RANK', self._rank))}")
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        found = self._messenger.share([time.time_ns(), per_node, self._copies()])
        earlier = [_Copy(*copy).run for *_, copies in found for copy in copies]
        self._run = max([found[0][0], *(run + 1 for run in earlier)])
        self._distance = max(each[1] for each in found) % self._ranks or 1
        self._must_restore = bool(earlier)
        self._saves = 0
        self._queue = Queue()
        self._sharing: Future[None] | None = None

    def restore(
        self, state: MutableMapping[str, Any], checkpoint: PathLike | None = None
    ) -> Literal["memory", "disk"] | None:
        """Loads the last save of which every rank's part survives, in place, as `dcp.load` does.
        Failing that it loads `checkpoint`, if that exists. It returns which it did."""
        self.wait()
        self._must_restore = False
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        held = self._messenger.share([copy for copy in self._copies() if self._is_whole(copy)])
        holders: dict[_Copy, list[int]] = {}
        for rank, copies in enumerate(held):
            for copy in copies:
                holders.setdefault(_Copy(*copy), []).append(rank)
        for run, save in sorted({copy[:2] for copy in holders}, reverse=True):
            wanted = [self._copy_of(rank, run, save) for rank in range(self._ranks)]
            if all(copy in holders for copy in wanted):
                self._fetch(wanted, holders)
                self._load(state, wanted[self._rank])
                return "memory"
        if not any(self._messenger.share(checkpoint is not None and os.path.exists(checkpoint))):
            return None
        dcp.load(state, storage_reader=CheckpointReader(checkpoint or ""))  # type: ignore[attr-defined]
        return "disk"

    def save(self, state: Mapping[str, Any]) -> None:
        """Packs this rank's own copy. The peer's is sent while training goes on."""
        if self._must_restore:
            raise TareError(
                f"{self._folder.parent} holds an earlier run's state: call restore first"
            )
        flat, _ = flatten_state_dict(_dictionaries(state))
        values = {key: value for key, value in flat.items() if not isinstance(value, Tensor)}
        tensors = [stored_value(_VALUES, to_bytes(values))]
        tensors += [(k, *flatten(k, _local(v))) for k, v in flat.items() if isinstance(v, Tensor)]
        self.wait()
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._saves += 1
        own = self._copy_of(self._rank, self._run, self._saves)
        options = archive_options(force=True, threads=torch.get_num_threads())
        _native.save_tensors(self._folder / str(own), tensors, {}, options)
        self._sharing = self._queue.submit(lambda: self._share(own))

    def wait(self) -> None:
        """Until every rank's last save has reached its peer."""
        sharing, self._sharing = self._sharing, None
        if sharing is not None:
            sharing.result()

    def clear(self) -> None:
        """Frees the memory, once the job is done."""
        self.wait()
        self._must_restore = False
        self._messenger.share(None)
        self._remove_before((self._run + 1, 0))
        with suppress(OSError):  # They stay if anything else is in them.
            self._folder.rmdir()
            self._folder.parent.rmdir()

    def _copy_of(self, rank: int, run: int, save: int) -> _Copy:
        return _Copy(run, save, *((0, 1) if self._replicated else (rank, self._ranks)))

    def _copies(self) -> list[_Copy]:
        pattern = r"run-(\d+)-save-(\d+)-rank-(\d+)-of-(\d+)\.tare"
        found = (re.fullmatch(pattern, path.name) for path in self._folder.glob("*"))
        return [_Copy(*map(int, each.groups())) for each in found if each]

    def _is_whole(self, copy: _Copy) -> bool:
        try:
            _native.verify(self._folder / str(copy), archive_options(), _native.Progress())
        except TareError:
            return False
        return True

    def _remove_before(self, first: tuple[int, int]) -> None:
        for copy in self._copies():
            if copy[:2] < first:
                (self._folder / str(copy)).unlink(missing_ok=True)

    def _share(self, own: _Copy) -> None:
        if own.owners > 1:
            source = (self._rank - self._distance) % self._ranks
            self._send(own, (self._rank + self._distance) % self._ranks)
            self._receive(own._replace(owner=source), source)
        self._messenger.share(None)  # Only once all have this save may any drop the one before.
        self._remove_before(own[:2])

    def _fetch(self, wanted: list[_Copy], holders: Mapping[_Copy, list[int]]) -> None:
        senders = {
            rank: holders[copy][rank % len(holders[copy])]
            for rank, copy in enumerate(wanted)
            if rank not in holders[copy]
        }
        for rank, sender in senders.items():
            if sender == self._rank:
                self._send(wanted[rank], rank)
        if self._rank in senders:
            self._receive(wanted[self._rank], senders[self._rank])
        self._messenger.flush()

    def _send(self, copy: _Copy, peer: int) -> None:
        with open(self._folder / str(copy), "rb") as file:
            self._messenger.send(peer, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))

    def _receive(self, copy: _Copy, peer: int) -> None:
        """One that a kill cuts short fails its checksums."""
        try:
            with open(self._folder / str(copy), "wb") as file:
                file.writelines(self._messenger.pieces_from(peer))
        except OSError as error:
            raise TareError(f"cannot write in {self._folder}: {error.strerror}", "system") from None

    def _load(self, state: MutableMapping[str, Any], copy: _Copy) -> None:
        dictionaries = _dictionaries(state)
        flat, paths = flatten_state_dict(dictionaries)
        with safe_open(self._folder / str(copy), threads=torch.get_num_threads()) as file:
            values = from_bytes(_VALUES, file.get_tensor(_VALUES).numpy(), "cpu")
            tensors = {key: _local(v) for key, v in flat.items() if isinstance(v, Tensor)}
            shapes = {key: file.get_slice(key).get_shape() for key in file.offset_keys()}
            saved: dict[str, Any] = shapes | dict.fromkeys(values)
            del saved[_VALUES]
            wanted = dict.fromkeys(flat) | {key: list(v.shape) for key, v in tensors.items()}
            for key in sorted({*saved, *wanted}):
                if saved.get(key, ()) != wanted.get(key, ()):
                    raise TareError(
                        f"{key!r} is missing or has another shape, in the state or in its copy in"
                        f" {self._folder}. A new optimiser gets its state from get_state_dict"
                    )
            for key, tensor in tensors.items():
                tensor.copy_(file.get_tensor(key))
        for key, value in values.items():
            set_element(dictionaries, paths[key], value)
        for key, loaded in dictionaries.items():
            if isinstance(state[key], Stateful):
                state[key].load_state_dict(loaded)
            else:
                state[key] = loaded

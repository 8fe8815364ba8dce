"""Records a job's own collectives, which Tare neither carries nor compresses."""

import sys
import threading
import weakref
from functools import partial
from typing import Any

import torch.distributed as dist

from tare import _native
from tare.errors import TareError
from tare.torch.distributed.transport import fresh_store, require_group

_HOOK_ID = int.from_bytes(b"tare", "big")
# PyTorch tells of no end to a send or a receive, and the rest are not collectives.
_IGNORED = {"send", "recv", "split", "new_window", "reconfigure", "unknown"}
# In the others, sizes may differ between ranks.
_OF_EQUAL_SIZE = {"allreduce", "broadcast", "reduce", "allgather_base", "reduce_scatter_base"}


class _Watcher:
    def __init__(self, group: dist.ProcessGroup) -> None:
        store = fresh_store(group, "watch")
        name = store.compare_set("group", "", str(_native.Recorder.new_group()))
        self._recorder = _native.Recorder(int(name), group.rank(), group.size(), dist.get_rank())
        self._has_nccl = "nccl" in dist.get_backend_config(group)
        self._open: dict[int, tuple[int, bool]] = {}
        self._has_explained = False
        self._explaining = threading.Lock()

    def before(self, call: Any) -> None:
        name = call.name.name.lower()
        if name in _IGNORED:
            return
        tensors = call.input_tensors or call.output_tensors
        count, dtype = 0, ""
        if tensors and name in _OF_EQUAL_SIZE:
            count, dtype = tensors[0].numel(), str(tensors[0].dtype).removeprefix("torch.")
        ticket = self._recorder.enter(name, count, dtype, max(call.root, 0), -1)
        self._open[call.op_id] = ticket, self._has_nccl and (not tensors or tensors[0].is_cuda)

    def after(self, call: Any) -> None:
        if call.op_id not in self._open:
            return
        ticket, is_nccl = self._open.pop(call.op_id)
        try:
            # NCCL's plain future is done as soon as the operation is queued.
            future = call.work.get_future_result() if is_nccl else call.work.get_future()
        except (AttributeError, RuntimeError):  # There is no work, or its end cannot be seen.
            self._recorder.complete(ticket)
        else:
            future.add_done_callback(partial(self._end, ticket, is_nccl))

    def _end(self, ticket: int, is_nccl: bool, future: Any) -> None:
        try:
            value = future.value()
            has_failed = is_nccl and int(value) != 0
        except RuntimeError:
            has_failed = True
        if not has_failed:
            self._recorder.complete(ticket)
            return
        self._recorder.fail(ticket)
        # Holds back the other failures too, since the first to be raised may end the process.
        with self._explaining:
            if not self._has_explained:
                self._has_explained = True
                sys.stderr.write(f"tare: {self._recorder.explain()}\n")
                sys.stderr.flush()


_watched: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def watch(group: dist.ProcessGroup | None = None) -> None:
    """Records the collectives of `group`, or of every group so far, for `tare diagnose`, and prints
    a diagnosis when one fails. All ranks call it, at the same point of the program."""
    named = require_group(group)
    if not hasattr(named, "register_pre_hook"):
        raise TareError("watching needs ProcessGroup.register_pre_hook, which this PyTorch lacks")
    for each in [named] if group is not None else list(dist.distributed_c10d._world.pg_map):
        if each not in _watched:
            watcher = _Watcher(each)
            each.register_pre_hook(_HOOK_ID, watcher.before)
            each.register_post_hook(_HOOK_ID, watcher.after)
            _watched.add(each)

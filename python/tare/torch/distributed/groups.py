"""What Tare asks of PyTorch's process groups."""

import atexit
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from tare.errors import TareError

Hook = Callable[[Any], None]

HAS_HOOKS = hasattr(dist.ProcessGroup, "register_pre_hook")


def all_groups() -> list[dist.ProcessGroup]:
    """The process groups made so far that this rank belongs to."""
    return list(dist.distributed_c10d._world.pg_map)


def uses_nccl(group: dist.ProcessGroup) -> bool:
    return "nccl" in dist.get_backend_config(group)


def require_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise TareError("call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TareError(f"rank {dist.get_rank()} is not in the process group that it was given")
    return group


def ranks_of(group: dist.ProcessGroup | None) -> frozenset[int]:
    """The global ranks of the group's members."""
    return frozenset(dist.get_process_group_ranks(require_group(group)))


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    backend: Any = group._get_backend(group._device_types[0])
    return cast(timedelta, backend.options._timeout)


def fresh_store(group: dist.ProcessGroup, purpose: str) -> Store:
    """A part of the group's store that no earlier use has written to. All ranks call it."""
    # Groups that were split from one parent may share a store, but not their first rank.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    prefix = f"tare/{purpose}/{min(ranks_of(group))}/{restarts}"
    store = group.get_group_store()
    use = (store.add(prefix, 1) - 1) // group.size()
    return PrefixStore(f"{prefix}/{use}", store)


class GroupHooks:
    """Hooks around the collectives of groups. They are removed when Python ends, since a group can
    outlive it, and would then crash on freeing them."""

    def __init__(self, name: bytes) -> None:
        self.groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
        self._id = int.from_bytes(name, "big")
        atexit.register(self._remove)

    def add(self, group: dist.ProcessGroup, before: Hook, after: Hook | None = None) -> None:
        group.register_pre_hook(self._id, before)
        if after:
            group.register_post_hook(self._id, after)
        self.groups.add(group)

    def _remove(self) -> None:
        for group in list(self.groups):
            group.unregister_pre_hook(self._id)
            group.unregister_post_hook(self._id)

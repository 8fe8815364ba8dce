"""Moves Tare's messages with PyTorch's Gloo."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from tare import _native
from tare.errors import TareError

Message = tuple[int, int, int]  # peer, address, bytes

_Memory = ctypes.c_ubyte * (1 << 46)
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16}


def require_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise TareError("call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TareError(f"rank {dist.get_rank()} is not in the process group that it was given")
    return group


def fresh_store(group: dist.ProcessGroup, purpose: str) -> Store:
    """A part of the group's store that no earlier use has written to. All ranks call it."""
    prefix = f"tare/{purpose}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    store = group.get_group_store()
    use = (store.add(prefix, 1) - 1) // group.size()
    return PrefixStore(f"{prefix}/{use}", store)


def _tensor_at(address: int, count: int, dtype: torch.dtype = torch.uint8) -> list[torch.Tensor]:
    return [torch.frombuffer(_Memory.from_address(address), dtype=dtype, count=count)]


@dataclass(slots=True)
class GlooTransfer:
    works: list[tuple[int, Any]]  # The work is None where the connection had already failed.

    def wait(self, timeout: float) -> list[int]:
        limit = timedelta(seconds=max(timeout, 0.001))  # To Gloo, zero means its default.
        for peer, work in self.works:
            try:
                if work is None or not work.wait(limit):
                    return [peer]
            except RuntimeError:
                return [peer]
        return []


@dataclass(slots=True)
class NativeTransfer:
    work: Any
    peers: list[int]

    def wait(self, timeout: float) -> list[int]:
        """By Gloo's own timeout, which is the same, and after which it leaves the memory alone."""
        try:
            self.work.wait()
        except RuntimeError:
            return self.peers
        return []


@dataclass
class GlooTransport:
    """Tags keep the transports of one engine apart."""

    engine: Any
    tag: int
    rank: int
    size: int

    name = "gloo"
    device = _native.Device.cpu
    short_messages = True
    natives = tuple(("all_reduce", dtype) for dtype in _DTYPES)

    def start_native(
        self, operation: str, values: tuple[int, str, int], *_: object
    ) -> NativeTransfer:
        address, name, count = values
        tensor = _tensor_at(address, count, _DTYPES[name])
        peers = [rank for rank in range(self.size) if rank != self.rank]
        return NativeTransfer(self.engine.allreduce(tensor), peers)

    def start(
        self, sends: Sequence[Message], receives: Sequence[Message], stream: int
    ) -> GlooTransfer:
        works = []
        # Gloo sends nothing until it hears that the receive is posted.
        for post, messages in ((self.engine.recv, receives), (self.engine.send, sends)):
            for peer, address, size in messages:
                try:
                    works.append((peer, post(_tensor_at(address, size), peer, self.tag)))
                except RuntimeError:
                    works.append((peer, None))
        return GlooTransfer(works)

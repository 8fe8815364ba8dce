"""A process group's communicators, and the thread on which they overlap with computing."""

import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from tare import _native
from tare.archive.frameworks import stored_type
from tare.errors import TareError
from tare.torch.distributed.groups import require_group, timeout_of, uses_nccl
from tare.torch.distributed.order import queue_for
from tare.torch.distributed.transport import GlooTransport, connect
from tare.torch.tensor import PackedTensor

Result = TypeVar("Result")

SUMMED_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def is_lossy(codec: str) -> bool:
    """Raises if there is no such codec."""
    return codec not in ("auto", "none") and not _native.is_exact_codec(codec)


def values_of(tensor: Tensor) -> tuple[int, str, int]:
    has_memory = not isinstance(tensor, PackedTensor) and (tensor.data_ptr() or not tensor.numel())
    if not has_memory or not tensor.is_contiguous():
        raise TareError(
            f"cannot send a {type(tensor).__name__} that is not plain, contiguous memory"
        )
    dtype = stored_type("tensor", str(tensor.dtype).removeprefix("torch."))
    return tensor.data_ptr(), dtype, tensor.numel()


class Channel:
    """Has its own connections between the group's ranks. If it shared the group's, its thread's
    operations and the program's could come in a different order on each rank.

    Operations run in the order in which they are given, and all ranks must give them alike.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._has_nccl = uses_nccl(group)
        self._timeout = timeout_of(group)
        self._engine = connect(group, self._timeout)
        self._communicators: dict[torch.device, _native.Communicator] = {}
        self._schedulers: dict[Hashable, _native.TripScheduler] = {}
        self._side_streams: dict[torch.device, torch.cuda.Stream] = {}
        self._queue = queue_for(group)
        if not self._has_nccl:
            self._communicator(torch.device("cpu"))

    def start(self, device: torch.device, work: Callable[[], Result]) -> Future[Result]:
        """Runs `work` on the channel's thread, after what the current stream holds. Once the future
        is done, so is the work on the GPU."""
        if device.type == "cuda":
            work = self._on_side_stream(device, work)
        return self._queue.submit(work)

    def drain(self) -> None:
        self._queue.drain()

    def run(self, operation: str, *arguments: Any, **options: Any) -> _native.CollectiveOutcome:
        """Calls a method of Communicator on this thread, once all started work is done."""
        self.drain()
        return self.call(operation, *arguments, **options)

    def call(
        self, operation: str, *arguments: Any, residual: Tensor | None = None, **options: Any
    ) -> _native.CollectiveOutcome:
        """Calls a method of Communicator with tensors. It is for use inside `start`'s work."""
        device = arguments[0].device
        values = [values_of(item) if isinstance(item, Tensor) else item for item in arguments]
        options["residual"] = None if residual is None else values_of(residual)
        is_cuda = device.type == "cuda"
        with torch.cuda.device(device) if is_cuda else nullcontext():
            options["stream"] = torch.cuda.current_stream().cuda_stream if is_cuda else 0
            method = getattr(self._communicator(device), operation)
            return cast(_native.CollectiveOutcome, method(*values, **options))

    def dispatch_and_combine(
        self, kind: Hashable, device: torch.device, job: Any, **options: Any
    ) -> tuple[int, int]:
        """Runs `job` once all started work is done. Each `kind` has its own cost model."""
        self.drain()
        is_cuda = device.type == "cuda"
        with torch.cuda.device(device) if is_cuda else nullcontext():
            if (kind, device) not in self._schedulers:
                self._schedulers[kind, device] = _native.TripScheduler(self._communicator(device))
            stream = self._side_stream(device).cuda_stream if is_cuda else 0
            return self._schedulers[kind, device].run(job, stream=stream, **options)

    def _communicator(self, device: torch.device) -> _native.Communicator:
        if device not in self._communicators:
            if device.type not in ("cpu", "cuda"):
                raise TareError(f"collectives take tensors on the cpu or cuda, not on {device}")
            transport: Any = GlooTransport(
                self._engine, len(self._communicators), self.rank, self.size
            )
            if device.type == "cuda" and self._has_nccl:
                transport = _native.open_nccl(transport, self._timeout.total_seconds())
            self._communicators[device] = _native.Communicator(
                transport,
                device=_native.Device[device.type],
                timeout=self._timeout.total_seconds(),
                name="torch.distributed",
            )
        return self._communicators[device]

    def _side_stream(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._side_streams:
            self._side_streams[device] = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        return self._side_streams[device]

    def _on_side_stream(
        self, device: torch.device, work: Callable[[], Result]
    ) -> Callable[[], Result]:
        stream = self._side_stream(device)
        ready = torch.cuda.current_stream(device).record_event()

        # `work` holds its tensors until the stream is idle, so they need no record_stream.
        def run() -> Result:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                stream.wait_event(ready)
                try:
                    return work()
                finally:
                    stream.synchronize()

        return run


_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()


def drain_all() -> None:
    for channel in list(_channels.values()):
        channel.drain()


def channel_of(group: dist.ProcessGroup | None) -> Channel:
    """All ranks of the group make their first call together."""
    group = require_group(group)
    if group not in _channels:
        _channels[group] = Channel(group)
    return _channels[group]

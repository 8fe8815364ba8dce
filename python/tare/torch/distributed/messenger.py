"""Messages of any length between a group's ranks, in host memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from tare.errors import TareError, first_line
from tare.torch.distributed.groups import timeout_of
from tare.torch.distributed.transport import connect

_PIECE_BYTES = 16 << 20


class Messenger:
    """Has its own Gloo connections, so it keeps no order with any other traffic. All ranks make it
    together, and one thread at a time uses it."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._engine = connect(group, timeout_of(group))
        self._sending: list[tuple[int, Any]] = []

    def send(self, peer: int, data: Any) -> None:
        """Starts sending a writable buffer, which must stay as it is until `flush`."""
        content = torch.frombuffer(data, dtype=torch.uint8)
        length = torch.tensor([len(content)], device="cpu")
        with self._with(peer):
            for piece in (length, *content.split(_PIECE_BYTES)):  # type: ignore[no-untyped-call]
                self._sending.append((peer, self._engine.send([piece], peer, 0)))

    def pieces_from(self, peer: int) -> Iterator[memoryview]:
        """Of the next message. Each is overwritten by the next."""
        left = int(self._take(peer, torch.empty(1, dtype=torch.int64, device="cpu")))
        room = torch.empty(min(left, _PIECE_BYTES), dtype=torch.uint8, device="cpu")
        while left:
            yield self._take(peer, room[:left]).numpy().data
            left -= min(left, len(room))

    def receive(self, peer: int) -> bytearray:
        message = bytearray()
        for piece in self.pieces_from(peer):
            message += piece
        return message

    def flush(self) -> None:
        sending, self._sending = self._sending, []
        for peer, work in sending:
            with self._with(peer):
                work.wait()

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, which travels as JSON, by way of rank 0."""
        if self.rank:
            self.send(0, bytearray(msgspec.json.encode(value)))
            text = self.receive(0)
        else:
            others = [msgspec.Raw(self.receive(peer)) for peer in range(1, self.size)]
            text = bytearray(msgspec.json.encode([value, *others]))
            for peer in range(1, self.size):
                self.send(peer, text)
        self.flush()
        return msgspec.json.decode(text, type=list)

    def _take(self, peer: int, room: Tensor) -> Tensor:
        with self._with(peer):
            self._engine.recv([room], peer, 0).wait()
        return room

    @contextmanager
    def _with(self, peer: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            message = f"rank {self.rank} lost touch with rank {peer}: {first_line(error)}"
            raise TareError(message, "system") from None

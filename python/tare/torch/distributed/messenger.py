"""Messages of any length between a group's ranks, in host memory."""

import struct
from collections import defaultdict, deque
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
_HEAD = struct.Struct("<q504s")  # A message's length and its first bytes.
_CARRIED = _HEAD.size - 8
_HEAD_TAG, _PIECE_TAG = 0, 1


class Messenger:
    """Has its own Gloo connections, so it keeps no order with any other traffic. All ranks make it
    together, and one thread at a time uses it."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._engine = connect(group, timeout_of(group))
        self._sending: list[tuple[int, Any]] = []
        self._expected: dict[int, deque[tuple[Tensor, Any]]] = defaultdict(deque)

    def send(self, peer: int, data: Any) -> None:
        """Starts sending a writable buffer, which must stay as it is until `flush`."""
        head = bytearray(_HEAD.pack(len(data), bytes(data[:_CARRIED])))
        content = torch.frombuffer(data, dtype=torch.uint8)
        pieces = [(torch.frombuffer(head, dtype=torch.uint8), _HEAD_TAG)]
        for first in range(_CARRIED, len(content), _PIECE_BYTES):
            pieces.append((content[first : first + _PIECE_BYTES], _PIECE_TAG))
        with self._with(peer):
            self._sending += [(peer, self._engine.send([each], peer, tag)) for each, tag in pieces]

    def expect(self, peer: int, messages: int) -> None:
        """Gloo sends only what has been asked for. This lets short messages leave at once."""
        with self._with(peer):
            while len(self._expected[peer]) < messages:
                head = torch.empty(_HEAD.size, dtype=torch.uint8, device="cpu")
                self._expected[peer].append((head, self._engine.recv([head], peer, _HEAD_TAG)))

    def pieces_from(self, peer: int) -> Iterator[memoryview]:
        """Of the next message. Each is overwritten by the next."""
        self.expect(peer, 1)
        head, arrival = self._expected[peer].popleft()
        with self._with(peer):
            arrival.wait()
        length, carried = _HEAD.unpack(head.numpy().data)
        yield memoryview(carried[:length])
        room = torch.empty(min(length, _PIECE_BYTES), dtype=torch.uint8, device="cpu")
        for first in range(_CARRIED, length, _PIECE_BYTES):
            piece = room[: length - first]
            with self._with(peer):
                self._engine.recv([piece], peer, _PIECE_TAG).wait()
            yield piece.numpy().data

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

    @contextmanager
    def _with(self, peer: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            message = f"rank {self.rank} lost touch with rank {peer}: {first_line(error)}"
            raise TareError(message, "system") from None

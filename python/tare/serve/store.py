"""The responses that a later request may continue. Each key has its own, in memory alone."""

from collections import OrderedDict
from typing import NamedTuple

from tare.serve.errors import ApiError
from tare.serve.settings import MAX_STORED_BYTES

_OVERHEAD_BYTES = 512


class Stored(NamedTuple):
    id: str
    #: As JSON: the response, and every item before its output. So it needs no earlier response.
    response: bytes
    history: bytes

    @property
    def size(self) -> int:
        return _OVERHEAD_BYTES + len(self.response) + len(self.history)


class UnresolvedError(ApiError):
    """A worker has met the ids of responses, and must be given those with the request again."""

    def __init__(self, message: str = "", ids: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.ids = ids


class Store:
    """The least recently used go first."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, Stored] = OrderedDict()
        self._bytes = 0

    def put(self, stored: Stored) -> None:
        self._kept[stored.id] = stored
        self._bytes += stored.size
        while self._bytes > MAX_STORED_BYTES:
            self.delete(next(iter(self._kept)))

    def get(self, id: str) -> Stored:
        if id not in self._kept:
            message = f"there is no response {id[:100]!r}: it was not stored, or has been dropped"
            raise ApiError(
                message, "previous_response_id", status=404, code="previous_response_not_found"
            )
        self._kept.move_to_end(id)
        return self._kept[id]

    def delete(self, id: str) -> None:
        self._bytes -= self.get(id).size
        del self._kept[id]

"""One request's hold on the server: its places in the queue, and the pieces of its answers."""

import asyncio
from collections.abc import AsyncIterator

from tare.answer import Piece
from tare.errors import TareError
from tare.serve.errors import ApiError
from tare.serve.service import Service
from tare.serve.settings import MAX_HELD_BYTES
from tare.serve.task import Choice


class Feed:
    """Leaving its `with` block cancels whatever still runs.

    Tokens stay with the engine until `pieces` is asked for more, so a slow client stalls only
    itself.
    """

    def __init__(self, service: Service, body_bytes: int) -> None:
        self._service, self._bytes, self._places = service, body_bytes, 0
        self._choices: dict[int, Choice] = {}
        self._ready: dict[int, None] = {}  # A set that keeps its order.
        self._has_news = asyncio.Event()

    def __enter__(self) -> "Feed":
        if self._service.draining:
            raise _shutting_down()
        if self._service.held_bytes + self._bytes > MAX_HELD_BYTES:
            raise _queue_full()
        self.reserve(1)
        self._service.held_bytes += self._bytes
        return self

    def __exit__(self, *_: object) -> None:
        self._service.places -= self._places
        self._service.held_bytes -= self._bytes
        for key in list(self._choices):
            self.drop(key)

    def reserve(self, places: int) -> None:
        """Makes this the number of places that the request holds."""
        service, capacity = self._service, self._service.settings.capacity
        if places > capacity:
            raise ApiError(f"the request asks for {places} answers; the server holds {capacity}")
        if service.places - self._places + places > capacity:
            raise _queue_full()
        service.places += places - self._places
        self._places = places

    def follow(self, choice: Choice) -> None:
        """Call this before awaiting anything after a submission, or news could be missed."""
        self._choices[choice.answer.id] = choice
        self._service.listeners[choice.answer.id] = self._note, choice.answer.generation.cancel

    def drop(self, key: int) -> None:
        del self._choices[key]
        self._ready.pop(key, None)
        _, cancel = self._service.listeners.pop(key)
        cancel()

    async def pieces(self) -> AsyncIterator[tuple[Choice, Piece]]:
        while self._choices:
            if not self._ready:
                self._has_news.clear()
                await self._has_news.wait()
                continue
            del self._ready[key := next(iter(self._ready))]
            choice = self._choices[key]
            if (piece := _read(choice)) is None:
                continue
            self._service.metrics.observe(choice, piece)
            if piece.finish_reason:
                self.drop(key)
            elif choice.guide and piece.tokens:
                mask = await asyncio.to_thread(choice.guide.mask_after, piece.tokens)
                choice.answer.generation.supply_mask(mask)
            yield choice, piece

    def _note(self, key: int) -> None:
        self._ready[key] = None
        self._has_news.set()


def _read(choice: Choice) -> Piece | None:
    try:
        piece = choice.answer.read()
    except TareError as error:
        # A request can rule out every token. Any other failure is the model's or the device's.
        raise ApiError(str(error), status=400 if "no token" in str(error) else 500) from error
    if piece is not None and piece.finish_reason == "cancelled":
        raise _shutting_down()
    return piece


def _queue_full() -> ApiError:
    return ApiError("the queue is full; try again soon", status=429, code="queue_full")


def _shutting_down() -> ApiError:
    return ApiError("the server is shutting down", status=503)

"""What one request holds in the server: its slots in the queue, and its answers in the engine."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from tare import _native
from tare.llm.chain import blaming
from tare.serve.errors import ApiError, shutting_down
from tare.serve.keys import Caller
from tare.serve.metrics import Pace
from tare.serve.responders import Outputs, Plan
from tare.serve.service import Service
from tare.serve.settings import MAX_HELD_BYTES
from tare.serve.workers import Steps

_OUTPUT_BYTES = 1 << 16  # No more outputs join a step that has this much.


@dataclass
class _Running:
    generation: _native.Generation
    pace: Pace


class Feed:
    """Leaving its `with` block cancels whatever still runs.

    Tokens stay with the engine until `follow` is asked for more, so a slow client stalls only
    itself.
    """

    def __init__(self, service: Service, caller: Caller, body_bytes: int) -> None:
        self._service, self.caller, self._bytes = service, caller, body_bytes
        self._slots = self._submitted = 0
        self._running: dict[int, _Running] = {}  # By the ids that the worker gave them.
        self._ready: dict[int, None] = {}  # A set that keeps its order.
        self._has_output = asyncio.Event()

    def __enter__(self) -> "Feed":
        if self._service.draining:
            raise shutting_down()
        self._require_room(self._bytes)
        self._reserve(1)
        self._service.held_bytes += self._bytes
        return self

    def __exit__(self, *_: object) -> None:
        self._service.slots -= self._slots
        self._service.held_bytes -= self._bytes
        for key in list(self._running):
            self._drop(key)

    async def follow(self, steps: Steps) -> AsyncGenerator[bytes, None]:
        """Relays messages between the worker and the engine, and yields the client's bytes.

        A stream's first part, which may be empty, comes once the engine has taken every answer.
        """
        self._reserve(steps.plan.answers)
        step, has_begun = steps.first, not steps.plan.stream
        while True:
            for key, method, arguments in step.commands:
                with blaming(step.names[key]) if key in step.names else contextlib.nullcontext():
                    if method == "submit":
                        await self._submit(key, steps.plan, *arguments)
                    elif key in self._running and method == "cancel":
                        self._drop(key)
                    elif key in self._running:
                        getattr(self._running[key].generation, method)(*arguments)
            if step.stored:
                self._service.stores[self.caller].put(step.stored)
            if step.data or (step.waits and not has_begun):
                has_begun = True
                yield step.data
            if step.is_last:
                return
            step = await steps.next(await self._next_outputs() if step.waits else [])

    def _require_room(self, size: int) -> None:
        if self._service.held_bytes + size > MAX_HELD_BYTES:
            raise _queue_full()

    def _reserve(self, slots: int) -> None:
        """Makes this the number of slots that the request holds."""
        service, capacity = self._service, self._service.settings.capacity
        if slots > capacity:
            raise ApiError(f"the request asks for {slots} answers; the server holds {capacity}")
        if service.slots - self._slots + slots > capacity:
            raise _queue_full()
        service.slots += slots - self._slots
        self._slots = slots

    async def _submit(self, key: int, plan: Plan, engine: int, serialised: bytes) -> None:
        service, request = self._service, _native.deserialise_request(serialised)
        asked = request.cache_salt
        request.cache_salt = self.caller.salt(asked)
        if not self.caller.is_first:
            request.priority = max(request.priority, 0)
        if request.image_count:  # Pixels may take far more than the body that brought them.
            self._require_room(len(serialised))
            self._bytes += len(serialised)
            service.held_bytes += len(serialised)
        is_peers_model = engine == 0 and not request.lora and not request.image_count
        if (
            is_peers_model
            and plan.answers_per_prompt
            and self._submitted % plan.answers_per_prompt == 0
        ):
            await service.remote_prefill.prefetch(request, self.caller.peer_salt(asked))
        if service.is_closed:
            raise shutting_down()
        request.notify(service.notifier)
        if plan.is_one_group:
            request.group = id(self)
        generation = service.llms[engine].engine.submit(request)
        self._submitted += 1
        self._running[key] = _Running(generation, Pace())
        service.listeners[generation.id] = lambda: self._note(key), generation.cancel

    async def _next_outputs(self) -> Outputs:
        outputs: Outputs = []
        size = 0
        while not outputs or (self._ready and size < _OUTPUT_BYTES):
            if not self._ready:
                self._has_output.clear()
                await self._has_output.wait()
                continue
            del self._ready[key := next(iter(self._ready))]
            running = self._running[key]
            if (output := running.generation.poll()) is None:
                continue
            if (reason := output.finish_reason) is _native.FinishReason.cancelled:
                raise shutting_down()
            if reason is not _native.FinishReason.none:
                self._drop(key)
            self._service.metrics.observe(running.pace, output.usage)
            outputs.append((key, serialised := _native.serialise_output(output)))
            size += len(serialised)
        return outputs

    def _note(self, key: int) -> None:
        self._ready[key] = None
        self._has_output.set()

    def _drop(self, key: int) -> None:
        generation = self._running.pop(key).generation
        self._ready.pop(key, None)
        del self._service.listeners[generation.id]
        generation.cancel()


def _queue_full() -> ApiError:
    return ApiError("the queue is full; try again soon", status=429, code="queue_full")

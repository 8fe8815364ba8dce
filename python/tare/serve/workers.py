"""The worker processes, as the event loop sees them.

A worker reads one request at a time, so that ending it harms no other. A light reply then moves to
the one worker that all such share, where a single message serves every stream. Any other stays
where it was read, and has that worker to itself.
"""

import asyncio
import contextlib
import itertools
import pickle
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from tare.core import worker
from tare.errors import LimitError, TareError
from tare.llm.api import LLM
from tare.serve import host
from tare.serve.body import Body
from tare.serve.errors import shutting_down
from tare.serve.host import Host
from tare.serve.remote import Description
from tare.serve.responders import Outputs, Plan, Reader, Responder, Step
from tare.serve.settings import MAX_OWN_WORKERS, QUICK_LANE, SLOW_LANE, STEP_LIMITS, Lane, Settings

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_NO_FORKER = "the process that starts the server's workers has ended"
_MAX_IDLE_WORKERS = 32
_MAX_REUSED_BYTES = 4 << 20  # A worker that has moved more may hold on to much memory.
# What its sessions hold is bounded by the server's capacity.
_SHARED_LIMITS = STEP_LIMITS._replace(bytes=1 << 40)


class Link:
    """The connection to a worker. Calls made while it is busy go together in its next message."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, lifeline: socket.socket
    ) -> None:
        self._reader, self._writer, self._lifeline = reader, writer, lifeline
        self._calls: list[worker.Call] = []
        self._waiting: list[asyncio.Future[Any]] = []  # Those sent, and then those in `_calls`.
        self._has_calls = asyncio.Event()
        self._failure: Exception | None = None
        self._pump = asyncio.create_task(self._exchange())
        self.limits = STEP_LIMITS
        self.moved_bytes = 0

    @property
    def is_alive(self) -> bool:
        return self._failure is None and not self._reader.at_eof()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def call(
        self,
        method: Callable[Concatenate[Host, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Awaitable[Result]:
        if not self.is_alive:
            raise self._failure or _lost()
        self._calls.append((method, arguments))
        self._waiting.append(asyncio.get_running_loop().create_future())
        self._has_calls.set()
        return self._waiting[-1]

    def forget(self, key: int) -> None:
        """Ends a session, before any later call runs. Nobody waits for the result."""
        self._calls.append((Host.forget, (key,)))
        self._waiting.append(unheard := asyncio.get_running_loop().create_future())
        unheard.cancel()
        self._has_calls.set()

    def close(self, failure: Exception) -> None:
        """Kills the worker. Calls that are waiting for it raise `failure`."""
        self._failure = self._failure or failure
        self._pump.cancel()
        self._writer.transport.abort()
        self._lifeline.close()
        self._settle([failure] * len(self._waiting))

    async def _exchange(self) -> None:
        while await self._has_calls.wait():
            self._has_calls.clear()
            self._writer.write(message := worker.frame((self.limits, self._calls)))
            self._calls = []
            try:
                [size] = worker.HEADER.unpack(await self._reader.readexactly(worker.HEADER.size))
                self._settle(pickle.loads(await self._reader.readexactly(size)))
            except (EOFError, OSError):
                return self.close(
                    _lost() if self.limits is _SHARED_LIMITS else self.limits.exceeded()
                )
            self.moved_bytes += len(message) + size
        return None

    def _settle(self, results: list[Any]) -> None:
        for future, result in zip(self._waiting, results, strict=False):
            if not future.done():
                (future.set_exception if isinstance(result, Exception) else future.set_result)(
                    result
                )
        del self._waiting[: len(results)]


class Steps(NamedTuple):
    plan: Plan
    first: Step
    next: Callable[[Outputs], Awaitable[Step]]


class Workers:
    """The constructor waits for the tokenizer to load. After that, only the event loop uses it."""

    def __init__(self, llms: Sequence[LLM], settings: Settings) -> None:
        self._forker = worker.Worker(host.fork_workers)
        if error := self._forker.exchange(
            (list(map(Description.of, llms)), settings), TareError(_NO_FORKER, "system")
        ):
            self._forker.close()
            raise error
        self._forker.channel.setblocking(False)
        self._links: set[Link] = set()
        self._idle: list[Link] = []
        self._shared: Link | None = None
        self._lanes = {lane: asyncio.Semaphore(lane.slots) for lane in (QUICK_LANE, SLOW_LANE)}
        self._own_workers = asyncio.Semaphore(MAX_OWN_WORKERS)
        self._keys = itertools.count()
        self._is_closed = False

    @property
    def failure(self) -> str:
        is_well = self._is_closed or self._forker.is_alive
        return "" if is_well else _NO_FORKER

    async def start(self) -> None:
        """Starts the workers that the first request will need."""
        self._idle = [await self._fork(), await self._fork()]
        self._forker.channel.send(host.PREPARE)

    def close(self) -> None:
        self._is_closed = True
        for link in self._links:
            link.close(shutting_down())
        self._forker.close()

    async def read(self, reader: Reader[Result], body: Body) -> Result:
        result: Result
        link, result = await self._read(body, lambda link: link.call(Host.read, reader, body))
        self._release(link)
        return result

    @contextlib.asynccontextmanager
    async def open(self, reader: Reader[Responder], body: Body) -> AsyncIterator[Steps]:
        """Leaving the block ends whatever work on the request is going on."""
        key = next(self._keys)
        read = partial(self._read, body, lambda link: link.call(Host.open, key, reader, body))
        async with contextlib.AsyncExitStack() as stack:
            link, (plan, start) = await read()
            if isinstance(start, Step) and not start.is_last:
                if must_wait := self._own_workers.locked():
                    self._release(link, key)
                await stack.enter_async_context(self._own_workers)
                if must_wait:
                    link, (plan, start) = await read()
            if isinstance(start, Step):
                stack.callback(self._release, link, key)
            else:
                self._release(link)
                link = await self._shared_link()
                stack.callback(link.forget, key)
                start = await link.call(Host.adopt, key, start)
            yield Steps(plan, start, lambda outputs: link.call(Host.step, key, outputs))

    async def _read(
        self, body: Body, call: Callable[[Link], Awaitable[Result]]
    ) -> tuple[Link, Result]:
        """A request that proves slow starts again in the slow lane, and so delays no quick one."""
        if len(body.data) <= QUICK_LANE.body_bytes:
            with contextlib.suppress(LimitError):
                return await self._read_in(QUICK_LANE, body, call)
        try:
            return await self._read_in(SLOW_LANE, body, call)
        except LimitError as error:
            raise LimitError(f"the request's JSON, chat template, text or schema {error}") from None

    async def _read_in(
        self, lane: Lane, body: Body, call: Callable[[Link], Awaitable[Result]]
    ) -> tuple[Link, Result]:
        async with self._lanes[lane]:
            link = await self._take()
            link.limits = lane.limits(len(body.data))
            try:
                result = await call(link)
            except (LimitError, asyncio.CancelledError):
                self._end(link)
                raise
            except Exception:
                self._release(link)
                raise
        link.limits = STEP_LIMITS
        return link, result

    async def _shared_link(self) -> Link:
        while self._shared is None or not self._shared.is_alive:
            link = await self._take()
            if self._shared is not None and self._shared.is_alive:  # Another request was quicker.
                self._release(link)
                continue
            if self._shared is not None:
                self._end(self._shared)
            self._shared, link.limits = link, _SHARED_LIMITS
        return self._shared

    async def _take(self) -> Link:
        while self._idle:
            if (link := self._idle.pop()).is_alive:
                return link
            self._end(link)
        return await self._fork()

    async def _fork(self) -> Link:
        if self._is_closed:
            raise shutting_down()
        with contextlib.ExitStack() as undo:
            try:
                ours, theirs = worker.Ends.pair()
                undo.callback(ours.close)
                with contextlib.closing(theirs):
                    descriptors = [end.fileno() for end in theirs]
                    socket.send_fds(self._forker.channel, [host.FORK], descriptors)
                streams = await asyncio.open_unix_connection(sock=ours.channel, limit=1 << 20)
            except OSError as error:
                raise TareError(f"cannot start a worker process: {error}", "system") from error
            undo.pop_all()
        self._links.add(link := Link(*streams, ours.lifeline))
        return link

    def _release(self, link: Link, key: int | None = None) -> None:
        is_fit = link.is_alive and not link.is_busy and link.moved_bytes <= _MAX_REUSED_BYTES
        if not is_fit or len(self._idle) >= _MAX_IDLE_WORKERS:
            self._end(link)
            return
        if key is not None:
            link.forget(key)
        link.moved_bytes = 0
        self._idle.append(link)

    def _end(self, link: Link) -> None:
        link.close(_lost())
        self._links.discard(link)


def _lost() -> TareError:
    return TareError("the request's worker process has been killed", "system")

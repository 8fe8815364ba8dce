"""Reads a request's body, and sends its answer: whole, or as server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tare.serve.errors import ApiError, as_api_error
from tare.serve.feed import Feed
from tare.serve.fields import Fields, parse_json
from tare.serve.service import Service
from tare.serve.settings import MAX_BODY_BYTES, PATIENCE_SECONDS
from tare.serve.task import Json, Task

Result = TypeVar("Result")

_LIGHT_BODY_BYTES = 2048
_GRAMMAR_FIELDS = (b'"response_format"', b'"tools"')
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def admit(request: web.Request, service: Service) -> Feed:
    size = request.content_length
    if size is None or "Content-Encoding" in request.headers:
        size = MAX_BODY_BYTES
    if size > MAX_BODY_BYTES:
        raise _too_large()
    return Feed(service, size)


async def read(request: web.Request, service: Service, parse: Callable[[Fields], Result]) -> Result:
    """Gives the body to `parse`, off the event loop unless that will be quick."""
    try:
        body = await asyncio.wait_for(request.read(), PATIENCE_SECONDS)
    except asyncio.TimeoutError:
        raise ApiError(f"the body took over {PATIENCE_SECONDS} s to arrive", status=408) from None
    except web.HTTPRequestEntityTooLarge:
        raise _too_large() from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise ApiError("the body is cut short, or its encoding is broken") from None

    def work() -> Result:
        return parse(Fields(parse_json(body)))

    # An escape, or UTF-16, could spell the name of a field.
    if len(body) < _LIGHT_BODY_BYTES and not any(
        word in body for word in (*_GRAMMAR_FIELDS, b"\\u00", b"\0")
    ):
        return work()
    has_grammar = any(word in body for word in _GRAMMAR_FIELDS)
    pool = service.compilers if has_grammar else service.readers
    return await asyncio.get_running_loop().run_in_executor(pool, work)


async def answer(
    request: web.Request, service: Service, kind: Callable[[Any, Fields], Task]
) -> web.StreamResponse:
    """Serves a chat or a completion."""
    with admit(request, service) as feed:
        task = await read(request, service, lambda fields: kind(service.model, fields))
        feed.reserve(len(task.choices))
        for index, choice in enumerate(task.choices):
            prompt = task.prompts[index // task.n]
            # A prompt that is scored has to be read here, whatever is cached.
            if index % task.n == 0 and task.prompt_logprobs is None:
                await service.split.prefetch(prompt, task.options)
            task.submit(index, prompt, service.notifier, watched=task.stream)
            feed.follow(choice)

        async def chunks() -> AsyncIterator[Json]:
            async for choice, piece in feed.pieces():
                if (part := choice.add(piece)) is not None:
                    yield task.chunk([part])
            if task.include_usage:
                yield task.chunk([]) | {"usage": task.usage()}

        return await (stream(request, chunks()) if task.stream else gather(chunks(), task.whole))


async def gather(chunks: AsyncIterator[Json], whole: Callable[[], Json]) -> web.Response:
    async for _ in chunks:
        pass
    return web.json_response(whole(), dumps=_to_json)


async def stream(request: web.Request, chunks: AsyncIterator[Json]) -> web.StreamResponse:
    response = web.StreamResponse(headers=_EVENT_HEADERS)
    try:
        await response.prepare(request)
        try:
            async for chunk in chunks:
                await response.write(_event(chunk))
        except ConnectionError:
            raise
        except Exception as error:
            await response.write(_event(as_api_error(error).body()))
        await response.write_eof(b"data: [DONE]\n\n")
    except ConnectionError:
        pass  # The client has gone.
    return response


def _event(value: Json) -> bytes:
    return f"data: {_to_json(value)}\n\n".encode()


def _too_large() -> ApiError:
    return ApiError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", status=413)

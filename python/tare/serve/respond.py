"""Takes a request's body, and sends its answer: whole, or as server-sent events."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tare.serve.body import Body, too_large
from tare.serve.endpoints import Endpoint
from tare.serve.errors import ApiError, as_api_error
from tare.serve.feed import Feed
from tare.serve.responders import Plan, Reader, Responder, event
from tare.serve.service import Service
from tare.serve.settings import CLIENT_TIMEOUT_SECONDS, MAX_BODY_BYTES
from tare.serve.store import UnresolvedError

_JSON_HEADERS = {"Content-Type": "application/json; charset=utf-8"}
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def admit(request: web.Request, service: Service) -> Feed:
    size = request.content_length
    if size is None or "Content-Encoding" in request.headers:
        size = MAX_BODY_BYTES
    if size > MAX_BODY_BYTES:
        raise too_large()
    return Feed(service, service.keys.caller(request.headers), size)


async def read(request: web.Request) -> Body:
    try:
        data = await asyncio.wait_for(request.read(), CLIENT_TIMEOUT_SECONDS)
    except asyncio.TimeoutError:
        raise ApiError(
            f"the body took over {CLIENT_TIMEOUT_SECONDS} s to arrive", status=408
        ) from None
    except web.HTTPRequestEntityTooLarge:
        raise too_large() from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise ApiError("the body is cut short, or its encoding is broken") from None
    return Body(data, request.headers.get("Content-Encoding", "identity"))


async def answer(request: web.Request, service: Service, endpoint: Endpoint) -> web.StreamResponse:
    with admit(request, service) as feed:
        async with reply(service, feed, endpoint.reader, await read(request)) as (plan, parts):
            return await (
                _stream(request, parts, endpoint.ending) if plan.stream else _whole(request, parts)
            )


@contextlib.asynccontextmanager
async def reply(
    service: Service, feed: Feed, reader: Reader[Responder], body: Body
) -> AsyncIterator[tuple[Plan, AsyncIterator[bytes]]]:
    """Has a worker read the body, and gives the bytes of the answer as they come."""
    async with contextlib.AsyncExitStack() as stack:
        try:
            steps = await stack.enter_async_context(service.workers.open(reader, body))
        except UnresolvedError as unresolved:
            earlier = {id: service.stores[feed.caller].get(id) for id in unresolved.ids}
            reader = replace(reader, make=partial(reader.make, earlier=earlier))  # type: ignore[call-arg]
            steps = await stack.enter_async_context(service.workers.open(reader, body))
        yield steps.plan, await stack.enter_async_context(contextlib.aclosing(feed.follow(steps)))


def refusal(error: Exception, path: str) -> web.Response:
    if isinstance(error, web.HTTPException):
        error = ApiError(error.reason, status=error.status)
    known = as_api_error(error)
    headers = _ERROR_HEADERS.get(known.status)
    return web.json_response(known.body(path), status=known.status, headers=headers)


def break_off(request: web.Request) -> None:
    """Drops the connection: the status has been sent, and the body must not look complete."""
    if request.transport is not None:
        request.transport.abort()


async def _whole(request: web.Request, parts: AsyncIterator[bytes]) -> web.StreamResponse:
    first = await anext(parts)
    if (second := await anext(parts, None)) is None:
        return web.Response(body=first, headers=_JSON_HEADERS)
    response = web.StreamResponse(headers=_JSON_HEADERS)
    try:
        await response.prepare(request)
        await response.write(first + second)
        async for part in parts:
            await response.write(part)
    except Exception:
        break_off(request)
    return response


async def _stream(
    request: web.Request, parts: AsyncIterator[bytes], ending: bytes
) -> web.StreamResponse:
    first = await anext(parts)
    response = web.StreamResponse(headers=_EVENT_HEADERS)
    try:
        await response.prepare(request)
        try:
            await response.write(first)
            async for part in parts:
                await response.write(part)
        except ConnectionError:
            raise
        except Exception as error:
            await response.write(event(as_api_error(error).body(request.path)))
        await response.write_eof(ending)
    except ConnectionError:
        pass  # The client has gone.
    return response

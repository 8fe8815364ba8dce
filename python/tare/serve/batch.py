"""OpenAI's batch files, answered by the server's own endpoints, with no socket between."""

import asyncio
import json
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from tare.errors import TareError
from tare.serve import respond
from tare.serve.body import Body, parse_json, too_large
from tare.serve.endpoints import ENDPOINTS
from tare.serve.errors import ApiError, as_api_error
from tare.serve.feed import Feed
from tare.serve.journal import Journal, numbered_lines
from tare.serve.keys import Caller
from tare.serve.requests import Json
from tare.serve.service import Service
from tare.serve.settings import MAX_BODY_BYTES

_SYNC_SECONDS = 5


async def run(
    service: Service, journal: Journal, at_once: int, on_answer: Callable[[], None]
) -> None:
    loop = asyncio.get_running_loop()
    lines, synced = _requests(journal), loop.time()

    async def work() -> None:
        nonlocal synced
        for number, custom_id, asked in lines:
            result = await _answer(service, number, asked)
            failed = result["error"] is not None
            journal.add(
                number,
                {"id": f"batch_req_{number}", "custom_id": custom_id, **result},
                failed=failed,
            )
            on_answer()
            if loop.time() > synced + _SYNC_SECONDS:
                journal.sync()
                synced = loop.time()

    loop.add_reader(service.notifier.fileno(), service.dispatch)
    tasks = []
    try:
        await service.workers.start()
        tasks = [asyncio.create_task(work()) for _ in range(at_once)]
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        service.close()
        loop.remove_reader(service.notifier.fileno())


def _requests(journal: Journal) -> Iterator[tuple[int, Any, Json | ApiError]]:
    """The lines that have no answer yet, each with its id, and its request or why it has none."""
    first_lines: dict[str, int] = {}
    for number, line in numbered_lines(journal.source):
        custom_id = None
        try:
            if len(line) > MAX_BODY_BYTES:
                raise too_large()
            asked = parse_json(line)
            if not isinstance(asked, dict) or not isinstance(
                custom_id := asked.get("custom_id"), str
            ):
                raise ApiError("it must be an object whose custom_id is a string", "custom_id")
            if (first := first_lines.setdefault(custom_id, number)) != number:
                raise ApiError(f"line {first} has the same custom_id", "custom_id")
            if str(asked.get("url")) not in ENDPOINTS or asked.get("method", "POST") != "POST":
                raise ApiError(f"it must POST to one of {', '.join(ENDPOINTS)}", "url")
            if not isinstance(asked.get("body"), dict) or asked["body"].get("stream"):
                raise ApiError("its body must be an object that asks for no stream", "body")
        except ApiError as error:
            asked = error
        if number not in journal.places:
            yield number, custom_id, asked


async def _answer(service: Service, number: int, asked: Json | ApiError) -> Json:
    response = None
    try:
        if isinstance(asked, ApiError):
            raise asked
        response = {"status_code": 200, "request_id": f"req_{secrets.token_hex(12)}"}
        body = Body(json.dumps(asked["body"]).encode())
        with Feed(service, Caller(), 0) as feed:
            async with respond.reply(service, feed, ENDPOINTS[asked["url"]].reader, body) as (
                _,
                parts,
            ):
                whole = json.loads(b"".join([part async for part in parts]))
        return {"response": response | {"body": whole}, "error": None}
    except TareError as error:
        # What is not this line's fault must not be recorded as its answer.
        if service.failure or error.kind == "system":
            raise
        known = as_api_error(error)
        if response:
            response |= {"status_code": known.status, "body": known.body()}
        why = {"code": known.code or "invalid_request", "message": f"line {number}: {known}"}
        return {"response": response, "error": why}

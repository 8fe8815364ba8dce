"""/v1/kv: prefills a prompt for another server, and streams its keys and values meanwhile."""

import asyncio
import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from aiohttp import web
from prometheus_client import Counter

from tare import _native
from tare.core.values import assign
from tare.serve import respond
from tare.serve.conversions import read_export
from tare.serve.errors import ApiError
from tare.serve.requests import ExportRequest
from tare.serve.responders import Reader
from tare.serve.service import Service
from tare.serve.settings import MAX_EXPORTS, MAX_NOISE_BYTES

_WRITE_BYTES = 1 << 20
_BINARY = {"Content-Type": "application/octet-stream"}
_EXPORT = Reader(ExportRequest, read_export)


class KvEndpoints:
    """Creating this reads the weights again, and measures each compression profile."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._costs = _native.measure_profiles(service.llms[0].engine)
        self._noise = memoryview(os.urandom(1 << 20))
        self._exports = 0
        self._threads = ThreadPoolExecutor(MAX_EXPORTS, "tare-export")
        self._sent_tokens, self._sent_bytes = (
            Counter(
                f"tare_kv_sent_{unit}",
                f"The {unit} of the KV streams that were sent whole.",
                ["profile"],
                registry=service.metrics.registry,
            )
            for unit in ("tokens", "bytes")
        )

    def add_to(self, app: web.Application) -> None:
        app.router.add_post("/v1/kv", self._export)
        app.router.add_get("/v1/kv/profiles", self._profiles)
        app.router.add_get("/v1/kv/noise", self._send_noise, allow_head=False)

    async def _profiles(self, _: web.Request) -> web.Response:
        return web.json_response(
            {cost.profile.name: {"ratio": cost.ratio, "speed": cost.speed} for cost in self._costs}
        )

    async def _send_noise(self, request: web.Request) -> web.StreamResponse:
        """Random bytes for timing the link, so that nothing on the way can compress them."""
        asked = request.query.get("bytes", "")
        if not (asked.isdecimal() and len(asked) < 16 and int(asked) <= MAX_NOISE_BYTES):
            raise ApiError(f"bytes must be from 0 to {MAX_NOISE_BYTES}", "bytes")
        response = web.StreamResponse(headers=_BINARY)
        response.content_length = size = int(asked)
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            for left in range(size, 0, -len(self._noise)):
                await response.write(self._noise[:left])
        return response

    async def _export(self, request: web.Request) -> web.StreamResponse:
        with respond.admit(request, self._service) as feed:
            asked = await self._service.workers.read(_EXPORT, await respond.read(request))
            options = _native.ExportOptions()
            assign(options, profile=asked.profile, cache_salt=feed.caller.salt(asked.cache_salt))
            options.held_tokens, options.stream_salt = asked.held_tokens, asked.stream_salt
            if self._exports == MAX_EXPORTS:
                message = f"{MAX_EXPORTS} prompts are being sent already; try again soon"
                raise ApiError(message, status=429, code="queue_full")
            stream = _native.PrefixExport(self._service.llms[0].engine, asked.prompt, options)
            self._exports += 1
            try:
                return await self._send(request, stream)
            finally:
                self._exports -= 1
                stream.cancel()

    async def _send(self, request: web.Request, stream: _native.PrefixExport) -> web.StreamResponse:
        """Each run of pages is compressed while the one before it is being sent."""
        response = web.StreamResponse(headers=_BINARY)
        code_next = partial(asyncio.get_running_loop().run_in_executor, self._threads, stream.next)
        coding = code_next()
        try:
            await response.prepare(request)
            while piece := await coding:
                coding = code_next()
                for start in range(0, len(piece), _WRITE_BYTES):
                    await response.write(memoryview(piece)[start : start + _WRITE_BYTES])
        except Exception:
            respond.break_off(request)
            return response
        finally:
            if not coding.cancel() and not coding.cancelled():
                coding.exception()  # Or asyncio would report that nobody saw it.
        report = stream.report()
        self._sent_tokens.labels(report.profile.name).inc(report.tokens)
        self._sent_bytes.labels(report.profile.name).inc(report.bytes)
        return response

"""The client of another server's /v1/kv. It trusts nothing that comes back."""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import aiohttp

from tare import _native
from tare.errors import TareError, first_line
from tare.llm.options import make_request
from tare.serve.body import parse_json
from tare.serve.settings import MAX_NOISE_BYTES, Prefill

_MAX_REPLY_BYTES = 1 << 16
_READ_BUFFER_BYTES = 4 << 20
_TOKENS_AT_ONCE = 1 << 15
# Noise is asked for in growing amounts, until one takes long enough to outlast a link's bursts.
_LEAST_NOISE_BYTES = 1 << 17
_NOISE_SECONDS = 0.06
_SAMPLE_WEIGHT = 0.5  # Of each new measurement in a moving average.


class DeclinedError(TareError):
    """The peer is well, but is too busy for this prompt or has no room for it."""


class Peer:
    """Every fault of the peer or the link is a TareError. It belongs to an event loop."""

    def __init__(
        self, url: str, engine: _native.Engine, settings: Prefill, threads: Executor
    ) -> None:
        self.url, self._engine, self._settings = url, engine, settings
        self.link_speed = 0.0  # Bytes a second.
        self._costs: dict[_native.KvProfile, _native.ProfileCost] = {}
        self._off_loop = partial(asyncio.get_running_loop().run_in_executor, threads)
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {},
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["Accept-Encoding"],
            read_bufsize=_READ_BUFFER_BYTES,
        )

    async def close(self) -> None:
        await self._session.close()

    async def handshake(self) -> None:
        """Checks that the peer has this model and cache, and measures what `choose` needs."""
        # A single token has no whole page, so its stream is just a header.
        request = make_request([0], {})
        await self.fetch(request, await self.open_import(request), _native.KvProfile.raw)
        async with self._reply("GET", "/v1/kv/profiles") as response:
            self._costs = _read_costs(await self._read_json(response))
        self.link_speed = await self._time_link()

    async def remeasure(self) -> None:
        self.link_speed += _SAMPLE_WEIGHT * (await self._time_link() - self.link_speed)

    def choose(self, kv_floor: _native.KvProfile) -> _native.KvProfile:
        asked = _native.KvProfile.__members__.get(self._settings.profile)
        if asked is not None and _native.is_within(asked, kv_floor):
            return asked
        return _native.choose_profile(list(self._costs.values()), self.link_speed, kv_floor)

    async def open_import(self, request: _native.Request) -> _native.PrefixImport:
        return await self._off_loop(_native.PrefixImport, self._engine, request, "its stream")

    async def fetch(
        self,
        request: _native.Request,
        into: _native.PrefixImport,
        profile: _native.KvProfile,
        salt: str = "",
    ) -> _native.PrefixReport:
        """Only a whole run of pages counts as progress, so a trickle of bytes is a stall too.

        `salt` is the cache salt under which the peer keeps its own copy of the pages.
        """
        fields = {
            "held_tokens": into.held_tokens,
            "cache_salt": salt,
            "stream_salt": request.cache_salt,
            "profile": profile.name,
        }
        body = await _json_with_prompt(fields, request.prompt)
        deadline, arrived = time.monotonic() + self._settings.timeout, into.arrived_tokens
        async with self._reply("POST", "/v1/kv", data=body) as response:
            while piece := await _read_by(deadline, response):
                await self._off_loop(into.feed, piece)
                if into.arrived_tokens > arrived:
                    deadline = time.monotonic() + self._settings.timeout
                    arrived = into.arrived_tokens
        report = await self._off_loop(into.finish)
        if report.tokens and (cost := self._costs.get(report.profile)):
            cost.ratio += _SAMPLE_WEIGHT * (report.raw_bytes / report.bytes - cost.ratio)
        return report

    async def _time_link(self) -> float:
        size = _LEAST_NOISE_BYTES
        while True:
            async with self._reply("GET", f"/v1/kv/noise?bytes={size}") as response:
                start, left = time.monotonic(), size
                while left > 0:
                    if not (piece := await _read_by(start + self._settings.timeout, response)):
                        raise TareError("its noise is cut short")
                    left -= len(piece)
            seconds = time.monotonic() - start
            if seconds > _NOISE_SECONDS or size >= MAX_NOISE_BYTES:
                return size / seconds
            size = min(4 * size, MAX_NOISE_BYTES)

    @contextlib.asynccontextmanager
    async def _reply(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        timeout = self._settings.timeout
        try:
            asking = self._session.request(
                method, self.url + path, allow_redirects=False, **options
            )
            async with await asyncio.wait_for(asking, timeout) as response:
                if response.status != 200:
                    raise _refusal(response.status)
                yield response
        except asyncio.TimeoutError:
            raise TareError(f"it stalled for {timeout:g} s") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise TareError(first_line(error)[:200]) from None

    async def _read_json(self, response: aiohttp.ClientResponse) -> Any:
        deadline, text = time.monotonic() + self._settings.timeout, b""
        while piece := await _read_by(deadline, response):
            if len(text := text + piece) > _MAX_REPLY_BYTES:
                raise TareError("its list of profiles is too long")
        return parse_json(text)


async def _json_with_prompt(fields: dict[str, Any], prompt: Sequence[int]) -> bytes:
    """The event loop gets a turn between the parts of a long prompt."""
    parts = []
    for start in range(0, len(prompt), _TOKENS_AT_ONCE):
        parts.append(json.dumps(prompt[start : start + _TOKENS_AT_ONCE])[1:-1])
        await asyncio.sleep(0)
    return f'{{"prompt": [{",".join(parts)}], {json.dumps(fields)[1:]}'.encode()


def _refusal(status: int) -> TareError:
    """The peer's own words are left out: they could quote a prompt."""
    hints = {401: "; see --prefill-api-key", 404: "; was it started with --serve-kv?"}
    kind = DeclinedError if status in (400, 413, 429) else TareError
    return kind(f"it answered with status {status}{hints.get(status, '')}")


async def _read_by(deadline: float, response: aiohttp.ClientResponse) -> bytes:
    return await asyncio.wait_for(response.content.readany(), deadline - time.monotonic())


def _read_costs(listed: Any) -> dict[_native.KvProfile, _native.ProfileCost]:
    """Profiles that only a later version knows are left out."""
    try:
        costs = [
            _native.ProfileCost(profile, listed[name]["ratio"], listed[name]["speed"])
            for name, profile in _native.KvProfile.__members__.items()
            if name in listed
        ]
        if all(0 < value < math.inf for cost in costs for value in (cost.ratio, cost.speed)):
            return {cost.profile: cost for cost in costs}
    except (TypeError, KeyError):
        pass
    raise TareError("its list of profiles is malformed")

"""The server's life: its socket, its signals, and its end."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
from collections.abc import Callable, Sequence

from aiohttp import web

from tare.errors import TareError
from tare.llm.api import LLM
from tare.serve.app import make_app
from tare.serve.guard import Guard, is_loopback
from tare.serve.service import Service
from tare.serve.settings import CLIENT_TIMEOUT_SECONDS, Settings

_CHECK_SECONDS = 1.0
_DRAIN_CHECK_SECONDS = 0.02
_FAREWELL_SECONDS = 1.0


def bind(host: str, port: int) -> socket.socket:
    """Takes the port before the model loads. Connections are refused until it has."""
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Connections inherit this, by which the kernel drops a client that has stopped reading.
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, CLIENT_TIMEOUT_SECONDS * 1000
        )
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "not a host name"
        raise TareError(f"cannot listen on {host}:{port}: {cause}") from error
    return listener


def serve(
    llms: Sequence[LLM], settings: Settings, listener: socket.socket, say: Callable[[str], None]
) -> None:
    """Returns after SIGTERM or SIGINT, and raises if the engine stops."""
    with contextlib.suppress(ValueError, OSError):
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    service = Service(llms, settings)

    async def main() -> None:
        signals = asyncio.Semaphore(0)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signals.release)
        await run(service, listener, signals, say)

    gc.freeze()  # So that no collection has to visit what the imports made.
    asyncio.run(main())


async def run(
    service: Service,
    listener: socket.socket,
    signals: asyncio.Semaphore,
    say: Callable[[str], None],
) -> None:
    """The first signal lets the requests in progress finish; a second cancels them."""
    loop, settings = asyncio.get_running_loop(), service.settings
    host, port = listener.getsockname()[:2]
    # aiohttp would log malformed requests, and so parts of prompts.
    silent = logging.Logger("tare.serve", logging.CRITICAL)
    runner = web.AppRunner(
        make_app(service, Guard(settings, service.keys, is_loopback=is_loopback(host))),
        handler_cancellation=True,
        shutdown_timeout=_FAREWELL_SECONDS,
        auto_decompress=False,  # A worker does that.
        access_log=None,
        logger=silent,
    )
    await runner.setup()
    loop.add_reader(service.notifier.fileno(), service.dispatch)
    try:
        await service.workers.start()
        await service.remote_prefill.connect(say)
        site = web.SockSite(runner, listener, backlog=2048)
        await site.start()
        if not settings.api_keys and not is_loopback(host):
            say("tare: there is no --api-key, so anyone who can reach this port may use the model")
        names = ", ".join([settings.names[0], *settings.further_names])
        say(f"Serving {names} at http://{f'[{host}]' if ':' in host else host}:{port}")
        while not await _signalled(signals, _CHECK_SECONDS):
            if failure := service.failure:
                raise TareError(failure, "system")

        service.draining = True
        await site.stop()
        if service.slots:
            say(f"tare: finishing the requests in progress, for up to {settings.drain_seconds:g} s")
        deadline = loop.time() + settings.drain_seconds
        while service.slots and loop.time() < deadline:
            if await _signalled(signals, _DRAIN_CHECK_SECONDS):
                break
    finally:
        service.close()
        await runner.cleanup()
        await service.remote_prefill.close()
        loop.remove_reader(service.notifier.fileno())


async def _signalled(signals: asyncio.Semaphore, seconds: float) -> bool:
    try:
        return await asyncio.wait_for(signals.acquire(), seconds)
    except asyncio.TimeoutError:
        return False

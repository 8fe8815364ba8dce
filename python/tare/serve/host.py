"""What runs in the server's workers.

One process loads the tokenizer, and then only forks. So a new worker is ready within milliseconds,
and shares that memory with the others.
"""

import contextlib
import gc
import io
import os
import pickle
import resource
import signal
import socket
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from tare import _native
from tare.core import worker
from tare.errors import LimitError, TareError
from tare.llm.guide import STACK_BYTES
from tare.serve import endpoints  # noqa: F401  Before any fork.
from tare.serve.body import Body
from tare.serve.model import Models
from tare.serve.remote import Description, Outbox, RemoteEngine, RemoteLLM
from tare.serve.responders import Outputs, Plan, Reader, Responder, Session, Step
from tare.serve.settings import Settings
from tare.text import template

#: What the server asks of the process that forks. The first comes with the new worker's sockets.
FORK, PREPARE = b"f", b"p"

_MAX_LIGHT_BYTES = 4 << 20


class Opened(NamedTuple):
    plan: Plan
    #: A light responder, pickled for the shared worker; or the first step of one that stays here.
    start: bytes | Step


class Host:
    """A worker's state. The server calls its methods, and numbers the sessions."""

    def __init__(self, descriptions: list[Description], settings: Settings) -> None:
        self._outbox, self._notifier = Outbox(), _native.Notifier()
        llms = [
            RemoteLLM(each, RemoteEngine(self._outbox, at)) for at, each in enumerate(descriptions)
        ]
        self._models = Models(llms, settings)
        self._sessions: dict[int, Session] = {}
        self._speakers = [llm for llm in llms if llm.has_tokenizer and not llm.info.embedding_width]
        #: Objects that every worker has. Each is pickled as its index in this list.
        self._common: list[object] = [*self._models, *llms]
        for llm in self._speakers:
            self._common += [llm.tokenizer, llm.chat_format]
            if llm.chat_format.has_template:
                # A broken template stops the start. One that runs away fails only the chats.
                with contextlib.suppress(LimitError):
                    llm.chat_format.prepare()
        template.end_workers()
        self._indices = {id(each): index for index, each in enumerate(self._common)}

    def prepare(self) -> None:
        """Does once what each worker would do on first use. A failure waits for its request."""
        for llm in self._speakers:
            with contextlib.suppress(TareError):
                _ = llm.guide_compiler

    def read(self, reader: Reader[Any], body: Body) -> Any:
        return reader(self._models, body)

    def open(self, key: int, reader: Reader[Responder], body: Body) -> Opened:
        responder = reader(self._models, body)
        if responder.is_light and len(pickled := self._pickle(responder)) <= _MAX_LIGHT_BYTES:
            return Opened(responder.plan, pickled)
        return Opened(responder.plan, self._start(key, responder))

    def adopt(self, key: int, pickled: bytes) -> Step:
        common = self._common

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> object:
                return common[index]

        return self._start(key, Unpickler(io.BytesIO(pickled)).load())

    def step(self, key: int, outputs: Outputs) -> Step:
        return self._sessions[key].step(outputs)

    def forget(self, key: int) -> None:
        self._sessions.pop(key, None)

    def _start(self, key: int, responder: Responder) -> Step:
        session = Session(responder, self._outbox, self._notifier)
        step = session.step([])
        self._sessions[key] = session
        return step

    def _pickle(self, responder: Responder) -> bytes:
        indices = self._indices

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return indices.get(id(value))

        Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(responder)
        return file.getvalue()


def fork_workers(channel: socket.socket) -> None:
    """Takes the arguments of Host, answers with an error or None, and then takes orders."""
    worker.set_limit(resource.RLIMIT_STACK, STACK_BYTES)
    try:
        host = Host(*worker.receive(channel))
    except TareError as error:
        channel.sendall(worker.frame(error))
        return
    channel.sendall(worker.frame(None))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the workers.
    while True:
        order, descriptors, _, _ = socket.recv_fds(channel, 1, 2)
        if order == PREPARE:
            host.prepare()
        elif len(descriptors) == 2:
            ends = worker.Ends(*(socket.socket(fileno=each) for each in descriptors))
            gc.freeze()  # Or a worker's collections would write to every page, and so copy it.
            with contextlib.closing(ends), contextlib.suppress(OSError):
                if os.fork() == 0:
                    _be_worker(host, ends, channel)
        elif not order:
            return


def _be_worker(host: Host, ends: worker.Ends, parents_channel: socket.socket) -> NoReturn:
    try:
        parents_channel.close()
        worker.hold(ends)
        with contextlib.suppress(OSError):  # If the machine runs out of memory, end this first.
            Path("/proc/self/oom_score_adj").write_text("1000")
        worker.answer_calls(ends.channel, host)
    finally:
        os._exit(0)

"""What all requests share: the model, the engine's news, and the room that there is."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tare import _native
from tare.llm import LLM
from tare.serve.metrics import Metrics
from tare.serve.model import Model
from tare.serve.settings import Settings
from tare.serve.split import Split

# llguidance follows a schema's $refs by recursion, with several kilobytes for each key on the way.
_STACK_BYTES = 128 << 20


class Service:
    """Belongs to the event loop's thread."""

    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.model, self.settings = Model(llm, settings), settings
        self.metrics = Metrics(llm)
        self.split = Split(llm.engine, settings.prefill, self.metrics.registry)
        self.notifier = _native.Notifier()
        #: Whom to tell when the generation of an id has news, and how to cancel it.
        self.listeners: dict[int, tuple[Callable[[int], None], Callable[[], None]]] = {}
        #: Answers, and bytes of bodies, in the requests that are in progress.
        self.places = self.held_bytes = 0
        self.draining = False
        threading.stack_size(_STACK_BYTES)
        # A slow schema holds up only other schemas. Masks are computed in asyncio's own pool.
        self.readers = ThreadPoolExecutor(2, "tare-reader")
        self.compilers = ThreadPoolExecutor(2, "tare-compiler")

    @property
    def failure(self) -> str:
        """Why the engine has stopped, if it has."""
        return self.model.llm.engine.stats().failure

    def dispatch(self) -> None:
        """To be called when the notifier is readable."""
        for key in self.notifier.take():
            if listener := self.listeners.get(key):
                listener[0](key)

    def cancel_all(self) -> None:
        for _, cancel in self.listeners.values():
            cancel()

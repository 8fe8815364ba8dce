"""What all requests share: the models, the workers, the engines' notifier and the queue's slots."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from tare import _native
from tare.llm.api import LLM
from tare.serve.disaggregation import RemotePrefill
from tare.serve.keys import Caller, Keys
from tare.serve.metrics import Metrics
from tare.serve.model import Models
from tare.serve.settings import Settings
from tare.serve.store import Store
from tare.serve.workers import Workers


class Service:
    """Belongs to the event loop's thread."""

    def __init__(self, llms: Sequence[LLM], settings: Settings) -> None:
        self.llms, self.settings = llms, settings
        self.models = Models(llms, settings)
        self.stores: dict[Caller, Store] = defaultdict(Store)
        self.keys = Keys(settings.api_keys)
        self.workers = Workers(llms, settings)
        self.metrics = Metrics(llms)
        self.remote_prefill = RemotePrefill(llms[0].engine, settings.prefill, self.metrics.registry)
        self.notifier = _native.Notifier()
        #: What to call when the generation of an id has output, and how to cancel it.
        self.listeners: dict[int, tuple[Callable[[], None], Callable[[], None]]] = {}
        #: Answers, and bytes of bodies, in the requests that are in progress.
        self.slots = self.held_bytes = 0
        self.draining = self.is_closed = False

    @property
    def failure(self) -> str:
        """Why it can answer no more requests, if that is so."""
        for llm in self.llms:
            if failure := llm.engine.stats().failure:
                return f"the engine has stopped: {failure}"
        return self.workers.failure

    def dispatch(self) -> None:
        """To be called when the notifier is readable."""
        for key in self.notifier.take():
            if listener := self.listeners.get(key):
                listener[0]()

    def close(self) -> None:
        """Every request in progress gets a 503."""
        self.draining = self.is_closed = True
        self.workers.close()
        for _, cancel in self.listeners.values():
            cancel()

"""A request that has been read, from its submission to its last byte. It lives in a worker."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, cast

from tare import _native
from tare.llm.answer import Piece
from tare.serve.body import Body, read_as
from tare.serve.logprobs import ChatScore
from tare.serve.model import Models
from tare.serve.remote import Command, Outbox, RemoteGeneration
from tare.serve.requests import Json
from tare.serve.store import Stored
from tare.serve.task import Choice, Task

Result = TypeVar("Result", covariant=True)

#: Generations' ids, each with a serialised Output.
Outputs = list[tuple[int, bytes]]

# A step ends once it has this much for the event loop to do.
_STEP_BYTES = 1 << 20
_STEP_COMMANDS = 64
_LIGHT_CHOICES = 16
_LIGHT_STOP_CHARACTERS = 1024

_to_json = json.JSONEncoder(
    separators=(",", ":"), check_circular=False, default=ChatScore.json
).encode


class Plan(NamedTuple):
    """What the event loop needs to know of a reply."""

    stream: bool = False
    answers: int = 1
    #: How many answers in a row have one prompt, which a peer may prefill. Zero if it may not.
    answers_per_prompt: int = 0
    #: Whether its answers get one share of a busy engine. Those that wait for each other do not.
    is_one_group: bool = True


class Responder(ABC):
    plan = Plan()
    #: Whether it costs so little for each token that it may share a worker. Then it must pickle.
    is_light = False

    def __init__(self) -> None:
        #: The engine's requests that have not ended, and the names that their errors get, by id.
        self.running: dict[int, _native.Generation] = {}
        self.names: dict[int, str] = {}
        #: Set at its end, for the server to keep.
        self.stored: Stored | None = None

    def start(self, notifier: _native.Notifier) -> Iterator[None]:
        """Submits its requests, and yields after each."""
        return iter(())

    def read(self, key: int) -> Iterable[Json]:
        """Polls one of the `running`, and returns the chunks that a stream gets for that."""
        return ()

    def last_chunks(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def whole(self) -> Json: ...


@dataclass(frozen=True)
class Reader(Generic[Result]):
    """It is sent to a worker, so `make` is a class, a module's function or a `partial` of one."""

    declared: type[Any]
    make: Callable[[Models, Any], Result]

    def __call__(self, models: Models, body: Body) -> Result:
        return self.make(models, read_as(self.declared, body.json()))


class Converted(Responder):
    """It needs no engine."""

    def __init__(self, result: Json) -> None:
        super().__init__()
        self._result = result

    def whole(self) -> Json:
        return self._result


class ChoiceResponder(Responder):
    """Its requests generate answers."""

    def __init__(self) -> None:
        super().__init__()
        self.choices: dict[int, Choice] = {}

    def follow(self, choice: Choice) -> None:
        self.running[choice.answer.id] = choice.answer.generation
        self.choices[choice.answer.id] = choice

    def read(self, key: int) -> Iterable[Json]:
        choice = self.choices[key]
        if (piece := choice.answer.read()) is None:
            return ()
        if piece.finish_reason:
            del self.running[key]
        return self.on_piece(choice, piece)

    @abstractmethod
    def on_piece(self, choice: Choice, piece: Piece) -> Iterable[Json]:
        """The chunks that a stream gets for a piece."""


class TaskResponder(ChoiceResponder):
    """Responds to a chat or a completion."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        # A prompt that is scored has to be prefilled here, whatever is cached.
        is_scored = task.options["prompt_logprobs"] is not None
        self.plan = Plan(task.stream, len(task.choices), 0 if is_scored else task.n)
        # OpenAI's client needs several choices to first appear in order, whichever speaks first.
        self._unopened = task.choices if task.stream and len(task.choices) > 1 else []
        self.is_light = (
            task.guide is None
            and task.options["logprobs"] is None
            and not is_scored
            and len(task.choices) <= _LIGHT_CHOICES
            and sum(map(len, task.options["stop"] or ())) <= _LIGHT_STOP_CHARACTERS
        )

    def start(self, notifier: _native.Notifier) -> Iterator[None]:
        task = self.task
        for index, choice in enumerate(task.choices):
            task.submit(index, task.prompts[index // task.n], notifier, watched=task.stream)
            self.follow(choice)
            yield
        task.prompts.clear()

    def on_piece(self, choice: Choice, piece: Piece) -> Iterable[Json]:
        parts = [each.opening() for each in self._unopened] + [choice.add(piece)]
        self._unopened = []
        return [self.task.chunk([part]) for part in parts if part is not None]

    def last_chunks(self) -> Iterable[Json]:
        task = self.task
        return [task.chunk([]) | {"usage": task.usage()}] if task.include_usage else ()

    def whole(self) -> Json:
        return self.task.whole()


class Step(NamedTuple):
    commands: list[Command]
    names: dict[int, str]
    #: The bytes to send to the client.
    data: bytes
    #: Whether the next step needs the engine's outputs, and whether this step is the last.
    waits: bool
    is_last: bool
    stored: Stored | None


class Session:
    """Takes a reply forward in steps, none of which gives the event loop much to do."""

    def __init__(self, responder: Responder, outbox: Outbox, notifier: _native.Notifier) -> None:
        self._responder, self._outbox = responder, outbox
        self._work = self._then_end(b"" for _ in responder.start(notifier))

    def step(self, outputs: Outputs) -> Step:
        if outputs:
            self._work = self._then_end(self._read_outputs(outputs))
        outbox, responder, data, has_more = self._outbox, self._responder, bytearray(), False
        try:
            for part in self._work:
                data += part
                size = len(data) + outbox.bytes
                if has_more := size >= _STEP_BYTES or len(outbox.commands) >= _STEP_COMMANDS:
                    break
        finally:
            commands = outbox.take()
        waits = not has_more and bool(responder.running)
        stored, responder.stored = responder.stored, None
        return Step(commands, responder.names, bytes(data), waits, not (has_more or waits), stored)

    def _read_outputs(self, outputs: Outputs) -> Iterator[bytes]:
        responder = self._responder
        for key, output in outputs:
            if (generation := responder.running.get(key)) is not None:
                cast(RemoteGeneration, generation).pending = output
                chunks = responder.read(key)
                yield b"".join(map(event, chunks)) if responder.plan.stream else b""

    def _then_end(self, parts: Iterator[bytes]) -> Iterator[bytes]:
        yield from parts
        if self._responder.running:
            return
        if self._responder.plan.stream:
            yield from map(event, self._responder.last_chunks())
            return
        text = _to_json(self._responder.whole())
        for start in range(0, len(text), _STEP_BYTES):
            yield text[start : start + _STEP_BYTES].encode()


def event(value: Json) -> bytes:
    """Responses and Anthropic's messages name their events."""
    name = f"event: {value['type']}\n" if "type" in value else ""
    return f"{name}data: {_to_json(value)}\n\n".encode()

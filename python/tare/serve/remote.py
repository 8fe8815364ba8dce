"""A worker's stand-in for the engine, which is in the server's process.

Calls to it become commands that the server carries out, and polling it returns the outputs that
the server has passed on.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, cast

from tare import _native
from tare.llm.api import LLM
from tare.text.tokenizer import Tokenizer

#: A generation's id; "submit", or a method of Generation; and its arguments.
Command = tuple[int, str, tuple[Any, ...]]


@dataclass(frozen=True)
class Description:
    """What the work on text needs to know of a loaded model."""

    folder: Path
    has_tokenizer: bool
    chat_template: str | None
    context: int
    vocabulary: int
    end_tokens: list[int]
    stop_strings: list[str]
    task: _native.ModelTask
    embedding_width: int
    adapters: list[str]
    image_token: int
    image_cell: int
    image_side: int

    @classmethod
    def of(cls, llm: LLM) -> "Description":
        text = llm.folder, llm.has_tokenizer, llm._chat_template
        return cls(*text, *(getattr(llm.info, each.name) for each in fields(cls)[len(text) :]))


class Outbox:
    """The commands to all engines that the server has yet to hear of."""

    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.bytes = 0
        self.ids = itertools.count()

    def add(self, key: int, method: str, *arguments: Any, size: int = 0) -> None:
        self.commands.append((key, method, arguments))
        self.bytes += size

    def take(self) -> list[Command]:
        commands, self.commands, self.bytes = self.commands, [], 0
        return commands


class RemoteEngine:
    def __init__(self, outbox: Outbox, index: int) -> None:
        self._outbox, self._index = outbox, index

    def submit(self, request: _native.Request) -> "RemoteGeneration":
        key, data = next(self._outbox.ids), _native.serialise_request(request)
        self._outbox.add(key, "submit", self._index, data, size=len(data))
        return RemoteGeneration(self._outbox, key)


class RemoteGeneration:
    def __init__(self, outbox: Outbox, key: int) -> None:
        self._outbox, self.id = outbox, key
        self.pending: bytes | None = None

    def poll(self) -> _native.Output | None:
        output, self.pending = self.pending, None
        return None if output is None else _native.deserialise_output(output)

    def cancel(self) -> None:
        self._outbox.add(self.id, "cancel")

    def append(self, tokens: Sequence[int]) -> None:
        self._outbox.add(self.id, "append", tokens, size=4 * len(tokens))

    def close_prompt(self) -> None:
        self._outbox.add(self.id, "close_prompt")

    def supply_mask(self, words: bytes) -> None:
        self._outbox.add(self.id, "supply_mask", words, size=len(words))


class RemoteLLM(LLM):
    """It loads no weights. Only `submit` and what concerns text work."""

    def __init__(self, description: Description, engine: RemoteEngine) -> None:
        self.folder, self._chat_template = description.folder, description.chat_template
        self._tokenizer = Tokenizer(self.folder) if description.has_tokenizer else None
        self.info = cast(_native.EngineInfo, description)
        self.engine = cast(_native.Engine, engine)

"""A chat's reply as a series of blocks, which is how responses and Anthropic's messages have it."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import structs

from tare.llm.answer import Piece
from tare.serve.chat import ChatTask
from tare.serve.model import Model
from tare.serve.requests import ChatRequest, Json, Sampled
from tare.serve.responders import TaskResponder
from tare.serve.task import Choice


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    #: Its text, or a call's arguments, as they came.
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


def chat_request(asked: Sampled, **fields: Any) -> ChatRequest:
    """The chat with the same sampling, and those other fields that are not None."""
    shared = {each.name: getattr(asked, each.name) for each in structs.fields(Sampled)}
    return ChatRequest(
        **shared | {name: value for name, value in fields.items() if value is not None}
    )


def chat_content(parts: Sequence[str | Json]) -> str | list[Json]:
    """A message's texts and image_url parts, as one string if that can hold them."""
    texts = [part for part in parts if isinstance(part, str)]
    return (
        "\n".join(texts)
        if len(texts) == len(parts)
        else [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    )


def image_url(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


class BlockResponder(TaskResponder):
    """Its subclasses say which events a stream gets as each block opens, grows and closes."""

    def __init__(self, model: Model, asked: ChatRequest) -> None:
        super().__init__(ChatTask(model, asked))
        self.blocks: list[Block] = []
        self._has_begun = False

    @abstractmethod
    def begun(self) -> Iterable[Json]: ...
    @abstractmethod
    def opened(self, block: Block) -> Iterable[Json]: ...
    @abstractmethod
    def grown(self, block: Block, text: str) -> Iterable[Json]: ...
    @abstractmethod
    def closed(self, block: Block) -> Iterable[Json]: ...

    def on_piece(self, choice: Choice, piece: Piece) -> list[Json]:
        events = [] if self._has_begun else [*self.begun()]
        self._has_begun = True
        calls = list(piece.tool_calls)
        # A call that is still open ends before any text that came with its last arguments.
        if calls and "id" not in calls[0]:
            events += self._grow(calls.pop(0)["function"]["arguments"])
        said: dict[Any, str] = {"reasoning": piece.reasoning, "text": str(piece)}
        for kind, text in said.items():
            if text and not (self.blocks and self.blocks[-1].kind == kind):
                events += self._open(Block(kind, len(self.blocks)))
            events += self._grow(text)
        for call in calls:
            events += self._open(
                Block("call", len(self.blocks), call["id"], call["function"]["name"])
            )
            events += self._grow(call["function"]["arguments"])
        if piece.finish_reason:
            events += () if self.blocks else self._open(Block("text", 0))
            events += self.closed(self.blocks[-1])
        return events

    def _open(self, block: Block) -> Iterator[Json]:
        yield from self.closed(self.blocks[-1]) if self.blocks else ()
        self.blocks.append(block)
        yield from self.opened(block)

    def _grow(self, text: str) -> Iterator[Json]:
        if text:
            self.blocks[-1].parts.append(text)
            yield from self.grown(self.blocks[-1], text)

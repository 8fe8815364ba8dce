"""Takes a reply apart, as it arrives, into thoughts, text and tool calls."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tare.text.conversation.calls import CallPart, CallReader, Event
from tare.text.conversation.channels import END_TOKENS, ChannelReader
from tare.text.conversation.cursor import Cursor, Reading
from tare.text.conversation.syntax import HARMONY, HERMES, Syntax, Thinking, Thoughts
from tare.text.conversation.tools import Tools
from tare.text.stream import TextStream

if TYPE_CHECKING:
    from tare.text.tokenizer import Tokenizer

Json = dict[str, Any]


@dataclass(frozen=True)
class ReplyFormat:
    """What may follow one prompt."""

    thoughts: Thoughts | None = None
    thinking: Thinking = "unopened"
    syntax: Syntax = HERMES
    #: None if no call is looked for.
    tools: Tools | None = None
    #: The ids of the markers that are tokens.
    tokens: Mapping[str, int] = field(default_factory=dict)
    #: Whether the prompt ends inside a message.
    continues: bool = False

    @property
    def end_tokens(self) -> list[int]:
        """Those that end it, even if the model's own list lacks them."""
        return [self.tokens[marker] for marker in END_TOKENS if marker in self.tokens]


class Reply(TextStream):
    """Gives the answer's text, the only part with stop strings. `take_deltas` has the rest."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        form: ReplyFormat,
        stop: str | Sequence[str] = (),
        shown: Collection[int] = (),
    ) -> None:
        shown = shown or {*form.tokens.values()}
        super().__init__(tokenizer, stop, continues_text=form.continues, shown=shown)
        self._form = form
        # Tags that are special tokens are never text, wherever in the answer they come.
        self._tags: tuple[str, ...] = ()
        if form.thoughts and form.tokens.get(form.thoughts.closing) in tokenizer.special_ids:
            self._tags = form.thoughts.opening, form.thoughts.closing
        self._text = Cursor()
        self._reading = self._read()
        self._answer: list[str] = []
        self._reasoning: list[str] = []
        self._deltas: dict[int, Json] = {}
        self._calls = 0
        self._calls_in_thoughts: list[CallPart] = []
        self._has_too_many_calls = False
        #: Whether it has made calls, and finished the last one's arguments.
        self.awaits_results = False

    @property
    def stopped(self) -> bool:
        return super().stopped or self._has_too_many_calls

    def take_deltas(self) -> tuple[str, list[Json]]:
        """The reasoning since the last call, and one of OpenAI's deltas for each call that grew."""
        taken = "".join(self._reasoning), list(self._deltas.values())
        self._reasoning, self._deltas = [], {}
        return taken

    def _answer_in(self, text: str, *, last: bool) -> str:
        self._text.feed(text, last=last)
        next(self._reading, None)
        # Models both draft calls in their thoughts and forget to close those before a real one.
        if last and not self._calls:
            for part in self._calls_in_thoughts:
                self._add_to_calls(part)
        answer, self._answer = "".join(self._answer), []
        return answer

    def _read(self) -> Reading[None]:
        text, form = self._text, self._form
        if form.syntax == HARMONY:
            channels = ChannelReader(
                text, self._think, self._on_event, finds_calls=bool(form.tools)
            )
            return (yield from channels.read(form.thinking))
        is_open = form.thinking == "open"
        while True:
            if form.thoughts and ((yield from text.take(form.thoughts.opening)) or is_open):
                yield from self._read_thoughts(form.thoughts)
            if form.tools:
                reader = CallReader(text, form.syntax, form.tools.schemas, self._on_event)
                tag = yield from reader.read(self._tags)
            else:
                tag = yield from text.until(self._tags, self._on_event)
            if not tag:
                return
            yield from text.take(tag)
            is_open = tag == self._tags[0]

    def _read_thoughts(self, thoughts: Thoughts) -> Reading[None]:
        text, tools = self._text, self._form.tools
        # A grammar leaves thoughts free, so a call in them might break its schema.
        openings = self._form.syntax.openings if tools and not tools.is_guided else []
        held: list[str] = []
        yield from text.space()
        yield from text.until([thoughts.closing, *openings], self._think, trims=True)
        yield from text.until([thoughts.closing], held.append, trims=True)
        yield from text.take(thoughts.closing)
        yield from text.space()
        if tools and (rest := "".join(held)):
            events = _events_in(rest, self._form.syntax, tools)
            if isinstance(events[-1], CallPart) or not (yield from text.peek()):
                self._calls_in_thoughts += [each for each in events if isinstance(each, CallPart)]
                rest = "".join(each for each in events if isinstance(each, str))
            self._think(rest)

    def _think(self, text: str) -> None:
        self._reasoning.append(text)

    def _on_event(self, event: Event) -> None:
        if self.stopped:
            return
        if isinstance(event, str):
            self._answer.append(self._filter.push(event))
        else:
            self._add_to_calls(event)

    def _add_to_calls(self, part: CallPart) -> None:
        if part.name and self._calls and not (self._form.tools and self._form.tools.parallel):
            self._has_too_many_calls = True
        if self._has_too_many_calls:
            return
        self.awaits_results = part.ends
        if part.name:
            self._deltas[self._calls] = {
                "index": self._calls,
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": part.name, "arguments": ""},
            }
            self._calls += 1
        if part.arguments:
            more: Json = {"index": self._calls - 1, "function": {"arguments": ""}}
            self._deltas.setdefault(self._calls - 1, more)["function"]["arguments"] += (
                part.arguments
            )


def join_calls(deltas: Sequence[Json]) -> list[Json]:
    """Whole calls, in OpenAI's form, from all of their deltas."""
    heads = [delta for delta in deltas if "id" in delta]
    arguments: list[list[str]] = [[] for _ in heads]
    for delta in deltas:
        arguments[delta["index"]].append(delta["function"]["arguments"])
    return [
        {
            "id": head["id"],
            "type": "function",
            "function": {"name": head["function"]["name"], "arguments": "".join(parts)},
        }
        for head, parts in zip(heads, arguments, strict=True)
    ]


def _events_in(whole: str, syntax: Syntax, tools: Tools) -> list[Event]:
    text, events = Cursor(), list[Event]()
    text.feed(whole, last=True)
    next(CallReader(text, syntax, tools.schemas, events.append).read(), None)
    return [event for event in events if event]

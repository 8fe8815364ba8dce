"""Harmony, in which gpt-oss replies: messages whose headers mark thoughts, text or calls.

    <|channel|>analysis<|message|>THOUGHTS<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{}<|call|>

The prompt has the first `<|start|>assistant`. An answer goes to the channel `final`, and ends with
`<|return|>`. The recipient may also come before the channel.
"""

import re
from collections.abc import Callable

from tare.text.conversation.arguments import read_json
from tare.text.conversation.calls import CallPart, Event
from tare.text.conversation.cursor import Cursor, Emit, Reading
from tare.text.conversation.syntax import Thinking

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
ANALYSIS, COMMENTARY, FINAL = (
    f"{CHANNEL}{name}{MESSAGE}" for name in ("analysis", "commentary", "final")
)
NEXT_TURN = f"{START}assistant"
END_TOKENS = ("<|return|>", "<|call|>")
_HEADER_MARKERS = (START, CHANNEL, "<|constrain|>", MESSAGE)
_ENDINGS = (END, *END_TOKENS)
MARKERS = (*_HEADER_MARKERS, *_ENDINGS)
#: The model knows only low, medium and high.
EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}

_RECIPIENT = re.compile(r'\bto=(?:functions\.)?([^\s<"\\]+)')
_IS_THOUGHT = re.compile(r"<\|channel\|>\s*analysis")


def thinking_after(prompt: str) -> Thinking:
    """Whether the prompt ends inside thoughts, inside other text, or before a header."""
    header, marker, body = prompt.rpartition(START)[2].partition(MESSAGE)
    if not marker or body.endswith(_ENDINGS):
        return "unopened"
    return "open" if _IS_THOUGHT.search(header) else "closed"


class ChannelReader:
    """Text outside any message is the answer's. Messages of a kind are joined by newlines."""

    def __init__(
        self, text: Cursor, think: Emit, emit: Callable[[Event], None], *, finds_calls: bool
    ) -> None:
        self._text, self._think, self._emit, self._finds_calls = text, think, emit, finds_calls
        self._begun: set[bool] = set()

    def read(self, thinking: Thinking) -> Reading[None]:
        text = self._text
        if thinking != "unopened":
            yield from self._body(is_thought=thinking == "open")
        while (yield from text.peek()):
            header = yield from self._header()
            if not (yield from self._call(header)):
                yield from self._body(is_thought=bool(_IS_THOUGHT.search(header)))

    def _header(self) -> Reading[str]:
        text, parts = self._text, list[str]()
        for opening in (*_HEADER_MARKERS, "to="):
            if (yield from text.take(opening, or_cut_off=True)):
                if opening != MESSAGE:
                    yield from text.until([MESSAGE, *_ENDINGS], parts.append)
                    yield from text.take(MESSAGE)
                return opening + "".join(parts)
        return ""

    def _call(self, header: str) -> Reading[bool]:
        text, recipient = self._text, _RECIPIENT.search(header)
        if not (self._finds_calls and recipient and recipient[1].isprintable()):
            return False
        yield from text.space()
        if (yield from text.peek()) != "{":
            return False
        self._emit(CallPart(name=recipient[1]))
        is_whole = yield from read_json(text, lambda part: self._emit(CallPart(part)))
        self._emit(CallPart(ends=is_whole))
        yield from self._to_end(lambda _: None)
        return True

    def _body(self, *, is_thought: bool) -> Reading[None]:
        separator = "\n" * (is_thought in self._begun)

        def emit(part: str) -> None:
            nonlocal separator
            if part:
                self._begun.add(is_thought)
                (self._think if is_thought else self._emit)(separator + part)
                separator = ""

        return self._to_end(emit)

    def _to_end(self, emit: Emit) -> Reading[None]:
        if (marker := (yield from self._text.until(MARKERS, emit))) in _ENDINGS:
            yield from self._text.take(marker)

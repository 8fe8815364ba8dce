"""Finds tool calls in a reply, however the text is divided into pieces."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass

from tare.serve.reasoning import hold_back


@dataclass(frozen=True)
class Style:
    """A call is {"name": NAME, KEY: {...}}, between tags or at the start of a reply."""

    key: str
    opening: str
    closing: str


HERMES = Style("arguments", "<tool_call>", "</tool_call>")
LLAMA = Style("parameters", "", ";")
#: Between these tags there is no JSON object: see xml_calls.py.
XML = Style("", HERMES.opening, HERMES.closing)

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass(frozen=True)
class CallPart:
    """More of the arguments of the latest call, or with a name, the start of another."""

    arguments: str
    name: str | None = None


Event = str | CallPart


class ToolCallParser:
    """What turns out not to be a call is given back as text."""

    def __init__(self, style: Style, names: Collection[str]) -> None:
        self._style, self._names = style, names
        self._step = self._in_text
        self._held = ""
        self._events: list[Event] = []
        self._may_call = True
        self._begin_object("")

    @property
    def is_inside_call(self) -> bool:
        """Whether the last call's arguments are unfinished."""
        return self._streams

    def push(self, text: str, *, last: bool = False) -> list[Event]:
        text, self._held = self._held + text, ""
        while text:
            text = self._step(text)
        if last:
            if self._step == self._in_object and not self._announced:
                self._events.append(self._lead + "".join(self._object))
            elif self._step == self._in_text:
                self._events.append(self._held)
        events, self._events = self._events, []
        return [event for event in events if event]

    # Each step takes some text, and returns what is left of it for the next step.

    def _in_text(self, text: str) -> str:
        if opening := self._style.opening:
            before, found, rest = text.partition(opening)
            if not found:
                certain, self._held = hold_back(text, opening)
                self._events.append(certain)
                return ""
        else:
            before, rest = text[: len(text) - len(text.lstrip())], text.lstrip()
            if not rest and self._may_call:
                self._held = text
                return ""
            if not (self._may_call and rest.startswith("{")):
                self._may_call = False
                self._events.append(text)
                return ""
        self._events.append(before.rstrip())
        self._begin_object(before[len(before.rstrip()) :] + opening)
        self._step = self._in_object
        return rest

    def _in_object(self, text: str) -> str:
        arguments = []
        for at, letter in enumerate(text):
            if not self._object and letter.isspace():
                self._lead += letter
                continue
            if (not self._object and letter != "{") or (letter == "<" and not self._in_string):
                rest = text[at:]
                break
            self._object.append(letter)
            if self._streams:
                arguments.append(letter)
            self._scan(letter)
            if self._depth == 0:
                rest = text[at + 1 :]
                break
        else:
            rest = None
        if arguments:
            self._events.append(CallPart("".join(arguments)))
        if rest is not None:
            self._end_object()
        return rest or ""

    def _after_call(self, text: str) -> str:
        text = text.lstrip()
        if text.startswith(self._style.closing):
            return text.removeprefix(self._style.closing)
        if self._style.closing.startswith(text):
            self._held = text
            return ""
        self._step = self._in_text
        return text

    def _begin_object(self, lead: str) -> None:
        self._lead, self._object, self._depth = lead, list[str](), 0
        self._in_string = self._escaped = self._nested = self._announced = self._streams = False

    def _scan(self, letter: str) -> None:
        if self._in_string:
            self._in_string = self._escaped or letter != '"'
            self._escaped = letter == "\\" and not self._escaped
        elif letter == '"':
            self._in_string = True
        elif letter == "}":
            self._depth -= 1
            self._streams &= self._depth > 1
        elif letter == "{":
            self._depth += 1
            if self._depth == 2 and not self._nested:
                self._nested = True
                head = _HEAD.fullmatch("".join(self._object))
                if head and self._is_tool(head[1]):
                    self._announced = self._streams = True
                    self._events.append(CallPart("{", head[1]))

    def _end_object(self) -> None:
        text = "".join(self._object)
        if self._announced:
            self._step = self._after_call
        elif call := self._whole_call(text):
            self._events.append(call)
            self._step = self._after_call
        else:
            self._events.append(self._lead + text)
            self._step, self._may_call = self._in_text, False

    def _whole_call(self, text: str) -> CallPart | None:
        """One whose keys come in another order, or whose arguments are absent or a string."""
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return None
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if not isinstance(name, str) or not self._is_tool(name):
            return None
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return CallPart(arguments, name)

    def _is_tool(self, name: str) -> bool:
        """Without tags, only the name tells a call from an answer in JSON."""
        return bool(self._style.opening) or name in self._names

"""Finds tool calls in text, in any syntax of the table. What only looks like one stays text."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tare.text.conversation.arguments import read_gemma, read_json, read_python, read_xml
from tare.text.conversation.cursor import Cursor, Reading
from tare.text.conversation.schemas import Schema
from tare.text.conversation.syntax import CALL_END, Syntax, Tags, as_text

_NAME = re.compile(r'[^"\\<>\[\]{}\n]*')
_PYTHON_NAME = re.compile(r"[^\s(<]*")
_JSON_NAME = re.compile(r'[^"\\\n]*')


@dataclass(frozen=True)
class CallPart:
    """More of the arguments of the latest call, or with a name, the start of another."""

    arguments: str = ""
    name: str | None = None
    ends: bool = False


Event = str | CallPart


class CallReader:
    """The whitespace around calls is dropped. Any opening may have calls in JSON after it."""

    def __init__(
        self,
        text: Cursor,
        syntax: Syntax,
        schemas: Mapping[str, Schema],
        emit: Callable[[Event], None],
    ) -> None:
        self._text, self._syntax, self._schemas, self._emit = text, syntax, schemas, emit
        self._is_marked = False

    def read(self, ends: Sequence[str] = ()) -> Reading[str]:
        """To the end of the text, or to one of `ends`, which it returns unread."""
        text, markers = self._text, [*self._syntax.openings, *ends]
        if self._syntax.may_be_bare:
            yield from self._calls("")
        while (marker := (yield from text.until(markers, self._emit, trims=True))) not in (
            "",
            *ends,
        ):
            if not (yield from self._calls(marker)):
                self._emit((yield from text.space()) + marker)
                yield from text.take(marker)
        self._emit((yield from text.space()))
        return marker

    def _calls(self, opening: str) -> Reading[bool]:
        syntax, self._is_marked = self._syntax, bool(opening)
        if (yield from self._attempt(self._named_call, opening + syntax.start)):
            while (yield from self._attempt(self._named_call, syntax.separator)):
                pass
        else:
            in_list = yield from self._attempt(self._json_call, f"{opening.removesuffix('[')} [")
            if not in_list and not (yield from self._attempt(self._json_call, opening)):
                return False
            while (yield from self._attempt(self._json_call, ",", ";", "")):
                pass
            yield from self._text.skip("]" if in_list else ";")
            if opening == "<tool_call>":
                yield from self._text.skip(CALL_END)
        yield from self._text.skip(syntax.closing)
        yield from self._text.space()
        return True

    def _attempt(self, read_call: Callable[[], Reading[bool]], *leads: str) -> Reading[bool]:
        """Reads one of the leads and a call, or else nothing."""
        text = self._text
        start, text.keeps = text.position, True
        for lead in leads:
            if (yield from text.take(lead)) and (yield from read_call()):
                return True
            text.position = start
        text.keeps = False
        return False

    def _named_call(self) -> Reading[bool]:
        """One whose name stands outside its arguments' JSON."""
        text, syntax = self._text, self._syntax
        if syntax.is_json or not (yield from text.take(syntax.before_name)):
            return False
        if syntax.arguments == "python":
            yield from text.space()
        name = (
            yield from text.run(_PYTHON_NAME if syntax.arguments == "python" else _NAME)
        ).strip()
        if syntax.before_id and (yield from text.take(syntax.before_id)):
            yield from text.run(_NAME)
        if not self._is_tool(name) or not (yield from text.take(syntax.after_name)):
            return False
        if not (yield from self._arguments_follow()):
            return False
        self._begin(name)
        if isinstance(kind := syntax.arguments, Tags):
            is_whole = yield from read_xml(text, self._add, kind, self._schemas.get(name, {}))
        else:
            read = {"json": read_json, "gemma": read_gemma, "python": read_python}[kind]
            is_whole = yield from read(text, self._add)
        self._emit(CallPart(ends=is_whole))
        yield from text.skip(syntax.after_arguments)
        return True

    def _arguments_follow(self) -> Reading[bool]:
        """Where no markup ends a name, only they tell that it is one."""
        text, kind = self._text, self._syntax.arguments
        if kind in ("json", "gemma"):
            return (yield from self._object_follows())
        if not isinstance(kind, Tags) or self._syntax.after_name.strip():
            return True
        start = text.position
        found = (yield from text.take(kind.before_key)) or (yield from text.take(CALL_END))
        text.position = start
        return found

    def _json_call(self) -> Reading[bool]:
        text = self._text
        if not (yield from self._object_follows()):
            return False
        start = text.position
        if name := (yield from self._json_head()):
            self._begin(name)
            self._emit(CallPart(ends=(yield from read_json(text, self._add))))
            if (yield from text.take(', "')):  # Further keys, such as the model's own id.
                text.position -= 1
                yield from read_json(text, lambda _: None, depth=1)
            else:
                yield from text.skip("}")
            return True
        text.position, parts = start, list[str]()
        return (yield from read_json(text, parts.append)) and self._whole_call("".join(parts))

    def _json_head(self) -> Reading[str]:
        """The name, if it comes before the arguments, which can then be streamed."""
        take = self._text.take
        yield from take("{")
        yield from take('"type" : "function" ,')
        if not (yield from take('"name" : "')):
            return ""
        name = yield from self._text.run(_JSON_NAME)
        has_key = (yield from take('" , "arguments" :')) or (yield from take('" , "parameters" :'))
        return (
            name if has_key and self._is_tool(name) and (yield from self._object_follows()) else ""
        )

    def _whole_call(self, source: str) -> bool:
        """One whose keys come in another order, or whose arguments are absent or a string."""
        try:
            call = json.loads(source, strict=False)
            call = call["function"] if isinstance(call.get("function"), dict) else call
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
            arguments = as_text(arguments or {})
        except (ValueError, RecursionError):
            return False
        if not isinstance(name, str) or not self._is_tool(name):
            return False
        self._begin(name)
        # An escape may have spelled half of a surrogate pair, which is no text.
        self._emit(CallPart(arguments.encode(errors="backslashreplace").decode(), ends=True))
        return True

    def _object_follows(self) -> Reading[bool]:
        yield from self._text.space()
        return (yield from self._text.peek()) == "{"

    def _is_tool(self, name: str) -> bool:
        """Without an opening, only the name tells a call from an answer in JSON."""
        is_word = name.isprintable() and re.fullmatch(r'[^\s"\\]+', name) is not None
        return name in self._schemas or (self._is_marked and is_word)

    def _begin(self, name: str) -> None:
        self._text.keeps = False
        self._emit(CallPart(name=name))

    def _add(self, arguments: str) -> None:
        self._emit(CallPart(arguments))

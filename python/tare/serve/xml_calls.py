"""Finds Qwen's XML tool calls in a reply, however the text is divided into pieces.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

A string is written bare and anything else as JSON, so only the schema tells 12 from "12".
"""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from tare.serve.reasoning import hold_back
from tare.serve.tool_calls import XML, CallPart, Event
from tare.text.stream import possible_start

Schema = Mapping[str, Any]

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"

_NAME = re.compile(r"([^<>\n]*)(>?)")
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_TYPES |= {list: "array", dict: "object"}
_MAX_BRANCHES = 1000


def branches_of(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a parameter's schema allows, each with one `type` or none."""
    waiting, found = [schema], list[Schema]()
    for _ in range(_MAX_BRANCHES):  # References may run in circles.
        if not waiting:
            break
        each = waiting.pop(0)
        if not isinstance(each, dict):
            found.append({})
        elif isinstance(reference := each.get("$ref"), str):
            waiting.append(_resolve(reference, root))
        elif isinstance(choices := each.get("anyOf", each.get("oneOf")), list):
            shared = {key: value for key, value in each.items() if key not in ("anyOf", "oneOf")}
            waiting += [shared | choice for choice in choices if isinstance(choice, dict)]
        elif isinstance(parts := each.get("allOf"), list) and len(parts) == 1:
            waiting += parts
        elif "const" in each or isinstance(each.get("enum"), list):
            values = [each["const"]] if "const" in each else each["enum"]
            found += [{"type": _TYPES[type(value)], "const": value} for value in values]
        elif isinstance(kinds := each.get("type"), list):
            found += [each | {"type": kind} for kind in kinds]
        else:
            found.append(each)
    return found


def spell_call(name: str, arguments: Any) -> str:
    lines = [XML.opening, f"{FUNCTION}{name}>"]
    for key, value in arguments.items() if isinstance(arguments, dict) else ():
        lines += [f"{PARAMETER}{key}>", spell_value(value), PARAMETER_END]
    return "\n".join([*lines, FUNCTION_END, XML.closing])


def spell_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class XmlCallParser:
    """Gives arguments as JSON, strings while they are written. What is no call stays text."""

    def __init__(self, schemas: Mapping[str, Schema]) -> None:
        self._schemas = schemas
        self._step = self._in_text
        self._held = self._lead = self._separator = ""
        self._events: list[Event] = []
        self._schema: Schema = {}
        self._kinds: set[str] = set()
        self._value: list[str] = []
        self.is_inside_call = False

    def push(self, text: str, *, last: bool = False) -> list[Event]:
        text, self._held = self._held + text, ""
        while text:
            text = self._step(text)
        if last and self._step in (self._in_text, self._in_head):
            self._events.append(self._lead + self._held)
        events, self._events = self._events, []
        return [event for event in events if event and event != CallPart("")]

    # Each step takes some text, and returns what is left of it for the next step.

    def _in_text(self, text: str) -> str:
        before, found, rest = text.partition(XML.opening)
        if found:
            certain = before.rstrip()
            self._lead, self._step = before[len(certain) :] + found, self._in_head
        else:
            certain, self._held = hold_back(text, XML.opening)
        self._events.append(certain)
        return rest

    def _in_head(self, text: str) -> str:
        name, rest = _read_tag(text.lstrip(), FUNCTION)
        if rest is None:
            self._held = text
            return ""
        if name:
            self._events.append(CallPart("{", name))
            self._schema, self._separator = self._schemas.get(name, {}), ""
            self._step, self.is_inside_call, text = self._in_function, True, rest
        else:
            self._events.append(self._lead)
            self._step = self._in_text
        self._lead = ""
        return text

    def _in_function(self, text: str) -> str:
        text = text[text.find("<") :] if "<" in text else ""
        if text.startswith((FUNCTION_END, XML.closing)):
            self._events.append(CallPart("}"))
            self._step, self.is_inside_call = self._after_call, False
            return text.removeprefix(FUNCTION_END)
        key, rest = _read_tag(text, PARAMETER)
        if rest is None or FUNCTION_END.startswith(text) or XML.closing.startswith(text):
            self._held = text
            return ""
        if not key:
            return text[1:]
        self._kinds, self._value = self._kinds_of(key), []
        quote = '"' if self._kinds == {"string"} else ""
        self._events.append(CallPart(f"{self._separator}{_json(key)}: {quote}"))
        self._step, self._separator = self._before_value, ", "
        return rest

    def _before_value(self, text: str) -> str:
        self._step = self._in_value
        return text.removeprefix("\n")

    def _in_value(self, text: str) -> str:
        value, found, rest = text.partition(PARAMETER_END)
        if not found:
            value = text[: possible_start(text, PARAMETER_END)]
        value = value.removesuffix("\n")
        if found:
            self._step = self._in_function
        else:
            self._held = text[len(value) :]
        if self._kinds == {"string"}:
            self._events.append(CallPart(_json(value)[1 : None if found else -1]))
        else:
            self._value.append(value)
            if found:
                self._events.append(CallPart(_typed("".join(self._value), self._kinds)))
        return rest

    def _after_call(self, text: str) -> str:
        text = text.lstrip()
        if text.startswith(XML.closing):
            return text.removeprefix(XML.closing)
        if XML.closing.startswith(text):
            self._held = text
            return ""
        self._step = self._in_text
        return text

    def _kinds_of(self, key: str) -> set[str]:
        """A parameter that no schema speaks of is a string."""
        declared, others = self._schema.get("properties"), self._schema.get("additionalProperties")
        schema = declared.get(key, others) if isinstance(declared, dict) else others
        if not isinstance(schema, dict):
            return {"string"}
        return {str(branch.get("type", "any")) for branch in branches_of(schema, self._schema)}


def _read_tag(text: str, opening: str) -> tuple[str, str | None]:
    """The name in a tag that begins the text, and what follows it: None if it is unfinished."""
    if opening.startswith(text):
        return "", None
    match = _NAME.match(text, len(opening))
    if not (match and text.startswith(opening)):
        return "", text
    if match[2]:
        return match[1].strip(), text[match.end() :]
    return "", None if match.end() == len(text) else text


def _typed(text: str, kinds: set[str]) -> str:
    """As JSON. It stays a string unless it can be read as one of the other kinds."""
    for read in (json.loads, _read_python):
        try:
            value = read(text)
            kind = _TYPES[type(value)]
            if kind == "number" and "number" not in kinds and value.is_integer():
                value, kind = int(value), "integer"
            fits = kind in kinds or (kind == "integer" and "number" in kinds)
            if kind != "string" and (fits or "string" not in kinds):
                return _json(value)
        except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            continue
    return _json(text)


def _read_python(text: str) -> Any:
    """Templates write True and None in the history, and so do models."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.literal_eval(text.strip())


def _resolve(reference: str, root: Schema) -> Any:
    found: Any = root if reference.startswith("#") else None
    for key in reference.split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)

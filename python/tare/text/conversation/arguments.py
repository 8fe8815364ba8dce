"""Reads a call's arguments in each of their four spellings, and emits them as JSON.

Each reader returns whether the arguments were complete. Strings are emitted as they are written.
"""

import ast
import json
import re
import warnings
from typing import Any

from tare.text.conversation.cursor import Cursor, Emit, Reading
from tare.text.conversation.schemas import TYPES, Schema, branches_of
from tare.text.conversation.syntax import CALL_END, FUNCTION_END, GEMMA_QUOTE, Tags, to_json

_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_BRACES = re.compile(r'[^"{}<]*')
_BARE_WORD = re.compile(r"[^{}\[\],:<]*")
_KEY = re.compile(r"[^<>\n]*")
_BEFORE_TAG = re.compile(r"[^<]*")
_KEYWORD = re.compile(r"[^=(),<\n]*")
_DEPTHS = {"{": 1, "[": 1, "(": 1, "}": -1, "]": -1, ")": -1}
_NUMBERS = {"integer", "number"}


def read_json(text: Cursor, emit: Emit, depth: int = 0) -> Reading[bool]:
    """An object, or the rest of one. A tag outside any string ends it early."""
    while True:
        yield from text.pass_on(_BETWEEN_BRACES, emit)
        letter = yield from text.peek()
        if letter in ("", "<"):
            return False
        if letter == '"':
            yield from _read_json_string(text, emit)
            continue
        emit((yield from text.next()))
        depth += _DEPTHS[letter]
        if depth <= 0:
            return True


def _read_json_string(text: Cursor, emit: Emit) -> Reading[None]:
    emit((yield from text.next()))
    while True:
        yield from text.pass_on(_IN_STRING, emit)
        emit(letter := (yield from text.next()))
        if letter != "\\":
            return
        emit((yield from text.next()))


def read_gemma(text: Cursor, emit: Emit) -> Reading[bool]:
    """{key:<|"|>text<|"|>,other:[1,true]}"""
    depth = 0
    while True:
        yield from text.space()
        letter = yield from text.peek()
        if (yield from text.take(GEMMA_QUOTE)):
            emit('"')
            if not (yield from text.until([GEMMA_QUOTE], lambda part: emit(_escape(part)))):
                return False
            yield from text.take(GEMMA_QUOTE)
            emit('"')
        elif letter in ("", "<"):
            return False
        elif letter == '"':
            yield from _read_json_string(text, emit)
        elif letter in "{}[],:":
            emit((yield from text.next()) + " " * (letter in ",:"))
            depth += _DEPTHS.get(letter, 0)
            if depth <= 0:
                return True
        else:
            word = (yield from text.run(_BARE_WORD)).strip()
            is_key = (yield from text.peek()) == ":"
            emit(to_json(word) if is_key else _typed(word, {"any"}))


def read_python(text: Cursor, emit: Emit) -> Reading[bool]:
    """key="text", other=[1, True]), with values in JSON or Python."""
    emit("{")
    separator = ""
    while not (yield from text.take(")")):
        key = (yield from text.run(_KEYWORD)).strip()
        if not (yield from text.take("=")):
            return False
        emit(f"{separator}{to_json(key)}: ")
        value = (yield from _read_literal(text)).strip()
        if not (yield from text.peek()):
            emit(value)
            return False
        emit(_typed(value, {"any"}, is_quoted=True))
        separator = ", "
        yield from text.take(",")
        yield from text.space()
    emit("}")
    return True


def _read_literal(text: Cursor) -> Reading[str]:
    """Up to a comma or a parenthesis outside any string or bracket, or a tag outside any string."""
    letters, depth, quote = [], 0, ""
    while letter := (yield from text.peek()):
        if not quote and (letter == "<" or (depth <= 0 and letter in ",)")):
            break
        letters.append((yield from text.next()))
        if not quote:
            depth += _DEPTHS.get(letter, 0)
            quote = letter if letter in "'\"" else ""
        elif letter == "\\":
            letters.append((yield from text.next()))
        elif letter == quote:
            quote = ""
    return "".join(letters)


def read_xml(text: Cursor, emit: Emit, tags: Tags, schema: Schema) -> Reading[bool]:
    """Up to the tag that ends the call. Strings are bare, so only the schema tells 1 from "1"."""
    emit("{")
    separator = ""
    while True:
        yield from text.run(_BEFORE_TAG)
        if (yield from text.take(FUNCTION_END)) or (yield from text.take(CALL_END)):
            emit("}")
            return True
        if not (yield from text.take(tags.before_key)):
            if not (yield from text.next()):
                return False
            continue
        key = (yield from text.run(_KEY)).strip()
        if (yield from text.take(tags.after_key)):
            emit(f"{separator}{to_json(key)}: ")
            separator = ", "
            yield from _read_xml_value(text, emit, tags, _kinds_of(key, schema))


def _read_xml_value(text: Cursor, emit: Emit, tags: Tags, kinds: set[str]) -> Reading[None]:
    if tags.after_key.endswith("\n") and (yield from text.peek()) == "\n":
        yield from text.next()
    ends = [tags.after_value.rstrip(), tags.after_value.strip()]
    if kinds == {"string"}:
        emit('"')
        if (yield from text.until(ends, lambda part: emit(_escape(part)))):
            emit('"')
    else:
        parts: list[str] = []
        is_whole = yield from text.until(ends, parts.append)
        emit(_typed("".join(parts), kinds) if is_whole else "".join(parts))
    yield from text.take(tags.after_value)


def _kinds_of(key: str, root: Schema) -> set[str]:
    """A parameter that no schema speaks of is a string."""
    kinds = set()
    for whole in branches_of(root, root):
        declared, others = whole.get("properties"), whole.get("additionalProperties")
        schema = declared.get(key, others) if isinstance(declared, dict) else others
        if isinstance(schema, dict):
            kinds |= {str(branch.get("type", "any")) for branch in branches_of(schema, root)}
    return kinds or {"string"}


def _typed(text: str, kinds: set[str], *, is_quoted: bool = False) -> str:
    """As JSON. It stays a string unless it can be read as one of the other kinds, or is quoted."""
    for read in (json.loads, _read_python):
        try:
            value = read(text)
            kind = TYPES[type(value)]
            if kind == "number" and kinds & _NUMBERS == {"integer"} and value.is_integer():
                value, kind = int(value), "integer"
            fits = kind in kinds or (kind == "integer" and "number" in kinds)
            if (is_quoted or kind != "string") and (fits or "string" not in kinds):
                # An escape may have spelled half of a surrogate pair, which is no text.
                spelled = json.dumps(value, ensure_ascii=False, allow_nan=False)
                return spelled.encode(errors="backslashreplace").decode()
        except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            continue
    return to_json(text)


def _read_python(text: str) -> Any:
    """Templates write True and None in the history, and so do models."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.literal_eval(text.strip())


def _escape(text: str) -> str:
    return to_json(text)[1:-1]

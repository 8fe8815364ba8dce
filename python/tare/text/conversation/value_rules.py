"""The rules that hold arguments to a JSON schema, in the spellings that are not JSON."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from tare.errors import TareError
from tare.text.conversation.rules import Rules, quote
from tare.text.conversation.schemas import Schema, branches_of
from tare.text.conversation.syntax import GEMMA_QUOTE, Tags, as_text, spell_gemma

_ESCAPES = {"/": r"\/", "\n": r"\n", "\\": r"\\"}
# A grammar of one member after another cannot say these.
_UNENFORCEABLE = {
    *("allOf", "not", "if", "patternProperties", "propertyNames", "minProperties"),
    *("maxProperties", "dependentRequired", "dependentSchemas", "uniqueItems", "contains"),
    "prefixItems",
}
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?(\.[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"({_BYTE}\.){{3}}{_BYTE}",
    "hostname": _HOST,
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_HOST}",
}
_ANY_KINDS = ("string", "number", "boolean", "null", "array", "object")
_MAX_DEPTH = 100


class ValueRules:
    """An object has its schema's members, in a fixed order; or any, if the schema lists none."""

    def __init__(self, rules: Rules, root: Schema, *, lenient: bool) -> None:
        self._rules, self._root, self._lenient = rules, root, lenient
        self._names: dict[str, str] = {}
        self._depth = 0

    def xml(self, tags: Tags) -> str:
        """All of a call's parameters."""
        literal, alternatives = self._rules.literal, []
        for branch in self._top_branches():
            members, others = self._members(branch, "<>\n")
            parts = []
            for key, value, is_required in members:
                tag = literal(tags.before_key + key + tags.after_key)
                parts.append(f"({tag} {self._xml_value(value, tags)}){'' if is_required else '?'}")
            if others is not False:
                tag = rf"{literal(tags.before_key)} /[^<>\s]+/ {literal(tags.after_key)}"
                parts.append(f"({tag} {self._xml_value(others, tags)})*")
            alternatives.append(" ".join(parts) or '""')
        return self._rules.add(alternatives)

    def _xml_value(self, schema: Any, tags: Tags) -> str:
        """A value and the tag after it."""
        rules, alternatives = self._rules, []
        tag, end = tags.after_value.strip(), rules.literal(tags.after_value)
        for branch in branches_of(schema, self._root):
            if "const" in branch:
                alternatives.append(rules.literal(as_text(branch["const"]) + tags.after_value))
            elif branch.get("type", "string") != "string":
                alternatives.append(f"{self._json(branch)} {end}")
            elif tag in rules.special:
                text = rules.terminal(self._string(self._checked(branch), tag))
                alternatives.append(f"{text} {end}")
            else:
                text = self._string(self._checked(branch), tag)
                alternatives.append(rules.terminal(f"({text}) {end}"))
        return rules.add(alternatives)

    def python(self) -> str:
        """All of a call's keyword arguments, with their values in JSON."""
        alternatives = []
        for branch in self._top_branches():
            members, others = self._members(branch, "=(),<\n")
            spelled = [
                (f"{quote(key + '=')} {self._json(value)}", is_required)
                for key, value, is_required in members
            ]
            other = "" if others is False else rf"/\w+=/ {self._json(others)}"
            alternatives.append(self._in_order(spelled, other, ", "))
        return self._rules.add(alternatives)

    def gemma(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._names:  # A schema may refer to itself.
            self._names[key] = name = self._rules.name()
            self._depth += 1
            if self._depth > _MAX_DEPTH:
                raise TareError(f"a schema is nested more than {_MAX_DEPTH} levels deep")
            alternatives = [
                self._gemma_branch({**branch, "type": kind})
                for branch in self._branches(schema)
                for kind in ([branch["type"]] if "type" in branch else _ANY_KINDS)
            ]
            self._rules.add(alternatives, name)
            self._depth -= 1
        return self._names[key]

    def _gemma_branch(self, schema: Schema) -> str:
        if "const" in schema:
            return self._rules.literal(spell_gemma(schema["const"]))
        kinds: dict[str, Callable[[Schema], str]] = {
            "string": self._gemma_string,
            "array": self._gemma_array,
            "object": self._gemma_object,
        }
        return kinds.get(str(schema["type"]), self._json)(schema)

    def _gemma_string(self, schema: Schema) -> str:
        rules, text = self._rules, self._string(schema, GEMMA_QUOTE)
        mark = rules.literal(GEMMA_QUOTE)
        if GEMMA_QUOTE in rules.special:
            return f"{mark} {rules.terminal(text)} {mark}"
        return rules.terminal(f"{mark} ({text}) {mark}")

    def _gemma_array(self, schema: Schema) -> str:
        least, most = _bounds(schema, "Items")
        if most == 0:
            return '"[" "]"'
        item = self.gemma(schema.get("items", True))
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {"" if most == 1 else more}){"" if least else "?"} "]"'

    def _gemma_object(self, schema: Schema) -> str:
        members, others = self._members(schema, "{}[],:<")
        spelled = [
            (f"{quote(key + ':')} {self.gemma(value)}", is_required)
            for key, value, is_required in sorted(members, key=lambda member: member[0].lower())
        ]
        other = "" if others is False else rf'/[^\s{{}}\[\],:<"]+:/ {self.gemma(others)}'
        return f'"{{" {self._in_order(spelled, other, ",")} "}}"'

    def _in_order(self, members: list[tuple[str, bool]], other: str, separator: str) -> str:
        """Members, each with whether it is required, and then any number of `other`."""
        add, comma = self._rules.add, quote(separator)
        first = rest = '""'
        if other:
            first, rest = add([f"({other} ({comma} {other})*)?"]), add([f"({comma} {other})*"])
        # From each member on: as the first that is written, and after a comma.
        for member, is_required in reversed(members):
            first = add([f"{member} {rest}", *([] if is_required else [first])])
            rest = add([f"({comma} {member}){'' if is_required else '?'} {rest}"])
        return first

    def _top_branches(self) -> list[Schema]:
        branches = self._branches(self._root)
        if any("const" in branch for branch in branches):
            raise TareError("this model's calls cannot be held to enum or const at a schema's top")
        return branches

    def _branches(self, schema: Any) -> list[Schema]:
        return list(map(self._checked, branches_of(schema, self._root)))

    def _checked(self, schema: Schema) -> Schema:
        found = sorted(key for key in _UNENFORCEABLE if schema.get(key))
        if found and not self._lenient:
            raise TareError(f"this model's calls cannot be held to {found[0]}")
        return schema

    def _members(self, schema: Schema, banned: str) -> tuple[list[tuple[str, Any, bool]], Any]:
        """Each one's key, its schema and whether it is required; and the schema of any others."""
        listed, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(listed, dict) or not isinstance(required, list):
            raise TareError("a schema has malformed properties or required")
        others, needed = schema.get("additionalProperties", True), dict.fromkeys(map(str, required))
        members = listed | {key: others for key in needed if key not in listed}
        if any({*key} & {*banned} for key in members):
            raise TareError(f"this model's calls cannot have any of {banned!r} in a key")
        found = [
            (key, value, key in needed) for key, value in members.items() if value is not False
        ]
        return found, False if members else others

    def _json(self, schema: Any) -> str:
        schema = schema if isinstance(schema, Mapping) else {}
        definitions = {
            key: self._root[key] for key in ("$defs", "definitions") if key in self._root
        }
        return self._rules.json({**definitions, **schema}, lenient=self._lenient)

    def _string(self, schema: Schema, end: str) -> str:
        """Text without escapes, which cannot have `end` in it."""
        (least, most), pattern = _bounds(schema, "Length"), schema.get("pattern", "")
        if not isinstance(pattern, str):
            raise TareError("a schema's pattern is not a string")
        terms = [f"/(?s:.{{{least},{'' if most is None else most}}})/"]
        terms.append(f"~(/(?s:.*)/ {quote(end)} /(?s:.*)/)")
        if known := _FORMATS.get(str(schema.get("format"))):
            terms.append(f"/{known}/")
        if pattern:
            is_closed = re.search(r"(?<!\\)\$\Z", pattern) is not None
            middle = pattern[: -1 if is_closed else None].removeprefix("^")
            middle = re.sub(r"\\.|[/\n\\]", lambda found: _ESCAPES.get(found[0], found[0]), middle)
            before = "" if pattern.startswith("^") else "(?s:.*)"
            terms.append(f"/{before}(?:{middle}){'' if is_closed else '(?s:.*)'}/")
        return " & ".join(terms)


def _bounds(schema: Schema, of: str) -> tuple[int, int | None]:
    least, most = schema.get(f"min{of}", 0), schema.get(f"max{of}")
    if type(least) is not int or type(most) not in (int, type(None)):
        raise TareError(f"a schema's min{of} or max{of} is not an integer")
    return least, most

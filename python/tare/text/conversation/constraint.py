"""What an answer must look like: a JSON schema, a pattern, one of some texts, or a grammar."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tare.errors import first_line
from tare.text.conversation.messages import FieldError
from tare.text.conversation.rules import Rules, quote

_ANY_OBJECT = {"type": "object"}


class Constraint(NamedTuple):
    #: "schema", "regex", "choice" or "grammar".
    kind: str
    value: Any
    #: The option or field that it came in.
    path: str

    def rule(self, rules: Rules) -> str:
        from llguidance import gbnf_to_lark, regex_to_lark

        if self.kind == "schema":
            return rules.json(self.value)
        if self.kind == "choice":
            return rules.add(list(map(quote, self.value)))
        if self.kind == "regex":
            return rules.terminal(f"/{regex_to_lark(self.value)}/")
        try:
            lark = gbnf_to_lark.any_to_lark(self.value)
        except Exception as error:  # Its parser raises nothing narrower.
            raise FieldError(f"it is neither GBNF nor Lark: {first_line(error)}") from None
        return rules.add([f"%lark {{\n{lark}\n}}"])


def read_constraint(*given: Constraint | None) -> Constraint | None:
    """The one of these that has a value, checked. A schema may be JSON, or a pydantic class."""
    present = [each for each in given if each is not None and each.value is not None]
    if len(present) > 1:
        raise FieldError(f"{present[1].path} cannot go with {present[0].path}")
    if not present:
        return None
    kind, value, path = present[0]
    if kind == "schema":
        value = _schema(value, path)
    elif kind == "choice":
        is_list = isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)
        if not (is_list and value):
            raise FieldError(f"{path} must be a list of one or more strings")
    elif not isinstance(value, str):
        raise FieldError(f"{path} must be a string")
    return Constraint(kind, value, path)


def of_response_format(wanted: Any, path: str = "response_format") -> Constraint | None:
    """From OpenAI's form. Its Responses API, and Anthropic's, have the schema beside the type."""
    if wanted is None:
        return None
    kind = wanted.get("type") or "text" if isinstance(wanted, Mapping) else None
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise FieldError(f"{path}.type must be text, json_object or json_schema")
    holder = wanted.get("json_schema") or wanted
    schema = holder.get("schema") if isinstance(holder, Mapping) else None
    if schema is None and kind == "json_schema":
        raise FieldError(f"{path}{'.json_schema' * (holder is not wanted)}.schema is required")
    return Constraint("schema", _ANY_OBJECT if schema is None else schema, path)


def _schema(value: Any, path: str) -> Mapping[str, Any]:
    try:
        if hasattr(value, "model_json_schema"):
            value = value.model_json_schema()
        elif isinstance(value, str):
            value = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise FieldError(f"{path} is not valid JSON: {first_line(error)}") from None
    if not isinstance(value, Mapping):
        raise FieldError(f"{path} must be a JSON schema, which is an object")
    return value

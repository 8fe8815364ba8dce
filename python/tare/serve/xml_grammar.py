"""The rules that hold one of Qwen's XML tool calls to its function's schema."""

import json
import re
from collections.abc import Callable

from tare.serve.errors import ApiError
from tare.serve.xml_calls import (
    FUNCTION,
    FUNCTION_END,
    PARAMETER,
    PARAMETER_END,
    Schema,
    branches_of,
    spell_value,
)

_END = json.dumps(f"\n{PARAMETER_END}\n")
_ENDLESS = r"~/(?s:.*)<\/parameter>(?s:.*)/"
_ESCAPES = {"/": r"\/", "\n": r"\n", "\\": r"\\"}
# A grammar of one parameter after another cannot say these.
_OF_THE_WHOLE = (
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "patternProperties",
    "enum",
    "const",
)


def function_rules(
    rule: str, name: str, schema: Schema, json_rule: Callable[[Schema], str]
) -> list[str]:
    """Parameters come in the schema's order. Others are allowed only if it lists none."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise ApiError(f"the schema of {name} has malformed properties or required", "tools")
    for key in _OF_THE_WHOLE:
        if key in schema:
            raise ApiError(f"XML tool calls cannot be held to {key} at a schema's top", "tools")
    others = schema.get("additionalProperties", True)
    properties = properties | {str(key): others for key in required if str(key) not in properties}
    if any(re.search(r"[<>\n]", each) for each in (name, *properties)):
        raise ApiError("names in XML tool calls cannot have <, > or a line break", "tools")

    rules, parts = [], [json.dumps(f"{FUNCTION}{name}>\n")]
    for at, (key, value) in enumerate(properties.items()):
        rules += _value_rules(f"{rule}_{at}", value, schema, json_rule)
        tag = json.dumps(f"{PARAMETER}{key}>\n")
        parts.append(f"({tag} {rule}_{at}){'' if key in required else '?'}")
    if not properties and others is not False:
        rules += _value_rules(f"{rule}_any", others, schema, json_rule)
        parts.append(rf'("{PARAMETER}" /[^<>\s]+/ ">\n" {rule}_any)*')
    return [*rules, f'{rule}: {" ".join(parts)} "{FUNCTION_END}"']


def _value_rules(
    rule: str, schema: object, root: Schema, json_rule: Callable[[Schema], str]
) -> list[str]:
    """A value and the tag after it."""
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    rules, choices = [], []
    for at, branch in enumerate(branches_of(schema, root)):
        name = f"{rule}_{at}"
        if "const" in branch:
            choices.append(json.dumps(f"{spell_value(branch['const'])}\n{PARAMETER_END}\n"))
        elif branch.get("type", "string") == "string":
            rules.append(f"{name.upper()}: ({_string_rule(branch)}) {_END}")
            choices.append(name.upper())
        else:
            rules.append(f"{name}: {json_rule({**definitions, **branch})}")
            choices.append(f"{name} {_END}")
    if not choices:
        raise ApiError("a parameter's schema allows no value", "tools")
    return [*rules, f"{rule}: {' | '.join(choices)}"]


def _string_rule(schema: Schema) -> str:
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    pattern = schema.get("pattern", "")
    if not (isinstance(least, int) and isinstance(most, int | None) and isinstance(pattern, str)):
        raise ApiError("a string's minLength, maxLength or pattern has the wrong type", "tools")
    terms = [f"/(?s:.{{{least},{'' if most is None else most}}})/", _ENDLESS]
    if pattern:
        is_closed = re.search(r"(?<!\\)\$\Z", pattern) is not None
        middle = pattern[: -1 if is_closed else None].removeprefix("^")
        middle = re.sub(r"\\.|[/\n\\]", lambda found: _ESCAPES.get(found[0], found[0]), middle)
        before = "" if pattern.startswith("^") else "(?s:.*)"
        terms.append(f"/{before}(?:{middle}){'' if is_closed else '(?s:.*)'}/")
    return " & ".join(terms)

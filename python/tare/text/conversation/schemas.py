"""What the syntaxes that are not JSON need to know of a JSON schema."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
TYPES |= {list: "array", tuple: "array", dict: "object"}

_MAX_BRANCHES = 1000


def branches_of(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with one `type` or none."""
    waiting, found = [schema], list[Schema]()
    for _ in range(_MAX_BRANCHES):  # References may run in circles.
        if not waiting:
            break
        each = waiting.pop(0)
        if not isinstance(each, dict):
            found += [] if each is False else [{}]
        elif isinstance(reference := each.get("$ref"), str):
            waiting.append(_merge(each, "$ref", _resolve(reference, root)))
        elif isinstance(choices := each.get(key := "anyOf" if "anyOf" in each else "oneOf"), list):
            waiting += [_merge(each, key, choice) for choice in choices]
        elif isinstance(parts := each.get("allOf"), list) and len(parts) == 1:
            waiting.append(_merge(each, "allOf", parts[0]))
        elif "const" in each or isinstance(each.get("enum"), list):
            values = [each["const"]] if "const" in each else each["enum"]
            found += [{"type": TYPES.get(type(value)), "const": value} for value in values]
        elif isinstance(kinds := each.get("type"), list):
            found += [each | {"type": kind} for kind in kinds]
        else:
            found.append(each)
    return found


def _merge(schema: Schema, key: str, part: Any) -> Any:
    """The schema with `part` in place of one of its keywords."""
    rest = {name: value for name, value in schema.items() if name != key}
    if not isinstance(part, dict):
        return False if part is False else rest
    merged = rest | part
    if all(isinstance(each.get("required"), list) for each in (rest, part)):
        merged["required"] = rest["required"] + part["required"]
    if all(isinstance(each.get("properties"), dict) for each in (rest, part)):
        merged["properties"] = rest["properties"] | part["properties"]
    return merged


def _resolve(reference: str, root: Schema) -> Any:
    found: Any = root if reference.startswith("#") else None
    for key in reference.split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found

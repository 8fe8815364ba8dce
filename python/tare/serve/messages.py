"""OpenAI's messages, in the form that chat templates expect."""

import contextlib
from typing import Any

from tare.serve.errors import ApiError
from tare.serve.fields import Fields, parse_json

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "reasoning")


def read_messages(values: Any, template: str) -> list[dict[str, Any]]:
    if not isinstance(values, list) or not values:
        raise ApiError("messages must be an array of one or more messages", "messages")
    return [_message(value, f"messages[{at}]", template) for at, value in enumerate(values)]


def _message(value: Any, path: str, template: str) -> dict[str, Any]:
    fields = Fields(value, path)
    role = fields.need("role", str)
    if role not in _ROLES:
        fields.refuse("role", f"must be one of {', '.join(_ROLES)}")
    if role == "developer" and role not in template:
        role = "system"
    content = fields.take("content", object, "" if role == "assistant" else None)
    if isinstance(content, list):
        texts = [_text(Fields(part, f"{path}.content[{at}]")) for at, part in enumerate(content)]
        content = "\n".join(texts)
    if not isinstance(content, str):
        fields.refuse("content", "must be a string or an array of text parts")

    message: dict[str, Any] = {"role": role, "content": content}
    message |= {key: text for key in _PASSED_ON if (text := fields.take(key, str)) is not None}
    if calls := fields.take("tool_calls", list):
        message["tool_calls"] = [
            _call(Fields(call, f"{path}.tool_calls[{at}]")) for at, call in enumerate(calls)
        ]
    for name in ("function_call", "audio"):
        if fields.take(name, object):
            fields.refuse(name, "is not supported", "unsupported_parameter")
    return message


def _text(part: Fields) -> str:
    kind = part.need("type", str)
    if kind not in ("text", "refusal"):
        part.refuse("type", f"is {kind[:40]!r}, but only text is supported")
    return part.need(kind, str)


def _call(call: Fields) -> dict[str, Any]:
    """Templates take arguments as an object, and would quote a string a second time."""
    function = call.part("function")
    name, arguments = function.need("name", str), function.take("arguments", object) or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ApiError):  # The model may have been cut off.
            arguments = parse_json(arguments)
    identity = {"id": key} if (key := call.take("id", str)) else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}

"""Checks messages in OpenAI's form, and gives them the form that chat templates expect."""

import json
import re
import secrets
from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

from tare.errors import TareError
from tare.text.conversation.syntax import as_text
from tare.text.quoting import MAX_DEPTH

Message = dict[str, Any]

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MEDIA = ("image", "image_url", "video", "video_url", "audio", "input_audio")
MAX_IMAGES = 64  # In a conversation.
# An image stands in a message's text as this number, which no message contains, and then its index.
_IMAGE_MARK = str(10**29 + secrets.randbelow(10**29))
_IMAGE_MARKS = re.compile(_IMAGE_MARK + r"(\d{4})")


class ImageSource(NamedTuple):
    #: To its part, for messages.
    path: str
    url: str


class FieldError(TareError):
    """A bad value. The message begins with the path to it."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.path = message.partition(" ")[0]


def read_messages(values: Any, images: list[ImageSource] | None = None) -> list[Message]:
    """Content becomes a string, and arguments an object. Unknown roles and keys are passed on.

    `images` gets those that are marked in the content, in order. Without it, they are refused.
    """
    if not isinstance(values, list | tuple) or not values:
        raise FieldError("messages must be a list of one or more messages")
    messages = [_message(value, f"messages[{at}]", images) for at, value in enumerate(values)]

    # Most templates show no ids, so that only its place says which call a result is for.
    ordered: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        ordered += _in_order_of_calls(run, ordered[-1]) if are_results and ordered else run
    if images:
        texts = [each["content"] for each in ordered if isinstance(each["content"], str)]
        images[:] = [images[int(index)] for text in texts for index in _IMAGE_MARKS.findall(text)]
    return ordered


def as_parts(content: str) -> list[dict[str, str]]:
    """Its texts and its images, as the templates of multimodal models take them."""
    first, *rest = _IMAGE_MARKS.split(content)[::2]
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for text in rest:
        parts += [{"type": "image"}, *([{"type": "text", "text": text}] if text else [])]
    return parts


def has_images(content: str) -> bool:
    return _IMAGE_MARK in content


def _in_order_of_calls(results: list[Message], caller: Message) -> list[Message]:
    calls = caller.get("tool_calls", ())
    places = {call["id"]: at for at, call in enumerate(calls) if "id" in call}
    if not all(result.get("tool_call_id") in places for result in results):
        return results
    return sorted(results, key=lambda result: places[result["tool_call_id"]])


def _message(value: Any, path: str, images: list[ImageSource] | None) -> Message:
    if not isinstance(value, Mapping) or not isinstance(value.get("role"), str):
        raise FieldError(f'{path} is not like {{"role": "user", "content": "Hi"}}')
    # Templates test whether a key is there, and would print "None".
    message = {key: field for key, field in value.items() if field is not None}
    for key in ("name", "tool_call_id", "refusal", *_REASONING_KEYS):
        if not isinstance(message.get(key, ""), str):
            raise FieldError(f"{path}.{key} must be a string")
    if message["role"] == "function":  # OpenAI's earlier form, as is `function_call`.
        message = {"content": ""} | message | {"role": "tool"}
    if message["role"] == "assistant":
        message["content"] = message.get("content") or message.pop("refusal", "")
    if "content" not in message:
        raise FieldError(f"{path} has no content")
    message["content"] = _content(message, f"{path}.content", images)

    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise FieldError(f"{path}.tool_calls must be a list")
    if calls := [*calls, *filter(None, [message.pop("function_call", None)])]:
        if message["role"] != "assistant":
            raise FieldError(f"{path}.tool_calls can only be the assistant's")
        message["tool_calls"] = [
            _call(call, f"{path}.tool_calls[{at}]") for at, call in enumerate(calls)
        ]
    # Clients and templates have several names for it.
    if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
        message = {"thinking": reasoning[0]} | message | {"reasoning_content": reasoning[0]}
    return message


def _content(message: Message, path: str, images: list[ImageSource] | None) -> Any:
    content = message["content"]
    is_parts = isinstance(content, list | tuple)
    if message["role"] == "tool" and not (is_parts and all(map(_is_part, content))):
        return content  # Some templates take any JSON as a result.
    if is_parts:
        texts = [_text(part, f"{path}[{at}]", images) for at, part in enumerate(content)]
        # No line ends beside an image.
        runs = groupby(texts, has_images)
        return "".join(("" if are_images else "\n").join(run) for are_images, run in runs)
    if not isinstance(content, str):
        raise FieldError(f"{path} must be a string or a list of parts")
    return content


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("type") in ("text", *_MEDIA)


def _text(part: Any, path: str, images: list[ImageSource] | None) -> str:
    if isinstance(part, Mapping):
        kind = next((medium for medium in _MEDIA if part.get(medium)), part.get("type", "text"))
        if kind == "image_url" and images is not None:
            return _mark(part.get(kind), path, images)
        if kind not in ("text", "refusal"):
            known = "text is" if images is None else "text and image_url are"
            raise FieldError(f"{path} is of type {str(kind)[:40]}, but only {known} supported")
        part = part.get(kind)
    if not isinstance(part, str):
        raise FieldError(f'{path} is not like {{"type": "text", "text": "Hi"}}')
    return part


def _mark(image: Any, path: str, images: list[ImageSource]) -> str:
    if not isinstance(url := image.get("url") if isinstance(image, Mapping) else image, str):
        raise FieldError(f'{path}.image_url is not like {{"url": "data:image/png;base64,..."}}')
    if len(images) == MAX_IMAGES:
        raise FieldError(f"{path} is one image too many: a conversation may have {MAX_IMAGES}")
    images.append(ImageSource(path, url))
    return f"{_IMAGE_MARK}{len(images) - 1:04}"


def _call(call: Any, path: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise FieldError(f'{path} is not like {{"function": {{"name": "f", "arguments": "{{}}"}}}}')
    if not isinstance(call.get("id") or "", str):
        raise FieldError(f"{path}.id must be a string")
    identity = {"id": call["id"]} if call.get("id") else {}
    function = {"name": function["name"], "arguments": _arguments(function.get("arguments") or {})}
    return {**identity, "type": "function", "function": function}


def _arguments(value: Any) -> Any:
    """An object if they are one. Otherwise, as when the model was cut off, they stay text."""
    if not isinstance(value, str):
        return value if isinstance(value, Mapping) else as_text(value)
    try:
        parsed = json.loads(value)
        json.dumps(parsed, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return value
    return parsed if isinstance(parsed, dict) and _fits(parsed, MAX_DEPTH // 2) else value


def _fits(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    children = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_fits(child, depth - 1) for child in children)

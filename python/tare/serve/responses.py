"""OpenAI's /v1/responses, as a chat."""

import itertools
import json
import re
import secrets
import time
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, to_builtins

from tare.llm.answer import Piece
from tare.serve.blocks import Block, BlockResponder, chat_content, chat_request, image_url
from tare.serve.body import read_as, refuse
from tare.serve.model import Models
from tare.serve.requests import ChatRequest, Json, Sampled, Strict
from tare.serve.store import Stored, UnresolvedError
from tare.serve.task import Choice

_ECHOED = (
    *("instructions", "previous_response_id", "store", "metadata", "max_output_tokens", "text"),
    *("tools", "tool_choice", "parallel_tool_calls", "reasoning", "temperature", "top_p"),
)
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
# An item's id names its response, so that a reference to it can be looked up.
_ITEM_ID = re.compile(r"(?:rs|msg|fc)_([0-9a-f]{32})_([0-9]{1,6})")


class Part(Struct):
    type: Literal[
        "input_text", "output_text", "reasoning_text", "summary_text", "refusal", "input_image"
    ]
    text: str = ""
    refusal: str | None = None
    #: A data URL. No other is fetched, and there are no stored files.
    image_url: str | None = None


class MessageItem(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Part]


class CallItem(Struct):
    call_id: str
    name: str
    arguments: str


class ResultItem(Struct):
    call_id: str
    output: str | list[Part]


class ReasoningItem(Struct):
    content: list[Part] = []
    summary: list[Part] = []


class FunctionTool(Struct, omit_defaults=True):
    """OpenAI's own tools, which have other types, run on its servers."""

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Reasoning(Struct):
    effort: str | None = None


class TextOptions(Strict):
    format: Json | None = None
    verbosity: str | None = None


class ResponseRequest(Sampled, kw_only=True):
    input: (
        str
        | list[
            Annotated[
                Json,
                Meta(description="A message, call, result, reasoning or reference."),
            ]
        ]
    ) = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[FunctionTool] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    chat_template_kwargs: Json = {}
    metadata: Json = {}
    include: list[str] = []
    #: No item is dropped under either: a conversation that outgrows the context is refused.
    truncation: Literal["auto", "disabled"] = "disabled"
    #: It counts only OpenAI's own tools.
    max_tool_calls: int | None = None


class ResponseResponder(BlockResponder):
    def __init__(
        self, models: Models, asked: ResponseRequest, earlier: Mapping[str, Stored] = {}
    ) -> None:
        items = _resolve(asked, earlier)
        super().__init__(models.find(asked.model, "generate"), _as_chat(asked, items))
        self._key = secrets.token_hex(16)
        self._history = json.dumps(items).encode() if asked.store else None
        self._sent = 0
        self._head = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.task.model.name,
            "error": None,
            **{name: to_builtins(getattr(asked, name)) for name in _ECHOED},
        }

    def on_piece(self, choice: Choice, piece: Piece) -> list[Json]:
        events = super().on_piece(choice, piece)
        if piece.finish_reason and self._history is not None:
            self.stored = Stored(self._head["id"], json.dumps(self.whole()).encode(), self._history)
        return events

    def begun(self) -> Iterable[Json]:
        empty: Json = {
            "status": "in_progress",
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._head | empty)

    def opened(self, block: Block) -> Iterable[Json]:
        item: Json = self._item(block, "in_progress") | (
            {} if block.kind == "call" else {"content": []}
        )
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._within(block, "content_part.added", part=_part(block))

    def grown(self, block: Block, text: str) -> Iterable[Json]:
        yield self._within(block, f"{_stream_of(block)}.delta", delta=text)

    def closed(self, block: Block) -> Iterable[Json]:
        done = f"{_stream_of(block)}.done"
        if block.kind == "call":
            yield self._within(block, done, name=block.name, arguments=block.text)
        else:
            yield self._within(block, done, text=block.text)
            yield self._within(block, "content_part.done", part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def last_chunks(self) -> Iterable[Json]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def whole(self) -> Json:
        done = self.task.choices[0].answer.completion()
        is_cut = done.finish_reason == "length"
        usage = {
            "input_tokens": done.prompt_tokens,
            "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(done.tokens),
            "output_tokens_details": {
                "reasoning_tokens": self._count(done.reasoning, len(done.tokens))
            },
            "total_tokens": done.prompt_tokens + len(done.tokens),
        }
        return self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._item, self.blocks)),
            "usage": usage,
        }

    def _count(self, text: str, most: int) -> int:
        return min(len(self.task.model.llm.tokenizer.encode(text, add_special_tokens=False)), most)

    def _item(self, block: Block, status: str | None = None) -> Json:
        is_cut = self.task.choices[0].answer.finish_reason == "length" and block is self.blocks[-1]
        head = {
            "id": self._id_of(block),
            "status": status or ("incomplete" if is_cut else "completed"),
        }
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {**head, "type": "function_call", **call}
        if block.kind == "reasoning":
            return {**head, "type": "reasoning", "summary": [], "content": [_part(block)]}
        return {**head, "type": "message", "role": "assistant", "content": [_part(block)]}

    def _id_of(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self._key}_{block.index}"

    def _within(self, block: Block, kind: str, /, **fields: Any) -> Json:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if kind.startswith("output_text") else {}
        return self._event(kind, item_id=self._id_of(block), output_index=block.index, **fields)

    def _event(self, kind: str, /, **fields: Any) -> Json:
        self._sent += 1
        return {"type": f"response.{kind}", "sequence_number": self._sent - 1, **fields}


def _stream_of(block: Block) -> str:
    names = {
        "reasoning": "reasoning_text",
        "text": "output_text",
        "call": "function_call_arguments",
    }
    return names[block.kind]


def _part(block: Block) -> Json:
    part = {"type": _stream_of(block), "text": block.text}
    return {**part, "annotations": [], "logprobs": []} if block.kind == "text" else part


def _resolve(asked: ResponseRequest, earlier: Mapping[str, Stored]) -> list[Json]:
    """All items so far: those of the previous response, and then the input's without references."""
    given = (
        [{"role": "user", "content": asked.input}] if isinstance(asked.input, str) else asked.input
    )
    places = {
        at: _place_of(item, at)
        for at, item in enumerate(given)
        if _type_of(item) == "item_reference"
    }
    previous = asked.previous_response_id
    ids = {id for id, _ in places.values()} | ({previous} if previous else set())
    if ids - earlier.keys():
        raise UnresolvedError(ids=tuple(ids))
    outputs = {id: json.loads(earlier[id].response)["output"] for id in ids}
    items = [*json.loads(earlier[previous].history), *outputs[previous]] if previous else []
    for at, item in enumerate(given):
        if at in places:
            id, index = places[at]
            [item] = outputs[id][index : index + 1] or refuse(f"input[{at}].id", "names no item")
        _read_item(item, f"input[{at}]")
        items.append(item)
    return items


def _type_of(item: Json) -> Any:
    return item.get("type") or ("message" if "role" in item else "item_reference")


def _place_of(reference: Json, at: int) -> tuple[str, int]:
    if not (found := _ITEM_ID.fullmatch(str(reference.get("id")))):
        refuse(f"input[{at}]", "has no role, and no id of a stored item")
    return f"resp_{found[1]}", int(found[2])


def _read_item(item: Json, path: str = "input") -> Struct:
    kinds: dict[str, type[Struct]] = {
        "message": MessageItem,
        "function_call": CallItem,
        "function_call_output": ResultItem,
        "reasoning": ReasoningItem,
    }
    if (kind := kinds.get(str(_type_of(item)))) is None:
        refuse(f"{path}.type", f"must be one of {', '.join(kinds)}, or item_reference")
    return read_as(kind, item, path)


def _messages(items: list[Json]) -> list[Json]:
    """The assistant's items between two others make one message."""
    messages: list[Json] = []

    def is_assistants(item: Struct) -> bool:
        return (
            isinstance(item, CallItem | ReasoningItem) or getattr(item, "role", "") == "assistant"
        )

    for is_own, group in itertools.groupby(map(_read_item, items), is_assistants):
        run = list(group)
        for item in () if is_own else run:
            if isinstance(item, ResultItem):
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": _said(item.output)}
                )
            elif isinstance(item, MessageItem):
                messages.append({"role": item.role, "content": _said(item.content)})
        if is_own:
            thoughts = [
                _text(each.content or each.summary)
                for each in run
                if isinstance(each, ReasoningItem)
            ]
            messages.append(
                {
                    "role": "assistant",
                    "content": "\n".join(
                        _text(each.content) for each in run if isinstance(each, MessageItem)
                    ),
                    "reasoning_content": "\n".join(thoughts) or None,
                    "tool_calls": [
                        {
                            "id": each.call_id,
                            "function": {"name": each.name, "arguments": each.arguments},
                        }
                        for each in run
                        if isinstance(each, CallItem)
                    ],
                }
            )
    return messages


def _said(content: str | list[Part]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return chat_content(
        [
            image_url(part.image_url or "")
            if part.type == "input_image"
            else part.refusal or part.text
            for part in content
        ]
    )


def _text(content: str | list[Part]) -> str:
    if not isinstance(said := _said(content), str):
        refuse("input", "has an image in one of the assistant's items")
    return said


def _as_chat(asked: ResponseRequest, items: list[Json]) -> ChatRequest:
    if not items:
        refuse("input", "is required")
    if "message.output_text.logprobs" in asked.include:
        refuse("include", "cannot have log-probabilities here; /v1/chat/completions gives them")
    system = [{"role": "system", "content": asked.instructions}] if asked.instructions else []
    choice, functions = asked.tool_choice, to_builtins(asked.tools)
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        choice = {"type": "allowed_tools", "allowed_tools": choice}
    return chat_request(
        asked,
        messages=[*system, *_messages(items)],
        max_tokens=asked.max_output_tokens,
        tools=[{"type": function.pop("type"), "function": function} for function in functions],
        tool_choice=choice,
        parallel_tool_calls=asked.parallel_tool_calls,
        reasoning_effort=asked.reasoning and asked.reasoning.effort,
        response_format=asked.text and asked.text.format,
        chat_template_kwargs=asked.chat_template_kwargs,
    )

"""Anthropic's /v1/messages, as a chat."""

import secrets
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tare.serve.blocks import Block, BlockResponder, chat_content, chat_request, image_url
from tare.serve.body import parse_json, refuse
from tare.serve.chat import Prompter
from tare.serve.conversions import counted
from tare.serve.errors import ApiError
from tare.serve.model import Models
from tare.serve.requests import ChatRequest, Json, Sampled, Strict
from tare.serve.responders import Converted


class TextBlock(Struct, tag="text"):
    text: str


class ImageSource(Struct):
    """No URL is fetched, and there are no stored files."""

    type: Literal["base64"]
    data: str


class ImageBlock(Struct, tag="image"):
    source: ImageSource


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    pass


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock | ImageBlock] | None = None
    is_error: bool | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: (
        str
        | list[
            TextBlock
            | ImageBlock
            | ThinkingBlock
            | RedactedThinkingBlock
            | ToolUseBlock
            | ToolResultBlock
        ]
    )


class ClientTool(Struct):
    """Anthropic's own tools, which have other types, run on its servers."""

    name: str
    type: Literal["custom"] | None = None
    input_schema: Json | None = None
    description: str | None = None
    strict: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    """Its budget is a hint: `max_tokens` bounds thoughts and answer together."""

    type: Literal["enabled", "adaptive", "disabled"]


class OutputConfig(Strict):
    effort: str | None = None
    format: Json | None = None


class CountRequest(Sampled, kw_only=True):
    messages: list[Turn]
    system: str | list[TextBlock] | None = None
    tools: list[ClientTool] = []
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = None
    chat_template_kwargs: Json = {}
    #: Nothing is edited out: a conversation that outgrows the context is refused.
    context_management: Json | None = None


class MessagesRequest(CountRequest, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)]
    stop_sequences: list[str] | None = None


def count_tokens(models: Models, asked: CountRequest) -> Converted:
    model, chat = models.find(asked.model, "generate"), _as_chat(asked)
    tokens = counted(model, lambda limit: Prompter(model, chat).prompt(chat.messages, limit).tokens)
    return Converted({"input_tokens": len(tokens)})


class MessageResponder(BlockResponder):
    def __init__(self, models: Models, asked: MessagesRequest) -> None:
        chat = _as_chat(asked, max_tokens=asked.max_tokens, stop=asked.stop_sequences)
        super().__init__(models.find(asked.model, "generate"), chat)
        self._id = f"msg_{secrets.token_hex(12)}"

    def begun(self) -> Iterable[Json]:
        unknown = {"stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": self._message([], unknown)}

    def opened(self, block: Block) -> Iterable[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def grown(self, block: Block, text: str) -> Iterable[Json]:
        delta = {
            "reasoning": {"type": "thinking_delta", "thinking": text},
            "text": {"type": "text_delta", "text": text},
            "call": {"type": "input_json_delta", "partial_json": text},
        }[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, block: Block) -> Iterable[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def last_chunks(self) -> Iterable[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        return self._message(list(map(_content, self.blocks)), self._ending())

    def _message(self, content: list[Json], ending: Json) -> Json:
        head = {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.task.model.name,
        }
        return {**head, "content": content, **ending, "usage": self._usage()}

    def _ending(self) -> Json:
        answer = self.task.choices[0].answer
        if answer.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if answer.awaits_results:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        reason = "stop_sequence" if answer.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": answer.stop_string}

    def _usage(self) -> Json:
        """Anthropic counts cached tokens apart from the other input."""
        done = self.task.choices[0].answer.completion()
        return {
            "input_tokens": done.prompt_tokens - done.cached_tokens,
            "cache_read_input_tokens": done.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(done.tokens),
        }


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:
        arguments = parse_json(block.text or "{}")
    except ApiError:
        arguments = None
    # The input must be an object, even of a call that was cut off.
    arguments = arguments if isinstance(arguments, dict) else {"unparsed": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _as_chat(asked: CountRequest, **fields: Any) -> ChatRequest:
    messages = [{"role": "system", "content": _said(asked.system)}] if asked.system else []
    messages += [message for turn in asked.messages for message in _messages_in(turn)]
    choice, output = asked.tool_choice or ToolChoice(), asked.output_config or OutputConfig()
    effort = output.effort
    if asked.thinking:
        effort = "none" if asked.thinking.type == "disabled" else effort or "medium"
    if choice.type == "tool" and choice.name is None:
        refuse("tool_choice.name", "is required")
    modes = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
    last: Json = messages[-1] if messages else {}
    return chat_request(
        asked,
        messages=messages,
        tools=[{"type": "function", "function": _function(tool)} for tool in asked.tools],
        tool_choice=modes.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last,
        reasoning_effort=effort,
        response_format=output.format or asked.output_format,
        chat_template_kwargs=asked.chat_template_kwargs,
        **fields,
    )


def _messages_in(turn: Turn) -> list[Json]:
    """The results of calls come first, each as a message of its own."""
    blocks = [TextBlock(turn.content)] if isinstance(turn.content, str) else turn.content
    results = [
        {
            "role": "tool",
            "tool_call_id": each.tool_use_id,
            "content": _said(each.content or "", "Error: " * bool(each.is_error)),
        }
        for each in blocks
        if isinstance(each, ToolResultBlock)
    ]
    own = {
        "reasoning_content": "\n".join(b.thinking for b in blocks if isinstance(b, ThinkingBlock)),
        "tool_calls": [
            {"id": each.id, "function": {"name": each.name, "arguments": each.input}}
            for each in blocks
            if isinstance(each, ToolUseBlock)
        ],
        "content": _said([each for each in blocks if isinstance(each, TextBlock | ImageBlock)]),
    }
    said = {key: value for key, value in own.items() if value}
    return (
        [*results, {"role": turn.role, "content": "", **said}] if said or not results else results
    )


def _said(content: str | Sequence[TextBlock | ImageBlock], before: str = "") -> str | list[Json]:
    if isinstance(content, str):
        return before + content
    said = chat_content(
        [
            each.text
            if isinstance(each, TextBlock)
            else image_url(f"data:;base64,{each.source.data}")
            for each in content
        ]
    )
    if isinstance(said, str):
        return before + said
    return [{"type": "text", "text": before}, *said] if before else said


def _function(tool: ClientTool) -> Json:
    fields = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    return {name: value for name, value in fields.items() if value is not None}

"""/v1/chat/completions: a conversation, answered with text, reasoning and tool calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tare.llm.answer import Piece
from tare.serve import logprobs
from tare.serve.errors import ApiError
from tare.serve.fields import Fields
from tare.serve.model import Model
from tare.serve.task import Choice, Json, Task
from tare.text.conversation.format import Prompt
from tare.text.conversation.messages import FieldError
from tare.text.conversation.syntax import SYNTAXES
from tare.text.conversation.tools import read_tools

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# A client may not reach a template's other keys.
_MESSAGE_KEYS = (
    *("content", "name", "refusal", "reasoning_content", "reasoning"),
    *("tool_calls", "tool_call_id", "function_call"),
)


class Prompter:
    """Turns messages into a prompt, with the request's tools and template variables."""

    def __init__(self, model: Model, fields: Fields) -> None:
        self._model = model
        with _naming_fields():
            self._tools = read_tools(
                fields.take("tools", list),
                fields.take("tool_choice", object, "auto"),
                parallel=fields.take("parallel_tool_calls", bool, True),
            )
        self._variables: Json = {
            "add_generation_prompt": fields.take("add_generation_prompt", bool, True)
        }
        used = model.llm.chat_format.dialect.variables
        for name, kind in (("reasoning_effort", str), ("documents", list)):
            if name in used and (value := fields.take(name, kind)) is not None:
                self._variables[name] = value
        self._variables |= fields.take("chat_template_kwargs", dict, {})

    def prompt(self, values: Any, limit: int | None = None) -> Prompt:
        if not isinstance(values, list):
            raise ApiError("messages must be an array", "messages")
        messages = [_message(Fields(value, f"messages[{at}]")) for at, value in enumerate(values)]
        sent = [messages, self._tools and self._tools.declared, self._variables]
        self._model.check_characters(_characters(sent), "messages")
        syntax = SYNTAXES.get(self._model.settings.tool_call_parser)
        with _naming_fields():
            return self._model.llm.chat_format.prompt(
                messages, self._tools, self._variables, syntax, limit
            )


class ChatChoice(Choice):
    def __init__(self, index: int, task: "ChatTask") -> None:
        self._index, self._model, self._returns_ids = index, task.model, task.returns_ids
        self._unsent: Json = {"role": "assistant", "content": ""}
        self._scores: list[Json] | None = None if task.logprobs is None else []

    def opening(self) -> Json:
        delta, self._unsent = self._unsent, {}
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}

    def add(self, piece: Piece) -> Json | None:
        delta, self._unsent = self._unsent, {}
        delta |= _said(str(piece), piece.reasoning, piece.tool_calls)
        scores = None
        if self._scores is not None:
            scores = logprobs.for_chat(piece.output.logprobs[: len(piece.tokens)], self._model)
            self._scores += scores
        if not (delta or piece.finish_reason or scores or self._returns_ids):
            return None
        return self._json({"delta": delta}, scores, piece.tokens)

    def whole(self) -> Json:
        done = self.answer.completion()
        message: Json = {"role": "assistant", "content": None if done.tool_calls else ""}
        message |= _said(done.text, done.reasoning, done.tool_calls)
        return self._json({"message": message}, self._scores, done.tokens)

    def text_in(self, part: Json) -> str:
        return str(part["delta"].get("content", ""))

    def _json(self, said: Json, scores: list[Json] | None, tokens: list[int]) -> Json:
        reason = self.answer.finish_reason
        if reason == "stop" and self.answer.awaits_results:
            reason = "tool_calls"
        scored = None if scores is None else {"content": scores}
        choice = {"index": self._index, **said, "logprobs": scored, "finish_reason": reason}
        return choice | {"token_ids": tokens} if self._returns_ids else choice


class ChatTask(Task):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: Model, fields: Fields) -> None:
        super().__init__(model, fields)
        self._prompter = Prompter(model, fields)
        alternatives = fields.ranged("top_logprobs", int, 0, 20)
        if fields.take("logprobs", bool):
            self.logprobs = alternatives or 0
        elif alternatives:
            fields.refuse("top_logprobs", "needs logprobs to be true")
        if self.options["max_tokens"] == 0:
            fields.refuse("max_tokens", "must be at least 1")
        messages = fields.need("messages", list)
        fields.finish()

        prompt = self._prompt(messages)
        self.prompts, self.reply = [prompt.tokens], prompt.reply
        self._check_sizes(fields)
        self.choices = [ChatChoice(index, self) for index in range(self.n)]
        if self.schema is not None or (prompt.reply.tools and prompt.reply.tools.is_guided):
            self._check_may_be_guided(fields)
            self.guide = model.compiler.compile(self.schema, prompt.reply)

    def encode(self, body: Mapping[str, Any]) -> Sequence[int]:
        return self._prompt(body["messages"]).tokens

    def _prompt(self, messages: Any) -> Prompt:
        prompt = self._prompter.prompt(messages)
        self.model.check_room(len(prompt.tokens), self.options["max_tokens"], "messages")
        return prompt


def _message(fields: Fields) -> Json:
    role = fields.need("role", str)
    if role not in _ROLES:
        fields.refuse("role", f"must be one of {', '.join(_ROLES)}")
    if fields.take("audio", object):
        fields.refuse("audio", "is not supported", "unsupported_parameter")
    given = {key: fields.take(key, object) for key in _MESSAGE_KEYS}
    return {"role": role} | {key: value for key, value in given.items() if value is not None}


@contextmanager
def _naming_fields() -> Iterator[None]:
    try:
        yield
    except FieldError as error:
        raise ApiError(str(error), error.path) from None


def _said(content: str, reasoning: str, calls: list[Json]) -> Json:
    """The reasoning goes under both of the field names that clients look for."""
    said = {"content": content, "reasoning_content": reasoning, "reasoning": reasoning}
    return {key: value for key, value in {**said, "tool_calls": calls}.items() if value}


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return 1 + sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 1

"""/v1/chat/completions: a conversation, answered with text, reasoning and tool calls."""

from collections.abc import Mapping, Sequence
from typing import Any

from tare.llm.answer import Piece
from tare.serve import logprobs
from tare.serve.body import read_as, refuse
from tare.serve.model import Model
from tare.serve.requests import ChatRequest, Json, Templated
from tare.serve.settings import MAX_IMAGE_COPY_BYTES
from tare.serve.task import Choice, Task
from tare.text.conversation.format import Prompt
from tare.text.conversation.syntax import SYNTAXES
from tare.text.conversation.tools import read_tools
from tare.text.images import images_of


class Prompter:
    """Turns messages into a prompt, with the request's tools and template variables."""

    def __init__(self, model: Model, asked: Templated) -> None:
        self._model, form = model, model.llm.chat_format
        self._tools = read_tools(asked.tools, asked.tool_choice, parallel=asked.parallel_tool_calls)
        self._continues = asked.continue_final_message
        self._variables = form.variables_for_effort(asked.reasoning_effort)
        self._variables["add_generation_prompt"] = asked.add_generation_prompt
        if asked.documents is not None:
            if "documents" not in form.dialect.variables:
                refuse("documents", "is not supported by the template", "unsupported_parameter")
            self._variables["documents"] = asked.documents
        self._variables |= asked.chat_template_kwargs

    def prompt(self, messages: Sequence[Mapping[str, Any]], limit: int | None = None) -> Prompt:
        sent = [messages, self._tools and self._tools.declared, self._variables]
        self._model.check_characters(_characters(sent), "messages")
        syntax = SYNTAXES.get(self._model.settings.tool_call_parser)
        return self._model.llm.chat_format.prompt(
            messages, self._tools, self._variables, syntax, limit, continues=self._continues
        )


class ChatChoice(Choice):
    def __init__(self, index: int, task: "ChatTask") -> None:
        self._index, self._model, self._returns_ids = index, task.model, task.returns_ids
        self._unsent: Json = {"role": "assistant", "content": ""}
        self._scores: list[Json] | None = None if task.options["logprobs"] is None else []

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

    def __init__(self, model: Model, asked: ChatRequest) -> None:
        super().__init__(model, asked)
        self._prompter = Prompter(model, asked)
        if asked.top_logprobs and not asked.logprobs:
            refuse("top_logprobs", "needs logprobs to be true")
        self.options["logprobs"] = asked.top_logprobs or 0 if asked.logprobs else None
        if self.options["max_tokens"] == 0:
            refuse("max_tokens", "must be at least 1")

        prompt = self._prompter.prompt(asked.messages, self._token_limit)
        self.prompts, self.reply = [self._fitted(prompt.tokens, "messages")], prompt.reply
        if self.n * sum(len(each.rgb) for each in images_of(prompt.tokens)) > MAX_IMAGE_COPY_BYTES:
            refuse("n", "is too large for a prompt with these images")
        self._settle(prompt.reply)
        self.choices = [ChatChoice(index, self) for index in range(self.n)]

    def encode(self, body: Mapping[str, Any]) -> Sequence[int]:
        messages = read_as(ChatRequest, {"messages": body["messages"]}).messages
        return self._fitted(self._prompter.prompt(messages, self._token_limit).tokens, "messages")

    def whole(self) -> Json:
        whole = super().whole()
        if (alternatives := self.prompt_alternatives) is not None:
            scores = self.choices[0].answer.prompt_logprobs
            whole["prompt_logprobs"] = logprobs.for_prompt(scores, alternatives, self.model)
        return whole


def _said(content: str, reasoning: str, calls: list[Json]) -> Json:
    """The reasoning goes under both of the field names that clients look for."""
    said = {"content": content, "reasoning_content": reasoning, "reasoning": reasoning}
    return {key: value for key, value in {**said, "tool_calls": calls}.items() if value}


def _characters(value: Any) -> int:
    """Images have limits of their own."""
    if isinstance(value, dict):
        value = [*value, *(each for key, each in value.items() if key != "image_url")]
    if isinstance(value, list):
        return 1 + sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 1

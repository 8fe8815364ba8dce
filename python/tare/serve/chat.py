"""/v1/chat/completions: a conversation, answered with text, reasoning and tool calls."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from tare.answer import Piece
from tare.serve import logprobs
from tare.serve.fields import Fields
from tare.serve.messages import read_messages
from tare.serve.model import Model
from tare.serve.reasoning import CLOSE, OPEN, ReasoningSplitter
from tare.serve.task import Choice, Json, Task
from tare.serve.tool_calls import CallPart
from tare.serve.tools import explain_tools, read_tools

_TAIL_TOKENS = 12  # Enough to hold a tag that is spelled letter by letter.


class Prompter:
    """Turns messages into a prompt, with the request's tools and template variables."""

    def __init__(self, model: Model, fields: Fields) -> None:
        self._model, chat = model, model.llm.chat_format
        parser = model.settings.tool_call_parser
        self.tools = read_tools(fields, chat.source(with_tools=True), parser)
        self._template = chat.source(with_tools=self.tools is not None)
        self._variables: Json = {
            "add_generation_prompt": fields.take("add_generation_prompt", bool, True),
            "tools": self.tools and self.tools.declared,
        }
        for name, kind in (("reasoning_effort", str), ("documents", list)):
            if name in self._template and (value := fields.take(name, kind)) is not None:
                self._variables[name] = value
        self._variables |= fields.take("chat_template_kwargs", dict, {})

    def encode(self, values: Any) -> list[int]:
        messages = read_messages(values, self._template)
        self._model.check_characters(_characters([messages, self._variables]), "messages")
        if self.tools and "tools" not in self._template:
            messages = explain_tools(messages, self.tools)
        return self._model.llm.chat_format.encode(messages, self._variables)


class ChatChoice(Choice):
    def __init__(self, index: int, task: "ChatTask") -> None:
        self._index, self._model, self._returns_ids = index, task.model, task.returns_ids
        self._splitter = self._parser = None
        if task.thinking != "no":
            self._splitter = ReasoningSplitter(is_open=task.thinking == "open")
        tools = task.prompter.tools
        if tools and tools.schemas:
            self._parser = tools.parser()
        self._takes_one_call = bool(tools and not tools.parallel)
        self._drops_calls = self._has_spoken = False
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Json] = []
        self._scores: list[Json] | None = None if task.logprobs is None else []

    def add(self, piece: Piece) -> Json | None:
        last, content, reasoning = piece.finish_reason is not None, str(piece), ""
        delta: Json = {} if self._has_spoken else {"role": "assistant", "content": ""}
        self._has_spoken = True
        if self._splitter:
            reasoning, content = self._splitter.push(content, last=last)
        if self._parser:
            events = self._parser.push(content, last=last)
            content = "".join(event for event in events if isinstance(event, str))
            if calls := self._add_calls([each for each in events if isinstance(each, CallPart)]):
                delta["tool_calls"] = calls
        if reasoning:
            self._reasoning.append(reasoning)
            delta |= _reasoning_fields(reasoning)
        if content:
            self._content.append(content)
            delta["content"] = content

        scores = None
        if self._scores is not None:
            scores = logprobs.for_chat(piece.output.logprobs[: len(piece.tokens)], self._model)
            self._scores += scores
        if not (delta or last or scores or self._returns_ids):
            return None
        return self._json({"delta": delta}, scores, piece.tokens)

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self._content)}
        if self._calls:
            message |= {"content": message["content"] or None, "tool_calls": self._calls}
        if self._reasoning:
            message |= _reasoning_fields("".join(self._reasoning))
        return self._json({"message": message}, self._scores, self.answer.completion().tokens)

    def text_in(self, part: Json) -> str:
        return str(part["delta"].get("content", ""))

    def _add_calls(self, parts: Sequence[CallPart]) -> list[Json]:
        """One delta for each call that the parts add to."""
        deltas: dict[int, Json] = {}
        for part in parts:
            self._drops_calls |= bool(part.name and self._calls and self._takes_one_call)
            if self._drops_calls:
                break
            index = len(self._calls) - (not part.name)
            if part.name:
                head = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                function = {"name": part.name, "arguments": ""}
                self._calls.append({**head, "function": function})
                deltas[index] = {"index": index, **head, "function": function.copy()}
            delta = deltas.setdefault(index, {"index": index, "function": {"arguments": ""}})
            for call in (delta, self._calls[index]):
                call["function"]["arguments"] += part.arguments
        return list(deltas.values())

    def _json(self, said: Json, scores: list[Json] | None, tokens: list[int]) -> Json:
        reason = self.answer.finish_reason
        if reason == "stop" and self._calls and self._parser and not self._parser.is_inside_call:
            reason = "tool_calls"
        scored = None if scores is None else {"content": scores}
        choice = {"index": self._index, **said, "logprobs": scored, "finish_reason": reason}
        return choice | {"token_ids": tokens} if self._returns_ids else choice


class ChatTask(Task):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"
    CONTINUES_TEXT = False

    def __init__(self, model: Model, fields: Fields) -> None:
        super().__init__(model, fields)
        self.prompter = Prompter(model, fields)
        alternatives = fields.ranged("top_logprobs", int, 0, 20)
        if fields.take("logprobs", bool):
            self.logprobs = alternatives or 0
        elif alternatives:
            fields.refuse("top_logprobs", "needs logprobs to be true")
        if self.options["max_tokens"] == 0:
            fields.refuse("max_tokens", "must be at least 1")
        messages = fields.need("messages", list)
        fields.finish()

        self.shown = self.shown or {*model.markup.values()}
        self.prompts = [self.encode({"messages": messages})]
        self._check_scores(fields)
        self.thinking = self._thinking_after(self.prompts[0])
        self.choices = [ChatChoice(index, self) for index in range(self.n)]
        tools = self.prompter.tools
        if self.schema is not None or (tools and (tools.required or tools.strict)):
            self._check_may_be_guided(fields)
            self.guide = model.compiler.compile(self.schema, tools, self.thinking)

    def encode(self, body: Mapping[str, Any]) -> Sequence[int]:
        prompt = self.prompter.encode(body["messages"])
        self.model.check_room(len(prompt), self.options["max_tokens"], "messages")
        return prompt

    def _thinking_after(self, prompt: Sequence[int]) -> str:
        """A template may begin the reasoning, or end it at once to turn it off."""
        if not self.model.thinks:
            return "no"
        tail = self.model.llm.tokenizer.decode(prompt[-_TAIL_TOKENS:]).rstrip()
        return "open" if tail.endswith(OPEN) else "no" if tail.endswith(CLOSE) else "may"


def _reasoning_fields(text: str) -> Json:
    """Clients know it by one name or the other."""
    return {"reasoning_content": text, "reasoning": text}


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return 1 + sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 1

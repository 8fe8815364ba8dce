"""A conversation to the tokens of a prompt, and to the format of the reply that may follow."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tare.errors import ContextError
from tare.text.chat import Chat
from tare.text.conversation import channels
from tare.text.conversation.dialect import Dialect, learn_dialect
from tare.text.conversation.fit import render_fitted
from tare.text.conversation.messages import FieldError, ImageSource, read_messages
from tare.text.conversation.reply import ReplyFormat
from tare.text.conversation.rewrites import Conversation
from tare.text.conversation.syntax import HARMONY, SYNTAXES, THOUGHTS, Syntax, Thinking, Thoughts
from tare.text.conversation.tools import Tools
from tare.text.image_processors import Processor
from tare.text.images import ImagePrompt
from tare.text.tokenizer import Tokenizer

_ALL_MARKUP = " ".join(
    [
        *(syntax.markup for syntax in SYNTAXES.values()),
        *(thoughts.opening + thoughts.closing for thoughts in THOUGHTS),
        *channels.MARKERS,
    ]
)


@dataclass(frozen=True)
class Prompt:
    #: An ImagePrompt, if the conversation has images.
    tokens: list[int]
    reply: ReplyFormat


class ChatFormat:
    """One model's way of holding a conversation. Any thread may use it."""

    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        template: str | None = None,
        context: int | None = None,
        images: Processor | None = None,
    ) -> None:
        """`template` replaces the model's. Text far too long for the `context` is refused early."""
        self._tokenizer, self._context, self._images = tokenizer, context, images
        self._markers = {
            text: token
            for token, text in tokenizer.added_tokens.items()
            if text[:1] + text[-1:] in ("<>", "[]") and text in _ALL_MARKUP
        }
        self._chat = Chat(folder, tokenizer, template, self._markers)

    @property
    def has_template(self) -> bool:
        return self._chat.has_template

    def source(self, *, with_tools: bool) -> str:
        return self._chat.source(with_tools=with_tools)

    @cached_property
    def dialect(self) -> Dialect:
        tokens = {*self._tokenizer.added_tokens.values()}
        return learn_dialect(self._chat, tokens, self._tokenizer.config)

    def prepare(self) -> Dialect:
        """Does now what the first conversation would: compiles the template, and probes it."""
        self._chat.template(with_tools=False)
        return self.dialect

    def variables_for_effort(self, effort: str | None) -> dict[str, Any]:
        """OpenAI's `reasoning_effort`, for the template: as it is, as a switch, or not at all."""
        if effort is None:
            return {}
        thinks = effort not in ("none", "minimal")
        if self.dialect.syntax == HARMONY:
            effort = channels.EFFORTS.get(effort, effort)
        known = {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}
        return {name: value for name, value in known.items() if name in self.dialect.variables}

    def encode(self, messages: Any) -> list[int]:
        return self.prompt(messages).tokens

    def prompt(
        self,
        messages: Any,
        tools: Tools | None = None,
        variables: Mapping[str, Any] | None = None,
        syntax: Syntax | None = None,
        limit: int | None = None,
        *,
        continues: bool = False,
    ) -> Prompt:
        """Up to where the assistant's next answer begins. `syntax` replaces the model's own.

        `variables` go to the template: `add_generation_prompt`, `enable_thinking`... `limit`
        replaces the context as the bound on tokenizing. If it `continues`, the prompt ends inside
        the last message.
        """
        chat, dialect = self._chat, self.dialect
        if syntax is not None and dialect.syntax != HARMONY:
            dialect = replace(dialect, syntax=syntax, has_foreign_calls=False)
        if self._context and isinstance(messages, list | tuple) and len(messages) > self._context:
            raise ContextError(
                f"the maximum context length is {self._context} tokens, "
                f"which is too few for {len(messages):,} messages"
            )
        sources: list[ImageSource] = []
        read = read_messages(messages, sources if self._images else None)
        quoted = list(map(chat.quote_message, read))
        variables = dict(variables or {})
        if continues:
            if not isinstance(quoted[-1]["content"], str) or "tool_calls" in quoted[-1]:
                raise FieldError("messages must end with text, if the last is to be continued")
            quoted[-1]["content"] += (end := f"{secrets.randbits(96):029}")
            variables["add_generation_prompt"] = False
        conversation = Conversation(quoted, chat.quote(tools.declared) if tools else None, dialect)
        text = render_fitted(chat, conversation, chat.quote(variables))
        if continues:
            text = text.partition(end)[0]

        thoughts, thinking = _thinking_after(text, dialect.thoughts)
        if continues and thoughts:
            is_open = text.rfind(thoughts.opening) > text.rfind(thoughts.closing)
            is_own = thoughts.opening in quoted[-1]["content"]
            thinking = "open" if is_open and is_own else "closed"
        markup = thoughts.opening + thoughts.closing if thoughts else ""
        markup += dialect.syntax.markup if tools else ""
        if dialect.syntax == HARMONY:
            thoughts, thinking, markup = (
                None,
                channels.thinking_after(text),
                "".join(channels.MARKERS),
            )
        reply = ReplyFormat(
            thoughts,
            thinking,
            dialect.syntax,
            replace(tools, declared=()) if tools and tools.schemas else None,
            {marker: token for marker, token in self._markers.items() if marker in markup},
            continues,
        )
        limit = limit or self._context
        if not (self._images and sources):
            return Prompt(chat.encode(text, limit), reply)
        text, pixels = self._images.expand(text, sources, limit)
        return Prompt(ImagePrompt(chat.encode(text, limit), pixels), reply)


def _thinking_after(prompt: str, usual: Thoughts | None) -> tuple[Thoughts | None, Thinking]:
    end = prompt.rstrip()
    for thoughts in THOUGHTS:
        if end.endswith((thoughts.opening, thoughts.closing)):
            return thoughts, "open" if end.endswith(thoughts.opening) else "closed"
    return usual, "unopened"

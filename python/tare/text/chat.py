"""A conversation to the token ids that the model was trained to see."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tare.errors import TareError
from tare.text.quoting import Quoter, unquote
from tare.text.template import Template, find_templates
from tare.text.tokenizer import Tokenizer

Message = Mapping[str, Any]
Variables = Mapping[str, Any] | None

_MEDIA = ("image", "image_url", "input_image", "video", "video_url", "audio", "input_audio")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Chat:
    """Gives transformers' ids, except that only the template can write a control token."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, template: str | None = None) -> None:
        """`template` replaces the model's default: it is Jinja source, or a named template."""
        self._folder = folder
        self._tokenizer = tokenizer
        self._sources = find_templates(folder, tokenizer.config)
        if template is not None:
            self._sources = {"default": self._sources.get(template, template)}
        self._compiled: dict[str, Template] = {}

        # Not every token that a template builds turns from is flagged as special.
        added = tokenizer.added_tokens
        special = {added[token] for token in tokenizer.special_ids}
        sources = "".join(self._sources.values())
        structural = {token for token in added.values() if token.strip() and token in sources}
        # Pairs such as <think> and </think> are the model's own markup, inside its turn.
        closing = {token for token in added.values() if token.startswith("</")}
        markup = closing | {token.replace("/", "", 1) for token in closing}
        self._quoter = Quoter(special | structural)
        self._assistant_quoter = Quoter(special | (structural - markup))

    @property
    def has_template(self) -> bool:
        return bool(self._sources)

    def source(self, *, with_tools: bool) -> str:
        """The Jinja source of the template that a conversation gets."""
        name = "tool_use" if with_tools and "tool_use" in self._sources else "default"
        if not self._sources:
            raise TareError(f"{self._folder}: the model has no chat template; use a raw prompt")
        if name not in self._sources:
            names = ", ".join(sorted(self._sources))
            raise TareError(f"{self._folder}: none of the chat templates ({names}) is the default")
        return self._sources[name]

    def template(self, *, with_tools: bool) -> Template:
        source = self.source(with_tools=with_tools)
        if source not in self._compiled:
            self._compiled[source] = Template(source)
        return self._compiled[source]

    def render(self, messages: Sequence[Message], variables: Variables = None) -> str:
        """The conversation as text. Takes what `encode` takes."""
        return unquote(self._render_quoted(messages, variables))[0]

    def encode(self, messages: Sequence[Message], variables: Variables = None) -> list[int]:
        """The ids of a conversation, up to where the assistant's next answer begins.

        `variables` go to the template: `tools`, `add_generation_prompt`, `enable_thinking`...
        """
        return self._tokenizer.encode_quoting(*unquote(self._render_quoted(messages, variables)))

    def _render_quoted(self, messages: Sequence[Message], variables: Variables) -> str:
        variables = variables or {}
        if not isinstance(messages, list | tuple) or not messages:
            raise TareError("a conversation is a list of one or more messages")
        return self.template(with_tools=variables.get("tools") is not None).render(
            {
                **self._tokenizer.named_tokens,
                "tools": None,
                "documents": None,
                "add_generation_prompt": True,
                **self._quoter.quote(variables),
                "messages": [self._prepare(*numbered) for numbered in enumerate(messages)],
            }
        )

    def _prepare(self, index: int, message: Message) -> Any:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise TareError(f'message {index} is not like {{"role": "user", "content": "Hi"}}')
        # Templates test whether a key is there, and would print "None".
        fields = {key: value for key, value in message.items() if value is not None}
        is_assistant = fields["role"] == "assistant"
        if not is_assistant and "content" not in fields:
            raise TareError(f"message {index} has no content")
        if medium := _medium_in(fields.get("content")):
            raise TareError(f"message {index} has a part of type {medium}, but only text works")
        if reasoning := [fields[key] for key in _REASONING_KEYS if key in fields]:
            # Clients and templates have several names for it.
            fields = {"thinking": reasoning[0]} | fields | {"reasoning_content": reasoning[0]}
        return (self._assistant_quoter if is_assistant else self._quoter).quote(fields)


def _medium_in(content: object) -> str | None:
    """A template would write a placeholder for an image or a sound, which no model here reads."""
    for part in content if isinstance(content, list | tuple) else ():
        for medium in _MEDIA:
            if isinstance(part, Mapping) and (part.get("type") == medium or part.get(medium)):
                return medium
    return None

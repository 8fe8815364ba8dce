"""Learns the form in which a template wants things, and the model's markup, by rendering probes."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tare.errors import LimitError, TareError
from tare.text.chat import Chat
from tare.text.conversation.channels import FINAL
from tare.text.conversation.messages import Message, as_parts, has_images
from tare.text.conversation.syntax import (
    GLM_4,
    HARMONY,
    HERMES,
    PHI,
    SYNTAXES,
    THOUGHTS,
    Syntax,
    Thoughts,
    as_text,
    to_json,
)
from tare.text.conversation.tools import function_of

Tool = Mapping[str, Any]

_QUESTION = {"role": "user", "content": "probe_question"}
_ANSWER = {"role": "assistant", "content": "probe_answer"}
_PARAMETERS = {"probe_key": {"type": "string", "description": "Text."}}
_FUNCTION = {
    "name": "probe_tool",
    "description": "A tool.",
    "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["probe_key"]},
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALLED = {"name": "probe_call", "arguments": {"probe_argument": "probe_value"}}
_CALL = {"id": "probe0123", "type": "function", "function": _CALLED}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "probe_tool", "tool_call_id": "probe0123", "content": "Done."}
#: Values for the variables that OpenAI's API has fields for.
_OPTIONAL_VARIABLES = {
    "reasoning_effort": ["none", "low", "medium", "high"],
    "enable_thinking": [False, True],
    "thinking": [False, True],
    "documents": [[{"doc_id": "1", "title": "Title", "text": "Text."}]],
}


@dataclass(frozen=True)
class Dialect:
    #: Content is a list of parts, and never a string.
    wants_parts: bool = False
    #: Arguments are a string of JSON, and not an object.
    wants_text_arguments: bool = False
    #: A message that only makes calls has null for its content.
    wants_null_content: bool = False
    #: Tools are a string in the system message's `tools`, and not a variable.
    wants_tools_in_system: bool = False
    #: Each call is a message with its name in `metadata`, and results have the role "observation".
    wants_metadata: bool = False
    #: Which of the roles "developer" and "tool" it renders differently from an unknown role.
    roles: frozenset[str] = frozenset()
    #: Those of `_OPTIONAL_VARIABLES` that change what it renders.
    variables: frozenset[str] = frozenset()
    syntax: Syntax = HERMES
    #: It writes calls in a syntax that the table lacks.
    has_foreign_calls: bool = False
    thoughts: Thoughts | None = None

    def variables_for(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None
    ) -> dict[str, Any]:
        """The template's `messages` and `tools`."""
        if self.wants_metadata:
            messages = [each for message in messages for each in _with_metadata(message)]
        messages = [self._message(message) for message in messages]
        if tools and self.wants_tools_in_system:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": "You can call these tools."})
            messages[0]["tools"], tools = to_json([function_of(tool) for tool in tools]), None
        return {"messages": messages, "tools": tools}

    def _message(self, original: Message) -> Message:
        message = dict(original)
        content = message["content"]
        if isinstance(content, str) and (self.wants_parts or has_images(content)):
            message["content"] = as_parts(content)
        if "tool_calls" in message and self.wants_null_content:
            message["content"] = original["content"] or None
        if "tool_calls" in message and self.wants_text_arguments:
            message["tool_calls"] = [
                with_arguments(call, as_text(call["function"]["arguments"]))
                for call in message["tool_calls"]
            ]
        return message


def _with_metadata(message: Message) -> list[Message]:
    if message["role"] == "tool":
        return [{"role": "observation", "content": as_text(message["content"])}]
    calls = [
        {"role": "assistant", "metadata": each["name"], "content": as_text(each["arguments"])}
        for each in (call["function"] for call in message.get("tool_calls", ()))
    ]
    said = {key: value for key, value in message.items() if key != "tool_calls"}
    return [said, *calls] if said["content"] or not calls else calls


def with_arguments(call: Mapping[str, Any], arguments: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], "arguments": arguments}}


def try_render(chat: Chat, variables: Mapping[str, Any]) -> str | None:
    """None if the template refuses."""
    try:
        return chat.render(variables)
    except TareError as error:
        if isinstance(error, LimitError) or error.kind != "input":
            raise
        return None


def learn_dialect(chat: Chat, tokens: Collection[str], config: Mapping[str, Any]) -> Dialect:
    """`tokens` are the tokenizer's added tokens, and `config` is its configuration."""
    declared = [config.get(key) for key in ("response_template", "response_schema")]
    # The markers in them are among regular expressions.
    patterns = json.dumps(declared, ensure_ascii=False).replace("\\", "")
    prober = _Prober(chat)
    prober.adopt("probe_question", [_QUESTION], None, {"wants_parts": True})
    lesson = prober.adopt("probe_tool", [_QUESTION], _TOOLS, {"wants_tools_in_system": True})
    text, null = {"wants_text_arguments": True}, {"wants_null_content": True}
    call = prober.adopt("probe_value", [_QUESTION, _CALLING], _TOOLS, text, null, text | null)
    if not call:
        prober.adopt("probe_call", [_QUESTION, _CALLING], _TOOLS, {"wants_metadata": True})

    usual = PHI if prober.dialect.wants_tools_in_system else HERMES
    syntax = _syntax_of(call, [patterns, lesson, tokens]) or usual
    if prober.dialect.wants_metadata:
        syntax = GLM_4
    if FINAL in prober.render([_QUESTION, _ANSWER, _QUESTION]):
        syntax, call = HARMONY, ""
    # The parser takes the keys of a call in JSON in any order, and OpenAI's form is no syntax.
    head = '"name":"probe_call"' if syntax.opening in call else '"function":{"name":"probe_call"'
    is_json_call = head in _squash(call)
    return replace(
        prober.dialect,
        roles=frozenset(role for role in ("developer", "tool") if prober.knows(role)),
        variables=frozenset(filter(prober.uses, _OPTIONAL_VARIABLES)),
        syntax=syntax,
        has_foreign_calls=bool(call) and not (is_json_call or _is_written_in(syntax, call)),
        thoughts=prober.thoughts([patterns, tokens]),
    )


class _Prober:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self.dialect = Dialect()

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, **variables: Any
    ) -> str:
        return try_render(self._chat, self.dialect.variables_for(messages, tools) | variables) or ""

    def adopt(
        self,
        word: str,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None,
        *changes: Mapping[str, Any],
    ) -> str:
        """Makes the first change, if one is needed, by which `word` is shown. Returns the text."""
        before = self.dialect
        for change in ({}, *changes):
            self.dialect = replace(before, **change)
            text = self.render(messages, tools)
            # Quotes like these mean that the template printed one of Python's dicts.
            if word in text and "{'probe_argument'" not in text:
                return text
        self.dialect = before
        return ""

    def knows(self, role: str) -> bool:
        def render(name: str) -> str:
            if role == "tool":
                return self.render([_QUESTION, _CALLING, {**_RESULT, "role": name}], _TOOLS)
            return self.render([{"role": name, "content": "Be brief."}, _QUESTION])

        shown, made_up = render(role).lower(), render("madeup").lower()
        return bool(shown) and shown != made_up.replace("madeup", role)

    def uses(self, name: str) -> bool:
        plain = self.render([_QUESTION])
        values: Any = _OPTIONAL_VARIABLES[name]
        return any(self.render([_QUESTION], None, **{name: value}) != plain for value in values)

    def thoughts(self, sources: list[Collection[str]]) -> Thoughts | None:
        reasoned = {**_ANSWER, "reasoning_content": "Hm.", "reasoning": "Hm.", "thinking": "Hm."}
        shown = "".join(
            self.render(messages, enable_thinking=thinks, thinking=thinks)
            for messages in ([_QUESTION], [_QUESTION, reasoned])
            for thinks in (True, False)
        )
        for thoughts in THOUGHTS:
            if any(
                thoughts.closing in each or thoughts.opening in each for each in [shown, *sources]
            ):
                return thoughts
            # Many templates only cut the thoughts out of earlier answers.
            content = f"{thoughts.opening}\nprobe_thought{thoughts.closing}probe_answer"
            text = self.render([_QUESTION, {**_ANSWER, "content": content}, _QUESTION])
            if "probe_answer" in text and "probe_thought" not in text:
                return thoughts
        return None


def _syntax_of(call: str, sources: list[Collection[str]]) -> Syntax | None:
    """The rendered call's syntax, or else the first whose signs are all in one of the sources."""
    known = [syntax for syntax in SYNTAXES.values() if syntax.signs]
    written = [syntax for syntax in known if _is_written_in(syntax, call)]
    signed = [
        syntax
        for source in [call, *sources]
        for syntax in known
        if all(sign in source for sign in syntax.signs)
    ]
    # Granite's calls begin as Phi's do.
    return next(iter([each for each in signed if each in written] + written + signed), None)


def _is_written_in(syntax: Syntax, call: str) -> bool:
    head = f"{syntax.opening}{syntax.start}{syntax.before_name}probe_call"
    endings = [syntax.after_name, *filter(None, [syntax.before_id])]
    return any(_squash(head + ending) in _squash(call) for ending in endings)


def _squash(text: str) -> str:
    return "".join(text.split())

"""Holds an answer to a JSON schema or to tool calls, through llguidance's token masks."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tare.errors import first_line
from tare.llm import LLM
from tare.serve.errors import ApiError
from tare.serve.reasoning import CLOSE, OPEN
from tare.serve.settings import MAX_SCHEMA_CHARACTERS, MAX_SCHEMA_KEYS, MAX_SCHEMA_PATTERNS
from tare.serve.tool_calls import XML
from tare.serve.tools import Tools
from tare.serve.xml_grammar import function_rules

# A model that is free to write whitespace may never stop.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = r"/(.|\n)*/"


@dataclass(frozen=True)
class Guide:
    """One answer's place in a grammar. Any one thread at a time may use it."""

    matcher: LLMatcher
    first_mask: bytes

    def copy(self) -> "Guide":
        return Guide(self.matcher.deep_copy(), self.first_mask)

    def mask_after(self, tokens: Sequence[int]) -> bytes:
        self.matcher.consume_tokens(list(tokens))
        return _mask(self.matcher, "response_format")


class Compiler:
    def __init__(self, llm: LLM, markup: Mapping[str, int]) -> None:
        ends = {*llm.info.end_tokens, llm.tokenizer.id_of("eos_token")}
        known = sorted(end for end in ends if end is not None and end < llm.tokenizer.size)
        try:
            self._tokenizer = LLTokenizer(llm.tokenizer.to_json(), eos_token=known or None)
        except ValueError as error:
            raise ApiError(f"llguidance cannot use the tokenizer: {first_line(error)}") from error
        # A grammar's text never matches these.
        self._tokens = {
            tag: f"<[{token}]>"
            for tag, token in markup.items()
            if self._tokenizer.is_special_token(token)
        }

    def compile(
        self, schema: Mapping[str, Any] | None, tools: Tools | None = None, thinking: str = "no"
    ) -> Guide:
        """`thinking` is "no", "may", or "open" if the prompt has begun it."""
        param = "response_format" if schema is not None else "tools"
        rules, replies = [], []
        if tools and tools.schemas:
            rules += self._calls(tools)
            replies.append("calls")
        if schema is not None and not (tools and tools.required):
            rules.append(f"value: {_json_rule(schema)}")
            replies.append("value")
        elif tools and not tools.required:
            rules += self._text_or_calls(tools)
            replies.append("text")
        rules.append(f"reply: {' | '.join(replies)}")

        thought = r"thought /\n{0,2}/"
        lead = {"no": "", "open": thought, "may": f"({self._tag(OPEN)} {thought})?"}[thinking]
        if lead:
            rules.append(self._text_until("thought", CLOSE))
        source = "\n".join([f"start: {lead} reply", *rules])
        if len(source) > MAX_SCHEMA_CHARACTERS:
            raise ApiError(f"{param} has over {MAX_SCHEMA_CHARACTERS:,} characters", param)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        return Guide(matcher, _mask(matcher, param))

    def _calls(self, tools: Tools) -> list[str]:
        style, rules = tools.style, []
        for index, (name, schema) in enumerate(tools.schemas.items()):
            if style == XML:
                _check_size(schema)
                rules += function_rules(f"function{index}", name, schema, _json_rule)
                continue
            head = json.dumps(f'{{"name": "{name}", "{style.key}": ')
            rules.append(f'function{index}: {head} arguments{index} "}}"')
            rules.append(f"arguments{index}: {_json_rule(schema)}")
        rules.append(f"function: {' | '.join(f'function{i}' for i in range(len(tools.schemas)))}")
        if style.opening:
            rules.append(rf'rest: "\n" function "\n" {self._tag(style.closing)}')
            rules.append(f"call: {self._tag(style.opening)} rest")
        else:
            rules.append("call: function")
        separator = r'"\n"' if style.opening else '"; "'
        rules.append(f"more: ({separator} call)*" if tools.parallel else 'more: ""')
        return [*rules, "calls: call more"]

    def _text_or_calls(self, tools: Tools) -> list[str]:
        if not tools.style.opening:
            return [r"text: /[^{\s](.|\n)*/"]
        preface = self._text_until("preface", tools.style.opening)
        return [preface, f"text: {_ANY_TEXT} | preface rest more"]

    def _tag(self, tag: str) -> str:
        return self._tokens.get(tag) or json.dumps(tag)

    def _text_until(self, name: str, tag: str) -> str:
        return f"{name}{'' if tag in self._tokens else '[lazy]'}: {_ANY_TEXT} {self._tag(tag)}"


def _check_size(schema: Mapping[str, Any]) -> None:
    keys = list(_keys(schema))
    if len(keys) > MAX_SCHEMA_KEYS or keys.count("pattern") > MAX_SCHEMA_PATTERNS:
        limits = f"{MAX_SCHEMA_KEYS:,} keys or {MAX_SCHEMA_PATTERNS} patterns"
        raise ApiError(f"a schema has more than {limits}")


def _json_rule(schema: Mapping[str, Any]) -> str:
    _check_size(schema)
    return "%json " + json.dumps({**schema, "x-guidance": _SPACING})


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for child in value:
            yield from _keys(child)


def _mask(matcher: LLMatcher, param: str) -> bytes:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise ApiError(
            f"{param} cannot be followed: {first_line(matcher.get_error())[:300]}", param
        )
    return mask

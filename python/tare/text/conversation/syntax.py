"""The ways in which models write tool calls and thoughts. Parsers and grammars follow the table."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

FUNCTION_END, CALL_END = "</function>", "</tool_call>"
GEMMA_QUOTE = '<|"|>'

_JSON_NAME = '{"name": "'


#: A template may open the thoughts, or close them at once to turn them off.
Thinking = Literal["unopened", "open", "closed"]


@dataclass(frozen=True)
class Tags:
    """An argument in XML is `before_key KEY after_key VALUE after_value`."""

    before_key: str
    after_key: str
    after_value: str

    def spell(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            f"{self.before_key}{key}{self.after_key}{as_text(value)}{self.after_value}"
            for key, value in arguments.items()
        )


@dataclass(frozen=True, kw_only=True)
class Syntax:
    """A reply's calls are `opening start CALL (separator CALL)* closing`.

    A CALL is `before_name NAME after_name ARGUMENTS after_arguments`, by default a JSON object.
    """

    opening: str
    start: str = ""
    before_name: str = _JSON_NAME
    after_name: str = '", "arguments": '
    arguments: Literal["json", "gemma", "python"] | Tags = "json"
    after_arguments: str = "}"
    separator: str
    closing: str = ""
    #: A model has this syntax if its vocabulary, or what it says of tools, has all of these. One
    #: without any is known by the form of the template's turns.
    signs: tuple[str, ...] = ()
    #: What models also write in place of `opening`.
    other_openings: tuple[str, ...] = ()
    #: Whether a reply that begins with a call may leave the opening out.
    may_be_bare: bool = False
    #: What may come between a name and `after_name`, with the model's own id for the call.
    before_id: str = ""
    #: The role that results had in training, for templates that print any role as it is.
    result_role: str = ""
    #: What the model writes first in a reply, even before its thoughts.
    before_reply: str = ""

    @property
    def is_json(self) -> bool:
        return self.before_name == _JSON_NAME

    @property
    def openings(self) -> list[str]:
        return [opening for opening in (self.opening, *self.other_openings) if opening]

    @property
    def markup(self) -> str:
        """All of its markup as one text, in which to look for a model's added tokens."""
        example = self.spell([("", {"": ""})] * 2)
        return " ".join([example, self.before_id, *self.other_openings])

    def spell(self, calls: Iterable[tuple[str, Any]]) -> str:
        """Names and arguments as the model would write them. A string of arguments stays as is."""
        kind, spellings = self.arguments, {"gemma": spell_gemma, "python": _spell_python}
        spell = kind.spell if isinstance(kind, Tags) else spellings.get(kind, to_json)
        spelled = (
            f"{self.before_name}{name}{self.after_name}"
            f"{arguments if isinstance(arguments, str) else spell(arguments)}{self.after_arguments}"
            for name, arguments in calls
        )
        return f"{self.opening}{self.start}{self.separator.join(spelled)}{self.closing}"


HERMES = Syntax(
    opening="<tool_call>",
    start="\n",
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
    signs=("<tool_call>",),
)
QWEN_XML = replace(
    HERMES,
    before_name="<function=",
    after_name=">\n",
    arguments=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    after_arguments=FUNCTION_END,
    signs=("<tool_call>", "<function=", "<parameter="),
)
GLM_45 = Syntax(
    opening="<tool_call>",
    before_name="",
    after_name="\n",
    arguments=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    after_arguments=CALL_END,
    separator="\n<tool_call>",
    signs=("<tool_call>", "</arg_key>\n<arg_value>"),
    before_reply="\n",
)
GLM_47 = replace(
    GLM_45,
    after_name="",
    arguments=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    separator="<tool_call>",
    signs=("<tool_call>", "<arg_key>"),
    before_reply="",
)
# Each call is a turn of its own, and the first follows the prompt's own opening.
GLM_4 = Syntax(
    opening="",
    before_name="",
    after_name="\n",
    after_arguments="",
    separator="<|assistant|>",
    other_openings=("<|assistant|>",),
    may_be_bare=True,
)
OLMO = Syntax(
    opening="<function_calls>",
    before_name="",
    after_name="(",
    arguments="python",
    after_arguments=")",
    separator="\n",
    closing="</function_calls>",
    signs=("<function_calls>", "<functions>"),
)
# Only its grammars come from here: `channels` reads it.
HARMONY = Syntax(
    opening="<|channel|>commentary",
    before_name=" to=functions.",
    after_name=" <|constrain|>json<|message|>",
    after_arguments="",
    separator="<|call|><|start|>assistant<|channel|>commentary",
)
LLAMA = Syntax(
    opening="",
    after_name='", "parameters": ',
    separator="; ",
    signs=("<|python_tag|>",),
    other_openings=("<|python_tag|>",),
    may_be_bare=True,
)
GRANITE = Syntax(
    opening="<|tool_call|>",
    start="[",
    separator=", ",
    closing="]",
    signs=("<|tool_call|>",),
    other_openings=("<tool_call>",),
    may_be_bare=True,
    result_role="tool_response",
)
PHI = replace(
    GRANITE,
    closing="]<|/tool_call|>",
    signs=("<|tool_call|>", "<|/tool_call|>"),
    other_openings=("functools[", "<tool_call>"),
)
MISTRAL_ARRAY = Syntax(
    opening="[TOOL_CALLS]",
    start="[",
    separator=", ",
    closing="]",
    signs=("[TOOL_CALLS]",),
    may_be_bare=True,
)
MISTRAL = Syntax(
    opening="[TOOL_CALLS]",
    before_name="",
    after_name="[ARGS]",
    after_arguments="",
    separator="[TOOL_CALLS]",
    signs=("[TOOL_CALLS]", "[ARGS]"),
    before_id="[CALL_ID]",
)
GEMMA = Syntax(
    opening="<|tool_call>",
    before_name="call:",
    after_name="",
    arguments="gemma",
    after_arguments="",
    separator="<tool_call|><|tool_call>",
    closing="<tool_call|>",
    signs=("<|tool_call>", "<tool_call|>"),
)


def _deepseek(text: str) -> str:
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "▁")


DEEPSEEK_V3 = Syntax(
    opening=_deepseek("<|tool_calls_begin|>"),
    before_name=_deepseek("<|tool_call_begin|>function<|tool_sep|>"),
    after_name="\n```json\n",
    after_arguments=_deepseek("\n```<|tool_call_end|>"),
    separator="\n",
    closing=_deepseek("<|tool_calls_end|>"),
    signs=(_deepseek("<|tool_calls_begin|>"),),
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    before_name=_deepseek("<|tool_call_begin|>"),
    after_name=_deepseek("<|tool_sep|>"),
    after_arguments=_deepseek("<|tool_call_end|>"),
    separator="",
)

#: By vLLM's names, where it has one. Of two that both fit a model, the earlier is the likelier.
SYNTAXES = {
    "gemma4": GEMMA,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "mistral": MISTRAL,
    "mistral_array": MISTRAL_ARRAY,
    "phi4_mini_json": PHI,
    "granite": GRANITE,
    "glm45": GLM_45,
    "glm47": GLM_47,
    "glm4": GLM_4,
    "olmo3": OLMO,
    "openai": HARMONY,
    "qwen3_xml": QWEN_XML,
    "qwen3_coder": QWEN_XML,
    "hermes": HERMES,
    "llama3_json": LLAMA,
}


@dataclass(frozen=True)
class Thoughts:
    opening: str
    closing: str


THOUGHTS = (
    Thoughts("<|channel>thought", "<channel|>"),
    Thoughts("<think>", "</think>"),
    Thoughts("[THINK]", "[/THINK]"),
)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_text(value: Any) -> str:
    """A string bare, and anything else as JSON."""
    return value if isinstance(value, str) else to_json(value)


def spell_gemma(value: Any) -> str:
    """Like JSON, with sorted and bare keys, and strings that have no escapes."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{spell_gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(spell_gemma, value)) + "]"
    return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else to_json(value)


def _spell_python(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={to_json(value)}" for key, value in arguments.items())

"""The text of the grammars, in llguidance's Lark, that hold a reply to a constraint or to calls."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tare.errors import TareError
from tare.text.conversation import channels
from tare.text.conversation.constraint import Constraint
from tare.text.conversation.reply import ReplyFormat
from tare.text.conversation.rules import ANY_TEXT, Rules, check_size
from tare.text.conversation.schemas import Schema
from tare.text.conversation.syntax import HARMONY, Syntax, Tags
from tare.text.conversation.tools import Tools
from tare.text.conversation.value_rules import ValueRules

MAX_GRAMMAR_CHARACTERS = 1 << 20

_ANY_OBJECT = {"type": "object"}


def grammars(
    constraint: Constraint | None, reply: ReplyFormat, special: Mapping[str, int]
) -> Iterator[str]:
    """Use the first that compiles. Each later one constrains the non-strict tools less.

    `special` has the ids of the markers that no text in a grammar can match.
    """
    tools = reply.tools
    is_loose = tools and tools.required and tools.schemas.keys() - tools.strict
    loosenings: list[Callable[[Schema], Schema]] = [lambda each: each]
    if is_loose:
        loosenings += [_without_patterns, _only_required_names]
    for loosen in loosenings:
        try:
            rules = Rules(special)
            start = _messages if reply.syntax == HARMONY else _reply
            source = rules.source(start(constraint, reply, rules, loosen))
            if len(source) > MAX_GRAMMAR_CHARACTERS:
                raise TareError(f"the schemas have over {MAX_GRAMMAR_CHARACTERS:,} characters")
        except TareError:
            if loosen is loosenings[-1]:
                raise
        else:
            yield source


def _reply(
    constraint: Constraint | None,
    reply: ReplyFormat,
    rules: Rules,
    loosen: Callable[[Schema], Schema],
) -> str:
    tools, syntax, answers = reply.tools, reply.syntax, []
    if tools:
        calls = _calls(rules, syntax, tools, loosen)
        answers.append(f"{rules.literal(syntax.opening)} {_start(rules, syntax)} {calls}")
        if not tools.required and constraint is None:
            answers += _text_then_calls(rules, syntax, calls)
    if constraint is not None and not (tools and tools.required):
        answers.append(constraint.rule(rules))

    lead = ""
    if (thoughts := reply.thoughts) and reply.thinking != "closed":
        lead = rules.text_until(thoughts.closing) + r" /\n{0,2}/"
        if reply.thinking == "unopened":
            lead = f"({rules.literal(thoughts.opening)} {lead})?"
            lead = f"{rules.literal(syntax.before_reply)}? {lead}" if syntax.before_reply else lead
    return f"{lead} {rules.add(answers)}"


def _messages(
    constraint: Constraint | None,
    reply: ReplyFormat,
    rules: Rules,
    loosen: Callable[[Schema], Schema],
) -> str:
    """In Harmony: any thoughts, and then an answer or one call, which an end token follows."""
    tools, literal = reply.tools, rules.literal
    to_next = f"{rules.text_until(channels.END)} {literal(channels.NEXT_TURN)}"
    may_answer = not (tools and tools.required)
    answer = constraint.rule(rules) if constraint and may_answer else rules.terminal(ANY_TEXT)
    lasts = [f"{literal(channels.FINAL)} {answer}"] if may_answer else []
    if tools:
        call = _calls(rules, HARMONY, replace(tools, parallel=False), loosen)
        lasts.append(f"{literal(HARMONY.opening)} {call}")
    last = rules.add(lasts)
    if may_answer and constraint is None:
        last = f"({literal(channels.COMMENTARY)} {to_next})? {last}"
    if reply.thinking == "unopened":
        return f"({literal(channels.ANALYSIS)} {to_next})? {last}"
    return answer if reply.thinking == "closed" and may_answer else f"{to_next} {last}"


def _calls(rules: Rules, syntax: Syntax, tools: Tools, loosen: Callable[[Schema], Schema]) -> str:
    """From the first call to the closing."""
    functions = []
    for name, schema in tools.schemas.items():
        is_strict = name in tools.strict
        if not is_strict:
            schema = loosen(schema) if tools.required else _ANY_OBJECT
        if not syntax.is_json and {*name} & {*"<>[]{}()"}:
            raise TareError(f"this model's calls cannot have a bracket in a name, as in {name}")
        if syntax.arguments == "json":
            arguments = rules.json(schema, lenient=not is_strict)
        else:
            check_size(schema)
            values = ValueRules(rules, schema, lenient=not is_strict)
            if isinstance(syntax.arguments, Tags):
                arguments = values.xml(syntax.arguments)
            else:
                arguments = values.gemma(schema) if syntax.arguments == "gemma" else values.python()
        head = rules.literal(syntax.before_name + name + syntax.after_name)
        functions.append(f"{head} {arguments} {rules.literal(syntax.after_arguments)}")
    call = rules.add(functions)
    more = f"({rules.literal(syntax.separator)} {call})*" if tools.parallel else ""
    return rules.add([f"{call} {more} {rules.literal(syntax.closing)}"])


def _start(rules: Rules, syntax: Syntax) -> str:
    """Some tokenizers have a space after each control token."""
    return '("[" | " [")' if syntax.start == "[" else rules.literal(syntax.start)


def _text_then_calls(rules: Rules, syntax: Syntax, calls: str) -> list[str]:
    """Wherever the parser would find a call, the grammar holds it to its schema."""
    start, text, answers = _start(rules, syntax), ANY_TEXT, []
    if syntax.may_be_bare:
        head = r"\s*(\[\s*)?" + ("" if syntax.is_json else r"|[^\S\n]*[^\s{]+\s*")
        text = rf"{ANY_TEXT} & ~/({head})\{{(?s:.*)/"
        answers.append(f"{start} {calls}")
    text = rules.terminal(text)
    for opening in syntax.openings:
        after = "" if opening.endswith("[") else start
        answers.append(f"{rules.text_until(opening, text)} {after} {calls}")
    return [*answers, text]


def _without_patterns(schema: Any) -> Any:
    """llguidance's regular expressions cannot look ahead or behind."""
    if isinstance(schema, list):
        return list(map(_without_patterns, schema))
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: _without_patterns(value)
        for key, value in schema.items()
        if key != "patternProperties" and not (key == "pattern" and isinstance(value, str))
    }


def _only_required_names(schema: Schema) -> Schema:
    names = schema.get("required")
    return {**_ANY_OBJECT, "required": list(map(str, names)) if isinstance(names, list) else []}

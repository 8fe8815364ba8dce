"""Qwen's XML tool calls, on a tiny model that follows a script or a grammar."""

import json

import jsonschema
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from serving import ScriptedEngine, calls_in, chat, serving
from support import user

import tare
from tare.serve.chat import ChatTask
from tare.serve.fields import Fields
from tare.serve.tool_calls import CallPart
from tare.serve.xml_calls import XmlCallParser, spell_call

TEMPLATE = "{# <tool_call> <function= <parameter= #}{{ tools | tojson }}{{ messages[0].content }}"
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "maxLength": 30},
        "count": {"$ref": "#/$defs/small"},
        "flag": {"type": "boolean"},
        "unit": {"enum": ["1", "km"]},
        "maybe": {"anyOf": [{"type": "string", "pattern": "^a/[0-9]$"}, {"type": "null"}]},
        "list": {"type": "array", "items": {"$ref": "#/$defs/small"}, "maxItems": 2},
    },
    "required": ["text", "count"],
    "additionalProperties": False,
    "$defs": {"small": {"type": "integer", "minimum": 0, "maximum": 9}},
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
ARGUMENTS = {"text": ' é"\n</function>\\\n', "count": 7, "unit": "1", "maybe": None, "list": [1, 2]}
CALL = spell_call("f", ARGUMENTS)
HI = [user("Hi")]


@pytest.fixture(scope="module")
def client(chat_folder):
    llm = tare.LLM(chat_folder, device="cpu", threads=1, chat_template=TEMPLATE)
    llm.engine = ScriptedEngine(llm)
    with serving(llm) as client:
        yield client


def reply(client, script, **options):
    client.service.model.llm.engine.script = script
    return chat(client, HI, **{"tools": TOOLS, "seed": 1} | options).choices[0]


def parse(pieces):
    parser, text, calls = XmlCallParser({"f": SCHEMA}), "", []
    for at, piece in enumerate(pieces, 1):
        for event in parser.push(piece, last=at == len(pieces)):
            if not isinstance(event, CallPart):
                text += event
            elif event.name:
                calls.append([event.name, event.arguments])
            else:
                calls[-1][1] += event.arguments
    return text, calls


def test_calls_come_apart_from_the_text_streamed_or_not(client):
    bare = "<tool_call>\n<function=g>\n</function>\n</tool_call>"
    choice = reply(client, f"Sure.\n\n{CALL}\n{bare}")
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Sure.")
    calls = [(name, json.loads(arguments)) for name, arguments in calls_in(choice)]
    assert calls == [("f", ARGUMENTS), ("g", {})]


def test_a_call_that_is_cut_off_ends_with_length(client):
    choice = reply(client, spell_call("f", {"text": "word " * 30}), max_tokens=25)
    [(name, arguments)] = calls_in(choice)
    assert (choice.finish_reason, name) == ("length", "f")
    assert arguments.startswith('{"text": "word word')


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *[("text", text, text) for text in ("12", "null", '"a"', "", "\n\n")],
        *[("count", text, 3) for text in ("3", " 3 ", "3.0")],
        *[("count", text, text) for text in ("three", "NaN", "1e999", "[" * 9999)],
        ("flag", "false", False),
        ("flag", "True", True),
        ("maybe", "None", None),
        ("maybe", "12", "12"),
        ("list", "['a', {'b': None}]", ["a", {"b": None}]),
        ("undeclared", "12", "12"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_values_are_typed_by_the_schema(key, text, value):
    _, [[_, arguments]] = parse([spell_call("f", {key: text})])
    assert arguments == json.dumps({key: value})


@pytest.mark.parametrize("text", ["a <tool_call> b", "<tool_call>\n<function=f", "<function=f>"])
def test_what_only_looks_like_a_call_stays_text(text):
    assert parse([text]) == (text, [])


TAGS = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "</parameter>", "<parameter="]


@given(st.lists(st.sampled_from([*TAGS, CALL, "text>", "count>", *'<>" \na1']), min_size=1))
def test_a_reply_parses_alike_however_it_is_divided_or_cut_off(parts):
    text = "".join(parts)
    for cut in (text, text[:-3], text[: len(text) // 2]):
        assert parse([*cut, ""]) == parse([cut])
    assert parse(parts) == parse([text])


def test_a_forced_call_is_held_to_the_schema(client):
    options = {"tool_choice": "required", "parallel_tool_calls": False}
    [(_, arguments)] = calls_in(reply(client, None, **options))
    jsonschema.validate(json.loads(arguments), SCHEMA)

    def accepts(arguments, tools=TOOLS):
        model = client.service.model
        matcher = ChatTask(model, Fields({"messages": HI, "tools": tools, **options})).guide.matcher
        tokens = model.llm.tokenizer.encode(spell_call("f", arguments))
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    assert accepts(ARGUMENTS)
    assert accepts(ARGUMENTS | {"maybe": "a/1"})
    for wrong in ({"text": "a" * 31}, {"count": 10}, {"unit": "m"}, {"maybe": "a/12"}, {"x": 1}):
        assert not accepts(ARGUMENTS | wrong), wrong
    assert not accepts({"text": ""})
    assert accepts({"x": 1}, [{"type": "function", "function": {"name": "f", "parameters": {}}}])
    either = [{"type": "function", "function": {"name": "f", "parameters": {"anyOf": [SCHEMA]}}}]
    with pytest.raises(openai.BadRequestError, match="anyOf"):
        reply(client, None, tools=either, **options)

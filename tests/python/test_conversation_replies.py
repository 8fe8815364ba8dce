"""The parser of replies, in each syntax, however the text is divided."""

import json

import pytest
from chat_models import FAMILIES, hermes, write_tokenizer, xml
from hypothesis import given, settings
from hypothesis import strategies as st

from tare.text.conversation.reply import Reply, ReplyFormat, join_calls
from tare.text.conversation.syntax import SYNTAXES, THOUGHTS
from tare.text.conversation.tools import read_tools
from tare.text.tokenizer import Tokenizer

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"$ref": "#/$defs/small"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "list": {"type": "array"},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"small": {"type": "integer"}}}
TOOLS = read_tools([{"function": {"name": "f", "parameters": SCHEMA}}])
ARGUMENTS = {"count": 7, "list": [1.5, {"k": []}], "maybe": None, "text": ' é"\n}</function>\\\n'}
CALL = hermes([("f", {})])
SYNTAX_NAMES = [name for name in FAMILIES if name in SYNTAXES]


class Pieces:
    """A tokenizer whose tokens are the pieces of a text."""

    special_ids = ()

    def decode(self, pieces):
        return "".join(pieces)


def parse(pieces, syntax="hermes", stop=(), tools=TOOLS):
    reply = Reply(Pieces(), ReplyFormat(THOUGHTS[1], "unopened", SYNTAXES[syntax], tools), stop)
    text = "".join(map(reply.push, pieces)) + reply.flush()
    reasoning, deltas = reply.take_deltas()
    functions = [call["function"] for call in join_calls(deltas)]
    return reasoning, text, [(each["name"], each["arguments"]) for each in functions]


@pytest.mark.parametrize("syntax", SYNTAX_NAMES)
def test_thoughts_text_and_calls_come_apart(syntax):
    calls = [("f", ARGUMENTS), ("other", {})]
    written = FAMILIES[syntax].write(calls)
    reasoning, text, found = parse(f"<think>\nHm.\n</think>\n\nSure.\n{written}\n", syntax)
    assert (reasoning, text) == ("Hm.", "Sure.")
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls


@pytest.mark.parametrize("syntax", SYNTAX_NAMES)
def test_a_call_that_is_cut_off_is_given_as_far_as_it_got(syntax):
    written = FAMILIES[syntax].write([("f", {"text": "one two three"})])
    assert parse(written.partition(" three")[0], syntax) == ("", "", [("f", '{"text": "one two')])


@pytest.mark.parametrize("syntax", SYNTAX_NAMES)
@settings(max_examples=50)
@given(data=st.data())
def test_a_reply_parses_alike_however_it_is_divided_or_cut_off(syntax, data):
    whole = FAMILIES[syntax].write([("f", ARGUMENTS)])
    cuts = st.integers(0, len(whole))
    fragments = st.builds(lambda a, b: whole[a:b], st.just(0) | cuts, cuts)
    markup = [whole, "<think>", "</think>", *FAMILIES[syntax].tokens, *'{}[]"\\<;, \na']
    parts = data.draw(st.lists(st.sampled_from(markup) | fragments, max_size=8))
    text = "".join(parts)
    assert parse(parts, syntax) == parse(text, syntax) == parse([text], syntax)


@pytest.mark.parametrize(
    ("syntax", "text", "content", "arguments"),
    [
        ("hermes", '<tool_call>{"arguments": {"a":1}, "name": "f"}', "", ['{"a": 1}']),
        ("hermes", '<tool_call>{"name": "f"}</tool_call> [Done]', "[Done]", ["{}"]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}</tool_call>', "", ["{}"]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', "", ["{}"]),
        ("hermes", '<tool_call>[{"name": "f"}, {"name": "f"}]</tool_call>', "", ["{}"] * 2),
        ("qwen3_xml", CALL, "", ["{}"]),
        ("granite", '<tool_call>[{"arguments": {}, "name": "f"}]', "", ["{}"]),
        ("granite", '[{"name": "f", "arguments": {}}]', "", ["{}"]),
        ("phi4_mini_json", 'functools[{"name": "f", "arguments": {}}]', "", ["{}"]),
        ("llama3_json", ' {"type": "function", "name": "f", "parameters": {}};', "", ["{}"]),
        ("mistral", "[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}", "", ["{}"]),
        ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "}"}]', "", ["{}"]),
        (
            "gemma4",
            '<|tool_call>call:f{a: None, "b": x}<tool_call|>',
            "",
            ['{"a": null, "b": "x"}'],
        ),
        ("glm45", "<tool_call>f</tool_call>", "", ["{}"]),
        (
            "glm45",
            "<tool_call>f<arg_key>count</arg_key> <arg_value>1</arg_value>",
            "",
            ['{"count": 1'],
        ),
        ("glm4", 'f\n{"a": 1}', "", ['{"a": 1}']),
        (
            "olmo3",
            "<function_calls>\n f(a='(,\\'', b=(True, None),)\nf()</function_calls>",
            "",
            ['{"a": "(,\'", "b": [true, null]}', "{}"],
        ),
        ("glm47", "Write <tool_call> first\n", None, []),
        ("glm4", "g\n{}", None, []),
        ("olmo3", "<function_calls> has calls (as f)", None, []),
        ("hermes", "Write <tool_call> and {x}</tool_call> <tool ", None, []),
        ("hermes", 'a <tool_call> {"na', None, []),
        ("hermes", " <thin", None, []),
        ("llama3_json", ' {"name": "Ann", "parameters": {}} ', None, []),
        ("llama3_json", 'For example {"name": "f", "parameters": {}}', None, []),
        ("granite", "[1] import functools", None, []),
        ("qwen3_xml", "<tool_call>\n<function=f", None, []),
        ("qwen3_xml", "<function=f>", None, []),
    ],
)
def test_odd_calls_are_understood_and_the_rest_stays_text(syntax, text, content, arguments):
    calls = [("f", each) for each in arguments]
    assert parse(text, syntax) == ("", text if content is None else content, calls)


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
def test_xml_values_are_typed_by_the_schema(key, text, value):
    assert parse([xml("f", {key: text})], "qwen3_xml")[2] == [("f", json.dumps({key: value}))]


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "count"),
    [
        (f"<think>Hm.\n{CALL}", "Hm.", "", 1),
        (f"<think>Hm.\n{CALL}\n</think>", "Hm.", "", 1),
        (f"<think>Hm.\n{CALL}\n</think>Wait.", "Hm.", "Wait.", 1),
        (f"<think>Hm.\n{CALL}\n</think>{CALL}", "Hm.", "", 1),
        (f"<think>Say {CALL}? No.</think>Hi.", f"Say {CALL}? No.", "Hi.", 0),
        ("<think>Use <tool_call> tags.</think>", "Use <tool_call> tags.", "", 0),
    ],
)
def test_a_call_in_the_thoughts_counts_unless_it_was_a_draft(text, reasoning, content, count):
    assert parse(text) == (reasoning, content, [("f", "{}")] * count)


def test_stop_strings_apply_to_the_answer_alone():
    assert parse("<think>a.b</think>c.d", stop=".") == ("a.b", "c", [])
    written = hermes([("f", {"text": "a.b"})])
    assert parse(f"c{written}d.{CALL}", stop=".") == ("", "cd", [("f", '{"text": "a.b"}')])
    assert parse(f"<think>{CALL}</think>c.d", stop=".") == ("", "c", [("f", "{}")])


def test_tags_that_are_special_tokens_never_reach_the_answer(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, "", ["<think>", "</think>"]))
    tokens = {tag: tokenizer.encode(tag)[0] for tag in ("<think>", "</think>")}
    for tools in (None, TOOLS):
        reply = Reply(tokenizer, ReplyFormat(THOUGHTS[1], tools=tools, tokens=tokens))
        said = tokenizer.encode("<think>é</think><turn>a </think>b <think>!</think>c")
        assert "".join(map(reply.push, said)) == "a b c"
        assert reply.take_deltas() == ("é!", [])

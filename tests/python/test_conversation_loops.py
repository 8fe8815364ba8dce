"""Whole exchanges in each syntax, on tiny models that follow a script or a grammar."""

import json
import os
import random

import jsonschema
import pytest
from chat_models import FAMILIES, write_model
from serving import ScriptedEngine, calls_in, chat, serving
from support import user

import tare
from tare.cli.run import Session
from tare.serve.chat import ChatTask
from tare.serve.model import Model
from tare.serve.requests import ChatRequest
from tare.serve.settings import Settings
from tare.text.conversation.reply import Reply, join_calls
from tare.text.conversation.tools import read_tools

SMALL = {"$ref": "#/$defs/small"}
SCHEMA = {
    "type": "object",
    "properties": {
        "count": SMALL,
        "day": {"type": "string", "format": "date"},
        "list": {"type": "array", "items": SMALL, "maxItems": 2},
        "maybe": {"anyOf": [{"type": "string", "pattern": "^a/[0-9]$"}, {"type": "null"}]},
        "text": {"type": "string", "maxLength": 8},
        "tree": {"$ref": "#/$defs/tree"},
        "unit": {"enum": ["1", "km"]},
    },
    "required": ["count", "text"],
    "additionalProperties": False,
    "$defs": {
        "small": {"type": "integer", "minimum": 0, "maximum": 9},
        "tree": {
            "type": "object",
            "properties": {"left": {"$ref": "#/$defs/tree"}, "on": {"type": "boolean"}},
            "additionalProperties": False,
        },
    },
}
ARGUMENTS = {
    "count": 7,
    "day": "2020-02-28",
    "list": [1, 2],
    "maybe": None,
    "text": ' é"\n}\\',
    "tree": {"left": {"on": True}},
    "unit": "1",
}
HI = [user("Hello there")]


def tool(name="weather", parameters=SCHEMA, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool(), tool("clock", {"properties": {}, "additionalProperties": False})]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def llm(family, tmp_path_factory):
    llm = tare.LLM(write_model(tmp_path_factory.mktemp("chat") / "m", family), threads=1)
    llm.engine = ScriptedEngine(llm)
    return llm


@pytest.fixture(scope="module")
def model(llm):
    return Model(llm, Settings(["m"]), "m")


def thinking(family, thoughts="Hm."):
    return thoughts.join(family.thoughts)


def test_whatever_the_server_returns_can_be_sent_back(family, llm):
    rng = random.Random(0)
    calls = [("weather", {"count": 3, "text": "Łódź"}), ("clock", {})]
    script = thinking(family) + "Looking." + family.write(calls)
    length = len(llm.tokenizer.encode(script))
    messages, sent = list(HI), ["Hello there", "weather", "clock"]
    with serving(llm) as client:
        for turn, limit in enumerate([None, 1, *rng.sample(range(2, length), 3)]):
            llm.engine.script = script
            [choice] = chat(client, messages, tools=TOOLS, max_tokens=limit).choices
            assert [text for text in sent if text not in llm.engine.prompts[-1]] == []
            if limit is None:
                assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Looking.")
                assert [(name, json.loads(text)) for name, text in calls_in(choice)] == calls
                sent += ["Looking.", "Łódź"]
            messages.append(choice.message.model_dump())
            for at, call in enumerate(choice.message.tool_calls or []):
                sent.append(f"result {turn}.{at}")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": sent[-1]})
            if not choice.message.tool_calls or rng.random() < 0.5:
                sent.append(f"question {turn}")
                messages.append(user(sent[-1]))


def test_a_reply_that_is_cut_off_after_any_token_can_be_sent_back(family, llm):
    script = thinking(family) + "So." + family.write([("weather", {"a": "xyz"}), ("weather", {})])
    tools = read_tools([tool(parameters={}), tool("clock", {})])
    prompt, tokens = llm.chat_format.prompt(HI, tools), llm.tokenizer.encode(script)
    plain = llm.tokenizer.decode(prompt.tokens)
    for count in range(len(tokens) + 1):
        reply = Reply(llm.tokenizer, prompt.reply)
        text = "".join(map(reply.push, tokens[:count])) + reply.flush()
        reasoning, deltas = reply.take_deltas()
        calls = join_calls(deltas)
        said = tare.Completion(text, [], "length", reasoning=reasoning, tool_calls=calls).message
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "Rain"} for call in calls
        ]
        again = llm.chat_format.prompt([*HI, said, *results, user("Go on")], tools)
        shown = llm.tokenizer.decode(again.tokens)
        assert all(part in shown for part in ("Hello there", text.strip(), "clock", "Go on"))
        assert shown.count("weather") - plain.count("weather") >= len(calls) == shown.count("Rain")
        assert shown.count("xyz") == json.dumps([text, calls]).count("xyz")


def test_the_library_gives_thoughts_and_calls_apart(family, llm):
    llm.engine.script = thinking(family, "A. B") + family.write([("weather", ARGUMENTS)])
    call = {"messages": HI, "tools": TOOLS, "stop": "."}
    for done in (llm.chat(**call), llm.chain({"a": call})["a"]):
        [made] = done.tool_calls
        assert (done.text, done.reasoning) == ("", "A. B" if family.thoughts else "")
        assert json.loads(made["function"]["arguments"]) == ARGUMENTS
    deltas = [delta for piece in llm.stream(HI, tools=TOOLS) for delta in piece.tool_calls]
    assert len(deltas) > 10
    assert join_calls(deltas)[0]["function"] == made["function"]


def test_the_terminal_prints_thoughts_apart_from_the_answer(family, llm, capsys):
    llm.engine.script = thinking(family) + "Yes."
    Session(llm, {}, raw=False, ids=False, json=False, system=None).answer("Well?")
    printed = capsys.readouterr()
    assert (printed.out, printed.err.startswith("Hm.\n")) == ("Yes.\n", bool(family.thoughts))


def bare(calls):
    """Without an opening that a reply may leave out."""
    return calls.removeprefix("<|python_tag|>").removeprefix("<|assistant|>")


def accepts(model, text, **options):
    """Whether a request's grammar lets the model say `text` and end."""
    matcher = ChatTask(model, ChatRequest(messages=HI, **options)).guide.matcher
    return matcher.consume_tokens(model.llm.tokenizer.encode(text)) and matcher.is_accepting()


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_grammar_holds_calls_to_their_schemas(family, model, choice):
    def allows(*calls, text=""):
        written = family.write(calls) if calls else ""
        if choice == "required":
            written = bare(written)
        tools = [tool(strict=True), TOOLS[1]]
        return accepts(model, thinking(family) + text + written, tools=tools, tool_choice=choice)

    assert allows(("weather", ARGUMENTS), ("clock", {}))
    assert allows(("weather", {"count": 0, "maybe": "a/1", "text": ""}))
    assert allows(text="[No] call.") == allows(("clock", {}), text="So:\n") == (choice == "auto")
    for wrong in (
        *({"count": 10}, {"day": "today"}, {"list": [1, 2, 3]}, {"maybe": "a/12"}),
        *({"text": "a" * 9}, {"tree": {"left": 1}}, {"unit": "m"}, {"x": 1}),
    ):
        assert not allows(("weather", ARGUMENTS | wrong)), wrong
    assert not allows(("weather", {"text": ""}))
    assert not allows(("other", {}))


def test_a_tool_that_is_not_strict_is_held_to_what_can_be_enforced(family, model):
    properties = {
        "n": {"type": "integer"},
        "path": {"type": "string", "format": "path"},
        "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    }
    ahead = properties | {"word": {"type": "string", "pattern": "^(?!x)"}}
    broken = {"n": {"$ref": "elsewhere.json"}, "path": {"minLength": "few"}, "tags": {"type": 7}}

    def allows(arguments, properties, **more):
        tools = [tool("f", {"properties": properties, "required": ["n"]}, **more)]
        written = bare(family.write([("f", arguments)]))
        return accepts(model, thinking(family) + written, tools=tools, tool_choice="required")

    for each in (properties, ahead):
        assert allows({"n": 1, "path": "/a", "tags": ["b"]}, each)
        assert not allows({"n": "one"}, each)
    assert allows({"n": 1}, broken)
    with pytest.raises(tare.TareError, match=r"uniqueItems|path"):
        allows({"n": 1}, properties, strict=True)


def test_a_forced_call_of_a_random_model_is_valid(family, llm):
    llm.engine.script = None
    # It does not think, or closes its thoughts at once.
    biases = {"<": -100, "<think>": -100, "</think>": 100, "<|channel>": -100, "[THINK]": -100}
    known = {"<", *family.tokens}
    bias = {llm.tokenizer.encode(text)[0]: biases[text] for text in biases.keys() & known}
    flat = SCHEMA | {"properties": SCHEMA["properties"] | {"tree": {"type": "null"}}}
    named = {"type": "function", "function": {"name": "weather"}}
    with serving(llm) as client:
        options = {"tool_choice": named, "seed": 1, "logit_bias": bias, "max_tokens": 1000}
        [choice] = chat(client, HI, tools=[tool(parameters=flat), TOOLS[1]], **options).choices
    [(name, arguments)] = calls_in(choice)
    assert (choice.finish_reason, choice.message.content, name) == ("tool_calls", None, "weather")
    jsonschema.validate(json.loads(arguments), flat)


@pytest.mark.skipif("TARE_LARGE_TESTS" not in os.environ, reason="downloads 6 GB")
@pytest.mark.parametrize(
    "name",
    [
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "ibm-granite/granite-4.0-350m",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    ],
)
def test_a_real_model_finishes_a_tool_loop(name):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [tool("get_weather", city, description="Get the current weather in a city.")]
    messages = [user("What is the weather in Paris?")]
    options = {"tools": tools, "tool_choice": "auto", "temperature": 0, "max_tokens": 64}
    with serving(tare.LLM(name, threads=1, max_context=2048)) as client:
        create = client.with_options(timeout=900).chat.completions.create
        [choice] = create(model="m", messages=messages, **options).choices
        [call] = choice.message.tool_calls
        forced = create(model="m", messages=messages, **options | {"tool_choice": "required"})
        assert calls_in(forced.choices[0]) == calls_in(choice)
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Paris"}
        result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 23 degrees"}
        [choice] = create(
            model="m", messages=[*messages, choice.message, result], **options
        ).choices
    assert choice.finish_reason == "stop"
    assert "23" in choice.message.content

"""gpt-oss's Harmony format: prompts, replies and grammars."""

import json

import pytest
from chat_models import HARMONY, write_model
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import ScriptedEngine, calls_in, chat, serving
from support import assistant, user
from test_conversation_loops import ARGUMENTS, HI, TOOLS, accepts, tool
from test_conversation_replies import parse
from transformers import AutoTokenizer

import tare
from tare.serve.model import Model
from tare.serve.settings import Settings
from tare.text.conversation.syntax import SYNTAXES
from tare.text.conversation.tools import read_tools

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>Looking.{NEXT}"
FINAL = "<|channel|>final<|message|>"


def call(name="f", arguments=None):
    return HARMONY.write([(name, arguments or {})])


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    llm = tare.LLM(write_model(tmp_path_factory.mktemp("chat") / "m", HARMONY), threads=1)
    llm.engine = ScriptedEngine(llm)
    return llm


@pytest.fixture(scope="module")
def model(llm):
    return Model(llm, Settings(["m"]), "m")


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "names"),
    [
        (f"{THOUGHT}{FINAL} Yes.\n<|return|>", "Hm.", " Yes.\n", []),
        (f"{THOUGHT}{PREAMBLE}{call()}<|call|>", "Hm.", "Looking.", ["f"]),
        (f"{THOUGHT}{PREAMBLE}{THOUGHT}{FINAL}No.", "Hm.\nHm.", "Looking.\nNo.", []),
        (" to=functions.f<|channel|>commentary json<|message|>{}", "", "", ["f"]),
        (
            "<|channel|>analysis to=functions.a.b-c<|constrain|>json<|message|> {}",
            "",
            "",
            ["a.b-c"],
        ),
        ("<|channel|>commentary to=functions.f<|channel|>commentary<|message|>{}", "", "", ["f"]),
        ("<|channel|>analysis to=browser.open code<|message|>{}", "", "", ["browser.open"]),
        ("<|channel|>analysis to=python code<|message|>1 + 1", "1 + 1", "", []),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}", []),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Yes.", "Hm.", "Yes.", []),
        (f"{FINAL}Write to=functions.f {{}}", "", "Write to=functions.f {}", []),
        (f"{THOUGHT}<|channel|>commentary to=functions.wea", "Hm.", "", []),
        ("to be plain", "", "to be plain", []),
    ],
)
def test_channels_come_apart(text, reasoning, content, names):
    assert parse(text, "openai") == (reasoning, content, [(name, "{}") for name in names])


def test_a_call_is_text_if_no_tool_may_be_called():
    assert parse(THOUGHT + call(), "openai", tools=None) == ("Hm.", "{}", [])


def test_stop_strings_apply_to_the_answer_alone():
    assert parse(f"{THOUGHT}{FINAL}a.b", "openai", stop=".") == ("Hm.", "a", [])


@settings(max_examples=100)
@given(st.data())
def test_a_reply_parses_alike_however_it_is_divided_and_shows_no_marker(data):
    pieces = [THOUGHT, FINAL, call(), *HARMONY.tokens, "analysis", " to=", "functions.f", *"{} \na"]
    parts = data.draw(st.lists(st.sampled_from(pieces), max_size=8))
    found = parse(parts, "openai")
    assert found == parse("".join(parts), "openai") == parse(["".join(parts)], "openai")
    assert "<|" not in str(found)


def test_a_tool_loop_ends_at_each_end_token_and_is_shown_as_transformers_shows_it(llm):
    tools = [tool(description="Tells the weather.")]
    with serving(llm) as client:
        llm.engine.script = f"{THOUGHT}{call('weather', ARGUMENTS)}<|call|>More"
        [choice] = chat(client, HI, tools=tools).choices
        said = choice.message
        assert (choice.finish_reason, said.content, said.reasoning) == ("tool_calls", None, "Hm.")
        assert [(name, json.loads(text)) for name, text in calls_in(choice)] == [
            ("weather", ARGUMENTS)
        ]
        result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "Rain"}
        llm.engine.script = f"{FINAL}Wet.<|return|>More"
        [choice] = chat(client, [*HI, said.model_dump(), result], tools=tools).choices
        assert (choice.finish_reason, choice.message.content) == ("stop", "Wet.")

    made = {"function": {"name": "weather", "arguments": ARGUMENTS}}
    history = [*HI, assistant("", thinking="Hm.", tool_calls=[made]), result]
    reference = AutoTokenizer.from_pretrained(llm.folder)
    assert llm.engine.prompts[-1] == reference.apply_chat_template(
        history, tools=tools, tokenize=False, add_generation_prompt=True
    )


def test_a_reply_that_is_cut_off_anywhere_can_be_sent_back(llm):
    llm.engine.script = THOUGHT + PREAMBLE + call("weather", {"a": "xyz"})
    for count in range(1, len(llm.tokenizer.encode(llm.engine.script)) + 1, 3):
        done = llm.chat(HI, tools=TOOLS, max_tokens=count)
        assert "Hm.".startswith(done.reasoning)
        assert "Looking.".startswith(done.text)
        results = [{"role": "tool", "content": "Rain"} for _ in done.tool_calls]
        again = llm.chat_format.prompt([*HI, done.message, *results], read_tools(TOOLS))
        shown = llm.tokenizer.decode(again.tokens)
        assert done.text in shown
        assert shown.count("to=functions.weather") == shown.count("Rain") == len(results)
    assert (done.reasoning, done.text, len(done.tool_calls)) == ("Hm.", "Looking.", 1)


def test_the_last_message_can_be_continued(llm):
    llm.engine.script = "to=be<|return|>"
    done = llm.chat([user("Say"), assistant("It is ")], continue_final_message=True)
    assert llm.engine.prompts[-1].endswith(f"{FINAL}It is ")
    assert done.text == "to=be"


@pytest.mark.parametrize(("effort", "shown"), [(None, "medium"), ("none", "low"), ("high", "high")])
def test_the_effort_is_one_that_the_model_knows(llm, effort, shown):
    llm.engine.script = FINAL
    llm.chat(HI, reasoning_effort=effort)
    assert f"Reasoning: {shown}<|end|>" in llm.engine.prompts[-1]


def test_another_parser_does_not_replace_the_channels(llm):
    prompt = llm.chat_format.prompt(HI, read_tools(TOOLS), syntax=SYNTAXES["hermes"])
    assert prompt.reply.syntax is SYNTAXES["openai"]


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_grammar_holds_a_call_to_its_schema(model, choice):
    def allows(text):
        return accepts(model, text, tools=[tool(strict=True), TOOLS[1]], tool_choice=choice)

    assert allows(THOUGHT + call("weather", ARGUMENTS))
    assert allows(call("clock"))
    assert allows(f"{THOUGHT}{FINAL}No.") == allows(PREAMBLE + call("clock")) == (choice == "auto")
    assert not allows(call("weather", ARGUMENTS | {"count": 10}))
    assert not allows(call("other"))
    assert not allows(THOUGHT)


def test_a_constraint_holds_the_answer_and_leaves_the_thoughts_free(llm, model):
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    schema |= {"additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    assert accepts(model, THOUGHT + FINAL + '{"on": true}', response_format=wanted)
    for wrong in ('{"on": true}', FINAL + '{"on": 1}', PREAMBLE + FINAL + '{"on": true}'):
        assert not accepts(model, wrong, response_format=wanted)

    llm.engine.script = None
    bias = {llm.tokenizer.encode("<|end|>")[0]: 100}
    for seed in range(4):
        done = llm.chat(HI, response_format=wanted, logit_bias=bias, seed=seed, max_tokens=99)
        assert (done.finish_reason, [*json.loads(done.text)]) == ("stop", ["on"])

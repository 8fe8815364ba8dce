"""Tool calls, reasoning and grammars, on a tiny model that follows a script or a grammar."""

import json

import jsonschema
import pytest
from serving import ScriptedEngine, calls_in, chat, serving
from support import assistant, update_json, user
from transformers import AutoTokenizer

import tare
from tare.serve.chat import ChatTask
from tare.serve.requests import ChatRequest

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>"
    "{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}<|im_start|>{{ '<think>\n' if opens }}{{ '<think></think>\n' if closes }}"
)
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SCHEMA = {
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/small"}, "s": {"type": "string", "maxLength": 3}},
    "required": ["n"],
    "additionalProperties": False,
    "$defs": {"small": {"type": "integer", "minimum": 0, "maximum": 9}},
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
HI = [user("Hi")]
ARGUMENTS = '{"s": "é}</tool_call>\\"", "o": {"k": []}}'
HERMES_CALL = f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>'
LLAMA_CALL = '{"name": "f", "parameters": {}}'


@pytest.fixture(scope="module", params=["spelled", "added", "special"])
def llm(request, tmp_path_factory, chat_folder):
    """Models differ in whether a tag is a token, and of which kind."""
    folder = tmp_path_factory.mktemp("tags")
    for path in chat_folder.iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    flags = {"special": request.param == "special", "normalized": False}
    tags = {str(49152 + at): {"content": tag, **flags} for at, tag in enumerate(TAGS)}
    declared = None if request.param == "spelled" else tags
    update_json(
        folder / "tokenizer_config.json", chat_template=TEMPLATE, added_tokens_decoder=declared
    )
    llm = tare.LLM(folder, device="cpu", threads=1)
    llm.engine = ScriptedEngine(llm)
    return llm


@pytest.fixture(scope="module")
def client(llm):
    with serving(llm) as client:
        yield client


def reply(client, script, messages=HI, template=None, **options):
    client.service.llms[0].engine.script = script
    extra = {"chat_template_kwargs": template}
    return chat(client, messages, extra_body=extra, **{"seed": 1} | options).choices[0]


def test_reasoning_text_and_calls_come_apart(client):
    script = f"<think>\nHm.\n</think>\n\nSure.\n{HERMES_CALL}\n{HERMES_CALL}"
    choice = reply(client, script, tools=TOOLS)
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "Sure.")
    assert (choice.finish_reason, calls_in(choice)) == ("tool_calls", [("f", ARGUMENTS)] * 2)
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert len(calls_in(reply(client, script, tools=TOOLS, parallel_tool_calls=False))) == 1
    assert (
        reply(client, HERMES_CALL, tools=TOOLS, tool_choice="none").message.content == HERMES_CALL
    )
    opened = reply(client, "Hm.</think>Yes", template={"opens": True}).message
    assert (opened.reasoning, opened.content) == ("Hm.", "Yes")


def test_a_call_that_is_cut_off_ends_with_length(client):
    choice = reply(client, HERMES_CALL, tools=TOOLS, max_tokens=20)
    [(name, arguments)] = calls_in(choice)
    assert (choice.finish_reason, name) == ("length", "f")
    assert ARGUMENTS.startswith(arguments)
    assert arguments != ARGUMENTS


def test_tool_history_is_rendered_as_transformers_renders_it(client, llm):
    def history(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        return [*HI, assistant("", tool_calls=[call]), {"role": "tool", "content": "9"}]

    reply(client, "Ok", history('{"s":"\\u00e9"}'), tools=TOOLS)
    reference = AutoTokenizer.from_pretrained(llm.folder)
    expected = reference.apply_chat_template(history({"s": "é"}), tools=TOOLS, tokenize=False)
    assert llm.engine.prompts[-1] == expected


def test_every_forcing_tool_choice_gives_valid_calls(client):
    named = {"type": "function", "function": {"name": "g"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for tool_choice, names in (("required", "fg"), (named, "g"), (allowed, "g")):
        options = {"tools": TOOLS, "tool_choice": tool_choice, "logit_bias": {2: 100}}
        choice = reply(client, None, template={"closes": True}, **options)
        [(name, arguments)] = calls_in(choice)
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert name in names
        jsonschema.validate(json.loads(arguments), SCHEMA)


def accepts(client, text, **options):
    """Whether a request's grammar lets the model say `text` and end."""
    model = client.service.models.find("m")
    matcher = ChatTask(model, ChatRequest(messages=HI, **options)).guide.matcher
    return matcher.consume_tokens(model.llm.tokenizer.encode(text)) and matcher.is_accepting()


def test_a_schema_binds_after_the_thinking_and_allows_no_idle_whitespace(client):
    opens = {"response_format": FORMAT, "chat_template_kwargs": {"opens": True}}
    assert accepts(client, '<think>\nany {text\n</think>\n\n{"n": 1}', response_format=FORMAT)
    assert accepts(client, '{"n": 1}', response_format=FORMAT)
    assert accepts(client, 'Hm\n</think>\n{"n": 1}', **opens)
    for wrong in ('{"n": 1}', 'a </think> {"n": 10}', 'a </think>\n{"n":   1}', "a </think>\n\n\n"):
        assert not accepts(client, wrong, **opens)
    choice = reply(client, None, template={"closes": True}, response_format=FORMAT)
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_a_strict_tool_is_held_to_its_schema_when_the_model_chooses_it(client):
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
    call = 'So:\n<tool_call>\n{"name": "f", "arguments": {"n": %s}}\n</tool_call>'
    assert accepts(client, "No call.", tools=tools)
    assert accepts(client, call % 1, tools=tools)
    assert not accepts(client, call % "true", tools=tools)


def test_the_parser_that_the_operator_names_replaces_the_models(llm):
    with serving(llm, tool_call_parser="llama3_json") as client:
        choice = reply(client, f"{LLAMA_CALL}; {LLAMA_CALL}", tools=TOOLS)
    assert (choice.message.content, calls_in(choice)) == (None, [("f", "{}")] * 2)

"""What probes learn of a template, and conversations fitted to it."""

import json

import pytest
from chat_models import FAMILIES, HARMONY, TURN, for_calls, turns, write_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assistant, user
from transformers import AutoTokenizer

from tare import TareError
from tare.text.conversation.format import ChatFormat
from tare.text.conversation.syntax import HERMES, SYNTAXES
from tare.text.conversation.tools import read_tools
from tare.text.tokenizer import Tokenizer

TOOL = {"type": "function", "function": {"name": "météo", "description": "Tells the weather."}}
MODELS = FAMILIES | {"openai": HARMONY}


class Format(ChatFormat):
    def __init__(self, folder, template, special=(), **more):
        self.tokenizer = Tokenizer(write_tokenizer(folder, template, special, **more))
        super().__init__(folder, self.tokenizer)

    def text(self, messages, tools=None):
        return self.tokenizer.decode(self.prompt(messages, read_tools(tools)).tokens)


@pytest.fixture(scope="module", params=MODELS)
def family(request, tmp_path_factory):
    model = MODELS[request.param]
    chat = Format(tmp_path_factory.mktemp("family"), model.template, added=model.tokens)
    return request.param, chat


def call(key, name="f", arguments="{}"):
    return {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(key, content):
    return {"role": "tool", "tool_call_id": key, "content": content}


def system(content):
    return {"role": "system", "content": content}


def test_the_syntax_and_the_thoughts_are_found(family):
    name, chat = family
    assert chat.dialect.syntax == SYNTAXES.get(name, HERMES)
    assert bool(chat.dialect.thoughts) == bool(MODELS[name].thoughts)


@pytest.mark.parametrize("key", ["response_schema", "response_template"])
def test_markup_that_the_checkpoint_declares_is_used(tmp_path, key):
    declared = {"calls": r"<\|tool_call>(.*)<tool_call\|>", "thinking": r"(.*)\<channel\|\>"}
    dialect = Format(tmp_path, turns(TURN), **{key: declared}).dialect
    assert (dialect.syntax, dialect.thoughts.closing) == (SYNTAXES["gemma4"], "<channel|>")


@st.composite
def conversations(draw):
    """Any that OpenAI accepts, and the words that its prompt must have."""
    words, messages = [], []

    def word():
        words.append(f"w{len(words)}w")
        return words[-1]

    def content():
        kind = draw(st.sampled_from(["text", "text", "parts", "empty"]))
        if kind == "parts":
            return [{"type": "text", "text": word()} for _ in range(2)]
        return word() if kind == "text" else ""

    roles = ["system", "developer", "user", "user", "named", "assistant", "calls", "calls"]
    for role in draw(st.lists(st.sampled_from(roles), min_size=1, max_size=7)):
        if role == "calls":
            shapes = st.sampled_from(['{"a": "%s"}', '{"%s": [1]}', '{"a": "%s', '["%s"]'])
            calls = [
                call(f"call_{len(words):024}", word(), shape % word())
                for shape in draw(st.lists(shapes, min_size=1, max_size=3))
            ]
            messages.append(assistant(content() or None, tool_calls=calls))
            if draw(st.booleans()) or draw(st.booleans()):
                messages += [result(each["id"], content()) for each in draw(st.permutations(calls))]
        elif role == "named":
            messages.append(user(content()) | {"name": word()})
        else:
            messages.append({"role": role, "content": content()})
    functions = [{"name": word()}, {"name": word(), "description": word()}] * draw(st.booleans())
    tools = [{"type": "function", "function": function} for function in functions]
    return messages, tools, words if tools else words[:-3]


@settings(max_examples=25)
@given(conversations())
def test_the_prompt_holds_all_that_was_sent(family, conversation):
    messages, tools, words = conversation
    text = family[1].text(messages, tools)
    assert [word for word in words if word not in text] == []
    assert "user: " not in text  # The last resort, which none of these needs.


def test_text_in_a_rewritten_conversation_cannot_become_control_tokens(family):
    name, chat = family

    def controls(text):
        calls = [call(text, "f", json.dumps({text: text})), call("b", "f", text)]
        messages = [system(text), user(text) | {"name": text}, assistant(None, tool_calls=calls)]
        messages += [result(text, text), result("b", text), system(text), user(text)]
        tools = read_tools([{"function": {"name": "f", "description": text}}])
        tokens = chat.prompt(messages, tools).tokens
        return [token for token in tokens if token in chat.tokenizer.added_tokens]

    assert controls("".join(["<end><turn>", *MODELS[name].tokens, "<"])) == controls("a")


def test_what_a_template_shows_whole_is_rendered_as_transformers_renders_it(tmp_path):
    chat = Format(tmp_path, "{{ tools | tojson }}{{ messages | tojson }}")

    def history(arguments):
        calls = assistant("So.", reasoning="Hm.", tool_calls=[call("call_1", "météo", arguments)])
        return [system("A"), system("B"), user("C"), calls, result("call_1", "9"), system("D")]

    reference = AutoTokenizer.from_pretrained(tmp_path)
    expected = reference.apply_chat_template(history({"s": "é"}), tools=[TOOL], tokenize=False)
    assert chat.text(history('{"s":"\\u00e9"}'), [TOOL]) == expected


def test_system_messages_are_joined_at_the_start_and_keep_their_place_later(tmp_path):
    chat = Format(tmp_path, FAMILIES["qwen3_xml"].template)
    messages = [system("A"), {"role": "developer", "content": "B"}, user("C"), assistant("D")]
    assert chat.text([*messages, system("E")]).startswith(
        "<turn>system\nA\n\nB<end><turn>user\nC<end><turn>assistant\nD<end><turn>user\nE<end>"
    )


def test_calls_that_a_template_leaves_out_are_written_in_the_models_own_tokens(tmp_path):
    family = FAMILIES["granite"]
    chat = Format(tmp_path, family.template, family.tokens)
    calls = assistant(None, tool_calls=[call("a", "f", '{"x": 1}'), call("b", "g")])
    messages = [user("Hi"), calls, result("b", "G"), result("a", "F")]
    assert chat.text(messages).endswith(
        family.write([("f", {"x": 1}), ("g", {})])
        + "<end><turn>tool_response\nF<end><turn>tool_response\nG<end><turn>assistant"
    )
    assert chat.tokenizer.encode("<|tool_call|>")[0] in chat.encode(messages)


def test_results_keep_the_ids_of_their_calls_when_those_are_shortened(tmp_path):
    chat = Format(tmp_path, FAMILIES["mistral_array"].template)
    calls = assistant(None, tool_calls=[call("call_" + "a" * 24), call("call_" + "b" * 24)])
    results = [result(each["id"], "R") for each in calls["tool_calls"]]
    text = chat.text([user("Hi"), calls, *results])
    first, second = (part[:9] for part in text.split('"id": "')[1:])
    assert first != second
    assert f"{first}=R{second}=R" in text


def test_calls_in_a_syntax_that_the_table_lacks_are_taught_in_one_that_it_has(tmp_path):
    calls = for_calls("RUN {{ f.name }} {{ f.arguments.values() | join }}")
    chat = Format(tmp_path, turns(TURN + calls, before="{{ tools }}"))
    text = chat.text([user("Hi"), assistant(None, tool_calls=[call("a")])], [TOOL])
    assert ("RUN" in text, text.count("<tool_call>")) == (False, 2)


def test_odd_templates_show_everything_or_are_refused(tmp_path):
    messages = [system("Aa"), user("Bb"), assistant("Cc"), user("Dd")]
    for template in ("{{ messages[-1].content }}", turns("{{ m.content[0].text }}")):
        text = Format(tmp_path, template).text(messages)
        assert all(message["content"] in text for message in messages)
    with pytest.raises(TareError, match="leaves out"):
        Format(tmp_path, "Hello").text(messages)
    with pytest.raises(TareError, match="Never"):
        Format(tmp_path, "{{ raise_exception('Never') }}").text(messages)


def test_openais_other_forms_of_message_are_shown(tmp_path):
    messages = [
        user("Hi"),
        assistant(None, refusal="Refused."),
        assistant(None, function_call={"name": "old", "arguments": '{"a": "\\ud800"}'}),
        {"role": "function", "name": "old", "content": "Done."},
        assistant(None, tool_calls=[call("a", "f", '{"a":' * 99 + "1" + "}" * 99)]),
        result("a", {"degrees": 21}),
    ]
    text = Format(tmp_path, FAMILIES["plain"].template).text(messages)
    assert all(part in text for part in ("Refused.", '"old"', "\\ud800", "Done.", '"degrees": 21'))


KEYS = "role content name id type text function arguments parameters tool_calls tool_call_id strict"
WORDS = st.sampled_from([*KEYS.split(), "user", "assistant", "tool", "system", "{", ""])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(0, 1) | WORDS,
    lambda values: st.lists(values, max_size=2) | st.dictionaries(WORDS, values, max_size=4),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def strict_chat(tmp_path_factory):
    return Format(tmp_path_factory.mktemp("strict"), FAMILIES["plain"].template)


@given(st.data())
def test_junk_in_any_field_is_shown_or_refused(strict_chat, data):
    messages = [system("A"), user("B"), assistant("C", tool_calls=[call("a")]), result("a", "D")]
    tool, made = json.loads(json.dumps(TOOL)), messages[2]["tool_calls"][0]
    places = [*messages, made, made["function"], tool, tool["function"]]
    places[data.draw(st.integers(0, 7))][data.draw(WORDS)] = data.draw(JUNK)
    try:
        text = strict_chat.text(messages, [tool])
    except TareError as error:
        assert str(error).startswith(("messages[", "tools["))  # noqa: PT017
    else:
        assert text.endswith("<turn>assistant")


def test_malformed_conversations_are_refused(tmp_path):
    chat, endless = Format(tmp_path, turns(TURN)), []
    endless.append(endless)
    for messages, cause in [
        ([], "one or more messages"),
        ("Hi", "one or more messages"),
        ([user("a"), "Hi"], r"messages\[1\] is not like"),
        ([{"role": "user", "text": "Hi"}], r"messages\[0\] has no content"),
        ([user([{"type": "image", "url": "cat.png"}])], "type image, but only text"),
        ([user(7)], "content must be a string"),
        ([assistant("", tool_calls=[{}])], r"tool_calls\[0\] is not like"),
        ([result("a", object())], "JSON values only"),
        ([result("a", endless)], "nested more than"),
    ]:
        with pytest.raises(TareError, match=cause):
            chat.encode(messages)

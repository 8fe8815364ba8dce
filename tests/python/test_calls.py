"""The options that both tare.LLM and the server take: constraints, scores, `n` and truncation."""

import json
import re

import numpy as np
import openai
import pydantic
import pytest
import torch
from serving import ask, post, serving
from support import assistant, user
from transformers import AutoTokenizer

import tare

HI = [user("Hi")]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}},
    "required": ["a"],
    "additionalProperties": False,
}
CONSTRAINTS = [
    ("regex", "regex", r"[a-c]{2}/\d\n", r"[a-c]{2}/\d\n"),
    ("choice", "choice", ['"yes"', "n.o é"], r'"yes"|n\.o é'),
    ("grammar", "grammar", 'root ::= "x" [0-9] ("y" | "z")', r"x\d[yz]"),
    ("grammar", "grammar", 'start: rule1 "!"\nrule1: /[pq]/', "[pq]!"),
    ("schema", "json", SCHEMA, r'{"a": (true|false)}'),
    ("schema", "json", json.dumps(SCHEMA), r'{"a": (true|false)}'),
]


@pytest.fixture(scope="module")
def llm(chat_folder):
    return tare.LLM(chat_folder, device="cpu", threads=1, max_context=96)


@pytest.fixture(scope="module")
def client(llm):
    with serving(llm) as client:
        yield client


def complete(client, prompt="Hi", **fields):
    return post(client, "/v1/completions", prompt=prompt, **fields)


@pytest.mark.parametrize(("option", "field", "value", "pattern"), CONSTRAINTS)
def test_answers_are_held_to_their_constraints(llm, client, option, field, value, pattern):
    options = {"temperature": 1, "seed": 1, "n": 3, "max_tokens": 40}
    texts = [each.text for each in llm.generate("Hi", **options, **{option: value})]
    assert all(re.fullmatch(pattern, text) for text in texts)
    assert re.fullmatch(pattern, "".join(llm.stream(HI, **{option: value})))
    for fields in ({"structured_outputs": {field: value}}, {f"guided_{field}": value}):
        assert [each["text"] for each in complete(client, **options, **fields)["choices"]] == texts


def test_a_class_is_a_schema_and_calls_can_be_forced(llm):
    class Answer(pydantic.BaseModel, extra="forbid"):
        a: bool

    Answer.model_validate_json(llm.chat(HI, schema=Answer).text)
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    [call] = llm.chat(
        HI, tools=tools[:1], tool_choice=tools[0], truncate_prompt_tokens=20
    ).tool_calls
    Answer.model_validate_json(call["function"]["arguments"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_grammar": "root ::= nothing"}, "guided_grammar"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "structured_outputs.choice"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    ],
)
def test_a_bad_one_is_named(client, fields, param):
    with pytest.raises(openai.BadRequestError) as error:
        complete(client, **fields)
    assert error.value.param == param


def test_log_probabilities_are_the_logits(llm, client):
    prompt = [5, 6, 7, 8]
    done = llm.generate(prompt, max_tokens=3, logprobs=2, prompt_logprobs=1)
    tokens = prompt + done.tokens
    expected = torch.log_softmax(torch.tensor(llm.logits(tokens)), -1)
    scores = done.prompt_logprobs + done.logprobs
    assert [each.token for each in scores] == tokens[1:]
    np.testing.assert_allclose(
        [each.logprob for each in scores], expected[range(6), tokens[1:]], atol=1e-4
    )
    assert list(scores[-1].alternatives) == expected[5].topk(2).indices.tolist()

    served = complete(client, prompt, prompt_logprobs=1)["choices"][0]["prompt_logprobs"]
    assert served[0] is None
    for entries, own in zip(served[1:], done.prompt_logprobs, strict=True):
        assert entries[str(own.token)]["logprob"] == own.logprob
        assert entries[str(*own.alternatives)]["rank"] == 1
    chat = post(client, "/v1/chat/completions", messages=HI, prompt_logprobs=0, max_tokens=1)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


def test_each_prompt_has_its_own_options_and_errors(llm):
    batch = llm.generate(
        ["a", {"prompt": "b", "max_tokens": 5}, {"prompt": [1], "n": 2}],
        max_tokens=2,
        ignore_eos=True,
    )
    assert [len(batch[0].tokens), len(batch[1].tokens), len(batch[2])] == [2, 5, 2]
    assert [
        each.text for each in llm.chat([{"messages": HI, "choice": ["x"]}, HI], choice=["y"])
    ] == ["x", "y"]
    for bad in (
        "word " * 200,
        [10**6],
        {"prompt": "a", "top_p": 2},
        {"prompt": "a", "nope": 1},
        {"regex": "a"},
    ):
        with pytest.raises(tare.TareError, match=r"^prompt 1: "):
            llm.generate(["a", bad])


def test_the_context_ends_an_answer_and_prompts_are_cut_if_asked(llm, client):
    reply = complete(client, [1] * 90, max_tokens=10**12, ignore_eos=True)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 96)
    long = list(range(3, 500))
    assert ask(client, "/v1/completions", {"prompt": long}).status == 400
    options = {"temperature": 0, "max_tokens": 6}
    for kept, count in [(7, 7), (-1, 90)]:
        expected = llm.generate(long[-count:], **options).text
        assert llm.generate(long, truncate_prompt_tokens=kept, **options).text == expected
        assert (
            complete(client, long, truncate_prompt_tokens=kept, **options)["choices"][0]["text"]
            == expected
        )


def test_a_last_message_is_continued_as_in_transformers(llm, client, chat_folder):
    messages = [*HI, assistant("Well, I")]
    expected = AutoTokenizer.from_pretrained(chat_folder).apply_chat_template(
        messages, continue_final_message=True
    )["input_ids"]
    assert (
        post(client, "/tokenize", messages=messages, continue_final_message=True)["tokens"]
        == expected
    )
    assert llm.chat(messages, continue_final_message=True, max_tokens=1).prompt_tokens == len(
        expected
    )


def test_other_names_and_hints(client):
    options = {"seed": 1, "max_tokens": 30, "temperature": 0}
    plain, vllms, llama_cpps = (
        complete(client, **options, **fields)["choices"][0]["text"]
        for fields in (
            {"service_tier": "flex", "priority": 3, "verbosity": "low"},
            {"repetition_penalty": 1e3},
            {"repeat_penalty": 1e3},
        )
    )
    assert plain == complete(client, **options)["choices"][0]["text"]
    assert vllms == llama_cpps != plain
    assert post(client, "/v1/chat/completions", messages=HI, reasoning_effort="high", max_tokens=1)

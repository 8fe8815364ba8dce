"""/v1/responses and /v1/messages, through the clients that agents are built on."""

import asyncio
import json
import os
import shutil

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
import pytest
from openai.types.responses import ResponseStreamEvent
from openapi_spec_validator import validate
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from serving import ScriptedEngine, ask, connect, serving
from support import assistant, update_json, user

import tare
from tare.serve import store

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}: "
    "{{ m.reasoning_content or '' }}{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
QUESTION = "What is the weather in Paris?"
# The agents' library would send traces to its maker.
agents.set_tracing_disabled(True)


class Weather(pydantic.BaseModel):
    is_warm: bool


class ToolLoopEngine(ScriptedEngine):
    """It calls the tool, and then repeats the result. A grammar's masks give way to the script."""

    def submit(self, request):
        if self.follows_loop:
            has_result = "23 degrees" in self._llm.tokenizer.decode(request.prompt)
            self.script = "It is 23 degrees." if has_result else f"<think>Hm.</think>{CALL}"
        generation = super().submit(request)
        if self.script is not None:
            generation.supply_mask = lambda _: None
        return generation


@pytest.fixture(scope="module")
def scripted(tmp_path_factory, chat_folder):
    folder = shutil.copytree(chat_folder, tmp_path_factory.mktemp("agents") / "model")
    update_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    llm = tare.LLM(folder, device="cpu", threads=1)
    llm.engine = ToolLoopEngine(llm)
    with serving(llm, api_keys=["one", "two"]) as client:
        client.engine = llm.engine
        yield client


@pytest.fixture
def client(scripted):
    scripted.engine.follows_loop, scripted.engine.script = False, None
    return scripted


@pytest.fixture(scope="module")
def real():
    if not os.environ.get("TARE_LARGE_TESTS"):
        pytest.skip("downloads 2.7 GB; set TARE_LARGE_TESTS=1")
    llm = tare.LLM("ibm-granite/granite-3.1-1b-a400m-instruct", device="cpu")
    with serving(llm, api_keys=["one"]) as client:
        yield client


@pytest.fixture(params=["scripted", "real"])
def looping(request):
    client = request.getfixturevalue(request.param)
    if request.param == "scripted":
        client.engine.follows_loop = True
    return client


def claude(client):
    return anthropic.Anthropic(base_url=client.url, api_key="one", max_retries=0)


def weather_tool(asked):
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "23 degrees"

    return get_weather


def respond(client, streams, **options):
    if not streams:
        return client.responses.create(model="m", **options)
    with client.responses.stream(model="m", **options) as stream:
        return stream.get_final_response()


def message(client, streams, **options):
    options = {"model": "m", "max_tokens": 200} | options
    if not streams:
        return claude(client).messages.create(**options)
    with claude(client).messages.stream(**options) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("streams", [False, True])
class TestToolLoops:
    def test_openai(self, looping, streams):
        options = {
            "tools": [{"type": "function", "name": "get_weather", "parameters": CITY}],
            "temperature": 0,
        }
        first = respond(looping, streams, input=QUESTION, **options)
        call = first.output[-1]
        assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "23 degrees"}
        stored = respond(looping, streams, input=[result], previous_response_id=first.id, **options)
        items = [user(QUESTION), *(item.to_dict() for item in first.output), result]
        resent = respond(looping, streams, input=items, **options)
        items[1:-1] = [{"type": "item_reference", "id": item.id} for item in first.output]
        referred = respond(looping, streams, input=items, **options)
        assert "23" in stored.output_text
        assert stored.usage.input_tokens == resent.usage.input_tokens == referred.usage.input_tokens

    def test_anthropic(self, looping, streams):
        options = {
            "tools": [{"name": "get_weather", "input_schema": CITY}],
            "extra_body": {"temperature": 0},
        }
        first = message(looping, streams, messages=[user(QUESTION)], **options)
        call = first.content[-1]
        assert (first.stop_reason, call.name, call.input) == (
            "tool_use",
            "get_weather",
            {"city": "Paris"},
        )
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "23 degrees"}
        messages = [user(QUESTION), assistant(first.content), user([result])]
        second = message(looping, streams, messages=messages, **options)
        assert (second.stop_reason, "23" in second.content[-1].text) == ("end_turn", True)
        counted = claude(looping).messages.count_tokens(model="m", messages=messages, **options)
        assert (
            counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens
        )

    def test_openai_agents(self, looping, streams):
        async def run():
            connection = openai.AsyncOpenAI(base_url=f"{looping.url}/v1", api_key="one")
            agents.set_default_openai_client(connection, use_for_tracing=False)
            tools = [agents.function_tool(weather_tool(asked))]
            agent = agents.Agent(
                "helper", model="m", tools=tools, model_settings=agents.ModelSettings(temperature=0)
            )
            if not streams:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result

        asked = []
        assert "23" in asyncio.run(run()).final_output
        assert asked == ["Paris"]

    @pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatModel, AnthropicModel])
    def test_pydantic_ai(self, looping, streams, kind):
        async def run():
            provider = OpenAIProvider(f"{looping.url}/v1", "one")
            if kind is AnthropicModel:
                provider = AnthropicProvider(base_url=looping.url, api_key="one")
            agent = pydantic_ai.Agent(
                kind("m", provider=provider),
                tools=[weather_tool(asked)],
                model_settings={"extra_body": {"temperature": 0}},
            )
            if not streams:
                return (await agent.run(QUESTION)).output
            async with agent.run_stream(QUESTION) as result:
                return await result.get_output()

        asked = []
        assert "23" in asyncio.run(run())
        assert asked == ["Paris"]


def test_a_streams_events_are_openais(client):
    client.engine.script = f"<think>Hm.</think>Sure.{CALL}"
    tools = [{"type": "function", "name": "get_weather", "parameters": CITY, "strict": False}]
    body = {"input": "Hi", "tools": tools, "stream": True}
    events = ask(client, "/v1/responses", body, Authorization="Bearer one").text.split("\n\n")[:-1]
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    parsed = [adapter.validate_json(event.partition("data: ")[2]) for event in events]
    assert [event.partition("\n")[0] for event in events] == [
        f"event: {each.type}" for each in parsed
    ]
    assert [each.sequence_number for each in parsed] == list(range(len(parsed)))
    response = parsed[-1].response
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
    assert (response.output[0].content[0].text, response.output_text) == ("Hm.", "Sure.")
    assert response.usage.output_tokens_details.reasoning_tokens > 0


def test_structured_output_reasoning_and_limits(client):
    options = {"model": "m", "reasoning": {"effort": "none"}, "input": "Hi"}
    parsed = client.responses.parse(**options, text_format=Weather).output_parsed
    assert isinstance(parsed, Weather)
    assert client.engine.prompts[-1].endswith("<think></think>")
    cut = client.responses.create(**options, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")

    options = {
        "model": "m",
        "max_tokens": 50,
        "messages": [user("Hi")],
        "thinking": {"type": "disabled"},
    }
    assert isinstance(
        claude(client).messages.parse(**options, output_format=Weather).parsed_output, Weather
    )
    assert claude(client).messages.create(**options | {"max_tokens": 2}).stop_reason == "max_tokens"


def test_anthropics_prefill_and_stop_sequences(client):
    client.engine.script = " two three four"
    messages = [user("Count"), assistant("One")]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    reply = message(client, True, messages=messages, system=system, stop_sequences=["x", " four"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        " two three",
        "stop_sequence",
        " four",
    )
    assert (
        client.engine.prompts[-1]
        == "<|im_start|>system: Be brief.<|im_start|>user: Count<|im_start|>assistant: One"
    )


def test_each_key_has_a_bounded_store_to_itself(client, monkeypatch):
    def create(sender=client, **options):
        return sender.responses.create(model="m", input="Hi", max_output_tokens=1, **options)

    first, other = create(instructions="Be brief."), connect(client.url, "two")
    assert client.responses.retrieve(first.id) == first
    second = create(previous_response_id=first.id)
    assert "brief" not in client.engine.prompts[-1]
    assert client.engine.prompts[-1].count("Hi") == 2
    for lookup in (
        other.responses.retrieve,
        other.responses.delete,
        lambda id: create(other, previous_response_id=id),
    ):
        with pytest.raises(openai.NotFoundError):
            lookup(first.id)

    monkeypatch.setattr(store, "MAX_STORED_BYTES", 5000)
    others = [create(other).id for _ in range(8)]
    client.responses.delete(first.id)
    for sender, id in [(other, others[0]), (client, first.id), (client, create(store=False).id)]:
        with pytest.raises(openai.NotFoundError):
            sender.responses.retrieve(id)
    assert other.responses.retrieve(others[-1]).id == others[-1]
    assert create(previous_response_id=second.id).previous_response_id == second.id


def test_what_is_not_supported_is_named(client):
    image = {"type": "image", "source": {"type": "url", "url": "x"}}
    with pytest.raises(
        anthropic.BadRequestError, match=r"messages\[0\].content\[0\].source.type"
    ) as error:
        message(client, False, messages=[user([image])])
    assert error.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.AuthenticationError):
        claude(client).with_options(api_key="wrong").models.list()
    assert [each.id for each in claude(client).models.list()] == ["m"]
    for options, param in [
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"background": True}, "background"),
        ({"input": [user([{"type": "input_file"}])]}, "input[0].content[0].type"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type"),
    ]:
        with pytest.raises(openai.BadRequestError) as error:
            client.responses.create(**{"model": "m", "input": "Hi"} | options)
        assert error.value.param == param


def test_the_document_and_an_unknown_path_say_what_exists(client):
    document = json.loads(ask(client, "/openapi.json", Authorization="Bearer one").text)
    validate(document)
    assert (
        "previous_response_id" in document["components"]["schemas"]["ResponseRequest"]["properties"]
    )
    missing = ask(client, "/api/chat", {}, Authorization="Bearer one")
    assert missing.status == 404
    assert all(path in missing.text for path in document["paths"])

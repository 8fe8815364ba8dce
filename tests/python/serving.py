"""A server on a thread of the tests' process, and a model that says what it is told to."""

import asyncio
import http.client
import json
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import openai

from tare.serve import server
from tare.serve.service import Service
from tare.serve.settings import Settings


@contextmanager
def serving(llm, *others, **settings):
    """Gives OpenAI's client, with the server's `url`, its `service` and what it `said`."""
    service = Service([llm, *others], Settings(names=["m"], drain_seconds=0, **settings))
    started, state, said = threading.Event(), SimpleNamespace(), []

    def say(line):
        said.append(line)
        if line.startswith("Serving "):
            started.set()

    async def main():
        state.loop, state.signals = asyncio.get_running_loop(), asyncio.Semaphore(0)
        await server.run(service, listener, state.signals, say)

    with server.bind("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=asyncio.run, args=[main()], daemon=True)
        thread.start()
        assert started.wait(30)
        try:
            with connect(url, settings.get("api_keys", ["none"])[0]) as client:
                client.service, client.said = service, said
                yield client
        finally:
            state.loop.call_soon_threadsafe(state.signals.release)
            thread.join(30)


def connect(url, key="none"):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120)
    client.url = url
    return client


def send(client, path, body=None, method=None, **headers):
    """The connection, with the request sent."""
    connection = http.client.HTTPConnection(client.url.removeprefix("http://"), timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
    return connection


def ask(*arguments, **headers):
    connection = send(*arguments, **headers)
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def post(client, path, **body):
    return client.post(client.url + path, body=body, cast_to=object)


def chat(client, messages, **options):
    """The whole answer, after checking that the client makes the same of a stream."""
    options |= {"model": "m", "messages": messages}
    whole = client.chat.completions.create(**options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in client.chat.completions.create(**options, stream=True, stream_options=usage):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert list(map(_gist, streamed.choices)) == list(map(_gist, whole.choices))
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    return whole


def calls_in(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, call.function.arguments) for call in calls]


def _gist(choice):
    reasoning = getattr(choice.message, "reasoning_content", None)
    scores = choice.logprobs and [each.model_dump() for each in choice.logprobs.content]
    return choice.finish_reason, choice.message.content or "", reasoning, calls_in(choice), scores


class ScriptedEngine:
    """The real engine, held by masks to `script` and then an end token, if there is a script."""

    def __init__(self, llm):
        self._engine, self._llm = llm.engine, llm
        self.script = None
        self.prompts = []

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def submit(self, request):
        self.prompts.append(self._llm.tokenizer.decode(request.prompt))
        if self.script is None:
            return self._engine.submit(request)
        request.masked = True
        tokens = [*self._llm.tokenizer.encode(self.script), *self._llm.info.end_tokens[:1]]
        return _ScriptedGeneration(self._engine.submit(request), tokens)


class _ScriptedGeneration:
    def __init__(self, generation, tokens):
        self._generation, self._tokens = generation, iter(tokens)
        self.id, self.cancel = generation.id, generation.cancel
        self._allow_next()

    def poll(self):
        output = self._generation.poll()
        if output and output.tokens:
            self._allow_next()
        return output

    def _allow_next(self):
        if (token := next(self._tokens, None)) is not None:
            self._generation.supply_mask((1 << token).to_bytes(token // 32 * 4 + 4, "little"))

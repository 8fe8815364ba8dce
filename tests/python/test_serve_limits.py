"""Bad requests, strangers, slow clients and signals, on a tiny model."""

import asyncio
import gzip
import json
import signal
import socket
from types import SimpleNamespace

import openai
import pytest
from launch import tare_server
from serving import ScriptedEngine, ask, connect, send, serving, wait_until
from support import TARE, run, user

import tare
from tare.serve import server
from tare.serve.service import Service
from tare.serve.settings import MAX_BODY_BYTES, Settings

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = {"messages": [user("Hi")], "max_tokens": 1}
LONG = {"prompt": [1], "max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(chat_folder):
    return tare.LLM(chat_folder, device="cpu", threads=1, max_sequences=2)


@pytest.fixture(scope="module")
def client(llm):
    with serving(llm) as client:
        yield client


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def chain_of_references(length):
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(length)}
    return schema({"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}})


BAD_REQUESTS = [
    (TEXT, "{", "not valid JSON"),
    (TEXT, b"\xff", "not valid JSON"),
    (TEXT, "[]", "JSON object"),
    (TEXT, '{"prompt": "a", "top_p": NaN}', "NaN"),
    (TEXT, "[" * 100_000, "nested"),
    (TEXT, '{"metadata": ' + "[" * 64 + "]" * 64 + "}", "nested"),
    (TEXT, {}, "prompt is required"),
    (TEXT, {"prompt": ""}, "empty"),
    (TEXT, {"prompt": "\ud800"}, "UTF-8"),
    (TEXT, {"prompt": [[1], [10**6]]}, "token id 1000000"),
    (TEXT, {"prompt": [True]}, "prompt[0] is not valid"),
    (TEXT, {"prompt": [1] * 8192}, "context length is 8192"),
    (TEXT, {"prompt": "a" * 10**6}, "1,000,000 characters"),
    (TEXT, {"prompt": "a", "suffix": "b"}, "suffix is not supported"),
    (TEXT, {"prompt": "a", "best_of": 2}, "best_of is not supported"),
    (TEXT, {"prompt": ["a"] * 9, "n": 128}, "1024 answers"),
    (TEXT, {"prompt": [[1] * 8000] * 26, "echo": True, "logprobs": 20}, "log-probabilities"),
    (CHAT, HI | {"n": 99, "max_tokens": None, "logprobs": True, "top_logprobs": 9}, "fewer tokens"),
    (CHAT, HI | {"n": 129}, "n is not valid: expected int <= 128"),
    (CHAT, HI | {"temperature": "hot"}, "temperature is not valid: expected float, got str"),
    (CHAT, HI | {"top_p": 2}, "top_p"),
    (CHAT, HI | {"logit_bias": {"99999": 1}}, "logit_bias"),
    (CHAT, HI | {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
    (CHAT, HI | {"tool_choice": "required"}, "tool_choice"),
    (CHAT, HI | schema({"type": "nothing"}), "response_format"),
    (CHAT, HI | schema({"$ref": "other.json"}), "response_format"),
    (CHAT, HI | schema({"const": "a" * 2**20}), "characters"),
    (CHAT, HI | chain_of_references(5000), "10,000 keys"),
    (CHAT, HI | schema({}) | {"min_tokens": 1}, "min_tokens"),
    (CHAT, {"messages": [user([{"type": "image_url"}])]}, "image_url"),
    ("/detokenize", {"tokens": [10**6]}, "outside the vocabulary"),
]


@pytest.mark.parametrize(("path", "body", "cause"), BAD_REQUESTS, ids=[c for *_, c in BAD_REQUESTS])
def test_a_bad_request_gets_a_400_that_names_the_cause(client, path, body, cause):
    response = ask(client, path, body)
    error = json.loads(response.text)["error"]
    assert (response.status, error["type"]) == (400, "invalid_request_error")
    assert cause in error["message"]
    assert client.service.slots == client.service.held_bytes == 0


def test_harmless_fields_and_spellings_pass(client):
    harmless = {
        "best_of": 1,
        "user": "a",
        "suffix": None,
        "stop": "",
        "max_tokens": 1.0,
        "seed": -1,
    }
    assert ask(client, CHAT, HI | harmless).status == 200
    assert ask(client, CHAT, json.dumps(HI, indent=1).encode("utf-8-sig")).status == 200
    assert [ask(client, path).status for path in ("/nothing", CHAT)] == [404, 405]


def test_the_deepest_schema_fits_the_stack(client):
    assert ask(client, CHAT, HI | chain_of_references(4990)).status == 200


def test_a_large_body_is_refused_unread_or_however_it_is_sent(client):
    assert ask(client, CHAT, b"", Content_Length=str(10**12)).status == 413
    packed = gzip.compress(b" " * 2 * MAX_BODY_BYTES, 1)
    assert ask(client, CHAT, packed, Content_Encoding="gzip").status == 413


def test_foreign_hosts_and_origins_need_a_flag(client, llm):
    page, site = "https://app.example", "llm.example:80"
    assert ask(client, CHAT, HI, Origin=client.url, Host=client.url[7:]).status == 200
    for headers in ({"Host": site}, {"Origin": page}, {"Origin": "null"}):
        assert ask(client, CHAT, HI, **headers).status == 403
    with serving(llm, allowed_hosts=["llm.example"], allowed_origins=[page]) as other:
        response = ask(other, CHAT, HI | {"stream": True}, Host=site, Origin=page)
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, page)
        asking = {"Origin": page, "Access_Control_Request_Method": "POST"}
        assert ask(other, CHAT, None, "OPTIONS", **asking).status == 204
        assert ask(other, CHAT, HI, Origin="https://other.example").status == 403


def test_a_key_guards_all_but_health_and_the_page(llm):
    with serving(llm, api_keys=["secret"]) as client:
        assert [ask(client, path).status for path in ("/", "/health")] == [200, 200]
        for path in (CHAT, TEXT, "/v1/chains", "/v1/models", "/metrics", "/tokenize", "/x"):
            assert ask(client, path).status == 401
            assert ask(client, path, HI, Authorization="Bearer sécret").status == 401
        assert client.chat.completions.create(model="m", **HI).usage.completion_tokens == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_free_it(llm, stream):
    before = llm.engine.stats().generated_tokens
    with serving(llm, capacity=3) as client:
        waiting = [send(client, TEXT, LONG | {"stream": stream}) for _ in range(3)]
        wait_until(lambda: (stats := llm.engine.stats()).running == 2 and stats.queued == 1)
        with pytest.raises(openai.RateLimitError):
            client.chat.completions.create(model="m", **HI)
        assert ask(client, "/health").status == 200
        for connection in waiting:
            connection.close()
        wait_until(lambda: not (stats := llm.engine.stats()).used_pages and not stats.queued)
        assert ask(client, CHAT, HI | {"n": 3}).status == 200
    assert llm.engine.stats().generated_tokens - before < 8000


def test_a_client_that_reads_nothing_stalls_nobody(client, llm):
    # The echoes are far more than the sockets' buffers hold.
    body = {"prompt": ["=" * 100_000], "n": 128, "echo": True, "max_tokens": 1, "stream": True}
    stalled = send(client, TEXT, body)
    wait_until(lambda: client.service.slots == 128)
    wait_until(lambda: not (stats := llm.engine.stats()).running and not stats.queued)
    assert ask(client, CHAT, HI).status == 200
    assert client.service.slots == 128
    assert stalled.getresponse().read().count(b"=" * 100_000) == 128
    stalled.close()


def test_a_dead_engine_fails_health_and_ends_the_server(chat_folder):
    llm = tare.LLM(chat_folder, device="cpu", threads=1)
    llm.engine = ScriptedEngine(llm)
    llm.engine.stats = lambda: SimpleNamespace(failure="the device is lost")

    async def main(listener):
        port, up = listener.getsockname()[1], asyncio.Event()
        service = Service([llm], Settings(["m"]))
        task = asyncio.create_task(
            server.run(service, listener, asyncio.Semaphore(0), lambda _: up.set())
        )
        await up.wait()
        target = SimpleNamespace(url=f"http://127.0.0.1:{port}")
        assert (await asyncio.to_thread(ask, target, "/health")).status == 503
        await task

    with server.bind("127.0.0.1", 0) as listener, pytest.raises(tare.TareError, match="is lost"):
        asyncio.run(main(listener))


def test_sigterm_drains_and_nothing_of_a_prompt_is_logged(chat_folder):
    flags = ["--served-model-name", "m", "--max-model-len", "2K", "--max-num-seqs", 2]
    flags += ["--gpu-memory-utilization", 0.1, "--threads", 1]
    with tare_server(chat_folder, *flags) as (url, process), connect(url) as client:
        assert client.models.retrieve("m").max_model_len == 2048
        with socket.create_connection(url[7:].split(":")) as raw:
            raw.sendall(b"a private prompt\r\n\r\n")
            assert b" 400 " in raw.recv(100)
        extra = {"ignore_eos": True, "return_token_ids": True}
        chunks = client.completions.create(
            model="m", prompt="a private prompt", max_tokens=1000, stream=True, extra_body=extra
        )
        process.send_signal(signal.SIGTERM)
        assert sum(len(chunk.choices[0].token_ids) for chunk in chunks) == 1000
        assert process.wait(30) == 0
        assert "private" not in process.stderr.read()


def test_requests_that_outlast_the_drain_are_told_so(llm):
    with serving(llm) as client:
        connection = send(client, TEXT, LONG | {"stream": True})
        response = connection.getresponse()
    assert b"shutting down" in response.read()
    connection.close()


def test_a_start_that_fails_says_why_in_one_line(client, chat_folder):
    for flags, status, cause in [
        (["--port", client.url.rpartition(":")[2]], 1, "already in use"),
        (["--port", 0, "--api-key", ""], 2, "the key is empty"),
        (["--port", 0, "--chat-template", "absent.jinja"], 2, "absent.jinja"),
    ]:
        result = run(*TARE, "serve", chat_folder, *flags)
        assert (result.returncode, result.stderr.count("\n")) == (status, 1)
        assert cause in result.stderr


def test_a_model_without_a_tokenizer_serves_token_ids(ids_folder):
    llm = tare.LLM(ids_folder, device="cpu", threads=1)
    with serving(llm) as client:
        out = client.completions.create(model="m", prompt=[1, 2], max_tokens=4, temperature=0)
        assert out.choices[0].token_ids == llm.generate([1, 2], max_tokens=4).tokens
        assert "tokenizer.json" in ask(client, CHAT, HI).text

"""Several API keys, none of which learns what another has sent."""

import json

import pytest
from serving import ask, send, serving

import tare
from tare.serve.keys import Keys
from tare.serve.settings import Prefill

KEYS = ["first", "second", "third"]
CACHED = 64  # Of a prompt of 70 tokens.


def open_llm(folder):
    return tare.LLM(folder, device="cpu", threads=1)


def prompt_of(start):
    return list(range(start, start + 70))


def cached(client, key, prompt, *, chained=False, **fields):
    call = {"prompt": prompt, "max_tokens": 1, **fields}
    path, body = ("/v1/chains", {"calls": {"a": call}}) if chained else ("/v1/completions", call)
    reply = json.loads(ask(client, path, body, Authorization=f"Bearer {key}").text)
    usage = (reply["results"]["a"] if chained else reply)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def export(client, key, prompt):
    connection = send(client, "/v1/kv", {"prompt": prompt}, Authorization=f"Bearer {key}")
    stream = connection.getresponse().read()
    connection.close()
    return stream


@pytest.fixture(scope="module")
def client(ids_folder):
    with serving(open_llm(ids_folder), api_keys=KEYS, serves_kv=True) as client:
        yield client


@pytest.mark.parametrize("chained", [False, True])
def test_each_key_has_its_own_prefixes(client, chained):
    prompt = prompt_of(10 + chained)
    found = [cached(client, key, prompt, chained=chained) for key in KEYS * 2]
    assert found == [0] * 3 + [CACHED] * 3
    assert cached(client, "second", prompt, cache_salt="another") == 0


def test_knowing_the_salt_of_another_keys_pages_does_not_reach_them(client):
    salt = Keys(KEYS).caller({"Authorization": "Bearer second"}).salt("")
    assert salt.encode() in export(client, "second", prompt_of(20))
    assert [cached(client, key, prompt_of(20), cache_salt=salt) for key in KEYS] == [0, 0, 0]
    assert [cached(client, key, prompt_of(20)) for key in KEYS] == [0, CACHED, 0]


def test_a_loaded_prefix_serves_only_the_key_that_saved_it(client, ids_folder, tmp_path):
    (tmp_path / "second.kv").write_bytes(export(client, "second", prompt_of(30)))
    llm = open_llm(ids_folder)
    open_llm(ids_folder).save_prefix(prompt_of(31), tmp_path / "plain.kv")
    for path in tmp_path.iterdir():
        llm.load_prefix(path)
    with serving(llm, api_keys=KEYS) as other:
        assert [cached(other, key, prompt_of(30)) for key in KEYS] == [0, CACHED, 0]
        assert [cached(other, key, prompt_of(31)) for key in KEYS] == [CACHED, 0, 0]


def test_keys_stay_apart_on_a_prefill_server_and_from_its_own_clients(client, ids_folder):
    engine, prefill = client.service.llms[0].engine, Prefill([client.url], "third", min_tokens=32)
    with serving(open_llm(ids_folder), api_keys=KEYS[:2], prefill=prefill) as front:
        hits = engine.stats().cached_tokens
        assert [cached(front, key, prompt_of(40)) for key in KEYS[:2]] == [CACHED, CACHED]
        assert engine.stats().cached_tokens == hits
    assert [cached(client, key, prompt_of(40)) for key in KEYS] == [0, 0, 0]


def test_only_the_first_key_reads_the_metrics(client):
    statuses = [ask(client, "/metrics", Authorization=f"Bearer {key}").status for key in KEYS]
    assert statuses == [200, 403, 403]

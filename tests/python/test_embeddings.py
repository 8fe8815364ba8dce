"""Embedding and reranking, beside sentence-transformers."""

import base64
import json
import random
import shutil

import numpy as np
import openai
import pytest
import torch
from random_checkpoints import SIZES, write_checkpoint
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from serving import ask, post, serving
from support import on_emulator, update_json
from transformers import AutoModel, AutoModelForSequenceClassification

import tare
from tare import hub

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = "the tortoise plodded on , while a Hare slept under Größe 東京 [SEP] [PAD] 42".split()  # noqa: SIM905
TEXTS = ["", *(" ".join(random.Random(n).choices(WORDS, k=n)) for n in (1, 9, 17, 40, 100, 3))]
QUERY, DOCUMENTS = "Why is the sky blue?", ["Cats purr.", "Air scatters blue light most.", "Sky."]


@pytest.fixture(scope="module")
def minilm():
    return tare.LLM(MINILM, device="cpu")


@pytest.fixture(scope="module")
def reranker():
    return tare.LLM(RERANKER, device="cpu")


@pytest.fixture(scope="module")
def client(ids_folder, minilm, reranker):
    with serving(
        tare.LLM(ids_folder), minilm, reranker, further_names=["e", "r"], capacity=8
    ) as client:
        yield client


def write_model(folder, family, dtype=torch.float32, kind=AutoModel, **config):
    """With MiniLM's tokenizer."""
    sizes = SIZES | {"vocab_size": 30522, "head_dim": 18, "pad_token_id": 0}
    write_checkpoint(folder, {"model_type": family, **sizes, **config}, dtype, kind)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hub.resolve(MINILM) / name, folder / name)
    update_json(folder / "tokenizer_config.json", model_max_length=200)
    return folder


def with_modules(folder, *more, **options):
    saved = folder.with_name("saved")
    first = modules.Transformer(str(folder))
    SentenceTransformer(modules=[first, *more], device="cpu", **options).save(str(saved))
    return saved


def expected(folder, texts=TEXTS, **options):
    peer = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    return peer.encode(texts, batch_size=1, **options)


def test_minilm_matches_and_no_text_depends_on_another(minilm):
    found = minilm.embed(TEXTS)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected(minilm.folder), atol=2e-6)
    alone = tare.LLM(MINILM, device="cpu", threads=1, step_tokens=1)
    assert np.array_equal(found, [alone.embed(text) for text in TEXTS])
    assert np.array_equal(minilm.embed(TEXTS[:3] * 400)[-3:], found[:3])
    assert minilm.embed([]).shape == (0, 384)


def test_a_long_text_is_refused_or_cut_as_asked(minilm, reranker):
    long = "The hare slept. " * 200
    with pytest.raises(tare.TareError, match="text 1 has 802 tokens, but the model takes 256"):
        minilm.embed(["a", long])
    np.testing.assert_allclose(
        minilm.embed([long], truncate=True), expected(minilm.folder, [long]), atol=2e-6
    )
    assert np.array_equal(minilm.embed(long, truncate=6), minilm.embed("The hare slept."))
    peer = CrossEncoder(str(reranker.folder), device="cpu", max_length=41)
    for query, document in [(QUERY, long), (long, QUERY), (long, long + QUERY)]:
        found = reranker.rerank(query, [document], truncate=41)
        np.testing.assert_allclose(found, peer.predict([(query, document)]), atol=1e-4)


def test_the_real_reranker_matches(reranker):
    scores = reranker.rerank(QUERY, DOCUMENTS)
    peer = CrossEncoder(str(reranker.folder), device="cpu")
    np.testing.assert_allclose(
        scores, peer.predict([(QUERY, each) for each in DOCUMENTS]), atol=1e-4
    )


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_families_match(tmp_path, family, dtype):
    mode = "lasttoken" if family == "qwen3" else "cls"
    base = write_model(tmp_path / "model", family, dtype)
    folder = with_modules(base, modules.Pooling(72, mode), modules.Normalize())
    wanted, tolerance = expected(folder), 1e-5 if dtype == torch.float32 else 1e-3
    np.testing.assert_allclose(tare.LLM(folder, device="cpu").embed(TEXTS), wanted, atol=tolerance)
    if family != "xlm-roberta":
        found = on_emulator(folder, {}, f"llm.embed({TEXTS!r})")
        np.testing.assert_allclose(found, wanted, atol=10 * tolerance)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_module_and_prompt_is_followed(tmp_path, include_prompt):
    pooling = modules.Pooling(72, modules.Pooling.POOLING_MODES, include_prompt=include_prompt)
    more = [pooling, modules.Dense(6 * 72, 50), modules.LayerNorm(50), modules.Dropout()]
    prompts = {"query": "query: ", "document": "the passage: "}
    base = write_model(tmp_path / "model", "bert")
    folder = with_modules(base, *more, prompts=prompts, default_prompt_name="document")
    llm = tare.LLM(folder, device="cpu")
    for options in ({}, {"prompt_name": "query"}, {"prompt": "Find a hare: "}):
        np.testing.assert_allclose(
            llm.embed(TEXTS, **options), expected(folder, **options), atol=1e-4
        )
    with pytest.raises(tare.TareError, match="no prompt 'nope'; it declares"):
        llm.embed("a", prompt_name="nope")


@pytest.mark.parametrize("family", ["xlm-roberta", "llama"])
def test_classifiers_rerank(tmp_path, family):
    folder = write_model(
        tmp_path / "model", family, kind=AutoModelForSequenceClassification, num_labels=1
    )
    wanted = CrossEncoder(str(folder), device="cpu").predict([(QUERY, each) for each in DOCUMENTS])
    np.testing.assert_allclose(tare.LLM(folder).rerank(QUERY, DOCUMENTS), wanted, atol=1e-5)


def test_a_model_does_its_own_task_alone(minilm, ids_folder):
    with pytest.raises(tare.TareError, match="loaded to embed, and not to generate"):
        minilm.generate("Hi")
    with pytest.raises(tare.TareError, match='load it with task="embed"'):
        tare.LLM(ids_folder).embed([[1, 2]])
    decoder = tare.LLM(ids_folder, task="embed")
    assert np.linalg.norm(decoder.embed([[1, 2], [3]]), axis=1) == pytest.approx([1, 1])
    with pytest.raises(tare.TareError, match="text 1: token id 999"):
        decoder.embed([[1], [999]])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"type": "custom.Pooling"}, "only Dense, LayerNorm"),
        ({"path": "../x"}, "inside the folder"),
    ],
)
def test_other_modules_are_refused(tmp_path, minilm, change, cause):
    folder = shutil.copytree(minilm.folder, tmp_path / "model")
    listed = json.loads((folder / "modules.json").read_text())
    listed[2] |= change
    (folder / "modules.json").write_text(json.dumps(listed), encoding="utf-8-sig")
    with pytest.raises(tare.TareError, match=cause):
        tare.LLM(folder)


def test_one_server_embeds_reranks_and_generates(client, minilm, reranker):
    assert [(card.id, card.task) for card in client.models.list()] == [
        ("m", "generate"),
        ("e", "embed"),
        ("r", "rerank"),
    ]
    texts = TEXTS * 10
    reply = client.embeddings.create(model="e", input=texts)
    assert np.array_equal([each.embedding for each in reply.data], minilm.embed(texts))
    assert reply.usage.prompt_tokens == sum(len(minilm.tokenizer.encode(text)) for text in texts)

    [short] = post(client, "/v1/embeddings", input="Hi", dimensions=9, encoding_format="base64")[
        "data"
    ]
    vector = np.frombuffer(base64.b64decode(short["embedding"]), np.float32)
    whole = minilm.embed("Hi")[:9]
    np.testing.assert_allclose(vector, whole / np.linalg.norm(whole), atol=1e-6)
    assert np.array_equal(vector, minilm.embed("Hi", dimensions=9))

    ranked = post(client, "/v1/rerank", query=QUERY, documents=DOCUMENTS, top_n=2)["results"]
    scores = reranker.rerank(QUERY, DOCUMENTS)
    assert ranked == [
        {"index": at, "relevance_score": scores[at], "document": {"text": DOCUMENTS[at]}}
        for at in np.argsort(-scores)[:2]
    ]
    assert client.completions.create(model="m", prompt=[1], max_tokens=2).usage.total_tokens == 3


def test_the_server_names_what_is_wrong(client):
    with pytest.raises(openai.BadRequestError, match="'m' cannot embed; those that can are 'e'"):
        client.embeddings.create(model="m", input="Hi")
    long = {"input": ["a", "a " * 300]}
    assert "text 1 has 302 tokens" in ask(client, "/v1/embeddings", long).text
    assert (
        post(client, "/v1/embeddings", **long, truncate_prompt_tokens=-1)["usage"]["total_tokens"]
        == 259
    )
    for body in (
        {"input": "a", "dimensions": 385},
        {"input": [[10**6]]},
        {"input": []},
        {"input": ["a", [1]]},
    ):
        assert ask(client, "/v1/embeddings", body).status == 400

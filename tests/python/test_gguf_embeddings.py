"""GGUF files of models that embed or rerank, beside the folders that they were made from."""

import base64
import json

import gguf
import numpy as np
import pytest
import tokenizers
from gguf_files import LLAMA, quantised, random_model, write_gguf
from huggingface_hub import hf_hub_download
from random_checkpoints import write_checkpoint
from safetensors.numpy import load_file
from test_embeddings import DOCUMENTS, MINILM, QUERY, TEXTS, expected
from test_gguf_tokenizers import AWKWARD
from transformers import AutoModelForSequenceClassification

import tare
from tare import hub


def encoder_of(folder, skipped_positions=0):
    config = json.loads((folder / "config.json").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    tensors = {
        names.get_name(name.removeprefix("roberta."), (".weight", ".bias")): array
        for name, array in load_file(folder / "model.safetensors").items()
        if "pooler" not in name and "position_ids" not in name
    }
    tensors["position_embd.weight"] = tensors["position_embd.weight"][skipped_positions:]
    return tensors, {
        "general.architecture": "bert",
        "bert.block_count": config["num_hidden_layers"],
        "bert.context_length": config["max_position_embeddings"] - skipped_positions,
        "bert.embedding_length": config["hidden_size"],
        "bert.feed_forward_length": config["intermediate_size"],
        "bert.attention.head_count": config["num_attention_heads"],
        "bert.attention.layer_norm_epsilon": config["layer_norm_eps"],
        "bert.attention.causal": False,
    }


def test_minilm_embeds_as_its_folder_does(tmp_path):
    folder = hub.resolve(MINILM)
    tensors, metadata = encoder_of(folder)
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    control = {token.content for token in original.get_added_tokens_decoder().values()}
    tokens = list(map(original.id_to_token, range(original.get_vocab_size())))
    metadata |= {
        "bert.pooling_type": 1,
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": [
            token if token in control else f"▁{token}".removeprefix("▁##") for token in tokens
        ],
        "tokenizer.ggml.token_type": [3 if token in control else 1 for token in tokens],
    }
    texts = [*TEXTS, "".join(AWKWARD)]
    wanted = expected(folder, texts)
    llm = tare.LLM(write_gguf(tmp_path / "f32.gguf", metadata, tensors), device="cpu")
    np.testing.assert_allclose(llm.embed(texts), wanted, atol=2e-6)
    blocks = quantised(tensors, gguf.GGMLQuantizationType.Q8_0)
    llm = tare.LLM(write_gguf(tmp_path / "q8.gguf", metadata, blocks), device="cpu")
    assert (llm.embed(texts) * wanted).sum(axis=1).min() > 0.998


def test_xlm_roberta_reranks_as_its_folder_does(tmp_path):
    source = hf_hub_download("FacebookAI/xlm-roberta-base", "tokenizer.json")
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "tokenizer.json").symlink_to(source)
    described = json.loads((folder / "tokenizer.json").read_text())
    tokens, scores = map(list, zip(*described["model"]["vocab"], strict=True))
    config = {"model_type": "xlm-roberta", "vocab_size": len(tokens), "type_vocab_size": 1}
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 1}
    write_checkpoint(folder, config | sizes, kind=AutoModelForSequenceClassification)
    tensors, metadata = encoder_of(folder, skipped_positions=2)
    metadata |= {
        "tokenizer.ggml.model": "t5",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": list(map(float, scores)),
        "tokenizer.ggml.token_type": [3, 3, 3, 2] + [1] * (len(tokens) - 4),
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_space_prefix": True,
        "tokenizer.ggml.precompiled_charsmap": base64.b64decode(
            described["normalizer"]["precompiled_charsmap"]
        ),
    }
    squeezed = {name: np.atleast_1d(array.squeeze()) for name, array in tensors.items()}
    llm = tare.LLM(write_gguf(tmp_path / "model.gguf", metadata, squeezed), device="cpu")
    documents = [*DOCUMENTS, *AWKWARD, "".join(AWKWARD)]
    wanted = tare.LLM(folder, device="cpu").rerank(QUERY, documents)
    np.testing.assert_allclose(llm.rerank(QUERY, documents), wanted, atol=1e-6)

    del tensors["cls.weight"]
    with pytest.raises(tare.TareError, match=r"lacks the weight model\.pooler"):
        tare.LLM(write_gguf(tmp_path / "cut.gguf", metadata, tensors))


def test_a_decoder_that_declares_pooling_embeds(tmp_path):
    _, metadata, tensors = random_model(tmp_path, LLAMA | {"model_type": "qwen3"})
    path = write_gguf(tmp_path / "model.gguf", metadata | {"qwen3.pooling_type": 3}, tensors)
    wanted = tare.LLM(tmp_path, task="embed", device="cpu").embed([[5, 6, 7]])
    np.testing.assert_allclose(tare.LLM(path, device="cpu").embed([[5, 6, 7]]), wanted, atol=1e-6)

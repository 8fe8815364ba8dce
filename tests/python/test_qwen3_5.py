"""Qwen3.5, dense and MoE, and Qwen3-Next, on checkpoints that transformers writes."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from converted_decoder import write_decoded
from random_checkpoints import (
    SIZES,
    lengthen_memory,
    load_reference,
    logits_of,
    relative_error,
    write_checkpoint,
    write_config,
)
from safetensors.torch import load_file, save_file
from serving import serving
from support import TARE, output_of
from test_families import TOKENS, TOLERANCE, check_against_transformers, cpu_logits, decode
from transformers import AutoConfig, AutoModelForImageTextToText

import tare

# Real checkpoints spell rope like this.
ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
ROPE |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
DENSE = {
    **SIZES,
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 36,
}
CASES = {
    "dense": DENSE,
    "options": {
        **DENSE,
        "full_attention_interval": 2,
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "rms_norm_eps": 0.01,
        "rope_parameters": ROPE,
    },
    "moe": {
        **{key: value for key, value in DENSE.items() if key != "intermediate_size"},
        "model_type": "qwen3_5_moe_text",
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 40,
    },
}
CASES["next"] = CASES["moe"] | {"model_type": "qwen3_next"}
CASES["next-options"] = CASES["next"] | {
    "intermediate_size": 50,
    "norm_topk_prob": False,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [3],
    "partial_rotary_factor": 0.5,
    "full_attention_interval": 2,
}
CPU = {"device": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(case, dtype=torch.float32):
        folder = tmp_path_factory.mktemp(case)
        write_checkpoint(folder, CASES[case], dtype)
        lengthen_memory(folder)
        return folder

    return make


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("case", "dtype"), [*((case, torch.float32) for case in CASES), ("dense", torch.bfloat16)]
)
def test_prompts_and_decoding_match_transformers(checkpoint, case, dtype, device):
    folder = checkpoint(case, dtype)
    if device == "cuda" and tare.LLM(folder, threads=1).info.device.name != "cuda":
        pytest.skip("no GPU can be used")
    check_against_transformers(folder, dtype, CPU | {"device": device}, TOKENS)


@pytest.mark.parametrize("case", CASES)
def test_omitted_defaults_give_the_same_logits(checkpoint, tmp_path, case):
    folder = shutil.copytree(checkpoint(case), tmp_path / "copy")
    write_config(folder, CASES[case])
    np.testing.assert_array_equal(cpu_logits(folder), cpu_logits(checkpoint(case)))


@pytest.mark.parametrize("case", ["options", "moe"])
def test_a_multimodal_checkpoint_runs_its_text_model_and_says_only_that(checkpoint, tmp_path, case):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
    config = {
        "model_type": CASES[case]["model_type"].removesuffix("_text"),
        "text_config": CASES[case],
        "vision_config": vision | {"out_hidden_size": 72, "num_position_embeddings": 4},
        "tie_word_embeddings": case == "options",
    }
    write_config(tmp_path, config)
    model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(tmp_path))
    text = load_reference(checkpoint(case))
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(tmp_path, save_original_format=case != "moe")  # Experts stay fused.
    tensors = load_file(tmp_path / "model.safetensors") | {"mtp.fc.weight": torch.zeros(2, 2)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})

    with pytest.warns(UserWarning, match="multimodal"):
        llm = tare.LLM(tmp_path, **CPU)
    assert len(llm.info.notes) == 1
    assert relative_error(llm.logits(TOKENS), logits_of(model, TOKENS)) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("kv", ["fp8", "int4", "pq"])
def test_a_lossy_cache_is_close_and_gives_the_same_tokens_from_a_snapshot(checkpoint, kv):
    llm = tare.LLM(checkpoint("options"), kv=kv, step_tokens=23, **CPU)
    first, again = decode(llm, TOKENS, 40), decode(llm, TOKENS, 40)
    assert llm.engine.stats().cached_tokens == 64
    assert first[0] == again[0]
    assert torch.equal(first[2], again[2])
    exact = torch.as_tensor(cpu_logits(checkpoint("options")))
    assert 0 < relative_error(llm.logits(TOKENS), exact) < 0.1


@pytest.mark.parametrize("case", ["dense", "moe", "next"])
def test_it_converts(checkpoint, tmp_path, case):
    small = {"calibration_tokens": 256, "held_out_tokens": 128, **CPU}
    tare.convert(checkpoint(case), tmp_path / "out", "sparse", **small)
    decoded = load_reference(write_decoded(tmp_path / "out", tmp_path / "decoded"))
    assert relative_error(cpu_logits(tmp_path / "out"), logits_of(decoded, TOKENS)) < 0.01


def test_it_runs_and_is_served(checkpoint, pieces_folder, tmp_path):
    folder = shutil.copytree(checkpoint("moe"), tmp_path / "model")
    shutil.copytree(pieces_folder, folder, dirs_exist_ok=True)
    flags = ["--raw", "--temperature", 0, "--max-tokens", 12, "--threads", 1, "--json"]
    text = json.loads(output_of(*TARE, "run", folder, "a cab", "--device", "cpu", *flags))["text"]
    llm = tare.LLM(folder, **CPU)
    with serving(llm) as client:
        reply = client.completions.create(model="m", prompt="a cab", temperature=0, max_tokens=12)
    assert reply.usage.completion_tokens == 12
    assert reply.choices[0].text == text


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "qwen4_text"},
        {"model_type": "qwen4_moe"},
        {"layer_types": ["linear_attention"] * 3 + ["indexed_attention"]},
        {"layer_types": ["linear_attention"] * 4},
        {"linear_key_head_dim": 256},
        {"linear_num_key_heads": 4},
        {"output_gate_type": "sigmoid"},
    ],
    ids=str,
)
def test_what_it_lacks_is_refused_by_name(checkpoint, tmp_path, changes):
    folder = shutil.copytree(checkpoint("dense"), tmp_path / "copy")
    write_config(folder, DENSE | changes)
    with pytest.raises(tare.TareError, match=f'"{next(iter(changes))}" is '):
        tare.LLM(folder, **CPU)

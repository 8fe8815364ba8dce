"""Granite, dense and hybrid, on checkpoints that transformers writes. test_moe.py has its MoE."""

import functools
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
from test_families import TOKENS, check_against_transformers, cpu_logits

import tare

GRANITE = {
    **SIZES,
    "model_type": "granite",
    "intermediate_size": 152,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.6,
    "logits_scaling": 6.0,
}
SHARED = {**GRANITE, "model_type": "granitemoeshared", "num_local_experts": 5}
# As IBM spells it.
HYBRID = {
    **GRANITE,
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "mamba_n_heads": 4,
    "mamba_d_state": 20,
}
CASES = {
    "dense": {**GRANITE, "attention_bias": True, "mlp_bias": True},
    "shared": {**SHARED, "shared_intermediate_size": 40},
    "nothing-shared": SHARED,
    "hybrid": HYBRID,
    "hybrid-options": {
        **HYBRID,
        "position_embedding_type": "rope",
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 40,
        "mamba_expand": 1,
        "mamba_n_heads": 6,
        "mamba_d_head": 12,
        "mamba_n_groups": 2,
        "mamba_d_conv": 3,
        "mamba_conv_bias": False,
        "mamba_proj_bias": True,
        "time_step_limit": [0.0, float("inf")],
        "rms_norm_eps": 0.01,
        "tie_word_embeddings": True,
    },
    # Granite 4.0 350M has the sizes of layers that it lacks, and which would be too large.
    "only-attention": {**HYBRID, "layer_types": ["attention"] * 3, "mamba_d_state": 256},
}
CPU = {"device": "cpu", "threads": 1}

# A weight that is left unused gets a warning.
pytestmark = pytest.mark.filterwarnings("error::UserWarning:test_granite")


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
    ("case", "dtype"), [*((case, torch.float32) for case in CASES), ("hybrid", torch.bfloat16)]
)
def test_prompts_and_decoding_match_transformers(checkpoint, case, dtype, device):
    folder = checkpoint(case, dtype)
    if tare.LLM(folder, threads=1).info.device.name != "cuda" and device == "cuda":
        pytest.skip("no GPU can be used")
    check_against_transformers(folder, dtype, CPU | {"device": device}, TOKENS)


@pytest.mark.parametrize("case", CASES)
def test_old_spellings_and_omitted_defaults_give_the_same_logits(checkpoint, tmp_path, case):
    folder = shutil.copytree(checkpoint(case), tmp_path / "copy")
    write_config(folder, CASES[case])
    np.testing.assert_array_equal(cpu_logits(folder), cpu_logits(checkpoint(case)))


def test_it_converts(checkpoint, tmp_path):
    small = {"calibration_tokens": 256, "held_out_tokens": 128, **CPU}
    tare.convert(checkpoint("hybrid"), tmp_path / "out", "sparse", **small)
    decoded = load_reference(write_decoded(tmp_path / "out", tmp_path / "decoded"))
    assert relative_error(cpu_logits(tmp_path / "out"), logits_of(decoded, TOKENS)) < 0.01


@pytest.mark.parametrize(
    "changes",
    [
        {"layer_types": ["mamba"] * 3},
        {"layer_types": None},
        {"layer_types": ["mamba", "attention", "sliding_attention"]},
        {"mamba_d_state": 256},
        {"mamba_n_heads": 1},
        {"mamba_n_heads": 5},
        {"mamba_n_groups": 3},
        {"mamba_d_head": 32},
        {"time_step_limit": [0.0, 0.1]},
        {"shared_intermediate_size": 0},
    ],
    ids=str,
)
def test_what_it_lacks_is_refused_by_name(checkpoint, tmp_path, changes):
    folder = shutil.copytree(checkpoint("hybrid"), tmp_path / "copy")
    write_config(folder, HYBRID | changes)
    with pytest.raises(tare.TareError, match=f'"{next(iter(changes))}" is '):
        tare.LLM(folder, **CPU)

"""The logits of GGUF files, against transformers: every architecture, and every type."""

import random

import numpy as np
import pytest
import test_adapters
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import LLAMA, quantised, random_blocks, random_model, write_gguf
from random_checkpoints import logits_of, relative_error, typical_error
from test_families import MINISTRAL3_ROPE, config_of
from transformers import AutoModelForCausalLM

import tare

CPU = {"device": "cpu", "threads": 1}
TOKENS = random.Random(0).choices(range(LLAMA["vocab_size"]), k=75)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2] * 2, "long_factor": [2.0, 9.0] * 3}
SMALL_IDS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# With a tiny epsilon, the norms of random recurrent heads would magnify the rounding of Q8_0.
SHARED_EXPERTS = {**QWEN_EXPERTS, "shared_expert_intermediate_size": 64, "rms_norm_eps": 0.01}
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 16,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.4,
    "logits_scaling": 2.0,
}
HYBRID = {
    **GRANITE,
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention"],
    "shared_intermediate_size": 64,
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 9,
    "vocab_size_per_layer_input": LLAMA["vocab_size"],
    "hidden_size_per_layer_input": 8,
}
CASES = {
    "llama": {"rope_theta": 500.0, "rms_norm_eps": 0.01, "attention_bias": True, "mlp_bias": True},
    "llama3": {"rope_scaling": LLAMA3, "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "head_dim": 24, "sliding_window": None},
    "mixtral": {"model_type": "mixtral", **EXPERTS},
    "smollm3": {"model_type": "smollm3", "no_rope_layers": [0, 1], **SMALL_IDS},
    "granite": {"model_type": "granite", **GRANITE},
    "granitemoe": {"model_type": "granitemoe", **GRANITE, **EXPERTS},
    "granitemoe-shared": {
        "model_type": "granitemoeshared",
        "shared_intermediate_size": 32,
        **GRANITE,
        **EXPERTS,
    },
    "granitehybrid": {**HYBRID, "num_local_experts": 0, "num_experts_per_tok": 0},
    "granitehybrid-experts": {
        **HYBRID,
        "position_embedding_type": "rope",
        "attention_bias": True,
        "mamba_n_groups": 2,
        "mamba_conv_bias": False,
        **EXPERTS,
    },
    "qwen2": {"model_type": "qwen2", "rope_scaling": YARN},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "qwen3moe": {"model_type": "qwen3_moe", "norm_topk_prob": True, **QWEN_EXPERTS},
    "qwen35": QWEN3_5,
    "qwen35moe": {**QWEN3_5, "model_type": "qwen3_5_moe_text", **SHARED_EXPERTS},
    "qwen3next": {**QWEN3_5, "model_type": "qwen3_next", **SHARED_EXPERTS},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "head_dim": 24,
        "query_pre_attn_scalar": 24,
        "sliding_window": 9,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "gemma4": {
        **GEMMA4,
        "use_double_wide_mlp": True,
        "num_kv_shared_layers": 2,
        "final_logit_softcapping": 4.0,
    },
    "gemma4-experts": {
        **GEMMA4,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    **{
        case: {**config_of(case), "hidden_size": 64, "n_embd": 64, **changes}
        for case, changes in {
            "gemma2": {"query_pre_attn_scalar": 16},
            "ministral3": {
                "rope_parameters": MINISTRAL3_ROPE | {"mscale": 1, "mscale_all_dim": 1.0}
            },
            "olmo2": {},
            "olmo3": {},
            "glm4": {},
            "glm4-moe": {},
            "qwen2-moe": {"use_sliding_window": False, "norm_topk_prob": False},
            "gpt-oss": {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "intermediate_size": 32},
            "gpt2": {"scale_attn_by_inverse_layer_idx": False},
            "deepseek-v2-groups": {"q_lora_rank": None},
            "deepseek-v3": {"kv_lora_rank": 64, "qk_nope_head_dim": 32},
        }.items()
    },
    "phi3": {"model_type": "phi3", "sliding_window": 20, **SMALL_IDS},
    "phi4-mini": {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "rope_scaling": LONGROPE,
        "original_max_position_embeddings": 70,
        **SMALL_IDS,
    },
}
TYPES = "F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"

# A weight that is left unused gets a warning.
pytestmark = pytest.mark.filterwarnings("error::UserWarning:test_gguf_models")


@pytest.mark.parametrize("case", CASES)
def test_an_architecture_gives_the_logits_of_its_source(case, tmp_path):
    model, metadata, tensors = random_model(tmp_path, LLAMA | CASES[case])
    expected = logits_of(model, TOKENS)
    plain = write_gguf(tmp_path / "f32.gguf", metadata, tensors)
    assert relative_error(tare.LLM(plain, **CPU).logits(TOKENS), expected) < 2e-5
    blocks = write_gguf(tmp_path / "q8.gguf", metadata, quantised(tensors, Type.Q8_0))
    # Random recurrent layers magnify the rounding of the weights.
    limit = 0.3 if "linear_num_key_heads" in CASES[case] else 0.1
    assert typical_error(tare.LLM(blocks, **CPU).logits(TOKENS), expected) < limit


@pytest.mark.parametrize("case", ["llama", "qwen35", "phi3"])
def test_an_adapter_for_the_source_applies(case, tmp_path):
    _, metadata, tensors = random_model(tmp_path, LLAMA | CASES[case])
    expected = test_adapters.write_adapter(tmp_path, tmp_path / "lora", target_modules="all-linear")
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    llm = tare.LLM(path, lora={"own": tmp_path / "lora"}, **CPU)
    assert relative_error(llm.logits(test_adapters.TOKENS, lora="own"), expected) < 1e-4


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    return random_model(tmp_path_factory.mktemp("wide"), LLAMA | sizes)[1:]


@pytest.mark.parametrize("kind", TYPES.split())
def test_a_type_gives_the_logits_that_transformers_gets_from_the_same_file(kind, wide, tmp_path):
    metadata, tensors = wide
    if "_K" in kind or "IQ" in kind:
        generator = np.random.default_rng(0)
        tensors = {
            name: random_blocks(array.shape, Type[kind], generator) if array.ndim == 2 else array
            for name, array in tensors.items()
        }
    else:
        tensors = quantised(tensors, Type[kind])
    metadata = metadata | {"llama.vocab_size": LLAMA["vocab_size"]}
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    reference = AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=path.name, dtype=torch.float32
    )
    assert relative_error(tare.LLM(path, **CPU).logits(TOKENS), logits_of(reference, TOKENS)) < 0.04

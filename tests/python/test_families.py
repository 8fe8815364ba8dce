"""The logits of every family and option, against transformers in float32."""

import functools
import os
import random
import shutil

import numpy as np
import pytest
import torch
from random_checkpoints import (
    SIZES,
    load_reference,
    logits_of,
    relative_error,
    typical_error,
    write_checkpoint,
    write_config,
)
from safetensors.torch import load_file, save_file
from support import REAL_MODEL, on_emulator
from tokenizers import Tokenizer
from transformers import AutoModelForImageTextToText

import tare
from tare import _native, hub
from tare.core.files import read_json

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
# On the CPU, nothing is rounded to the model's type but the KV cache.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}
TOKENS = random.Random(0).choices(range(SIZES["vocab_size"]), k=75)

LLAMA = {**SIZES, "model_type": "llama"}
MISTRAL = {**SIZES, "model_type": "mistral"}
QWEN2 = {**SIZES, "model_type": "qwen2", "sliding_window": 9, "max_window_layers": 1}
QWEN3 = {**QWEN2, "model_type": "qwen3", "head_dim": 32}
GEMMA3 = {**SIZES, "model_type": "gemma3_text", "head_dim": 16, "query_pre_attn_scalar": 24}
PHI3 = {**SIZES, "model_type": "phi3", "pad_token_id": 0, "eos_token_id": 1}
SMOLLM3 = {**PHI3, "model_type": "smollm3", "bos_token_id": 2, "no_rope_layer_interval": 2}
GEMMA4 = {
    **SIZES,
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 9,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
    "hidden_size_per_layer_input": 12,
}
GEMMA2 = {**GEMMA3, "model_type": "gemma2", "sliding_window": 9}
OLMO2 = {**SIZES, "model_type": "olmo2", "eos_token_id": 1}
GLM = {**PHI3, "model_type": "glm", "head_dim": 24}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 20}
GROUPED = {**EXPERTS, "n_routed_experts": 12, "n_group": 4, "topk_group": 4}
GPT_OSS = {**SIZES, "model_type": "gpt_oss", "num_local_experts": 6, "intermediate_size": 44}
GPT2 = {"model_type": "gpt2", "vocab_size": 301, "n_embd": 72, "n_layer": 2, "n_head": 4}
DEEPSEEK = {
    **SIZES,
    **GROUPED,
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "q_lora_rank": 28,
    "kv_lora_rank": 60,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 12,
    "v_head_dim": 18,
}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MINISTRAL3_ROPE = {
    **YARN,
    "rope_theta": 500.0,
    "original_max_position_embeddings": 16,
    "factor": 16.0,
    "llama_4_scaling_beta": 0.3,
}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.5, 2.0, 4.0, 8.0, 9.0, 16.0],
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}

# Each case is a configuration, and the options under test on top of it. Keys are spelled as
# transformers 4 spelled them; what transformers writes today is tested as well.
CASES = {
    "llama": (LLAMA, {"rope_theta": 500.0, "rms_norm_eps": 0.01}),
    "llama-tied": ({**LLAMA, "tie_word_embeddings": True, "sliding_window": 9}, {}),
    "llama-gelu": (LLAMA, {"hidden_act": "gelu_pytorch_tanh"}),
    "llama-biases": (LLAMA, {"attention_bias": True, "mlp_bias": True}),
    "llama-multi-head": ({**LLAMA, "num_key_value_heads": None, "head_dim": 64}, {}),
    "rope-linear": (LLAMA, {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "rope-llama3": (LLAMA, {"rope_scaling": LLAMA3}),
    "rope-yarn": (QWEN2, {"rope_scaling": YARN}),
    "rope-yarn-ramp": (
        {**LLAMA, "rope_scaling": YARN},
        {"rope_scaling": {**YARN, "beta_fast": 4, "beta_slow": 0.5, "truncate": False}},
    ),
    "rope-yarn-mscale": (
        {**LLAMA, "rope_scaling": YARN},
        {"rope_scaling": {**YARN, "mscale": 0.5, "mscale_all_dim": 2.0}},
    ),
    "rope-yarn-amplitude": (
        {**LLAMA, "rope_scaling": YARN},
        {"rope_scaling": {**YARN, "attention_factor": 0.8}},
    ),
    "mistral": ({**MISTRAL, "sliding_window": None, "head_dim": 24}, {}),
    "mistral-window": ({**MISTRAL, "sliding_window": 33}, {"sliding_window": 32}),
    "mistral-layer-types": ({**MISTRAL, "sliding_window": 9, "head_dim": 16}, ALTERNATING),
    "qwen2": ({**QWEN2, "hidden_size": 112, "num_attention_heads": 14}, {}),
    "qwen2-window": (QWEN2, {"use_sliding_window": True}),
    "qwen3": ({key: value for key, value in QWEN3.items() if key != "head_dim"}, {}),
    "qwen3-window": (
        {**QWEN3, "use_sliding_window": True},
        {**ALTERNATING, "attention_bias": True},
    ),
    "gemma3": (
        {**GEMMA3, "sliding_window": 9},
        {
            "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 40,
            "rope_theta": 2000.0,
            "rope_local_base_freq": 100.0,
            "rope_scaling": LINEAR,
        },
    ),
    "gemma3-capped": (
        {**GEMMA3, **ALTERNATING, "num_key_value_heads": 1, "head_dim": 256},
        {"final_logit_softcapping": 4.0, "attention_bias": True},
    ),
    "phi3": (PHI3, {"sliding_window": 20}),
    # Decoding stays within the short context, and the prompt goes past it.
    "phi4-mini": (
        {**PHI3, "hidden_size": 64, "partial_rotary_factor": 0.75, "tie_word_embeddings": True},
        {"rope_scaling": LONGROPE, "original_max_position_embeddings": 70},
    ),
    "smollm3": (SMOLLM3, {"no_rope_layers": [0, 1]}),
    "smollm3-window": ({**SMOLLM3, "sliding_window": 9}, {"use_sliding_window": True}),
    "gemma4": (
        {**GEMMA4, "use_double_wide_mlp": True, "num_kv_shared_layers": 2},
        {"final_logit_softcapping": 4.0},
    ),
    "gemma4-experts": (
        {
            **GEMMA4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 20,
        },
        {},
    ),
    "gemma4-unified": (
        {**SIZES, "model_type": "gemma4_unified_text", "head_dim": 16, "sliding_window": 9},
        {},
    ),
    "gemma2": (GEMMA2, {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 4.0}),
    "ministral3": (
        {**SIZES, "model_type": "ministral3", "head_dim": 64},
        {"rope_parameters": MINISTRAL3_ROPE},
    ),
    "olmo2": (OLMO2, {"attention_bias": True}),
    "olmo3": (
        {**OLMO2, "model_type": "olmo3", "num_hidden_layers": 4, "sliding_window": 9},
        {"rope_scaling": YARN},
    ),
    "glm": ({**GLM, "attention_bias": False}, {}),
    "glm4": ({**GLM, "model_type": "glm4"}, {"partial_rotary_factor": 0.75}),
    "glm4-moe": (
        {**GLM, **GROUPED, "model_type": "glm4_moe", "use_qk_norm": True},
        {"topk_group": 2, "routed_scaling_factor": 1.5, "norm_topk_prob": False},
    ),
    "qwen2-moe": (
        {
            **QWEN2,
            **EXPERTS,
            "model_type": "qwen2_moe",
            "num_experts": 5,
            "shared_expert_intermediate_size": 44,
        },
        {"use_sliding_window": True, "norm_topk_prob": True},
    ),
    "gpt-oss": (GPT_OSS, {"sliding_window": 9, "swiglu_limit": 0.8, "swiglu_alpha": 1.2}),
    "gpt2": (GPT2, {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2-untied": (
        {**GPT2, "tie_word_embeddings": False, "n_inner": 50},
        {"scale_attn_weights": False},
    ),
    "deepseek-v2": (
        {**DEEPSEEK, "model_type": "deepseek_v2", "q_lora_rank": None, "attention_bias": True},
        {"routed_scaling_factor": 2.0},
    ),
    "deepseek-v2-groups": (
        {**DEEPSEEK, "model_type": "deepseek_v2", "topk_group": 1},
        {"topk_method": "group_limited_greedy"},
    ),
    "deepseek-v3": (
        DEEPSEEK,
        {"topk_group": 2, "rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "deepseek-v3-halves": ({**DEEPSEEK, "kv_lora_rank": 20}, {"rope_interleave": False}),
    "gemma4-multimodal": ({"model_type": "gemma4", "text_config": GEMMA4}, {}),
    # As in Google's checkpoints, text_config leaves out whatever has its default value.
    "gemma3-multimodal": (
        {
            "model_type": "gemma3",
            "mm_tokens_per_image": 4,
            "vision_config": VISION,
            "text_config": {
                "model_type": "gemma3_text",
                "vocab_size": SIZES["vocab_size"],
                "hidden_size": 40,
                "intermediate_size": 48,
                "num_hidden_layers": 6,
                "sliding_window": 9,
                "rope_scaling": LINEAR,
            },
        },
        {},
    ),
}
F16_CASES = ["llama-biases", "mistral-window", "qwen2", "qwen3", "gemma3"]

pytestmark = pytest.mark.filterwarnings("ignore:this model is multimodal")


def config_of(case):
    base, options = CASES[case]
    return {**base, **options}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives the folder of a case, which transformers wrote. Tests change only copies."""

    @functools.cache
    def make(case, dtype=torch.float32):
        folder = tmp_path_factory.mktemp(case)
        write_checkpoint(folder, config_of(case), dtype)
        return folder

    return make


@pytest.fixture(
    scope="module",
    params=[{"device": "cpu"}, {"device": "cuda"}, {"device": "cuda", "deterministic": True}],
    ids=["cpu", "cuda", "cuda-deterministic"],
)
def engine_options(request, checkpoint):
    if request.param["device"] == "cuda":
        chosen = tare.LLM(checkpoint("llama"), max_sequences=1).info
        if chosen.device is not _native.Device.cuda:
            pytest.skip(" ".join(["no GPU can be used.", *chosen.notes]))
    return {**request.param, "max_sequences": 1}


def cpu_logits(folder):
    return tare.LLM(folder, device="cpu", threads=1).logits(TOKENS)


def decode(llm, prompt, count):
    """Sampled tokens, and the ids and log-probabilities of the 20 likeliest at each step."""
    request = _native.Request()
    request.prompt, request.max_tokens, request.ignore_eos = prompt, count, True
    request.sampling.temperature, request.sampling.seed, request.logprobs = 1, 0, 20
    output = llm.engine.generate(request)
    steps = [step.alternatives for step in output.logprobs]
    ids = torch.tensor([[score.token for score in step] for step in steps])
    return output.tokens, ids, torch.tensor([[score.logprob for score in step] for step in steps])


def check_against_transformers(folder, dtype, options, tokens):
    llm = tare.LLM(folder, max_context=256, **options)
    prompt = tokens[:5]
    answer, ids, logprobs = decode(llm, prompt, 64)

    def results_of(model):
        decoding = logits_of(model, prompt + answer[:-1])[len(prompt) - 1 :]
        return logits_of(model, tokens), decoding.log_softmax(-1).gather(-1, ids)

    expected = results_of(load_reference(folder))
    may_reroute = dtype != torch.float32 and "n_routed_experts" in read_json(folder / "config.json")
    measure = typical_error if may_reroute else relative_error
    errors = map(measure, (llm.logits(tokens), logprobs), expected)
    limits = [TOLERANCE[dtype]] * 2
    if options["device"] == "cuda" and dtype != torch.float32:
        limits = map(relative_error, results_of(load_reference(folder, dtype)), expected)
    for path, error, limit in zip(["prompt", "decoding"], errors, limits, strict=True):
        print(f"{path}: relative error {error:.2e}, limit {limit:.2e}")
        assert error <= limit, path


@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, dtype) for case in CASES for dtype in DTYPES if dtype != "f16" or case in F16_CASES],
)
def test_random_model_matches_transformers(checkpoint, engine_options, case, dtype):
    dtype = DTYPES[dtype]
    check_against_transformers(checkpoint(case, dtype), dtype, engine_options, TOKENS)


def test_real_model_matches_transformers(engine_options):
    try:
        folder = hub.resolve(REAL_MODEL)
    except tare.TareError:
        if os.environ.get("HF_HUB_OFFLINE") != "1":
            raise
        pytest.skip(f"{REAL_MODEL} is not cached, and the hub is switched off")
    text = (
        "The tare is the weight of an empty container. A grocer who sells 250 g of olives first "
        "puts the tub on the scales, and then sets them to zero, so that nobody pays for plastic."
    )
    tokens = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids
    check_against_transformers(folder, torch.bfloat16, engine_options, tokens)


@pytest.mark.parametrize("case", CASES)
def test_old_spellings_and_omitted_defaults_give_the_same_logits(checkpoint, tmp_path, case):
    folder = shutil.copytree(checkpoint(case), tmp_path / "copy")
    write_config(folder, config_of(case))
    np.testing.assert_array_equal(cpu_logits(folder), cpu_logits(checkpoint(case)))


@pytest.mark.parametrize(("case", "key"), [(case, key) for case in CASES for key in CASES[case][1]])
def test_ignoring_an_option_would_show(checkpoint, tmp_path, case, key):
    base, options = CASES[case]
    folder = shutil.copytree(checkpoint(case), tmp_path / "copy")
    write_config(folder, base | {name: value for name, value in options.items() if name != key})
    right, wrong = (logits_of(load_reference(each), TOKENS) for each in (checkpoint(case), folder))
    assert relative_error(wrong, right) > 100 * TOLERANCE[torch.float32]


@pytest.mark.parametrize("case", ["llama-biases", "qwen2", "qwen3", "gemma3"])
def test_misplacing_a_bias_or_a_norm_would_show(checkpoint, case):
    model = load_reference(checkpoint(case)).requires_grad_(False)
    right = logits_of(model, TOKENS)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.copy_(weight.flip(0))
            error = relative_error(logits_of(model, TOKENS), right)
            assert error > 100 * TOLERANCE[torch.float32], name
            weight.copy_(weight.flip(0))


def test_a_sequence_that_outgrows_a_short_rope_is_read_again(checkpoint, tmp_path):
    folder = checkpoint("phi4-mini")
    reference = load_reference(folder)
    llm = tare.LLM(folder, device="cpu", draft="ngram")
    prompt = TOKENS[:33] * 2
    for _ in range(2):  # The second time, both ropes' pages are in the prefix cache.
        answer, ids, logprobs = decode(llm, prompt, 8)
        last = [logits_of(reference, prompt + answer[:count])[-1] for count in range(8)]
        expected = torch.stack(last).log_softmax(-1).gather(-1, ids)
        assert relative_error(logprobs, expected) < TOLERANCE[torch.float32]

    # A long prompt's saved prefix serves that prompt, and no short one.
    long = TOKENS + TOKENS[:25]
    llm.save_prefix(long, tmp_path / "long.kv")
    llm = tare.LLM(folder, device="cpu")
    llm.load_prefix(tmp_path / "long.kv")
    cached = [llm.generate(long[:count], max_tokens=1).cached_tokens for count in (66, 100)]
    assert cached == [0, 96]


def test_a_dynamic_rope_turns_as_transformers_does_with_its_cache(tmp_path):
    rope = {"max_position_embeddings": 40, "rope_scaling": {"type": "dynamic", "factor": 4.0}}
    write_checkpoint(tmp_path, LLAMA | rope)
    llm = tare.LLM(tmp_path, device="cpu", step_tokens=16, draft="ngram")
    assert llm.info.context == 160
    # Each prompt begins as the one before, whose pages have other angles.
    for length in (35, 70, 66, 66):
        reference, prompt = load_reference(tmp_path), (TOKENS[:22] * 4)[:length]
        answer, ids, logprobs = decode(llm, prompt, 12)
        cache, last = None, []
        for tokens in [prompt, *([token] for token in answer[:-1])]:
            step = reference.requires_grad_(False)(torch.tensor([tokens]), cache=cache)
            cache, last = step.past_key_values, [*last, step.logits[0, -1]]
        expected = torch.stack(last).log_softmax(-1).gather(-1, ids)
        assert relative_error(logprobs, expected) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("case", ["mistral", "ministral3"])
def test_mistral3_runs_its_text_model(tmp_path, case):
    vision = {**VISION, "model_type": "pixtral", "head_dim": 8}
    config = {"model_type": "mistral3", "text_config": config_of(case), "vision_config": vision}
    write_checkpoint(tmp_path, config, kind=AutoModelForImageTextToText)
    expected = logits_of(AutoModelForImageTextToText.from_pretrained(tmp_path), TOKENS)
    assert relative_error(cpu_logits(tmp_path), expected) < TOLERANCE[torch.float32]


def test_the_real_gpt2_matches_transformers():
    folder = hub.resolve("distilbert/distilgpt2")
    expected = logits_of(load_reference(folder), TOKENS)
    assert relative_error(cpu_logits(folder), expected) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("case", ["gemma2", "olmo3", "glm4-moe", "gpt-oss", "gpt2", "deepseek-v3"])
def test_the_emulated_gpu_agrees(checkpoint, case):
    folder = checkpoint(case, torch.bfloat16)
    found = on_emulator(folder, {}, f"llm.logits({TOKENS[:35]})")
    expected = logits_of(load_reference(folder), TOKENS[:35])
    assert typical_error(found, expected) < 0.02


@pytest.mark.parametrize("case", ["ministral3", "gpt-oss", "gpt2", "deepseek-v3"])
def test_neighbours_chunks_and_drafts_change_no_token(checkpoint, case):
    folder, prompts = checkpoint(case, torch.bfloat16), [TOKENS[:40], TOKENS[:3] * 9, TOKENS[:40]]
    options = {"max_tokens": 30, "temperature": 0, "ignore_eos": True}
    alone = tare.LLM(folder, device="cpu", threads=1, step_tokens=7, draft="none", weights="dense")
    together = tare.LLM(folder, device="cpu", draft="self")
    assert together.generate(prompts, **options) == [
        alone.generate(each, **options) for each in prompts
    ]


def test_latents_are_cached_once_and_can_be_saved(checkpoint, tmp_path):
    folder = checkpoint("deepseek-v3", torch.bfloat16)
    llm = tare.LLM(folder, device="cpu")
    assert llm.kv_bytes_per_token == 2 * 128 * 2  # In each layer, 72 numbers are padded to 128.
    llm.save_prefix(TOKENS, tmp_path / "prefix.kv")
    other = tare.LLM(folder, device="cpu")
    other.load_prefix(tmp_path / "prefix.kv")
    answers = [each.generate(TOKENS, max_tokens=8, temperature=0) for each in (llm, other)]
    assert answers[1].cached_tokens == 64
    assert answers[0] == answers[1]
    with pytest.raises(tare.TareError, match="caches latents"):
        tare.LLM(folder, kv="fp8")


def test_transposed_matrices_are_not_converted(checkpoint, tmp_path):
    with pytest.raises(tare.TareError, match="stores its matrices transposed"):
        tare.convert(checkpoint("gpt2"), tmp_path / "int8", format="int8")


@pytest.mark.parametrize("case", ["phi3", "gemma4", "glm4", "deepseek-v2"])
def test_fused_projections_and_layer_embeddings_convert(checkpoint, tmp_path, case):
    tare.convert(checkpoint(case, torch.bfloat16), tmp_path / "int8", format="int8")
    expected = logits_of(load_reference(checkpoint(case, torch.bfloat16)), TOKENS)
    assert relative_error(cpu_logits(tmp_path / "int8"), expected) < 0.15


def test_shards_give_the_same_logits(checkpoint, tmp_path):
    write_checkpoint(tmp_path, config_of("qwen2"), max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    np.testing.assert_array_equal(cpu_logits(tmp_path), cpu_logits(checkpoint("qwen2")))


def edited_copy(source, destination, edit):
    shutil.copytree(source, destination)
    save_file(edit(load_file(source / "model.safetensors")), destination / "model.safetensors")
    return destination


@pytest.mark.parametrize(
    ("case", "prefix"),
    [
        ("gemma3-multimodal", "language_model.model."),
        ("gemma3-multimodal", "model.language_model."),
        ("llama-tied", ""),
    ],
)
def test_weights_are_found_under_each_prefix(checkpoint, tmp_path, case, prefix):
    def rename(tensors):
        old = next(name for name in tensors if name.endswith("embed_tokens.weight"))
        old = old.removesuffix("embed_tokens.weight")
        return {name.replace(old, prefix): tensor for name, tensor in tensors.items()}

    folder = edited_copy(checkpoint(case), tmp_path / "copy", rename)
    np.testing.assert_array_equal(cpu_logits(folder), cpu_logits(checkpoint(case)))


@pytest.mark.parametrize("factor", [1, -1], ids=["equal", "different"])
def test_tied_head_stored_twice_is_shared_only_if_equal(checkpoint, tmp_path, factor):
    def add_head(tensors):
        return tensors | {"lm_head.weight": factor * tensors["model.embed_tokens.weight"]}

    original = checkpoint("llama-tied")
    folder = edited_copy(original, tmp_path / "copy", add_head)
    np.testing.assert_array_equal(cpu_logits(folder), factor * cpu_logits(original))
    once, twice = (tare.LLM(each, device="cpu").weight_bytes for each in (original, folder))
    assert (twice == once) == (factor == 1)


def test_weights_of_mixed_types_match_transformers(checkpoint, tmp_path):
    def narrow_some(tensors):
        types = {"k_proj": torch.bfloat16, "up_proj": torch.float16, "norm": torch.bfloat16}
        return {
            name: tensor.to(types.get(name.split(".")[-2], torch.float32))
            for name, tensor in tensors.items()
        }

    folder = edited_copy(checkpoint("llama-biases"), tmp_path / "copy", narrow_some)
    expected = logits_of(load_reference(folder), TOKENS)
    assert relative_error(cpu_logits(folder), expected) < TOLERANCE[torch.float32]

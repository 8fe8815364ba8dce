"""GGUF files of small random checkpoints, written with the gguf package as llama.cpp would."""

import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from random_checkpoints import SIZES, load_reference, write_checkpoint

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "granitemoeshared": "granitemoe",
    "granitemoehybrid": "granitehybrid",
    "qwen2_moe": "qwen2moe",
    "ministral3": "mistral3",
    "olmo3": "olmo2",
    "glm4_moe": "glm4moe",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "gpt_oss": "gpt-oss",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
}
# GGUF's keys, and the attributes of transformers' configurations that they copy.
KEYS = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.key_length_mla": "qk_head_dim",
    "attention.value_length": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_count": "num_experts num_local_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv",
    "ssm.state_size": "linear_key_head_dim mamba_d_state",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads",
}
# Names that the gguf package's own table lacks, or has for another family.
RENAMED = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"e_score_correction_bias$": "e_score_correction.bias",
    r"down_proj_bias$": "down_proj.bias",
    r"(layer_scalar|sinks|experts\.\w+_proj)$": r"\1.weight",
    r"block_sparse_moe\.router(\.layer)?\.weight$": "mlp.gate.weight",
    r"block_sparse_moe\.experts": "mlp.experts",
}
SCALES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}

LLAMA = {**SIZES, "model_type": "llama", "hidden_size": 64, "intermediate_size": 96}


def write_gguf(path, metadata, tensors, **options):
    """A tensor is an array, or its bytes and their type."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type([] if isinstance(value, bytes) else value)
        writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_model(folder, config):
    """The model in transformers, and the metadata and F32 tensors of its GGUF file."""
    write_checkpoint(folder, config)
    model = load_reference(folder)
    settings = model.config.to_dict()
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = {
        key: settings[name]
        for key, names in KEYS.items()
        for name in names.split()
        if settings.get(name) is not None
    }
    tensors = dict(_tensors(model, settings, architecture))
    if architecture != "gpt2":
        _add_rope(model, settings, keys, tensors)
    _add_layers(model, settings, architecture, keys)
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return model, {"general.architecture": architecture, **metadata}, tensors


def quantised(tensors, kind):
    """Routers and norms stay as they are, as do tensors whose rows are not whole blocks."""
    block = gguf.GGML_QUANT_SIZES[kind][0]

    def fits(name, array):
        is_kept = "gate_inp" in name or "_norm" in name or name.endswith(".bias")
        return array.ndim > 1 and array.shape[-1] % max(block, 32) == 0 and not is_kept

    return {
        name: (gguf.quantize(array, kind), kind) if fits(name, array) else array
        for name, array in tensors.items()
    }


def random_blocks(shape, kind, random):
    """For types that the gguf package can only decode: random blocks, with modest weights."""
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (20_000, size), np.uint8)
    with np.errstate(all="ignore"):
        weights = gguf.dequantize(blocks, kind)
    largest = np.abs(weights).max(axis=1)
    blocks = blocks[(largest > 0.02) & (largest < 0.3)]
    chosen = random.choice(blocks, shape[0] * shape[1] // columns)
    return chosen.reshape(shape[0], -1), Type(kind)


def vocabulary_of(tokenizer, pre, size=0):
    """The metadata for a byte-level tokenizer, which is given as its tokenizer.json."""
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    types = [(3 if added[token]["special"] else 4) if token in added else 1 for token in tokens]
    padding = range(len(tokens), size)
    merges = tokenizer["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens + [f"[PAD{index}]" for index in padding],
        "tokenizer.ggml.token_type": types + [5] * len(padding),
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in merges],
    }


def _swapped(array, axis, outer, inner, first=0):
    """From `first` on, runs that were ordered as [outer, inner] are ordered as [inner, outer]."""
    order = np.arange(array.shape[axis])
    order[first:] = order[first:].reshape(outer, inner, -1).swapaxes(0, 1).ravel()
    return array.take(order, axis)


def _tensors(model, settings, architecture):
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and settings["tie_word_embeddings"]:
            continue
        array = _converted(name, tensor.numpy(), settings, architecture)
        for pattern, new in RENAMED.items():
            name = re.sub(pattern, new, name)
        if scale := next((new for old, new in SCALES.items() if name.endswith(old)), None):
            yield f"blk.{name.split('.')[2]}.{scale}", array
        elif "gate_up_proj" in name and architecture == "gpt-oss":
            ending = "bias" if name.endswith("bias") else "weight"
            for first, part in enumerate(("gate", "up")):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.{ending}", array[:, first::2]
        elif "kv_b_proj" in name and ".0." not in name:  # Older files have it whole.
            heads = array.reshape(settings["num_attention_heads"], -1, array.shape[1])
            keys, values = np.split(heads, [settings["qk_nope_head_dim"]], 1)
            yield f"blk.{name.split('.')[2]}.attn_k_b.weight", keys.swapaxes(1, 2)
            yield f"blk.{name.split('.')[2]}.attn_v_b.weight", values
        elif "experts.gate_up_proj" in name and architecture != "gemma4":
            for part, half in zip(("gate", "up"), np.split(array, 2, 1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", half
        elif "shared_mlp" in name:
            parts = ["gate", "up"] if "input_linear" in name else ["down"]
            ending = "_shexp" if settings["num_local_experts"] else ""
            for part, rows in zip(parts, np.split(array, len(parts)), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}{ending}.weight", rows
        elif "in_proj_qkvz" in name and ".0." not in name:  # Older files have it whole.
            yield from _channels_and_gates(f"blk.{name.split('.')[2]}", array, settings)
        else:
            yield names.get_name(name, (".weight", ".bias")), array


def _channels_and_gates(block, array, settings):
    heads = array.reshape(settings["linear_num_key_heads"], -1, array.shape[1])
    size = settings["linear_key_head_dim"]
    parts = np.split(heads, [size, 2 * size, size + heads.shape[1] // 2], 1)
    *channels, gates = (part.reshape(-1, array.shape[1]) for part in parts)
    yield f"{block}.attn_qkv.weight", np.concatenate(channels)
    yield f"{block}.attn_gate.weight", gates


def _converted(name, array, settings, architecture):
    if re.search(r"\.c_\w+\.weight", name) or (architecture == "gpt-oss" and array.ndim == 3):
        return array.swapaxes(-1, -2)
    if re.match("llama|mistral3|smollm3|granite", architecture) and re.search(r"\.[qk]_proj", name):
        heads = settings["num_attention_heads" if ".q_" in name else "num_key_value_heads"]
        halves = array.reshape(heads, 2, -1, *array.shape[1:])
        return halves.swapaxes(1, 2).reshape(array.shape)
    if re.match("gemma[23]|qwen35|qwen3next", architecture) and re.search(
        r"(?<!attn\.)norm\.w", name
    ):
        return array + 1
    if "shared_expert_gate" in name:
        return array.squeeze()
    array = -np.exp(array) if "A_log" in name else array
    if re.search(r"mamba\.(A_log|D)$", name):
        return array[:, None]
    if "mamba.norm" in name:
        return array.reshape(settings["mamba_n_groups"], -1)
    array = array.squeeze() if "conv1d" in name else array
    if "linear_attn" not in name or ".norm." in name or architecture == "qwen3next":
        return array
    keys = settings["linear_num_key_heads"]
    first = 2 * keys * settings["linear_key_head_dim"] if re.search("qkv|conv", name) else 0
    axis = 1 if "out_proj" in name else 0
    return _swapped(array, axis, keys, settings["linear_num_value_heads"] // keys, first)


def _add_rope(model, settings, keys, tensors):
    ropes = settings["rope_parameters"]
    rope = ropes.get("full_attention", ropes)
    keys["rope.freq_base"] = float(rope["rope_theta"])
    if "sliding_attention" in ropes:
        keys["rope.freq_base_swa"] = float(ropes["sliding_attention"]["rope_theta"])
    if (rotary := model.model.rotary_emb) is None:
        keys["rope.scaling.finetuned"] = False
        return
    frequencies = getattr(rotary, "full_attention_inv_freq", None)
    frequencies = rotary.inv_freq if frequencies is None else frequencies
    pairs = len(frequencies)
    keys["rope.dimension_count"] = 2 * pairs
    if rope["rope_type"] in ("llama3", "proportional"):
        plain = rope["rope_theta"] ** -(torch.arange(pairs) / pairs)
        tensors["rope_freqs.weight"] = (plain / frequencies).clamp(max=1e30).numpy()
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if "llama_4_scaling_beta" in rope:
        keys["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    if weight := rope.get("mscale_all_dim"):
        keys["rope.scaling.yarn_log_multiplier"] = weight * (0.1 if "n_group" in settings else 1)
    if rope["rope_type"] in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "longrope":
        keys["rope.scaling.attn_factor"] = rotary.attention_scaling
        for length in ("long", "short"):
            tensors[f"rope_factors_{length}.weight"] = np.float32(rope[f"{length}_factor"])


def _add_layers(model, settings, architecture, keys):
    types = settings.get("layer_types")
    if settings["model_type"] == "deepseek_v3":
        keys["expert_gating_func"] = 2
    if settings["model_type"] in (
        "phi3",
        "gemma2",
        "gemma3_text",
        "gemma4_text",
        "olmo3",
        "gpt_oss",
    ):
        keys["attention.sliding_window"] = settings["sliding_window"] or 0
    if architecture == "smollm3":
        keys["attention.rope_pattern"] = [bool(flag) for flag in settings["no_rope_layers"]]
    if architecture == "granitehybrid":
        keys["ssm.inner_size"] = settings["mamba_expand"] * settings["hidden_size"]
        heads = settings["num_key_value_heads"]
        keys["attention.head_count_kv"] = [heads * (kind == "full_attention") for kind in types]
    if architecture.startswith(("qwen35", "qwen3next")):
        heads = settings["linear_num_value_heads"]
        keys["ssm.inner_size"] = heads * settings["linear_value_head_dim"]
        keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in types]
    if architecture == "gemma4":
        layers = model.model.layers
        sizes = {layer.self_attn.head_dim for layer in layers}
        keys |= {
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in types],
            "attention.key_length": max(sizes),
            "attention.key_length_swa": min(sizes),
            "attention.head_count_kv": [
                settings["num_attention_heads"] // layer.self_attn.num_key_value_groups
                for layer in layers
            ],
            "feed_forward_length": [layer.mlp.up_proj.out_features for layer in layers],
        }

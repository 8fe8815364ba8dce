"""Small checkpoints with random weights, written and run by transformers."""

import json
import statistics

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

# No size is a multiple of a tile's.
SIZES = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}


def write_config(folder, config):
    """As it is spelled, which transformers would not keep."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def write_checkpoint(
    folder, config, dtype=torch.float32, kind=AutoModelForCausalLM, **save_options
):
    """Leaves config.json as transformers spells it."""
    write_config(folder, config)
    model = kind.from_config(AutoConfig.from_pretrained(folder))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            # transformers' own weights are too small for attention to matter, its biases are zero,
            # and its norms are all alike: a model with those would hide most mistakes.
            if weight.ndim == 1:
                weight += 0.3 * noise
            elif any(part in name for part in ("embed_tokens", "_embeddings", "wte", "wpe")):
                weight.copy_(0.3 * noise)
            else:
                weight.copy_(noise / weight.shape[-1] ** 0.5)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.6, 1.2, generator=generator)
            if name.endswith("e_score_correction_bias"):
                buffer.uniform_(-0.2, 0.2, generator=generator)
    model.to(dtype).save_pretrained(folder, **save_options)


def lengthen_memory(folder):
    """Recurrent heads that forget as fast as transformers' own would hide a lost state."""
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: each - 4 for name, each in tensors.items() if name.endswith("A_log")}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load_reference(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].float()


def relative_error(found, expected):
    return float(torch.linalg.norm(torch.as_tensor(found) - expected) / torch.linalg.norm(expected))


def typical_error(found, expected):
    """That of the median token, since rounding may send a few to other experts."""
    return statistics.median(relative_error(*pair) for pair in zip(found, expected, strict=True))

"""Small multimodal checkpoints with random weights, and what transformers makes of pictures."""

import base64
import io
import json

import numpy as np
import PIL.Image
import tokenizers
import torch
import transformers
from random_checkpoints import SIZES, write_checkpoint
from safetensors.torch import load_file, save_file
from support import user
from tokenizers import decoders, models, pre_tokenizers

# Their ids follow those of the 256 bytes.
SPECIALS = ["<turn>", "<end>", "<image>", "<boi>", "<eoi>", "<fake_token_around_image>"]
IMAGE, BOI, EOI = range(258, 261)
TEXT = SIZES | {"max_position_embeddings": 1024, "eos_token_id": 257}
LAYERS = {"hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 2}
SIGLIP = LAYERS | {"num_attention_heads": 2, "patch_size": 4}
QWEN_TOWER = {"hidden_size": 40, "intermediate_size": 52, "depth": 3, "num_heads": 2}
QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 25, "out_hidden_size": 72}
QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 800, "longest_edge": 4000}}
GEMMA4_IDS = {"image_token_id": IMAGE, "boi_token_id": BOI, "eoi_token_id": EOI}
# The window is shorter than an image, and than a page.
GEMMA4_TEXT = TEXT | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 20}
GEMMA4_TEXT |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4_TOWER = LAYERS | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
GEMMA4_TOWER |= {"patch_size": 2, "position_embedding_size": 220}
GEMMA4_PIXELS = {"patch_size": 2, "max_soft_tokens": 70}


def mrope(sections, **others):
    return {"rope_type": "default", "rope_theta": 50.0, "mrope_section": sections, **others}


#: Each has a configuration, an image processor and its settings, and a template's image.
CASES = {
    "smolvlm": (
        {
            "model_type": "idefics3",
            "image_token_id": IMAGE,
            "scale_factor": 3,
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": SIGLIP | {"image_size": 38},  # Two pixels belong to no patch.
        },
        "Idefics3",
        {"size": {"longest_edge": 76}, "max_image_size": {"longest_edge": 38}},
        "<image>",
    ),
    "smolvlm-whole": (
        {
            "model_type": "smolvlm",
            "image_token_id": IMAGE,
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": SIGLIP | {"image_size": 32},
        },
        "SmolVLM",
        {
            "size": {"longest_edge": 50},
            "max_image_size": {"longest_edge": 32},
            "do_image_splitting": False,
            "resample": 3,
            "image_mean": [0.2, 0.5, 0.7],
            "image_std": [0.3, 0.4, 0.6],
        },
        "<image>",
    ),
    "gemma3": (
        {
            "model_type": "gemma3",
            "image_token_index": IMAGE,
            "boi_token_index": BOI,
            "eoi_token_index": EOI,
            "mm_tokens_per_image": 49,
            "text_config": TEXT
            | {"head_dim": 16, "sliding_window": 20, "sliding_window_pattern": 2},
            "vision_config": SIGLIP | {"image_size": 56, "vision_use_head": False},
        },
        "Gemma3",
        {"size": {"height": 56, "width": 56}},
        "<boi>",
    ),
    "qwen3-vl": (
        {
            "model_type": "qwen3_vl",
            "image_token_id": IMAGE,
            "text_config": TEXT
            | {"num_hidden_layers": 3, "head_dim": 32, "rope_parameters": mrope([7, 5, 4])},
            "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0, 2]},
        },
        "Qwen2VL",
        QWEN_PIXELS,
        "<boi><image><eoi>",
    ),
    "qwen3.5": (
        {
            "model_type": "qwen3_5",
            "image_token_id": IMAGE,
            "text_config": TEXT
            | {"head_dim": 32, "rope_parameters": mrope([3, 3, 2], partial_rotary_factor=0.5)}
            | {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
            | {"linear_key_head_dim": 20, "linear_value_head_dim": 36},
            "vision_config": QWEN_TOWER,
        },
        "Qwen2VL",
        QWEN_PIXELS | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
        "<boi><image><eoi>",
    ),
    # As the small models are.
    "gemma4-clipped": (
        {
            "model_type": "gemma4",
            **GEMMA4_IDS,
            "text_config": GEMMA4_TEXT
            | {"vocab_size_per_layer_input": 301, "hidden_size_per_layer_input": 12},
            "vision_config": GEMMA4_TOWER | {"use_clipped_linears": True},
        },
        "Gemma4",
        GEMMA4_PIXELS,
        "<image>",
    ),
    "gemma4-spans": (
        {
            "model_type": "gemma4",
            **GEMMA4_IDS,
            "text_config": GEMMA4_TEXT
            | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 2}
            | {"use_bidirectional_attention": "vision"},
            "vision_config": GEMMA4_TOWER | {"standardize": True},
        },
        "Gemma4",
        GEMMA4_PIXELS,
        "<image>",
    ),
    "gemma4-unified": (
        {
            "model_type": "gemma4_unified",
            **GEMMA4_IDS,
            "text_config": GEMMA4_TEXT,
            "vision_config": {"patch_size": 2, "mm_posemb_size": 75}
            | {"mm_embed_dim": 44, "output_proj_dims": 44},
        },
        # Its own needs torchvision. With a token's pixels as one patch, this gives the same.
        "Gemma4",
        {"patch_size": 6, "pooling_kernel_size": 1, "max_soft_tokens": 70},
        "<image>",
    ),
}


def write_model(folder, case, dtype=torch.float32):
    config, _, settings, placeholder = CASES[case]
    write_checkpoint(folder, config, dtype, transformers.AutoModelForImageTextToText)
    _draw_buffers(folder / "model.safetensors")
    # Gemma 4's checkpoints have the newer of the two places.
    if case.startswith("gemma4"):
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({each: at for at, each in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<turn>{{ m.role }}:"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{% if part.type == 'image' %}}{placeholder}{{% else %}}{{{{ part.text }}}}{{% endif %}}"
        "{% endfor %}{% endif %}<end>{% endfor %}<turn>assistant:"
    )


def _draw_buffers(file):
    """Gemma 4's are no parameters, and start as infinities or as nothing."""
    tensors, generator = load_file(file), torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if name.endswith(("_min", "_max", "std_bias", "std_scale")):
            tensor.copy_(1 + torch.rand(tensor.shape, generator=generator))
            tensor *= -1 if name.endswith("_min") else 1
    save_file(tensors, file, {"format": "pt"})


def picture(width, height, seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return PIL.Image.fromarray(noise)


def data_url(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def asking(*parts):
    """A conversation of one message, made of texts and pictures."""
    return [
        user(
            [
                {"type": "text", "text": part}
                if isinstance(part, str)
                else image_url(data_url(part))
                for part in parts
            ]
        )
    ]


def preprocess(case, pictures):
    _, name, settings, _ = CASES[case]
    return getattr(transformers, f"{name}ImageProcessorPil")(**settings)(
        [pictures] if "smolvlm" in case else pictures, return_tensors="pt"
    )


def reference_logits(folder, case, tokens, pictures, dtype=torch.float32):
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager"
    )
    ids, inputs = torch.tensor([tokens]), dict(preprocess(case, pictures))
    for unused in ("num_crops", "num_soft_tokens_per_image"):
        inputs.pop(unused, None)
    types = (ids == IMAGE).long()
    if "smolvlm" not in case:
        inputs["token_type_ids" if case == "gemma3" else "mm_token_type_ids"] = types
    if case == "gemma4-unified":
        # These are the masks that it generates with. Left to itself, `forward` makes others.
        inputs["attention_mask"] = model.create_masks_for_generate(
            config=model.config,
            inputs_embeds=model.get_input_embeddings()(ids),
            attention_mask=None,
            cache=None,
            position_ids=None,
            mm_token_type_ids=types,
        )
    with torch.no_grad():
        return model(ids, **inputs, use_cache=False).logits[0].float()

"""Mixtures of experts: logits against transformers, and every workflow on them."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from converted_decoder import decode
from random_checkpoints import (
    SIZES,
    load_reference,
    logits_of,
    relative_error,
    write_checkpoint,
    write_config,
)
from safetensors.torch import load_file, save_file
from support import TARE, output_of, update_json
from test_families import TOKENS, check_against_transformers

import tare
from tare import _native

CONFIGS = {
    "mixtral": {"num_local_experts": 5, "sliding_window": 9},
    "qwen3_moe": {
        "num_hidden_layers": 4,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
    "qwen3_moe normalised": {
        "num_experts": 40,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "granitemoe": {
        "num_local_experts": 6,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.3,
        "residual_multiplier": 0.6,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
    },
}
CPU = {"device": "cpu", "threads": 1}


def config_of(case):
    """transformers' own grouped product needs rows of a multiple of 16 bytes."""
    return SIZES | {"model_type": case.split()[0], "intermediate_size": 152} | CONFIGS[case]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Experts are stored as the family's makers published them, or as transformers holds them."""

    @functools.cache
    def make(case, dtype=torch.float32, published=True):
        folder = tmp_path_factory.mktemp("moe")
        write_checkpoint(folder, config_of(case), dtype, save_original_format=published)
        return folder

    return make


def logits(folder, **options):
    return tare.LLM(folder, **CPU | options).logits(TOKENS)


def edited(source, destination, edit):
    shutil.copytree(source, destination)
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    save_file(tensors, destination / "model.safetensors", {"format": "pt"})
    return destination


def typical_error(found, expected):
    """The median over tokens: rounding may tip a close choice of experts for a few."""
    return np.median([relative_error(*rows) for rows in zip(found, expected, strict=True)])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("case", CONFIGS)
def test_logits_match_transformers(checkpoint, case, device):
    if device == "cuda" and tare.LLM(checkpoint(case)).info.device is not _native.Device.cuda:
        pytest.skip("no GPU can be used")
    options = {"device": device, "max_sequences": 1}
    check_against_transformers(checkpoint(case), torch.float32, options, TOKENS)
    narrow = checkpoint(case, torch.bfloat16)
    expected = logits_of(load_reference(narrow), TOKENS)
    assert typical_error(logits(narrow, **options), expected) < (0.01 if device == "cpu" else 0.03)


@pytest.mark.parametrize("case", CONFIGS)
def test_storage_and_spelling_change_nothing(checkpoint, tmp_path, case):
    published, held = checkpoint(case), checkpoint(case, published=False)
    names = [load_file(each / "model.safetensors").keys() for each in (published, held)]
    assert names[0] != names[1]
    folder = shutil.copytree(held, tmp_path / "copy")
    write_config(folder, config_of(case))
    np.testing.assert_array_equal(logits(folder), logits(published))


def test_packing_drafts_and_neighbours_change_no_token(checkpoint, tmp_path):
    folder = checkpoint("qwen3_moe normalised", torch.bfloat16, published=False)
    output_of(*TARE, "pack", folder, tmp_path / "packed")
    np.testing.assert_array_equal(logits(tmp_path / "packed"), logits(folder, weights="dense"))
    greedy = {"max_tokens": 24, "temperature": 0}
    alone = tare.LLM(folder, **CPU, draft="none").generate(TOKENS[:9], **greedy)
    drafting = tare.LLM(folder, device="cpu", threads=2, draft="self")
    assert drafting.generate([TOKENS, TOKENS[:9]], **greedy)[1].tokens == alone.tokens


@pytest.mark.parametrize("case", ["mixtral", "granitemoe"])
@pytest.mark.parametrize(
    ("format", "error"), [("int8", 0.008), ("int4", 0.15), ("sparse", 0.45), ("binary", 0.65)]
)
def test_conversion_keeps_routers_and_serves_idle_experts(
    checkpoint, tmp_path, case, format, error
):
    def idle_the_last_expert(tensors):
        """It ties with the first three, which go before it."""
        for name in filter(is_router, tensors):
            tensors[name][[1, 2, -1]] = tensors[name][0].clone()

    def is_router(name):
        return name.endswith(("moe.gate.weight", "router.layer.weight"))

    source = edited(checkpoint(case, torch.bfloat16), tmp_path / "in", idle_the_last_expert)
    tare.convert(source, tmp_path / "out", format, calibration_tokens=128, held_out_tokens=0, **CPU)
    before, after = load_file(source / "model.safetensors"), decode(tmp_path / "out")
    for name, weight in before.items():
        if weight.ndim == 3:
            after[name] = torch.stack([after.pop(f"{name}.{i}") for i in range(len(weight))])
        if is_router(name):
            assert torch.equal(after[name], weight.float())
        elif "_moe" in name:
            shape = (-1, *weight.shape[-2:])
            for found, exact in zip(after[name].view(shape), weight.view(shape), strict=True):
                assert 0 < relative_error(found, exact.float()) < error, name
    decoded = edited(source, tmp_path / "decoded", lambda tensors: tensors.update(after))
    assert typical_error(logits(tmp_path / "out"), torch.from_numpy(logits(decoded))) < 0.03


def test_calibration_sees_each_experts_own_inputs(checkpoint, tmp_path):
    """Expert e's inner channel e is loud, so pruning must spare that column of its last matrix."""
    name = "model.layers.0.block_sparse_moe.experts.{}.{}.weight".format

    def amplify(tensors):
        for expert in range(5):
            tensors[name(expert, "w3")][expert] *= 1000
            tensors[name(expert, "w2")][:, expert] /= 10

    source = edited(checkpoint("mixtral"), tmp_path / "in", amplify)
    tare.convert(source, tmp_path / "out", "sparse", calibration_tokens=256, **CPU)
    after = decode(tmp_path / "out")
    kept = torch.stack([(after[name(i, "w2")][:, :5] != 0).float().mean(0) for i in range(5)])
    assert kept.diagonal().min() > 0.85
    assert kept[~torch.eye(5, dtype=torch.bool)].max() < 0.8


def test_reports_count_only_the_chosen_experts(checkpoint):
    report = json.loads(output_of(*TARE, "explain", "qwen3-30b-a3b", "--device", "cpu", "--json"))
    launches = report["fused"]["launches"]
    first = [launch["work"] for launch in launches].index("route")
    layer = launches[first - 1 : first + 4]
    work = ["norm, matmul", "route", "norm, experts, silu, gate", "experts", "mix, add"]
    assert [launch["work"] for launch in layer] == work
    assert layer[3]["weight_bytes"] == 8 * 2048 * 768 * 12 // 8

    folder = checkpoint("qwen3_moe normalised", published=False)
    small = ["--device", "cpu", "--prompt-tokens", 2, "--tokens", 2, "--repeats", 1, "--json"]
    timed = json.loads(output_of(*TARE, "bench", "decode", folder, *small))
    limit = timed["read_bytes_per_second"] / timed["decode_tokens_per_second"]
    idle = 2 * (40 - 8) * 4 * (64 * 72 + 96 * 32)  # Layers, experts, bytes and padded weights.
    unread = timed["weight_bytes"] - timed["fraction_of_limit"] * limit
    assert unread == pytest.approx(idle + 4 * 320 * 72, rel=0.01)
    tensors = json.loads(output_of(*TARE, "inspect", folder, "--json"))["tensors"]
    assert {each["format"] for each in tensors if "experts" in each["name"]} == {"dense"}


def test_bad_checkpoints_are_refused_by_name(checkpoint, tmp_path):
    name = "model.layers.1.block_sparse_moe.experts.3.w2.weight"
    edits = {
        f"lacks the weight {name}": lambda tensors: tensors.pop(name),
        f"{name} differs from": lambda tensors: tensors.update({name: tensors[name].half()}),
    }
    for index, (message, edit) in enumerate(edits.items()):
        with pytest.raises(tare.TareError, match=message):
            logits(edited(checkpoint("mixtral"), tmp_path / str(index), edit))
    folder = shutil.copytree(checkpoint("granitemoe"), tmp_path / "fused")
    for key, value, message in [
        ("intermediate_size", 75, "input_linear.weight has the shape"),
        ("num_experts_per_tok", 7, '"num_experts_per_tok" is 7'),
        ("num_local_experts", 1025, '"num_local_experts" is 1025'),
    ]:
        update_json(folder / "config.json", **{key: value})
        with pytest.raises(tare.TareError, match=message):
            logits(folder)

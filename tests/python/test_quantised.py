"""Checkpoints that were quantised elsewhere, and --dtype."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from quantised_checkpoints import KINDS, Kind, config_of, write_quantised
from random_checkpoints import SIZES, load_reference, logits_of, relative_error, write_checkpoint
from safetensors.torch import load_file, save_file
from support import TARE, output_of, run, update_json
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import tare

# Words of codes need sides that 8 divides, but no group or block divides them.
CONFIG = SIZES | {"model_type": "qwen2", "hidden_size": 160, "intermediate_size": 296}
TOKENS = list(range(3, 300, 7))
UP = "model.layers.0.mlp.up_proj."


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    write_checkpoint(folder, CONFIG)
    return folder


def load(folder, **options):
    return tare.LLM(folder, **{"device": "cpu", "threads": 2, "max_sequences": 2} | options)


def error_of(folder, source, weights, **options):
    reference = load_reference(source)
    reference.load_state_dict(weights, strict=False)
    return relative_error(load(folder, **options).logits(TOKENS), logits_of(reference, TOKENS))


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.filterwarnings("ignore:.*scales for activations")
@pytest.mark.parametrize("kind", KINDS)
def test_logits_are_those_of_the_dequantised_weights(source, tmp_path, kind):
    weights = write_quantised(source, tmp_path / "model", KINDS[kind])
    # Rounding these weights to F16 would cost 5e-4.
    assert error_of(tmp_path / "model", source, weights) < (2e-5 if KINDS[kind].is_float else 1e-4)


@pytest.mark.parametrize("kind", ["gptq-act-order", "fp8-block"])
def test_answers_do_not_depend_on_batch_threads_or_drafts(source, tmp_path, kind):
    write_quantised(source, tmp_path / "model", KINDS[kind])
    options = {"max_tokens": 12, "temperature": 0}
    alone = load(tmp_path / "model", threads=1, draft="none", step_tokens=5)
    together = load(tmp_path / "model", draft="self")
    np.testing.assert_array_equal(alone.logits(TOKENS), together.logits(TOKENS))
    answers = together.generate([TOKENS, TOKENS[5:]], **options)
    assert alone.generate(TOKENS, **options).tokens == answers[0].tokens


def test_any_module_may_be_quantised_or_left_alone(source, tmp_path):
    ends = ("k_proj.weight", "up_proj.weight", "lm_head.weight", "embed_tokens.weight")
    folder = tmp_path / "model"
    weights = write_quantised(source, folder, KINDS["packed-4"], lambda name: name.endswith(ends))
    assert error_of(folder, source, weights) < 1e-2  # Its KV cache is BF16.


@pytest.mark.parametrize("kind", ["gptq", "gptq_v2"])
def test_the_lowest_and_highest_zero_points_survive(source, tmp_path, kind):
    def one_sided(tensors):
        tensors[UP + "weight"][0].abs_()
        tensors[UP + "weight"][9].abs_().neg_()

    edit_tensors(shutil.copytree(source, tmp_path / "source"), one_sided)
    weights = write_quantised(tmp_path / "source", tmp_path / "model", Kind("gptq", format=kind))
    assert error_of(tmp_path / "model", source, weights) < 1e-4


def test_fp8_that_transformers_quantised_matches_its_dequantisation(tmp_path):
    write_checkpoint(tmp_path / "source", CONFIG | {"hidden_size": 128, "intermediate_size": 192})
    folder = shutil.copytree(tmp_path / "source", tmp_path / "model")
    quantiser = SimpleNamespace(
        quantization_config=FineGrainedFP8Config(weight_block_size=(32, 64))
    )
    weights = {}

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors |= Fp8Quantize(quantiser).convert({name: tensors[name]})
            parts = {"weight": [tensors[name]], "weight_scale_inv": [tensors[name + "_scale_inv"]]}
            weights.update(Fp8Dequantize(quantiser).convert(parts, full_layer_name=name))

    edit_tensors(folder, quantise)
    update_json(folder / "config.json", quantization_config=quantiser.quantization_config.to_dict())
    assert error_of(folder, tmp_path / "source", weights) < 2e-5


def test_experts_may_be_quantised(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 72}
    source, folder, plain = (tmp_path / name for name in ("source", "model", "plain"))
    write_checkpoint(source, CONFIG | experts | {"model_type": "qwen3_moe"})
    weights = write_quantised(source, folder, KINDS["awq"])
    assert any("experts.3" in name for name in weights)
    edit_tensors(shutil.copytree(source, plain), lambda tensors: tensors.update(weights))
    expected = logits_of(load_reference(plain), TOKENS)
    assert relative_error(load(folder).logits(TOKENS), expected) < 1e-4


def test_commands_take_a_quantised_folder(source, tmp_path):
    folder = tmp_path / "model"
    write_quantised(source, folder, KINDS["awq"])
    report = json.loads(output_of(*TARE, "inspect", folder, "--json", "--device", "cpu"))
    up = next(tensor for tensor in report["tensors"] if tensor["name"] == UP + "weight")
    assert (up["format"], up["shape"]) == ("scaled-int4", [296, 160])
    stored = load_file(folder / "model.safetensors")
    assert report["stored_bytes"] == sum(tensor.nbytes for tensor in stored.values())

    output_of(*TARE, "pack", folder, tmp_path / "packed")
    np.testing.assert_array_equal(*(load(f).logits(TOKENS) for f in (folder, tmp_path / "packed")))

    refused = run(*TARE, "convert", folder, tmp_path / "twice", "--format", "int4")
    assert refused.returncode == 1
    assert "already quantised" in refused.stderr


def with_weights(**changes):
    config = config_of(KINDS["packed-4"])
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


GPTQ = config_of(KINDS["gptq"])
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, "hqq.*awq, bitsandbytes, compressed-tensors, .*gptq"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit.*4-bit"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ.*fp8, .*nvfp4"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size.* 32.*groups of 16"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}},
            "MXFP8",
        ),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "mlx.*auto_gptq"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "mx_fp.*int"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 2}}}, "lm_head.bits.* 2"),
        (AUTO_ROUND | {"rotation_config": {"hadamard_type": "hadamard"}}, "rotated"),
        ({"load_in_8bit": True}, "quant_method.*missing"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV.*gemm"),
        ({"quant_method": "awq", "zero_point": False}, "zero_point"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2.*e4m3"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        (GPTQ | {"bits": 3}, "bits.* 3.*4 and 8"),
        (GPTQ | {"group_size": 16}, "group_size.*multiple of 32"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin.*gptq, gptq_v2"),
        (GPTQ | {"dynamic": {"+:.*up.*": {"bits": 2}}}, "dynamic.*bits.* 2"),
        (GPTQ | {"rotation": "hadamard"}, "hadamard"),
        (with_weights() | {"format": "mxfp4-pack-quantized"}, "mxfp4.*pack-quantized"),
        (with_weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (with_weights() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (with_weights(type="float"), "group_size.*groups of 16"),
        (with_weights(strategy="tensor_group"), "tensor_group.*channel"),
    ],
)
def test_other_schemes_are_refused_before_any_weight_is_read(tmp_path, config, message):
    update_json(tmp_path / "config.json", **CONFIG, quantization_config=config)
    with pytest.raises(tare.TareError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "part", "change", "message"),
    [
        ("awq", "qzeros", None, "qzeros is missing"),
        ("awq", "qweight", lambda codes: codes[:, 1:], r"qweight has the shape \[160, 36\]"),
        ("awq", "scales", lambda scales: scales / 0, "not finite"),
        ("awq", "lora_A", lambda _: torch.ones(3), "no use for.*lora_A"),
        ("gptq", "g_idx", lambda groups: groups + 1, "g_idx does not put 128 columns"),
        ("packed-4", "weight_scale", lambda scales: scales[:, 1:], "fits no group"),
        ("packed-8", "weight_zero_point", None, "weight_zero_point is missing"),
        ("fp8-block", "weight", lambda codes: (codes.float() * torch.nan).to(codes.dtype), "NaN"),
        ("fp8-block", "weight", lambda codes: codes.to(torch.float8_e5m2), "F8_E5M2"),
        ("fp8-block", "weight_scale_inv", None, "F8_E4M3, but"),
    ],
)
def test_a_damaged_module_is_named(source, tmp_path, kind, part, change, message):
    def damage(tensors):
        tensor = tensors.pop(UP + part, None)
        tensors |= {UP + part: change(tensor).contiguous()} if change else {}

    write_quantised(source, tmp_path / "model", KINDS[kind])
    edit_tensors(tmp_path / "model", damage)
    with pytest.raises(tare.TareError, match=f"{UP}weight.*{message}"):
        load(tmp_path / "model")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_dtype_bf16_runs_what_rounding_the_checkpoint_would_give(source, tmp_path, dtype):
    for name, start, end in (("wide", source, dtype), ("short", tmp_path / "wide", torch.bfloat16)):
        shutil.copytree(start, tmp_path / name)
        edit_tensors(
            tmp_path / name, lambda all, to=end: all.update({n: all[n].to(to) for n in all})
        )
    rounded, expected = load(tmp_path / "wide", dtype="bf16"), load(tmp_path / "short")
    np.testing.assert_array_equal(rounded.logits(TOKENS), expected.logits(TOKENS))
    assert rounded.weight_bytes == expected.weight_bytes < load(tmp_path / "wide").weight_bytes

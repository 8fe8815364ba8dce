"""Checkpoints as bitsandbytes, ModelOpt and auto-round export them, and NVFP4."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from quantised_checkpoints import KINDS, Kind, write_quantised
from random_checkpoints import SIZES, load_reference, logits_of, typical_error, write_checkpoint
from safetensors.torch import load_file, save_file
from support import TARE, output_of, run, update_json
from test_quantised import CONFIG, TOKENS, UP, edit_tensors, error_of, load
from torch.nn.functional import pad
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tare

pytestmark = pytest.mark.filterwarnings("ignore:.*scales for activations")


def signed(*levels):
    return torch.tensor([*levels, *(-level for level in levels)])


def normal_quantiles(count):
    return torch.special.ndtri(torch.linspace(0.9677083, 0.5, count + 1)[:-1])


# NF4's levels, from their definition in the QLoRA paper.
NF4 = torch.cat([-normal_quantiles(7), torch.zeros(1), normal_quantiles(8).flip(0)])
LEVELS = {"nf4": NF4 / NF4.max(), "fp4": signed(0, 0.0625, 8, 12, 4, 6, 2, 3) / 12}
E2M1 = signed(0, 0.5, 1, 1.5, 2, 3, 4, 6)


def nearest(values, levels):
    return (values[..., None] - levels).abs().argmin(-1)


def in_blocks(values, width):
    return pad(values.flatten(), (0, -values.numel() % width)).view(-1, width)


@dataclass(frozen=True)
class BitsAndBytes:
    type: str
    nested: bool = False
    block: int = 64
    storage: torch.dtype = torch.uint8

    @property
    def config(self):
        config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}
        return config | {"bnb_4bit_quant_type": self.type, "bnb_4bit_use_double_quant": self.nested}

    def pack(self, weight, _name):
        blocks, levels = in_blocks(weight, self.block), LEVELS[self.type]
        scales = blocks.abs().amax(1)
        codes = nearest(blocks / scales[:, None], levels)
        state = {"quant_type": self.type, "blocksize": self.block, "shape": [*weight.shape]}
        parts = {"absmax": scales, "quant_map": levels.clone()}
        if self.nested:
            offset, table = scales.mean(), torch.linspace(-1, 1, 256) ** 3
            groups = in_blocks(scales - offset, 256)
            tops = groups.abs().amax(1, keepdim=True)
            small = nearest(groups / tops, table)
            parts |= {"nested_absmax": tops.flatten(), "nested_quant_map": table}
            parts["absmax"] = small.flatten()[: len(scales)].byte()
            state |= {"nested_blocksize": 256, "nested_offset": offset.item()}
            scales = (table[small] * tops + offset).flatten()[: len(scales)]
        text = torch.tensor([*json.dumps(state).encode()], dtype=torch.uint8)
        parts[f"quant_state.bitsandbytes__{self.type}"] = text
        pairs = codes.flatten()[: weight.numel()].view(-1, 2)
        tensors = {f"weight.{name}": part for name, part in parts.items()}
        tensors["weight"] = (pairs[:, 0] << 4 | pairs[:, 1]).byte().view(self.storage)[:, None]
        weights = (levels[codes] * scales[:, None]).flatten()[: weight.numel()]
        return tensors, weights.view_as(weight)


@dataclass(frozen=True)
class Nvfp4:
    config: dict

    def pack(self, weight, _name):
        runs, whole = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
        scales = (runs.abs().amax(2) / (6 * whole)).to(torch.float8_e4m3fn)
        each = scales.float()[..., None] * whole
        codes = nearest(runs / each, E2M1)
        packed = (codes[..., 0::2] | codes[..., 1::2] << 4).flatten(1).byte()
        parts = {"weight": packed, "weight_scale_2": whole, "input_scale": torch.tensor(0.1)}
        if self.config["quant_method"] == "compressed-tensors":
            parts = {"weight_packed": packed, "weight_global_scale": 1 / whole[None]}
            parts["input_global_scale"] = torch.ones(1)
        return parts | {"weight_scale": scales}, (E2M1[codes] * each).flatten(1)


@dataclass(frozen=True)
class Mixed:
    config: dict
    #: Each module is of the first kind whose key is in its name. None leaves it as it is.
    kinds: dict

    def pack(self, weight, name):
        kind = next(kind for key, kind in self.kinds.items() if key in name)
        return kind.pack(weight, name) if kind else ({"weight": weight}, weight)


class BlocksOfModelOpt:
    def pack(self, weight, name):
        parts, weights = KINDS["fp8-block"].pack(weight, name)
        scales = parts.pop("weight_scale_inv")[:, None, :, None]
        return parts | {"weight_scale": scales}, weights


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def auto_round(packing, usual, **others):
    def settings(kind):
        return {"bits": kind.bits, "group_size": kind.block[1]} if kind else {"bits": 16}

    config = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
    config["extra_config"] = {f".*{name}": settings(kind) for name, kind in others.items()}
    return Mixed(config | settings(usual), others | {"": usual})


NVFP4 = Nvfp4(modelopt("NVFP4", group_size=16))
FP4_GROUP = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
GPTQ, UNLOWERED = Kind("gptq", block=(1, 128)), Kind("gptq", block=(1, 128), format="gptq_v2")
EXPORTS = {
    "nf4": BitsAndBytes("nf4"),
    "nf4-nested": BitsAndBytes("nf4", nested=True, block=128, storage=torch.int8),
    "fp4-nested": BitsAndBytes("fp4", nested=True),
    "nvfp4": NVFP4,
    "nvfp4-packed": Nvfp4(
        {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
        | {"config_groups": {"group_0": {"weights": FP4_GROUP}}}
    ),
    "modelopt-fp8": Mixed(modelopt("FP8"), {"": KINDS["fp8-tensor"]}),
    "modelopt-mixed": Mixed(
        modelopt(
            "MIXED_PRECISION",
            quantized_layers={"mlp": {"quant_algo": "NVFP4"}, "": {"quant_algo": "FP8_PB_WO"}},
        ),
        {"mlp": NVFP4, "": BlocksOfModelOpt()},
    ),
    "auto-round-gptq": auto_round(
        "auto_round:auto_gptq", GPTQ, k_proj=replace(GPTQ, bits=8, block=(1, 32)), o_proj=None
    ),
    "auto-round-own": auto_round("auto_round", UNLOWERED),
    "auto-round-awq": auto_round("auto_round:auto_awq", KINDS["awq"], down_proj=Kind("awq")),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    write_checkpoint(folder, CONFIG | {"hidden_size": 192, "intermediate_size": 320})
    return folder


@pytest.mark.parametrize("kind", EXPORTS)
def test_logits_are_those_of_the_dequantised_weights(source, tmp_path, kind):
    weights = write_quantised(source, tmp_path / "model", EXPORTS[kind])
    # Rounding these weights to F16 would cost 5e-4.
    assert error_of(tmp_path / "model", source, weights) < (2e-4 if "nf4" in kind else 1e-4)


def test_nvfp4_needs_only_whole_groups_and_serves_experts(tmp_path):
    source, folder = tmp_path / "source", tmp_path / "model"
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 80}
    write_checkpoint(source, CONFIG | experts | {"model_type": "qwen3_moe"})
    weights = write_quantised(source, folder, NVFP4)
    edit_tensors(source, lambda tensors: tensors.update(weights))
    np.testing.assert_allclose(load(folder).logits(TOKENS), load(source).logits(TOKENS), atol=2e-3)


@pytest.mark.parametrize("kind", ["nf4-nested", "nvfp4"])
def test_answers_do_not_depend_on_batch_or_threads(source, tmp_path, kind):
    write_quantised(source, tmp_path / "model", EXPORTS[kind])
    alone, together = load(tmp_path / "model", threads=1, step_tokens=1), load(tmp_path / "model")
    np.testing.assert_array_equal(alone.logits(TOKENS), together.logits(TOKENS))


def test_modelopt_may_say_how_in_a_file_of_its_own(source, tmp_path):
    folder, file = tmp_path / "model", tmp_path / "model" / "hf_quant_config.json"
    weights = write_quantised(source, folder, NVFP4)
    update_json(folder / "config.json", quantization_config=None)
    update_json(file, quantization={"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"})
    assert error_of(folder, source, weights) < 1e-4
    report = json.loads(output_of(*TARE, "inspect", folder, "--json", "--device", "cpu"))
    assert "nvfp4" in {tensor["format"] for tensor in report["tensors"]}
    refused = run(*TARE, "convert", folder, tmp_path / "twice", "--format", "int4")
    assert "already quantised" in refused.stderr

    update_json(file, quantization={"quant_algo": "W4A16_AWQ"})
    with pytest.raises(tare.TareError, match=r"hf_quant_config.json.*W4A16_AWQ"):
        load(folder)


STATE = "weight.quant_state.bitsandbytes__nf4"


def with_state(**changes):
    def change(text):
        state = json.loads(bytes(text.tolist())) | changes
        return torch.tensor([*json.dumps(state).encode()], dtype=torch.uint8)

    return change


@pytest.mark.parametrize(
    ("kind", "part", "change", "message"),
    [
        ("nf4", STATE, None, "bitsandbytes__nf4 is missing"),
        ("nf4", STATE, lambda text: text[:-1], "quant_state"),
        ("nf4", STATE, with_state(blocksize=32), "blocksize.* 32.*multiples of 64"),
        ("nf4", STATE, with_state(shape=[384, 160]), "shape.*multiple of 64"),
        ("nf4", STATE, with_state(shape=[321, 192]), "30720 bytes"),
        ("nf4", "weight.quant_map", lambda levels: levels.flip(0), "not that of nf4"),
        ("nf4", "weight.absmax", lambda scales: scales / 0, "not finite"),
        ("nf4", "weight.absmax", lambda scales: scales[1:], "959 elements; expected 960"),
        ("nf4-nested", "weight.nested_absmax", None, "absmax is U8; expected F32"),
        ("nf4-nested", "weight.nested_quant_map", lambda table: table[1:], "255 elements"),
        ("nvfp4", "weight_scale", lambda scales: scales[:, 1:], r"\[320, 11\]"),
        ("nvfp4", "weight_scale", lambda scales: (-scales.float()).to(scales.dtype), "negative"),
        ("nvfp4", "weight_scale_2", lambda scale: scale / 0, "not finite"),
        ("nvfp4", "pre_quant_scale", lambda _: torch.ones(192), "no use for.*pre_quant_scale"),
    ],
)
def test_a_damaged_module_is_named(source, tmp_path, kind, part, change, message):
    def damage(tensors):
        tensor = tensors.pop(UP + part, None)
        tensors |= {UP + part: change(tensor).contiguous()} if change else {}

    write_quantised(source, tmp_path / "model", EXPORTS[kind])
    edit_tensors(tmp_path / "model", damage)
    with pytest.raises(tare.TareError, match=f"{UP}weight.*{message}"):
        load(tmp_path / "model")


def test_gpt_oss_runs_on_its_mxfp4_experts(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 64, "num_local_experts": 5}
    write_checkpoint(tmp_path, SIZES | sizes | {"model_type": "gpt_oss"})
    reference, tensors = load_reference(tmp_path), load_file(tmp_path / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        shape = (experts, rows, columns // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(120, 123, shape, dtype=torch.uint8, generator=generator)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        reference.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, tmp_path / "model.safetensors")
    update_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    tokens = list(range(40))
    found = tare.LLM(tmp_path, device="cpu").logits(tokens)
    assert typical_error(found, logits_of(reference, tokens)) < 0.02

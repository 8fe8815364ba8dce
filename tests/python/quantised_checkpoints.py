"""Quantises a checkpoint's projections by plain rounding, and packs them as each library does."""

import json
import shutil
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad


@dataclass(frozen=True)
class Kind:
    method: str
    bits: int = 4
    block: tuple = (1, 32)  # The weights that share a scale. None is a whole side.
    symmetric: bool = False
    act_order: bool = False
    format: str | None = None
    scale_type: torch.dtype = torch.float16

    @property
    def is_float(self):
        return self.method == "fp8" or self.format == "float-quantized"

    @property
    def config(self):
        return config_of(self)

    def pack(self, weight, _name):
        """A module's tensors, and the weights that they stand for."""
        matrix = quantise(weight, self)
        return tensors_of(matrix, self), matrix.weights


@dataclass
class Matrix:
    codes: torch.Tensor  # Unsigned integers, or FP8.
    scales: torch.Tensor
    zeros: torch.Tensor
    group_of: torch.Tensor
    weights: torch.Tensor  # What the others stand for.


def quantise(weight, kind):
    rows, columns = weight.shape
    height, width = kind.block[0] or rows, kind.block[1] or columns
    # Matrices that share an input share an order, as they do after calibration.
    place = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))
    place = place if kind.act_order else torch.arange(columns)
    blocks = pad(weight.float()[:, place.argsort()], (0, -columns % width, 0, -rows % height))
    blocks = blocks.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    low, high = blocks.amin((1, 3)).clamp(max=0), blocks.amax((1, 3)).clamp(min=0)
    top = 2**kind.bits - 1
    if kind.is_float or kind.symmetric:
        scales = torch.maximum(high, -low) / (448 if kind.is_float else top // 2)
        zeros = torch.full_like(scales, 0 if kind.is_float else 2 ** (kind.bits - 1))
    else:
        scales = (high - low) / top
        zeros = (-low / scales).nan_to_num().round()
    scales = scales.clamp(min=1e-6).to(kind.scale_type)
    each = (torch.arange(rows)[:, None] // height, place // width)
    steps = weight.float() / scales[each].float()
    if kind.is_float:
        codes = steps.clamp(-448, 448).to(torch.float8_e4m3fn)
    else:
        codes = (steps.round() + zeros[each]).clamp(0, top).int()
    weights = (codes.float() - zeros[each]) * scales[each].float()
    return Matrix(codes, scales, zeros.int(), (place // width).int(), weights)


def words(values, bits, order=None):
    """Packs each row into 32-bit words, from their lowest bits up."""
    fields = pad(values.long(), (0, -values.shape[1] % (32 // bits))).unflatten(1, (-1, 32 // bits))
    fields = fields[..., order] if order else fields
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def tensors_of(matrix, kind):
    codes, scales, zeros, bits = matrix.codes, matrix.scales, matrix.zeros, kind.bits
    if kind.method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        packed = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
        return packed | {"scales": scales.T}
    if kind.method == "gptq":
        zeros = zeros if kind.format == "gptq_v2" else (zeros - 1) % 2**bits
        packed = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits)}
        return packed | {"scales": scales.T, "g_idx": matrix.group_of}
    if kind.block == (None, None):
        scales, zeros = scales.flatten(), zeros.flatten()
    if kind.method == "fp8" and kind.block == (None, None):
        return {"weight": codes, "weight_scale": scales[0], "input_scale": torch.tensor(0.1)}
    if kind.method == "fp8":
        return {"weight": codes, "weight_scale_inv": scales}
    if kind.is_float:
        return {"weight": codes, "weight_scale": scales}
    if kind.format == "pack-quantized":
        tensors = {"weight_packed": words(codes, bits), "weight_shape": torch.tensor(codes.shape)}
        zeros = words(zeros.T, bits).T
    else:
        tensors = {"weight": (codes - 2 ** (bits - 1)).to(torch.int8)}
        zeros = (zeros - 2 ** (bits - 1)).to(torch.int8)
    tensors |= {} if kind.symmetric else {"weight_zero_point": zeros}
    tensors |= {"weight_g_idx": matrix.group_of} if kind.act_order else {}
    return tensors | {"weight_scale": scales}


def config_of(kind):
    height, width = kind.block
    config = {"quant_method": kind.method}
    if kind.method == "fp8":
        return config | {"weight_block_size": [height, width] if width else None}
    if kind.method == "awq":
        return config | {"bits": 4, "group_size": width, "version": "gemm", "zero_point": True}
    if kind.method == "gptq":
        config |= {"bits": kind.bits, "group_size": width or -1, "sym": kind.symmetric}
        return config | {"desc_act": kind.act_order, "checkpoint_format": kind.format}
    weights = {"type": "float" if kind.is_float else "int", "num_bits": kind.bits}
    weights |= {"symmetric": kind.symmetric, "actorder": "group" if kind.act_order else None}
    if not width:
        weights["strategy"] = "channel" if height else "tensor"
    elif height == 1:
        weights |= {"strategy": "group", "group_size": width}
    else:
        weights |= {"strategy": "block", "block_structure": [height, width]}
    config |= {"format": kind.format, "quantization_status": "compressed", "ignore": ["lm_head"]}
    return config | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


def write_quantised(source, folder, kind, chosen=lambda name: name.endswith("_proj.weight")):
    """Returns the dequantised weights."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    dequantised = dict(tensors)
    for name in filter(chosen, dequantised):
        parts, dequantised[name] = kind.pack(tensors.pop(name), name)
        for part, tensor in parts.items():
            tensors[name.removesuffix("weight") + part] = tensor.contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": kind.config}))
    return dequantised


CT = "compressed-tensors"
KINDS = {
    "awq": Kind("awq", block=(1, 64)),
    "gptq": Kind("gptq", block=(1, 128), symmetric=True),
    "gptq-act-order": Kind("gptq", block=(1, 64), act_order=True),
    "gptq-v2-8-bits": Kind("gptq", 8, act_order=True, format="gptq_v2"),
    "gptq-channel-8-bits": Kind("gptq", 8, (1, None)),
    "packed-4": Kind(CT, 4, (1, 32), True, format="pack-quantized", scale_type=torch.bfloat16),
    "packed-4-act-order": Kind(CT, 4, (1, 64), act_order=True, format="pack-quantized"),
    "packed-8": Kind(CT, 8, (1, None), format="pack-quantized", scale_type=torch.float32),
    "int8-channel": Kind(CT, 8, (1, None), True, format="int-quantized"),
    "int8-tensor": Kind(CT, 8, (None, None), format="int-quantized", scale_type=torch.float32),
    "float-channel": Kind(
        CT, 8, (1, None), True, format="float-quantized", scale_type=torch.bfloat16
    ),
    "float-block": Kind(CT, 8, (16, 64), True, format="float-quantized", scale_type=torch.bfloat16),
    "fp8-tensor": Kind("fp8", 8, (None, None), scale_type=torch.float32),
    "fp8-block": Kind("fp8", 8, (128, 128), scale_type=torch.float32),
}

"""Prefill, decoding and start-up on the CPU."""

import json
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any

from harness import Rows, figure, llama_cpp, main, ratio, take_turns
from harness.inputs import MODEL, model_folder
from harness.processes import TARE, tare_json, time_command

from tare import _native


def time_tare(model: object, prompt_tokens: int, tokens: int, *flags: str) -> dict[str, float]:
    sizes = ("--prompt-tokens", prompt_tokens, "--tokens", tokens, "--repeats", 1)
    report = tare_json("bench", "decode", model, "--device=cpu", *sizes, *flags)
    checks = {check["drafts"]: check["seconds"] for check in report["checks"]}
    return {
        **({"four drafts": checks[4] / checks[0]} if checks else {}),
        "prefill": report["prompt_tokens_per_second"],
        "decode": report["decode_tokens_per_second"],
        "of limit": report["fraction_of_limit"],
        "limit": report["read_bytes_per_second"] / 1e9,
        "mb": report["weight_bytes"] / 1e6,
        "bits": 16 * report["weight_bytes"] / report["dense_bytes"],
    }


def speed(
    model: str = MODEL, *, prompt_tokens: int = 128, tokens: int = 64, rounds: int = 3
) -> Rows:
    """Prefill and decoding beside llama.cpp, on the same BF16 weights and threads.

    llama.cpp is timed with and without flash attention, and the better median counts.
    """
    folder = model_folder(model)
    tare = partial(time_tare, folder, prompt_tokens, tokens)
    contenders = {"packed": tare, "dense": partial(tare, "--weights=dense")}
    if llama_cpp.is_present():
        other = partial(
            llama_cpp.prefill_and_decode, llama_cpp.gguf_of(folder), prompt_tokens, tokens
        )
        contenders |= {"plain": partial(other, 0), "flash": partial(other, 1)}
    packed, dense, *peers = take_turns(contenders, rounds).values()
    for title, phase in (("Decoding", "decode"), ("Prefill", "prefill")):
        peer = max((each[phase] for each in peers), key=statistics.median, default=None)
        yield {
            "Tokens/s": title,
            "Tare": figure(packed[phase], spread=True),
            "Tare, `--weights dense`": figure(dense[phase], spread=True),
            "llama.cpp": peer and figure(peer, spread=True),
            "Tare / dense": ratio(packed[phase], dense[phase]),
            "Tare / llama.cpp": peer and ratio(packed[phase], peer),
        }
    for title, samples in (("Packed", packed), ("Dense", dense)):
        yield {
            "Weights": title,
            "MB": figure(samples["mb"], ",.0f"),
            "Bits a weight": figure(samples["bits"], ".2f"),
            "Decoding, of the memory's limit": figure(samples["of limit"], ".0%", spread=True),
            "Limit, GB/s": figure(samples["limit"], ".0f", spread=True),
        }


def _shape(kind: str, hidden: int, inner: int, heads: tuple[int, int], **rest: Any) -> str:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": 4}
    counts = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    return json.dumps({"model_type": kind, "vocab_size": 8192, **sizes, **counts, **rest})


def _granite4(
    hidden: int, inner: int, heads: tuple[int, int], layers: list[str], **rest: Any
) -> str:
    usual = {"shared_intermediate_size": inner, "num_local_experts": 0, "mamba_d_state": 128}
    usual |= {
        "residual_multiplier": 0.22,
        "attention_multiplier": 1 / 64,
        "num_hidden_layers": len(layers),
    }
    return _shape("granitemoehybrid", hidden, inner, heads, layer_types=layers, **usual | rest)


_GRANITE_PERIOD = [*5 * ["mamba"], "attention", *4 * ["mamba"]]
SHAPES = {
    "SmolLM3-3B": _shape("smollm3", 2048, 11008, (16, 4)),
    "Phi-3.5-mini": _shape("phi3", 3072, 8192, (32, 32)),
    "Phi-4-mini": _shape("phi3", 3072, 8192, (24, 8), partial_rotary_factor=0.75),
    "Qwen3-4B": _shape("qwen3", 2560, 9728, (32, 8), head_dim=128),
    "Gemma-3-4B": _shape("gemma3_text", 2560, 10240, (8, 4)),
    "Gemma-4-E4B": _shape("gemma4_text", 2560, 10240, (8, 2), vocab_size_per_layer_input=8192),
    "Gemma-2-2B": _shape("gemma2", 2304, 9216, (8, 4)),
    "Ministral-3-3B": _shape("ministral3", 3072, 9216, (32, 8)),
    "OLMo-3-7B": _shape("olmo3", 4096, 11008, (32, 32)),
    "GLM-4-9B": _shape("glm4", 4096, 13696, (32, 2)),
    "GLM-4.5-Air": _shape("glm4_moe", 4096, 10944, (96, 8), head_dim=128, n_routed_experts=16),
    "Qwen1.5-MoE": _shape("qwen2_moe", 2048, 5632, (16, 16), num_experts=16),
    "gpt-oss-20b": _shape("gpt_oss", 2880, 2880, (64, 8), num_local_experts=8),
    "GPT-2 XL": json.dumps({"model_type": "gpt2", "n_embd": 1600, "n_head": 25}),
    "DeepSeek-V2-Lite": _shape(
        "deepseek_v2",
        2048,
        10944,
        (16, 16),
        q_lora_rank=None,
        moe_intermediate_size=1408,
        n_routed_experts=16,
        num_experts_per_tok=6,
    ),
    "DeepSeek-V3": _shape(
        "deepseek_v3",
        7168,
        18432,
        (128, 128),
        num_hidden_layers=1,
        first_k_dense_replace=0,
        n_routed_experts=16,
    ),
    "Qwen3.5-0.8B": _shape(
        "qwen3_5_text", 1024, 3584, (8, 2), num_hidden_layers=24, linear_num_value_heads=16
    ),
    "Qwen3.5-9B": _shape("qwen3_5_text", 4096, 12288, (16, 4)),
    "Qwen3.5-35B-A3B": _shape(
        "qwen3_5_moe_text", 2048, 512, (16, 2), num_hidden_layers=8, num_experts=32
    ),
    "Qwen3-Next-80B-A3B": _shape(
        "qwen3_next", 2048, 5120, (16, 2), num_hidden_layers=8, num_experts=32
    ),
    "Granite-3.3-8B": _shape("granite", 4096, 12800, (32, 8)),
    "Granite-4.0-350M": _granite4(
        1024, 2048, (16, 4), ["attention"] * 28, position_embedding_type="rope"
    ),
    "Granite-4.0-H-350M": _granite4(
        768, 2048, (12, 4), 4 * [*7 * ["mamba"], "attention"], mamba_n_heads=48
    ),
    "Granite-4.0-H-Micro": _granite4(2048, 8192, (32, 8), _GRANITE_PERIOD, mamba_n_heads=64),
    "Granite-4.0-H-Tiny": _granite4(
        1536,
        1024,
        (12, 4),
        _GRANITE_PERIOD,
        mamba_n_heads=48,
        intermediate_size=512,
        num_local_experts=32,
        num_experts_per_tok=6,
    ),
}


def families(shapes: Sequence[str] = tuple(SHAPES), *, prompt_tokens: int = 8) -> Rows:
    """Decoding at each family's real layer shapes, against the memory's limit.

    The weights are random. Each model is cut to a few layers and a small vocabulary, so that it
    loads quickly and its layers, which are still larger than any cache, take nearly all of a step.
    """
    options = _native.DecodeBenchOptions()
    options.prompt_tokens, options.tokens, options.repeats = prompt_tokens, 24, 3
    options.engine.draft = _native.Draft.none
    for name in shapes:
        report = _native.bench_decode(
            _native.RandomModel(SHAPES[name]), options, _native.Progress()
        )
        yield {
            "Layers of": name,
            "Tokens/s": figure(report["decode_tokens_per_second"]),
            "Of the limit": figure(report["fraction_of_limit"], ".0%"),
            "Limit, GB/s": figure(report["read_bytes_per_second"] / 1e9, ".0f"),
        }


def startup(model: str = MODEL, *, tune: bool = False) -> Rows:
    """The time and peak memory of whole commands, once each. `tare run` generates one token."""
    folder = str(model_folder(model))
    commands = [
        ("run", "", "the first time"),
        ("run", "", ""),
        ("run", "--kv pq", "training its codebooks"),
        ("run", "--kv pq", ""),
        ("run", "--draft self", ""),
        ("explain", "", ""),
        ("inspect", "", ""),
        *[("tune", "", "")] * tune,
    ]
    with tempfile.TemporaryDirectory() as cache:
        for name, flags, remark in commands:
            prompt = ["Hello", "--max-tokens=1"] if name == "run" else []
            used = time_command(*TARE, name, folder, *prompt, *flags.split(), TARE_CACHE=cache)
            yield {
                "Command": f"`tare {name} {flags}".strip() + "`" + (remark and f", {remark}"),
                "Seconds": figure(used["seconds"]),
                "Peak resident memory, MB": figure(used["peak_mb"], ",.0f"),
            }


if __name__ == "__main__":
    main(speed, families, startup)

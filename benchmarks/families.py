"""Decoding at each family's real layer shapes, against the memory limit.

The weights are random. Each model is cut to a few layers and a small vocabulary, so that it loads
quickly and its layers, which are still far larger than any cache, take nearly all of a step.
"""

import argparse
import json
from typing import Any

from tare import _native
from tare.options import assign, engine_options


def _shape(kind: str, hidden: int, inner: int, heads: tuple[int, int], **rest: Any) -> str:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": 4}
    counts = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    return json.dumps({"model_type": kind, "vocab_size": 8192, **sizes, **counts, **rest})


SHAPES = {
    "SmolLM3-3B": _shape("smollm3", 2048, 11008, (16, 4)),
    "Phi-3.5-mini": _shape("phi3", 3072, 8192, (32, 32)),
    "Phi-4-mini": _shape("phi3", 3072, 8192, (24, 8), partial_rotary_factor=0.75),
    "Qwen3-4B": _shape("qwen3", 2560, 9728, (32, 8), head_dim=128),
    "Gemma-3-4B": _shape("gemma3_text", 2560, 10240, (8, 4)),
    "Gemma-4-E4B": _shape("gemma4_text", 2560, 10240, (8, 2), vocab_size_per_layer_input=8192),
    "Qwen3.5-0.8B": _shape(
        "qwen3_5_text", 1024, 3584, (8, 2), num_hidden_layers=24, linear_num_value_heads=16
    ),
    "Qwen3.5-9B": _shape("qwen3_5_text", 4096, 12288, (16, 4)),
    "Qwen3.5-35B-A3B": _shape(
        "qwen3_5_moe_text", 2048, 512, (16, 2), num_hidden_layers=8, num_experts=32
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SHAPES), metavar="SHAPE")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--prompt-tokens", type=int, default=8)
    arguments = parser.parse_args()

    options = _native.DecodeBenchOptions()
    options.engine = engine_options(device=arguments.device, draft="none")
    assign(options, prompt_tokens=arguments.prompt_tokens, tokens=24, repeats=3)
    print("| Shape | Tokens/s | Of the limit | Limit, GB/s | Prompt, tokens/s |")
    print("|---|--:|--:|--:|--:|")
    for name in arguments.names:
        model = _native.RandomModel(SHAPES[name])
        report = _native.bench_decode(model, options, _native.Progress())
        speed, limit = report["decode_tokens_per_second"], report["read_bytes_per_second"] / 1e9
        share, prompt = report["fraction_of_limit"], report["prompt_tokens_per_second"]
        print(f"| {name} | {speed:.1f} | {share:.0%} | {limit:.0f} | {prompt:.0f} |", flush=True)


if __name__ == "__main__":
    main()

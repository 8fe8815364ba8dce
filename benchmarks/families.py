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
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SHAPES), metavar="SHAPE")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()

    options = _native.DecodeBenchOptions()
    options.engine = engine_options(device=arguments.device, draft="none")
    assign(options, prompt_tokens=8, tokens=24, repeats=3)
    print("| Shape | Tokens/s | Of the limit | Limit, GB/s |\n|---|--:|--:|--:|")
    for name in arguments.names:
        model = _native.RandomModel(SHAPES[name])
        report = _native.bench_decode(model, options, _native.Progress())
        speed, limit = report["decode_tokens_per_second"], report["read_bytes_per_second"] / 1e9
        print(f"| {name} | {speed:.1f} | {report['fraction_of_limit']:.0%} | {limit:.0f} |")


if __name__ == "__main__":
    main()

"""Times a few layers of Qwen3.5's shapes, with random weights: `python benchmarks/qwen3_5.py 9B`."""

import json
import sys

from tare import _native
from tare.options import engine_options

# A small vocabulary leaves most of a step to the layers. Other sizes are transformers' defaults.
COMMON = {"model_type": "qwen3_5_text", "vocab_size": 8192, "num_hidden_layers": 4}
SHAPES = {
    "9B": {},
    "0.8B": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "35B-A3B": {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 8, "num_experts": 32},
}


def main() -> None:
    for name in sys.argv[1:] or SHAPES:
        options = _native.DecodeBenchOptions()
        options.engine = engine_options()
        options.tokens = 24
        model = _native.RandomModel(json.dumps(COMMON | SHAPES[name]))
        report = _native.bench_decode(model, options, _native.Progress())
        print(
            f"{name}: {report['weight_bytes'] / 1e6:.0f} MB of weights, "
            f"{report['decode_tokens_per_second']:.1f} tokens/s, "
            f"{report['fraction_of_limit']:.0%} of {report['read_bytes_per_second'] / 1e9:.1f} GB/s; "
            f"prompts {report['prompt_tokens_per_second']:.0f} tokens/s",
            flush=True,
        )


if __name__ == "__main__":
    main()

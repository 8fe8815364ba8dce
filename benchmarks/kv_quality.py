"""Scores each KV format beside the exact cache.

    python benchmarks/kv_quality.py MODEL TEXT [--key-bias 100]

--key-bias first rewrites a Llama checkpoint as a Qwen2 one whose keys have such biases, in the
channels that rotate slowest, where Qwen2.5 has its own. A bias that does not turn moves all of a
query's scores alike, and these turn very little, so the model stays nearly as good as it was.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import tare
from tare import hub
from tare.text.corpus import read_corpus


def write_with_key_biases(source: Path, destination: Path, size: float) -> None:
    config = json.loads((source / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head_size = config["hidden_size"] // heads
    weights = load_file(source / "model.safetensors")
    torch.manual_seed(0)
    for layer in range(config["num_hidden_layers"]):
        biases = {"q": torch.zeros(heads, head_size), "v": torch.zeros(kv_heads, head_size)}
        biases["k"] = torch.zeros(kv_heads, head_size)
        for slowest in (head_size // 2 - 1, head_size - 1):
            biases["k"][:, slowest] = size * torch.randn(kv_heads).sign()
        for name, bias in biases.items():
            weights[f"model.layers.{layer}.self_attn.{name}_proj.bias"] = bias.flatten().bfloat16()
    save_file(weights, destination / "model.safetensors")
    config |= {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    (destination / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, destination)


def score(folder: Path, options: argparse.Namespace) -> None:
    def load(kv: str) -> tare.LLM:
        return tare.LLM(folder, kv=kv, threads=options.threads, deterministic=True)

    text = read_corpus(options.text)
    exact = load("exact")
    for kv in options.formats:
        quality = load(kv).evaluate(
            text, against=exact, context=options.context, max_tokens=options.max_tokens
        )
        assert quality.reference_perplexity is not None
        print(
            f"{kv:5} perplexity {quality.perplexity:.3f} beside {quality.reference_perplexity:.3f} "
            f"({quality.perplexity / quality.reference_perplexity - 1:+.2%}), "
            f"KL {quality.kl:.5f}, top-1 agreement {quality.top1_agreement:.1%}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("--formats", nargs="+", default=["fp8", "int4", "pq"])
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--max-tokens", type=int, default=2048)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--key-bias", type=float)
    options = parser.parse_args()

    folder = hub.resolve(options.model, progress=False)
    with tempfile.TemporaryDirectory() as scratch:
        if options.key_bias:
            write_with_key_biases(folder, Path(scratch), options.key_bias)
        score(Path(scratch) if options.key_bias else folder, options)


if __name__ == "__main__":
    main()

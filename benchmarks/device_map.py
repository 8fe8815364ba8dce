"""Decoding Llama-8B's shape on a capped GPU, beside transformers' device_map="auto".

python benchmarks/device_map.py BENCH_DECODE [--gibibytes 8]

BENCH_DECODE is the program from benchmarks/decode.cpp. Both sides have random BF16 weights, and
take turns. transformers needs accelerate, and 17 GB of temporary disk to load from. Its cap counts
only weights, where Tare's counts its workspace and KV cache too.
"""

import argparse
import re
import statistics
import subprocess
import tempfile
import time

import torch
from torch_compress import LLAMA_8B, PROMPT_TOKENS
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel


def load_peer(folder: str, gibibytes: int) -> PreTrainedModel:
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(
            LlamaConfig(num_hidden_layers=32, **LLAMA_8B), dtype=torch.bfloat16
        )
    outline.to_empty(device="cpu")
    for weights in outline.parameters():
        weights.data.copy_(torch.empty_like(weights, device="cuda").normal_(std=0.02))
    outline.save_pretrained(folder)
    del outline
    torch.cuda.empty_cache()
    limits = {0: f"{gibibytes}GiB", "cpu": "64GiB"}  # So that nothing goes to the disk.
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map="auto", max_memory=limits
    )


@torch.inference_mode()
def peer_rate(model: PreTrainedModel, tokens: int) -> float:
    step = model(torch.arange(PROMPT_TOKENS, device="cuda")[None], use_cache=True)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(tokens):
        step = model(step.logits[:, -1:].argmax(-1), past_key_values=step.past_key_values)
    torch.cuda.synchronize()
    return tokens / (time.perf_counter() - start)


def tare_rate(program: str, gibibytes: int, tokens: int) -> float:
    command = [program, "llama-8b", "device=cuda", f"gpu_gib={gibibytes}", "repeats=1"]
    command += [f"prompt={PROMPT_TOKENS}", f"tokens={tokens}"]
    report = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    [rate] = re.findall(r"^decode +([\d.]+) tokens/s", report, re.MULTILINE)
    return float(rate)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bench_decode")
    parser.add_argument("--gibibytes", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        peer = load_peer(folder, options.gibibytes)
        peer_rate(peer, 1)
        for _ in range(options.rounds):
            ours.append(tare_rate(options.bench_decode, options.gibibytes, options.tokens))
            theirs.append(peer_rate(peer, options.tokens))
    own, other = statistics.median(ours), statistics.median(theirs)
    print(f"Tare {own:.1f} tokens/s, transformers {other:.1f} tokens/s: {own / other:.2f}x")


if __name__ == "__main__":
    main()

"""Times Tare beside llama.cpp on the CPU, on the same BF16 weights, threads and context.

    python benchmarks/llama_cpp.py MODEL MODEL.gguf PATH/TO/llama-bench

The engines take turns, and each figure is a median over the rounds. llama.cpp is timed with and
without flash attention, and the better counts. docs/benchmarks.md says how to prepare it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from typing import Any


def run_json(*command: object) -> Any:
    words = [str(word) for word in command]
    return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)


def time_tare(options: argparse.Namespace, weights: str) -> dict[str, float]:
    report = run_json(
        *(sys.executable, "-m", "tare", "bench", "decode", options.model, "--json"),
        *("--device", "cpu", "--threads", options.threads, "--weights", weights, "--repeats", 1),
        *("--prompt-tokens", options.prompt_tokens, "--tokens", options.tokens),
    )
    return {
        "prompt": report["prompt_tokens_per_second"],
        "decode": report["decode_tokens_per_second"],
        "of limit": report["fraction_of_limit"],
        "GB/s": report["read_bytes_per_second"] / 1e9,
    }


def time_llama_cpp(options: argparse.Namespace, flash_attention: int) -> dict[str, float]:
    def rate(prompt: int, tokens: int, depth: int) -> float:
        (report,) = run_json(
            *(options.llama_bench, "-m", options.gguf, "-o", "json", "-r", 1),
            *("-t", options.threads, "-fa", flash_attention),
            *("-p", prompt, "-n", tokens, "-d", depth),
        )
        return float(report["avg_ts"])

    return {
        "prompt": rate(options.prompt_tokens, 0, 0),
        "decode": rate(0, options.tokens, options.prompt_tokens),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("gguf")
    parser.add_argument("llama_bench")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    contenders = {
        "Tare": lambda: time_tare(options, "lossless"),
        "llama.cpp": lambda: time_llama_cpp(options, 0),
        "Tare, dense": lambda: time_tare(options, "dense"),
        "llama.cpp, flash": lambda: time_llama_cpp(options, 1),
    }
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in contenders}
    for _ in range(options.rounds):
        for name, measure in contenders.items():
            for figure, value in measure().items():
                samples[name][figure].append(value)

    for name, figures in samples.items():
        spreads = (
            f"{figure} {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
            for figure, values in figures.items()
        )
        print(f"{name:17}", ", ".join(spreads))
    for figure in ("prompt", "decode"):
        medians = {name: statistics.median(figures[figure]) for name, figures in samples.items()}
        peer = max(medians["llama.cpp"], medians["llama.cpp, flash"])
        print(f"{figure}: Tare is {medians['Tare'] / peer:.2f}x llama.cpp")


if __name__ == "__main__":
    main()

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
from collections.abc import Callable, Mapping
from typing import Any

Figures = dict[str, float]
Samples = dict[str, dict[str, list[float]]]


def run(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def add_timing_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)


def time_tare(options: argparse.Namespace, model: object, weights: str = "lossless") -> Figures:
    output = run(
        *(sys.executable, "-m", "tare", "bench", "decode", model, "--json"),
        *("--device", "cpu", "--threads", options.threads, "--weights", weights, "--repeats", 1),
        *("--prompt-tokens", options.prompt_tokens, "--tokens", options.tokens),
    )
    report = json.loads(output)
    return {
        "prompt": report["prompt_tokens_per_second"],
        "decode": report["decode_tokens_per_second"],
        "of limit": report["fraction_of_limit"],
        "GB/s": report["read_bytes_per_second"] / 1e9,
        "bits": 16 * report["weight_bytes"] / report["dense_bytes"],
    }


def llama_bench(options: argparse.Namespace, gguf: object, *flags: object) -> Any:
    """One report for each combination of the values in `flags`."""
    common = ("-m", gguf, "-o", "json", "-r", 1, "-t", options.threads)
    return json.loads(run(options.llama_bench, *common, *flags))


def time_llama_cpp(options: argparse.Namespace, flash_attention: int) -> Figures:
    def rate(*flags: object) -> float:
        (report,) = llama_bench(options, options.gguf, "-fa", flash_attention, *flags)
        return float(report["avg_ts"])

    return {
        "prompt": rate("-p", options.prompt_tokens, "-n", 0),
        "decode": rate("-p", 0, "-n", options.tokens, "-d", options.prompt_tokens),
    }


def take_turns(contenders: Mapping[str, Callable[[], Figures]], samples: Samples) -> None:
    """Adds a round to `samples`, so that a drift in the machine's speed touches all alike."""
    for name, measure in contenders.items():
        for figure, value in measure().items():
            samples.setdefault(name, {}).setdefault(figure, []).append(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("gguf")
    parser.add_argument("llama_bench")
    add_timing_arguments(parser)
    options = parser.parse_args()

    contenders = {
        "Tare": lambda: time_tare(options, options.model),
        "llama.cpp": lambda: time_llama_cpp(options, 0),
        "Tare, dense": lambda: time_tare(options, options.model, "dense"),
        "llama.cpp, flash": lambda: time_llama_cpp(options, 1),
    }
    samples: Samples = {}
    for _ in range(options.rounds):
        take_turns(contenders, samples)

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

"""Times decoding after a long prompt on the CPU: each KV format, and llama.cpp's q4_0 cache.

    python benchmarks/kv_decode.py MODEL [--gguf MODEL.gguf --llama-bench PATH/TO/llama-bench]

Each engine reads the prompt once. Tare's formats then take turns, and each figure is a median.
llama.cpp needs flash attention for a cache of q4_0 values; it is also timed with only its keys so.
"""

import argparse
import random
import statistics
import time

from llama_cpp import add_timing_arguments, llama_bench

import tare


def decode_rate(llm: tare.LLM, prompt: list[int], tokens: int) -> float:
    def seconds(count: int) -> float:
        start = time.perf_counter()
        llm.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True)
        return time.perf_counter() - start

    seconds(1)  # From here on the prompt comes from the prefix cache.
    return tokens / (seconds(1 + tokens) - seconds(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--formats", nargs="*", default=["exact", "int4"])
    parser.add_argument("--gguf")
    parser.add_argument("--llama-bench")
    parser.add_argument("--llama-caches", nargs="+", default=["q4_0", "q4_0-keys"])
    add_timing_arguments(parser)
    parser.set_defaults(prompt_tokens=8097, rounds=3)
    options = parser.parse_args()

    prompt = random.Random(0).choices(range(1000), k=options.prompt_tokens)
    engines = {
        kv: tare.LLM(options.model, device="cpu", threads=options.threads, kv=kv, draft="none")
        for kv in options.formats
    }
    rates: dict[str, list[float]] = {f"Tare, {kv}": [] for kv in engines}
    for _ in range(options.rounds):
        for kv, llm in engines.items():
            rates[f"Tare, {kv}"].append(decode_rate(llm, prompt, options.tokens))
    caches = {"q4_0": ("-ctv", "q4_0", "-fa", 1), "q4_0-keys": ("-fa", 0)}
    for name in options.llama_caches if options.gguf else ():
        load = ("-p", 0, "-n", options.tokens, "-d", options.prompt_tokens, "-r", options.rounds)
        (report,) = llama_bench(options, options.gguf, "-ctk", "q4_0", *caches[name], *load)
        rates[f"llama.cpp, {name}"] = report["samples_ts"]
    for name, each in rates.items():
        spread = f"{min(each):.1f} to {max(each):.1f}"
        print(f"{name:21} {statistics.median(each):6.1f} tokens/s ({spread})")


if __name__ == "__main__":
    main()

"""The server's figures in docs/benchmarks.md. The two sides of a comparison take turns.

python benchmarks/compare.py http MODEL --clients 8      beside the engine called directly
python benchmarks/compare.py peer MODEL --url URL        beside another server of the same model
python benchmarks/compare.py prefix MODEL                a prompt of 2,000 tokens, new and cached
python benchmarks/compare.py chain MODEL                 three calls as a chain, and in turn

Drafting is off: answers to random prompts repeat themselves, which would flatter it.
"""

import argparse
import asyncio
import json
import secrets
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import load
from launch import tare_server

import tare
from tare.chain import fill
from tare.options import make_request

Figures = Mapping[str, float]
Sides = dict[str, Callable[[str], Figures]]  # Each takes a seed for its prompts.


def under_load(url: str, args: argparse.Namespace, seed: str) -> Figures:
    return asyncio.run(load.measure(url, prompts_for(args, seed), args.clients, args.tokens))


def prompts_for(args: argparse.Namespace, seed: str) -> list[load.Prompt]:
    count = args.clients * args.rounds
    return load.random_prompts(count, args.prompt_tokens, ids=args.ids, seed=seed)


def http(url: str, args: argparse.Namespace) -> Sides:
    llm = tare.LLM(args.model, draft="none")

    def generate(prompt: list[int]) -> load.Timing:
        options: Any = {"max_tokens": args.tokens, "temperature": 0, "ignore_eos": True}
        usage = llm.engine.generate(make_request(prompt, options)).usage
        return load.Timing(usage.first_token_seconds, usage.generated_tokens)

    def directly(seed: str) -> Figures:
        """No text, and no Python between a request's start and its end."""
        prompts = prompts_for(args, seed)
        ids = [each if args.ids else llm.tokenizer.encode(str(each)) for each in prompts]
        with ThreadPoolExecutor(args.clients) as pool:
            start = time.perf_counter()
            timings = list(pool.map(generate, ids))
            return load.summarise(timings, args.clients, time.perf_counter() - start)

    return {"http": partial(under_load, url, args), "engine": directly}


def peer(url: str, args: argparse.Namespace) -> Sides:
    return {"tare": partial(under_load, url, args), "peer": partial(under_load, args.url, args)}


def prefix(url: str, args: argparse.Namespace) -> Sides:
    def wait(seed: str, *, cached: bool) -> Figures:
        [start] = load.random_prompts(1, 2000, ids=True, seed=(salt if cached else seed))
        [question] = load.random_prompts(1, 16, ids=True)
        return asyncio.run(load.measure(url, [[*start, *question]], 1, 1))

    salt = secrets.token_hex()  # The warm-up caches this one.
    return {"new": partial(wait, cached=False), "cached": partial(wait, cached=True)}


def chain(url: str, args: argparse.Namespace) -> Sides:
    answers: dict[str, dict[str, str]] = {}

    def calls_for(seed: str) -> dict[str, Any]:
        a, b, c = load.random_prompts(3, args.prompt_tokens, ids=args.ids, seed=seed)
        options = {"max_tokens": args.tokens, "temperature": 0, "ignore_eos": True}
        prompts = {
            "draft": f"{a}\nDraft:",
            "review": [f"{b}\nDraft:", {"answer": "draft"}, "\nReview:"],
            "final": [f"{c}\nDraft:", {"answer": "draft"}, "\nReview:", {"answer": "review"}, "\n"],
        }
        options["cache_salt"] = secrets.token_hex()
        return {name: {"prompt": prompt, **options} for name, prompt in prompts.items()}

    async def timed(seed: str, *, chained: bool) -> Figures:
        calls, texts = calls_for(seed), dict[str, str]()
        async with load.connect(url) as session:
            start = time.perf_counter()
            if chained:
                reply = await (await session.post("v1/chains", json={"calls": calls})).json()
                texts = {name: r["choices"][0]["text"] for name, r in reply["results"].items()}
            else:
                for name, call in calls.items():
                    response = await session.post(
                        "v1/completions", json=fill(call, texts.__getitem__)
                    )
                    texts[name] = (await response.json())["choices"][0]["text"]
            seconds = time.perf_counter() - start
        if answers.setdefault(seed, texts) != texts:
            raise RuntimeError("the chain's answers differ from those of the calls in turn")
        return {"seconds": seconds}

    return {
        "in turn": lambda seed: asyncio.run(timed(seed, chained=False)),
        "chain": lambda seed: asyncio.run(timed(seed, chained=True)),
    }


def compare(sides: Sides, repeats: int) -> dict[str, Any]:
    """The median of each figure on each side, and the quartiles of the pairs' ratios."""
    runs: dict[str, list[Figures]] = {name: [] for name in sides}
    for turn in range(repeats):
        seed = secrets.token_hex()
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            runs[name].append(sides[name](seed))
    one, other = runs.values()
    report = {}
    for key in sorted(one[0].keys() - {"clients", "requests"}):
        medians = [round(statistics.median(run[key] for run in side), 3) for side in (one, other)]
        ratios = [a[key] / b[key] for a, b in zip(one, other, strict=True)]
        quartiles = [round(ratio, 3) for ratio in statistics.quantiles(ratios, method="inclusive")]
        report[key] = dict(zip(sides, medians, strict=True)) | {"ratio_quartiles": quartiles}
    return report


def main() -> None:
    comparisons = {each.__name__: each for each in (http, peer, prefix, chain)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("comparison", choices=comparisons)
    parser.add_argument("model")
    parser.add_argument("--url", help="the peer's")
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1, help="requests from a client in a run")
    parser.add_argument("--repeats", type=int, default=5, help="runs on each side; at least 2")
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--ids", action="store_true", help="send token ids in place of text")
    parser.add_argument("--serve", nargs=argparse.REMAINDER, default=[], help="tare serve's flags")
    args = parser.parse_args()
    with tare_server(args.model, "--draft", "none", *args.serve) as (url, _):
        sides = comparisons[args.comparison](url, args)
        tokens, args.tokens = args.tokens, 2  # For a warm-up.
        for side in sides.values():
            side(secrets.token_hex())
        args.tokens = tokens
        report = compare(sides, args.repeats)
    for key, figures in report.items():
        print(key, json.dumps(figures))


if __name__ == "__main__":
    main()

"""Drives any OpenAI-compatible server, and reports output tokens/s and time to first token.

    python benchmarks/load.py http://127.0.0.1:8000 --clients 1 8 32 [--ids]

Each client streams one greedy completion after another. Prompts are random, so that no cache has
them. It needs only aiohttp, and sends $OPENAI_API_KEY if that is set.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

Prompt = str | list[int]

# One token each, in the usual vocabularies.
WORDS = [
    *("the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "with", "was", "on", "be"),
    *("by", "at", "this", "from", "or", "have", "an", "they", "which", "one", "you", "had", "not"),
]


@dataclass(frozen=True)
class Timing:
    first_token_seconds: float
    tokens: int


def random_prompts(count: int, tokens: int, *, ids: bool, seed: object = None) -> list[Prompt]:
    draw = random.Random(None if seed is None else str(seed))
    if ids:
        return [draw.choices(range(100, 30_000), k=tokens) for _ in range(count)]
    return [" ".join(draw.choices(WORDS, k=tokens)) for _ in range(count)]


def connect(url: str) -> aiohttp.ClientSession:
    key = os.environ.get("OPENAI_API_KEY")
    return aiohttp.ClientSession(
        url.rstrip("/").removesuffix("/v1") + "/",
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {key}"} if key else None,
        timeout=aiohttp.ClientTimeout(sock_read=600),
    )


async def complete(
    session: aiohttp.ClientSession, model: str, prompt: Prompt, tokens: int
) -> Timing:
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    start, first, last = time.perf_counter(), None, b"{}"
    async with session.post("v1/completions", json=body) as response:
        if not response.ok:
            raise RuntimeError(f"HTTP {response.status}: {await response.text()}")
        # The client may share its cores with the server, so it parses only the last event.
        async for line in response.content:
            if line.startswith(b"data: {"):
                first, last = first or time.perf_counter(), line.removeprefix(b"data: ")
    usage = json.loads(last).get("usage")
    if first is None or not usage:
        raise RuntimeError(f"the stream ended with no usage: {last.decode()}")
    return Timing(first - start, usage["completion_tokens"])


async def measure(url: str, prompts: Sequence[Prompt], clients: int, tokens: int) -> dict[str, Any]:
    async with connect(url) as session:
        async with session.get("v1/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]

        async def client(own: Sequence[Prompt]) -> list[Timing]:
            return [await complete(session, model, prompt, tokens) for prompt in own]

        start = time.perf_counter()
        lists = await asyncio.gather(*(client(prompts[at::clients]) for at in range(clients)))
        seconds = time.perf_counter() - start
    return summarise([timing for each in lists for timing in each], clients, seconds)


def summarise(timings: Sequence[Timing], clients: int, seconds: float) -> dict[str, Any]:
    waits = [1000 * timing.first_token_seconds for timing in timings]
    return {
        "clients": clients,
        "requests": len(timings),
        "tokens_per_second": round(sum(timing.tokens for timing in timings) / seconds, 1),
        "first_token_median_ms": round(statistics.median(waits), 1),
        "first_token_max_ms": round(max(waits), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--rounds", type=int, default=2, help="requests from each client")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=128, help="in each answer")
    parser.add_argument("--ids", action="store_true", help="send token ids in place of text")
    args = parser.parse_args()

    def run(clients: int, rounds: int, tokens: int) -> dict[str, Any]:
        prompts = random_prompts(clients * rounds, args.prompt_tokens, ids=args.ids)
        return asyncio.run(measure(args.url, prompts, clients, tokens))

    for clients in args.clients:
        run(clients, rounds=1, tokens=4)  # A warm-up.
        print(json.dumps(run(clients, args.rounds, args.tokens)), flush=True)


if __name__ == "__main__":
    main()

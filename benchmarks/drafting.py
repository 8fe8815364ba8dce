"""The figures in docs/drafting.md: decoding speed under several settings, which take turns.

python benchmarks/drafting.py MODEL --settings none auto ngram --tasks edit quote
python benchmarks/drafting.py MODEL --settings dense none self --tasks prose code

Speeds are those of one request, and relative to the first setting.
`dense` is --weights dense --draft none.
"""

import argparse
import random
import statistics
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tare
from tare import _native
from tare.options import make_request

PASSAGE = """\
The harbour at Vellmouth was built in 1871, after a storm had destroyed the fishing fleet for the \
second time in ten years. Its outer wall is four hundred metres long, and was made of granite that \
came by barge from a quarry up the coast. For sixty years the town lived on herring. When the \
shoals moved north, most of the boats were sold, and the warehouses stood empty until a ferry \
company rented them. Today the harbour is used mainly by yachts, and the old customs house is a \
museum that opens on weekends from April to October."""

FUNCTION = '''\
def summarise(orders, tax_rate):
    """Returns the number of paid orders and their total with tax."""
    count = 0
    total = 0.0
    for order in orders:
        if order["status"] != "paid":
            continue
        count += 1
        total += order["price"] * order["quantity"] * (1 + tax_rate)
    return {"count": count, "total": round(total, 2)}'''

MISSPELT = PASSAGE.replace("destroyed", "distroyed").replace("empty", "emty")

TASKS = {
    "edit": [
        f"Rename the function to report, and show the whole code.\n\n```python\n{FUNCTION}\n```",
        f"Correct the spelling mistakes in this text, and give the whole text.\n\n{MISSPELT}",
    ],
    "quote": [
        f"{PASSAGE}\n\nQuote the first three sentences of this text word for word.",
        f"Repeat the following text exactly.\n\n{PASSAGE}",
    ],
    "prose": [
        "Write a story about a lighthouse keeper who finds a map.",
        "Explain to a child why the sky is blue and sunsets are red.",
    ],
    "code": [
        "Write a Python class for a queue of limited size, with docstrings.",
        "Write a C function that reverses a linked list, and a main that tests it.",
    ],
}


def crowds_for(task: str, llm: tare.LLM, args: argparse.Namespace) -> list[list[_native.Request]]:
    """For each prompt, a request from each client, with a seed of its own."""
    options: Any = {"max_tokens": args.tokens, "temperature": args.temperature}
    if task == "random":
        ids = random.Random(0).choices(range(llm.info.vocabulary), k=128)
        prompts = [ids[:64], ids[64:]]
        options |= {"temperature": 2, "top_k": 0, "ignore_eos": True}
    else:
        prompts = [llm.chat_format.encode([{"role": "user", "content": t}]) for t in TASKS[task]]
    seeds = range(1, args.clients + 1)
    return [[make_request(each, options | {"seed": seed}) for seed in seeds] for each in prompts]


def run_task(task: str, engines: dict[str, tare.LLM], args: argparse.Namespace) -> None:
    first = next(iter(engines))
    usages: dict[str, list[_native.Usage]] = defaultdict(list)
    for turn in range(args.rounds):
        for crowd in crowds_for(task, engines[first], args):
            answers = set()
            for name in list(engines)[:: -1 if turn % 2 else 1]:
                with ThreadPoolExecutor(len(crowd)) as pool:
                    outputs = list(pool.map(engines[name].engine.generate, crowd))
                usages[name] += [output.usage for output in outputs]
                answers.add(tuple(tuple(output.tokens) for output in outputs))
            if len(answers) != 1:
                raise RuntimeError(f"the settings give different answers for {task}")

    for name, own in usages.items():
        tokens = sum(usage.generated_tokens - 1 for usage in own)
        drafted = sum(usage.drafted_tokens for usage in own)
        accepted = sum(usage.accepted_tokens for usage in own)
        seconds = [usage.decode_seconds for usage in own]
        ratios = [
            base.decode_seconds / usage.decode_seconds
            for base, usage in zip(usages[first], own, strict=True)
        ]
        print(
            f"{task:7}{name:6}{tokens / sum(seconds):7.1f} tokens/s  "
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})  "
            f"{accepted} of {drafted} drafts accepted in {tokens - accepted} steps",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    settings = ["none", "auto", "ngram", "self", "dense"]
    tasks = [*TASKS, "random"]
    parser.add_argument("model")
    parser.add_argument("--settings", nargs="+", choices=settings, default=settings)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--tokens", type=int, default=96, help="the most in an answer")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--clients", type=int, default=1, help="requests that run at once")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    engines = {
        name: tare.LLM(args.model, weights="dense", draft="none")
        if name == "dense"
        else tare.LLM(args.model, draft=name)
        for name in args.settings
    }
    for task in args.tasks:
        run_task(task, engines, args)


if __name__ == "__main__":
    main()

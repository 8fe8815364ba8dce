"""What requests cost each other when they share an engine's steps. Drafting is off."""

import json
import random
import statistics
import time
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from harness import Rows, figure, main, ratio, take_turns
from harness.inputs import MODEL, cached, model_folder

import tare
from tare import _native

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
#: PEFT's default, and the usual choice for fine-tuning.
ADAPTERS = {
    "Rank 8, q and v, F32": (8, ("q", "v"), torch.float32),
    "Rank 16, all, BF16": (16, PROJECTIONS, torch.bfloat16),
    "Rank 16, all, F32": (16, PROJECTIONS, torch.float32),
}


def adapters(model: str = MODEL, *, count: int = 8, tokens: int = 32, rounds: int = 5) -> Rows:
    """Decoding with a different adapter for each request, beside as many requests without."""
    folder = model_folder(model)
    lora = {
        f"{kind} {i}": cached(
            "adapter", partial(_write_adapter, folder, i, *shape), folder, kind, i
        )
        for kind, shape in ADAPTERS.items()
        for i in range(count)
    }
    llm = tare.LLM(folder, lora=lora, draft="none")

    def decode(kind: str | None) -> dict[str, float]:
        calls = [{"prompt": _prompt(2), "lora": kind and f"{kind} {i}"} for i in range(count)]
        done = llm.generate(calls, max_tokens=tokens, ignore_eos=True, temperature=0)
        return {"rate": sum(each.tokens_per_second for each in done)}

    found = take_turns({kind: partial(decode, kind) for kind in (None, *ADAPTERS)}, rounds)
    for kind, samples in found.items():
        yield {
            "Adapters": kind or "None",
            "Tokens/s": figure(samples["rate"]),
            "Of the base's": ratio(samples["rate"], found[None]["rate"], spread=True),
        }


def priority(
    model: str = MODEL,
    *,
    prompt_tokens: Sequence[int] = (8, 512),
    tokens: int = 100,
    rounds: int = 3,
) -> Rows:
    """One stream's gaps between tokens, alone and beside 256 requests that wait to be answered."""
    llm = tare.LLM(model_folder(model), draft="none")
    options = {"ignore_eos": True, "temperature": 0}

    def stream(length: int, background: int | None, count: int) -> dict[str, float]:
        notifier, asked = _native.Notifier(), {**options, "max_tokens": 64, "priority": background}
        others = [
            llm.submit(_prompt(length), asked, notifier, group=1)
            for _ in range(0 if background is None else 256)
        ]
        time.sleep(0.3)
        times, work = [time.perf_counter()], []
        for piece in llm.stream(_prompt(16), max_tokens=count, **options):
            times += [time.perf_counter()] * len(piece.tokens)
            work.append((stats := llm.engine.stats()).prompt_tokens + stats.generated_tokens)
        for other in others:
            other.cancel()
        gaps = [1000 * (b - a) for a, b in pairwise(times[1:])]
        return {
            "first": 1000 * (times[1] - times[0]),
            "mean": statistics.mean(gaps),
            "p95": statistics.quantiles(gaps, n=20)[-1],
            "others": (work[-1] - work[0] - len(gaps)) / (times[-1] - times[1]),
        }

    contenders = {"Nothing": partial(stream, 0, None, tokens)}
    for length in prompt_tokens:
        contenders[f"Prompts of {length}, flex"] = partial(stream, length, 100, tokens)
        contenders[f"Prompts of {length}, equal priority"] = partial(stream, length, 0, 8)
    found = take_turns(contenders, rounds)
    for name, samples in found.items():
        yield {
            "Beside": name,
            "Mean gap, ms": figure(samples["mean"]),
            "Relative": ratio(samples["mean"], found["Nothing"]["mean"], spread=True),
            "95th percentile, ms": figure(samples["p95"]),
            "First token, ms": figure(samples["first"], ",.0f"),
            "The batch's tokens/s": figure(samples["others"], ",.0f"),
        }


def _prompt(length: int) -> list[int]:
    return random.choices(range(100, 30_000), k=length)


def _write_adapter(
    base: Path, seed: int, rank: int, projections: Sequence[str], dtype: torch.dtype, folder: Path
) -> None:
    torch.manual_seed(seed)
    factors, targets = {}, [f"{name}_proj" for name in projections]
    with tare.safe_open(base / "model.safetensors", framework="pt") as weights:
        for name in weights.keys():  # noqa: SIM118
            if (module := name.removesuffix(".weight")).endswith(tuple(targets)):
                rows, columns = weights.get_slice(name).get_shape()
                for factor, shape in {"A": (rank, columns), "B": (rows, rank)}.items():
                    factors[f"base_model.model.{module}.lora_{factor}.weight"] = 0.01 * torch.randn(
                        shape, dtype=dtype
                    )
    folder.mkdir()
    tare.save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    main(adapters, priority)

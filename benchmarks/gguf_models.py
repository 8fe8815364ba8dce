"""Tare and llama.cpp on the same GGUF files, made by llama.cpp's converter and quantiser."""

import statistics
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import serving
from decoding import time_tare
from harness import Rows, figure, llama_cpp, main, ratio, take_turns
from harness.inputs import MODEL, model_folder, text_file
from harness.processes import TARE, tare_json, time_command
from weights import CONTEXT, UNSCORED, tokens_in, written_by

import tare
from tare.text.corpus import start_token

LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MIXTURES = ("Q4_K_M", "Q4_0", "Q8_0")
TYPES = (
    *("Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "MXFP4", "Q3_K", "Q2_K", "int8", "int4", "binary"),
)


def _files(model: str, names: Sequence[str]) -> Iterator[tuple[str, Path]]:
    if not llama_cpp.is_present():
        sys.exit("Without llama.cpp there are no files to measure.")
    whole = llama_cpp.gguf_of(model_folder(model))
    return ((name, llama_cpp.quantised(whole, name)) for name in names)


def speed(
    model: str = LARGER,
    *,
    files: Sequence[str] = MIXTURES,
    prompt_tokens: int = 128,
    tokens: int = 32,
    rounds: int = 3,
) -> Rows:
    """Tokens a second in prefill and decoding, and the steps that checking four drafts costs.

    llama.cpp is timed with and without flash attention, and the better median counts.
    """
    for name, path in _files(model, files):
        other = partial(llama_cpp.prefill_and_decode, path, prompt_tokens, tokens)
        contenders = {
            "tare": partial(time_tare, path, prompt_tokens, tokens, "--draft=ngram"),
            "plain": partial(other, 0),
            "flash": partial(other, 1),
        }
        own, *peers = take_turns(contenders, rounds).values()
        row = {"File": name}
        for title, phase in (("Prefill", "prefill"), ("Decoding", "decode")):
            peer = max((each[phase] for each in peers), key=statistics.median)
            row |= {
                f"{title}: Tare": figure(own[phase], spread=True),
                f"{title}: llama.cpp": figure(peer, spread=True),
                f"{title}: ratio": ratio(own[phase], peer),
            }
        yield row | {
            "Of the memory's limit": figure(own["of limit"], ".0%", spread=True),
            "Limit, GB/s": figure(own["limit"], ".0f"),
            "Four drafts": figure(own["four drafts"], ".2f"),
        }


def clients(
    model: str = LARGER, *, files: Sequence[str] = MIXTURES, count: int = 8, rounds: int = 3
) -> Rows:
    """Both servers, under the load of `serving.py peer`."""
    for name, path in _files(model, files):
        for row in serving.peer(str(path), clients=[count], rounds=rounds):
            yield {"File": name, **row}


def startup(model: str = LARGER, *, files: Sequence[str] = MIXTURES, rounds: int = 5) -> Rows:
    """The whole of `tare run` for one token, from a file in the page cache."""
    for name, path in _files(model, files):
        command = partial(time_command, *TARE, "run", path, "Hello", "--max-tokens=1")
        used = take_turns({name: command}, rounds, warm_up=1)[name]
        yield {
            "File": name,
            "MB": figure(path.stat().st_size / 1e6, ",.0f"),
            "Seconds": figure(used["seconds"], ".2f", spread=True),
            "Peak resident memory, MB": figure(used["peak_mb"], ",.0f"),
        }


def quality(
    model: str = MODEL,
    *,
    files: Sequence[str] = MIXTURES,
    text: Path | None = None,
    windows: int = 4,
) -> Rows:
    """KL divergence from the file's own weights, dequantised to F32 in transformers.

    All read the same windows of 512 tokens, and their second halves are scored.
    """
    import torch
    from transformers import AutoModelForCausalLM

    for name, path in _files(model, files):
        saved = written_by("perplexity", path, text_file(text), windows, "--kl-divergence-base")
        llm = tare.LLM(path, device="cpu", max_context=CONTEXT)
        reference = AutoModelForCausalLM.from_pretrained(
            path.parent, gguf_file=path.name, dtype=torch.float32
        )
        tokens = np.reshape(tokens_in(saved), (windows, CONTEXT))
        if (start := start_token(llm.tokenizer)) is not None:
            tokens[:, 0] = start  # As llama-perplexity does.
        scored = slice(UNSCORED - 1, -1)
        found = {"Tare": [], "llama.cpp": []}
        for window, peer in zip(tokens.tolist(), _saved_logits(saved, windows), strict=True):
            with torch.no_grad():
                exact = reference(torch.tensor([window])).logits[0, scored].numpy()
            found["Tare"] += _divergences(exact, llm.logits(window)[scored])
            found["llama.cpp"] += _divergences(exact, peer)
        row = {"File": name}
        for engine, each in found.items():
            error = statistics.stdev(each) / len(each) ** 0.5
            row[f"KL: {engine}"] = figure(statistics.mean(each), ".5f", f" ± {error:.5f}")
        yield row


def _saved_logits(saved: Path, windows: int) -> Iterator[np.ndarray]:
    """After the tokens, each position has a step, a floor, and so many steps for each token."""
    vocabulary = int(np.fromfile(saved, np.int32, 4)[3])
    position = np.dtype([("step", "f4"), ("floor", "f4"), ("steps", "u2", -(-vocabulary // 2) * 2)])
    positions = np.fromfile(saved, position, offset=4 * (5 + windows * CONTEXT))
    for window in positions.reshape(windows, -1):
        yield window["steps"][:, :vocabulary] * window["step"][:, None]


def _divergences(exact: np.ndarray, logits: np.ndarray) -> list[float]:
    """Among the tokens within 14 nats of the likeliest, since llama.cpp saves none beyond 16."""
    is_kept = exact > exact.max(axis=1, keepdims=True) - 14

    def normalised(values: np.ndarray) -> np.ndarray:
        values = (values - values.max(axis=1, keepdims=True)).astype(np.float64)
        return values - np.log(np.sum(np.exp(values), axis=1, where=is_kept, keepdims=True))

    p, q = normalised(exact), normalised(logits)
    return np.sum(np.exp(p) * (p - q), axis=1, where=is_kept).tolist()


def types(names: Sequence[str] = TYPES, *, shape: str = "8192x2048", rounds: int = 3) -> Rows:
    """One token's product with random blocks of each type, against the memory's limit."""

    def time_type(name: str) -> dict[str, float]:
        flags = ("--device=cpu", "--format", name, "--batch", 1)
        report = tare_json("bench", "matmul", shape, *flags)
        [timing] = report["timings"]
        limit = report["read_bytes_per_second"] / 1e9
        return {"share": timing["fraction_of_limit"], "limit": limit}

    found = take_turns({name: partial(time_type, name) for name in names}, rounds)
    for name, samples in found.items():
        yield {
            "Type": name,
            "Of the memory's limit": figure(samples["share"], ".0%", spread=True),
            "Limit, GB/s": figure(samples["limit"], ".0f", spread=True),
        }


if __name__ == "__main__":
    main(speed, clients, startup, quality, types)

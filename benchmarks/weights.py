"""Each weight format's size, quality and speed, beside llama.cpp's Q8_0 and Q4_0."""

import re
import statistics
from array import array
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from decoding import SHAPES, time_tare
from harness import Row, Rows, figure, llama_cpp, main, take_turns
from harness.inputs import MODEL, cached, model_folder, text_file
from harness.processes import THREADS, run

import tare
from tare import _native
from tare.text.corpus import encode_corpus, read_corpus, start_token

CONTEXT = 512
UNSCORED = CONTEXT // 2 + 1  # As llama-perplexity has it.
FORMATS = ("lossless", "int8", "int4", "sparse-50", "sparse-70", "binary")
PEERS = ("Q8_0", "Q4_0")


def converted(folder: Path, name: str, text: Path | None = None, tokens: int = 0) -> Path:
    """The model in one of FORMATS, calibrated on so many tokens."""
    if name == "lossless":
        return folder
    kind, _, zeros = name.partition("-")
    options = {"calibration": text, "calibration_tokens": tokens, "held_out_tokens": 0}
    options["sparsity"] = int(zeros) / 100 if zeros else None
    return cached(name, lambda to: tare.convert(folder, to, kind, **options), folder, text, tokens)


def read_windows(tool: str, gguf: Path, *flags: object) -> str:
    common = ("-m", gguf, "-c", CONTEXT, "-b", CONTEXT, "-t", THREADS)
    return run(llama_cpp.program(tool), *common, *flags)


def written_by(tool: str, gguf: Path, text: Path, windows: int, output_flag: str) -> Path:
    flags = ("-f", text, "--chunks", windows, output_flag)
    make = partial(read_windows, tool, gguf, *flags)
    return cached(f"{tool}.gguf", make, gguf, text, windows)


def quality(
    model: str = MODEL,
    *,
    formats: Sequence[str] = FORMATS,
    text: Path | None = None,
    windows: int = 8,
    calibration: Path | None = None,
    calibration_tokens: int = 2048,
) -> Rows:
    """Bits, KL divergence and perplexity, each engine against its own BF16.

    Both read the same windows of 512 tokens, and score their second halves. Tare calibrates on text
    that the model samples, or on the file --calibration, from which llama.cpp then makes an
    importance matrix. --calibration-tokens 0 turns calibration off.
    """
    folder, text = model_folder(model), text_file(text)
    load = partial(tare.LLM, device="cpu", max_context=CONTEXT)
    reference = load(folder, weights="dense")
    peers = {}
    if llama_cpp.is_present():
        gguf = llama_cpp.gguf_of(folder)
        peers = {name: llama_cpp.quantised(gguf, name) for name in PEERS}
        if calibration and calibration_tokens:  # Q8_0 makes no use of it.
            matrix = written_by("imatrix", gguf, calibration, calibration_tokens // CONTEXT, "-o")
            peers["Q4_0 imatrix"] = llama_cpp.quantised(gguf, "Q4_0", "--imatrix", matrix)
        logits = written_by("perplexity", gguf, text, windows, "--kl-divergence-base")
        tokens = tokens_in(logits)
    else:
        tokens = encode_corpus(reference.tokenizer, read_corpus(text), windows * CONTEXT)
    if (start := start_token(reference.tokenizer)) is not None:
        tokens[::CONTEXT] = [start] * len(tokens[::CONTEXT])  # As llama-perplexity does.

    for name in formats:
        llm = load(converted(folder, name, calibration, calibration_tokens))
        found = llm.evaluate(tokens, against=reference, context=CONTEXT, unscored=UNSCORED)
        bits = 16 * llm.weight_bytes / reference.info.dense_bytes
        scores = found.kl, found.kl_error, found.top1_agreement
        yield _quality_row(
            f"Tare {name}", bits, *scores, found.perplexity, found.reference_perplexity
        )
    for name, path in peers.items():
        said = read_windows("perplexity", path, "--kl-divergence-base", logits, "--kl-divergence")
        bits = llama_cpp.bits_in(llama_cpp.bench(path, "-p", 0, "-n", 1))
        scores = *_mean_in(said, "Mean +KLD"), _mean_in(said, "Same top p")[0] / 100
        perplexities = [_mean_in(said, rf"Mean PPL\({of}\)")[0] for of in ("Q", "base")]
        yield _quality_row(f"llama.cpp {name}", bits, *scores, *perplexities)


def tokens_in(logits: Path) -> list[int]:
    """In llama-perplexity's file, they follow a magic word and three sizes."""
    words = array("i")
    with logits.open("rb") as file:
        words.fromfile(file, 5)
        words.fromfile(file, words[2] * words[4])
    return words[5:].tolist()


def _mean_in(report: str, label: str) -> tuple[float, float]:
    [(mean, error)] = re.findall(rf"^{label} *: *(\S+) ± *(\S+)", report, re.MULTILINE)
    return float(mean), float(error)


def _quality_row(
    name: str, bits: float, kl: float, error: float, top: float, perplexity: float, exact: float
) -> Row:
    return {
        "Format": name,
        "Bits": figure(bits, ".2f"),
        "KL": figure(kl, ".4f", f" ± {error:.4f}"),
        "Same top token": figure(top, ".1%"),
        "Perplexity": figure(perplexity, ",.2f"),
        "In BF16": figure(exact, ",.2f"),
    }


def speed(
    model: str = MODEL,
    *,
    formats: Sequence[str] = FORMATS,
    prompt_tokens: int = 16,
    tokens: int = 24,
    rounds: int = 3,
) -> Rows:
    """Decoding in each format. llama.cpp's better median with or without flash attention counts."""
    folder = model_folder(model)
    # Calibration changes neither a model's size nor its speed.
    contenders = {
        (f"Tare {name}", None): partial(time_tare, converted(folder, name), prompt_tokens, tokens)
        for name in formats
    }
    for name in PEERS if llama_cpp.is_present() else ():
        decode = partial(llama_cpp.decode, llama_cpp.quantised(llama_cpp.gguf_of(folder), name))
        for flash in (0, 1):
            contenders[f"llama.cpp {name}", flash] = partial(decode, prompt_tokens, tokens, flash)
    found = take_turns(contenders, rounds)
    for name in dict.fromkeys(name for name, _ in found):
        variants = [samples for (each, _), samples in found.items() if each == name]
        best = max(variants, key=lambda samples: statistics.median(samples["decode"]))
        yield {
            "Format": name,
            "Bits": figure(best["bits"], ".2f"),
            "Tokens/s": figure(best["decode"], spread=True),
            "Of the memory's limit": figure(best["of limit"], ".0%") if "limit" in best else None,
        }


def checkpoints(
    shape: str = "Qwen3-4B", *, prompt_tokens: int = 64, tokens: int = 48, rounds: int = 5
) -> Rows:
    """Checkpoints that were quantised elsewhere, at one of the shapes of `decoding.py families`."""
    import torch
    from quantised_checkpoints import Kind, write_quantised

    kinds = {
        "FP8": Kind("fp8", 8, (128, 128), scale_type=torch.float32),
        "GPTQ, 8 bits": Kind("gptq", 8, (1, 128), symmetric=True),
        "GPTQ, 4 bits, `desc_act`": Kind("gptq", 4, (1, 128), symmetric=True, act_order=True),
        "AWQ": Kind("awq", 4, (1, 128)),
    }
    source = cached(shape, partial(_native.write_random_model, SHAPES[shape]), SHAPES[shape])
    folders = {"BF16, packed": source} | {
        name: cached(kind.method, partial(write_quantised, source, kind=kind), source, kind)
        for name, kind in kinds.items()
    }
    contenders = {
        name: partial(time_tare, folder, prompt_tokens, tokens, "--draft=ngram")
        for name, folder in folders.items()
    }
    for name, samples in take_turns(contenders, rounds).items():
        yield {
            "Format": name,
            "Prefill, tokens/s": figure(samples["prefill"], ",.0f"),
            "Decoding, tokens/s": figure(samples["decode"], ",.0f"),
            "Of the limit": figure(samples["of limit"], ".0%", spread=True),
            "Limit, GB/s": figure(samples["limit"], ".0f"),
            "Checking four drafts, in steps": figure(samples["four drafts"], ".2f"),
        }


if __name__ == "__main__":
    main(quality, speed, checkpoints)

"""Converts a model to every format, and writes a table and a plot of bits, speed and KL.

    python benchmarks/formats.py MODEL --text FILE --work FOLDER [--speed-model MODEL]
        [--calibration FILE] [--llama-cpp BIN --gguf FILE [--speed-gguf FILE]]

With llama.cpp's tools and a BF16 GGUF of each model, its formats are measured too: on the same
tokens, windows and scored positions, and each engine against its own BF16. Models and figures are
kept in the work folder, so a run goes on from where the last one stopped. Needs matplotlib.
"""

import argparse
import json
import re
import statistics
import sys
from array import array
from dataclasses import asdict
from functools import partial
from pathlib import Path

from formats_report import Row, write_plot, write_table
from llama_cpp import Figures, add_timing_arguments, llama_bench, run, take_turns, time_tare

import tare
from tare.text.corpus import encode_corpus, read_corpus, start_token

CONTEXT = 512
UNSCORED = CONTEXT // 2 + 1  # As llama-perplexity has it.
TARE_FORMATS = {
    "lossless": (),
    "int8": ("--format", "int8"),
    "int4": ("--format", "int4"),
    "sparse 50%": ("--format", "sparse", "--sparsity", 0.5),
    "sparse 70%": ("--format", "sparse", "--sparsity", 0.7),
    "binary": ("--format", "binary"),
}
# Calibrated, as Tare's formats are. Q8_0 makes no use of an importance matrix.
CALIBRATED_Q4_0 = "Q4_0 imatrix"


class LlamaCpp:
    name = "llama.cpp"

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.formats = ["Q8_0", "Q4_0", *([CALIBRATED_Q4_0] if options.calibration else [])]
        self.timed_formats = self.formats[:2]

    def model(self, name: str, *, for_speed: bool = False) -> Path:
        options = self.options
        for_speed = for_speed and options.speed_gguf is not None
        path = work_path(options, name, for_speed).with_suffix(".gguf")
        if not path.exists():
            flags: list[object] = []
            if name == CALIBRATED_Q4_0:
                flags = ["--imatrix", options.work / "imatrix.gguf"]
                windows = options.calibration_tokens // CONTEXT
                text = ("-f", options.calibration, "--chunks", windows)
                self.read("imatrix", options.gguf, *text, "-o", flags[1])
            source = options.speed_gguf if for_speed else options.gguf
            unfinished = path.with_suffix(".part")
            run(options.llama_cpp / "llama-quantize", *flags, source, unfinished, name.split()[0])
            unfinished.rename(path)
        return path

    def read(self, tool: str, gguf: Path, *flags: object) -> str:
        common = ("-m", gguf, "-c", CONTEXT, "-b", CONTEXT, "-t", self.options.threads)
        return run(self.options.llama_cpp / f"llama-{tool}", *common, *flags)

    def reference_logits(self) -> Path:
        options = self.options
        path = options.work / "bf16.logits"
        if not path.exists():
            unfinished = path.with_suffix(".part")
            flags = ("-f", options.text, "--chunks", options.windows)
            self.read("perplexity", options.gguf, *flags, "--kl-divergence-base", unfinished)
            unfinished.rename(path)
        return path

    def tokens(self) -> list[int]:
        """Those that it scored. They follow a word, the context, the vocabulary and the windows."""
        words = array("i")
        with self.reference_logits().open("rb") as file:
            words.fromfile(file, 5)
            words.fromfile(file, words[2] * words[4])
        return words[5:].tolist()

    def quality(self, name: str) -> Figures:
        flags = ("--kl-divergence-base", self.reference_logits(), "--kl-divergence")
        printed = self.read("perplexity", self.model(name), *flags)

        def figure(label: str) -> list[float]:
            ((mean, error),) = re.findall(rf"^{label} *: *(\S+) ± *(\S+)", printed, re.MULTILINE)
            return [float(mean), float(error)]

        (sizes,) = llama_bench(self.options, self.model(name), "-p", 0, "-n", 1)
        return {
            "bits": 8 * sizes["model_size"] / sizes["model_n_params"],
            "kl": figure("Mean +KLD")[0],
            "kl_error": figure("Mean +KLD")[1],
            "top1_agreement": figure("Same top p")[0] / 100,
            "perplexity": figure(r"Mean PPL\(Q\)")[0],
            "reference_perplexity": figure(r"Mean PPL\(base\)")[0],
        }

    def speed(self, model: Path) -> Figures:
        options = self.options
        flags = ("-fa", "0,1", "-p", 0, "-n", options.tokens, "-d", options.prompt_tokens)
        plain, flash = llama_bench(options, model, *flags)
        bits = 8 * plain["model_size"] / plain["model_n_params"]
        return {"bits": bits, "decode": plain["avg_ts"], "decode, flash": flash["avg_ts"]}


class Tare:
    name = "Tare"
    formats = timed_formats = tuple(TARE_FORMATS)

    def __init__(self, options: argparse.Namespace, peer: LlamaCpp | None) -> None:
        self.options = options
        self.peer = peer

    def model(self, name: str, *, for_speed: bool = False) -> Path:
        options = self.options
        for_speed = for_speed and options.speed_model is not None
        source: Path = options.speed_model if for_speed else options.model
        if not TARE_FORMATS[name]:
            return source
        path = work_path(options, name, for_speed)
        if not path.exists():
            flags = [*TARE_FORMATS[name], "--threads", options.threads, "--held-out-tokens", 0]
            # Calibration changes neither a model's size nor its speed.
            flags += ["--calibration-tokens", 0 if for_speed else options.calibration_tokens]
            if options.calibration and not for_speed:
                flags += ["--calibration", options.calibration]
            run(sys.executable, "-m", "tare", "convert", source, path, *flags)
        return path

    def quality(self, name: str) -> Figures:
        options = self.options
        load = partial(tare.LLM, device="cpu", threads=options.threads, max_context=CONTEXT)
        model, reference = load(self.model(name)), load(options.model, weights="dense")
        if self.peer:
            tokens = self.peer.tokens()
        else:
            text = read_corpus(options.text)
            tokens = encode_corpus(reference.tokenizer, text, options.windows * CONTEXT)
        if (start := start_token(reference.tokenizer)) is not None:
            tokens[::CONTEXT] = [start] * len(tokens[::CONTEXT])  # As llama-perplexity does.
        quality = model.evaluate(tokens, against=reference, context=CONTEXT, unscored=UNSCORED)
        return {"bits": 16 * model.weight_bytes / reference.info.dense_bytes, **asdict(quality)}

    def speed(self, model: Path) -> Figures:
        return time_tare(self.options, model)


def work_path(options: argparse.Namespace, name: str, for_speed: bool) -> Path:
    return Path(options.work, "-".join(re.findall(r"\w+", name) + ["speed"] * for_speed))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder of BF16 weights")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=8, help=f"of {CONTEXT} tokens")
    parser.add_argument("--calibration", type=Path, help="by default, Tare samples its own")
    parser.add_argument("--calibration-tokens", type=int, default=4096)
    parser.add_argument("--speed-model", type=Path, help="is timed in place of the model")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its tools")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--speed-gguf", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--plot", type=Path, help="by default, formats.svg in the work folder")
    parser.add_argument("--only", nargs="+", metavar="FORMAT", help="measure just these")
    add_timing_arguments(parser)
    options = parser.parse_args()
    if options.llama_cpp:
        if not options.gguf or bool(options.speed_gguf) != bool(options.speed_model):
            parser.error("--llama-cpp needs --gguf, and a --speed-gguf for a --speed-model")
        options.llama_bench = options.llama_cpp / "llama-bench"
    return options


def main() -> None:
    options = parse_arguments()
    options.work.mkdir(parents=True, exist_ok=True)
    free = ("plot", "only", "rounds")
    settings = {key: str(value) for key, value in vars(options).items() if key not in free}
    record = options.work / "figures.json"
    found = {"settings": settings, "quality": {}, "speed": {}}
    if record.exists():
        found = json.loads(record.read_text())
    if found["settings"] != settings:
        sys.exit(f"{options.work} holds a run with other arguments: name another folder")

    def save() -> None:
        record.with_suffix(".part").write_text(json.dumps(found, indent=1))
        record.with_suffix(".part").rename(record)

    save()
    peer = LlamaCpp(options) if options.llama_cpp else None
    engines = [Tare(options, peer), *([peer] if peer else [])]
    engine_of = {name: engine for engine in engines for name in engine.formats}
    contenders = {}
    for name in options.only or engine_of:
        engine = engine_of[name]
        if name not in found["quality"]:
            found["quality"][name] = engine.quality(name)
            save()
        if name in engine.timed_formats:
            contenders[name] = partial(engine.speed, engine.model(name, for_speed=True))
    for done in range(options.rounds):
        timed = {name for name, each in found["speed"].items() if len(each["decode"]) > done}
        due = {name: measure for name, measure in contenders.items() if name not in timed}
        take_turns(due, found["speed"])
        save()

    rows = []
    for name, engine in engine_of.items():
        if name in found["quality"]:
            samples = found["speed"].get(name, {})
            speed = {figure: statistics.median(values) for figure, values in samples.items()}
            if "decode, flash" in speed:
                speed["decode"] = max(speed["decode"], speed["decode, flash"])
            rows.append(Row(engine.name, name, found["quality"][name], speed))
    write_table(rows, options.work / "formats.md")
    write_plot(rows, options.plot or options.work / "formats.svg")
    print((options.work / "formats.md").read_text())


if __name__ == "__main__":
    main()

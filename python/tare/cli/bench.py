"""tare bench: times the engine and its kernels."""

import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tare import _native, hub
from tare.cli import flags
from tare.cli.output import describe_saving, say_notes, write_json, write_table
from tare.job import Job, stderr_is_terminal
from tare.options import assign, engine_options

app = typer.Typer(help="Time decoding, or the matrix product.")


@app.command()
def decode(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face id or folder, or a shape: llama-1b or llama-8b.")
    ] = "llama-1b",
    batch: Annotated[int, typer.Option(help="Requests that run at once.", min=1)] = 1,
    prompt_tokens: Annotated[int, typer.Option(help="Tokens in each prompt.", min=1)] = 128,
    tokens: Annotated[int, typer.Option(help="Tokens timed in each answer.", min=1)] = 64,
    repeats: Annotated[int, typer.Option(help="Runs, of which the median is taken.", min=1)] = 3,
    json: flags.Json = False,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    weights: flags.Weights = "lossless",
    kv: flags.Kv = "exact",
    draft: flags.Draft = "auto",
    deterministic: flags.Deterministic = False,
) -> None:
    """Time reading prompts and generating tokens."""
    options = _native.DecodeBenchOptions()
    options.engine = engine_options(
        device=device,
        threads=threads,
        weights=weights,
        kv=kv,
        draft=draft,
        deterministic=deterministic,
    )
    assign(options, batch=batch, prompt_tokens=prompt_tokens, tokens=tokens, repeats=repeats)
    source = _source(model)
    report = _measure(lambda watcher: _native.bench_decode(source, options, watcher))
    if json:
        write_json({"model": model, **report})
        return
    limit = f"{report['fraction_of_limit']:.0%} of {report['read_bytes_per_second'] / 1e9:.1f} GB/s"
    rows = [
        ["model", model],
        ["device", report["device_description"]],
        ["weights", describe_saving(report["weight_bytes"], report["dense_bytes"])],
        [
            "prompt",
            f"{report['prompt_tokens_per_second']:.1f} tokens/s ({batch} x {prompt_tokens})",
        ],
        ["decode", f"{report['decode_tokens_per_second']:.1f} tokens/s ({batch} x {tokens})"],
        ["memory", f"decoding reads at {limit}"],
    ]
    write_table(rows, text_columns=2)


def _source(model: str) -> os.PathLike[str] | _native.RandomModel:
    if model in _native.random_model_shapes() and not os.path.isdir(model):
        return _native.RandomModel(model)
    return hub.resolve(model, progress=stderr_is_terminal())


def _measure(call: Callable[[_native.Progress], dict[str, Any]]) -> dict[str, Any]:
    with Job(call) as job:
        try:
            report = job.result("Loading" if stderr_is_terminal() else None)
        except KeyboardInterrupt:
            os._exit(130)  # Timed runs cannot be cancelled, and leave nothing to clean up.
    say_notes(report.pop("notes"))
    return report

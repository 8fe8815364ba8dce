"""tare bench: times the engine and its kernels."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from tare import _native, hub
from tare.cli import bench_array, bench_collectives, bench_pack, bench_sparse, bench_stencil, flags
from tare.cli.output import describe_saving, say_notes, write_json, write_table
from tare.core.files import read_json
from tare.core.job import run_job, stderr_is_terminal
from tare.core.values import assign
from tare.errors import TareError
from tare.llm.options import engine_options, resolve_model
from tare.llm.settings import EngineSettings

app = typer.Typer(help="Time decoding, or one of the kernels.")
app.command()(bench_array.array)
app.command()(bench_collectives.collectives)
app.command()(bench_pack.pack)
app.command()(bench_stencil.stencil)
app.command()(bench_sparse.sparse)

WorkingSet = Annotated[
    int, typer.Option(help="Cycle through copies that take this much, to defeat caches.", min=1)
]

# Rows and columns of q/k/v, the attention's output, gate/up and down.
_LAYERS = {
    "llama-1b": [(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)],
    "llama-8b": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
}


@app.command()
@flags.with_engine_flags()
def decode(
    model: flags.ModelOrShape = "llama-1b",
    batch: Annotated[int, typer.Option(help="Requests that run at once.", min=1)] = 1,
    prompt_tokens: Annotated[int, typer.Option(help="Tokens in each prompt.", min=1)] = 128,
    tokens: Annotated[int, typer.Option(help="Tokens timed in each answer.", min=1)] = 64,
    repeats: Annotated[int, typer.Option(help="Runs, of which the median is taken.", min=1)] = 3,
    json: flags.Json = False,
    *,
    engine: EngineSettings,
) -> None:
    """Time prefill, and decoding at one token a step.

    With --draft ngram or self, also time the steps that draft and verify tokens.
    """
    options = _native.DecodeBenchOptions()
    options.engine = engine_options(**engine)
    assign(options, batch=batch, prompt_tokens=prompt_tokens, tokens=tokens, repeats=repeats)
    source = resolve_model(model, engine, options.engine, progress=stderr_is_terminal())
    report = _measure(lambda watcher: _native.bench_decode(source, options, watcher), bar="Loading")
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
        [
            "decode",
            f"{report['decode_tokens_per_second']:.1f} tokens/s ({batch} x {tokens}, no drafts)",
        ],
        ["memory", f"decoding reads at {limit}"],
    ]
    if seconds := report["draft_step_seconds"]:
        rows.append(["draft step", f"{seconds * 1e3:.2f} ms"])
    for check in report["checks"]:
        rows.append([f"check {check['drafts']} drafts", f"{check['seconds'] * 1e3:.2f} ms"])
    write_table(rows, text_columns=2)


@app.command()
@flags.with_engine_flags("revision", "device", "threads", "weights")
def matmul(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(
            help="ROWSxCOLUMNS, or one layer of a MODEL, llama-1b or llama-8b (default)."
        ),
    ] = None,
    batch: Annotated[
        list[int] | None,
        typer.Option(help="Tokens in a product. May be repeated.", min=1, max=4096),
    ] = None,
    matrix_format: Annotated[
        str,
        typer.Option("--format", help="bf16, or a layout such as int8, scaled-int4, fp8 or nf4."),
    ] = "bf16",
    sparsity: Annotated[float, typer.Option(help="The share of BF16 weights that are zeros.")] = 0,
    working_set_mb: WorkingSet = 400,
    json: flags.Json = False,
    *,
    engine: EngineSettings,
) -> None:
    """Time the product with random weights: packed, dense, and cuBLASLt's on a GPU."""
    options = _native.MatmulBenchOptions()
    options.device = engine_options(**engine).device
    options.shapes = [
        matrix for name in shapes or ["llama-8b"] for matrix in _matrices(name, engine["revision"])
    ]
    assign(options, batches=batch or None, working_set_bytes=working_set_mb * 10**6)
    assign(options, format=matrix_format, sparsity=sparsity)
    report = _measure(lambda _: _native.bench_matmul(options), bar=None)
    if json:
        write_json(report)
        return
    _write_timings(report, [_matmul_row(timing) for timing in report["timings"]])


@app.command()
@flags.with_engine_flags("device", "threads")
def attention(
    loads: Annotated[
        list[str] | None,
        typer.Argument(help="SEQUENCESxTOKENS. By default, 1x32768, 1x131072 and 16x8192."),
    ] = None,
    heads: Annotated[int, typer.Option(help="Query heads.", min=1)] = 32,
    kv_heads: Annotated[int, typer.Option(help="Heads of keys and values.", min=1)] = 8,
    head_size: Annotated[int, typer.Option(help="Elements in a head.", min=1)] = 128,
    working_set_mb: WorkingSet = 400,
    json: flags.Json = False,
    *,
    engine: EngineSettings,
) -> None:
    """Time one layer's attention in a step of decoding, with each format of KV cache."""
    options = _native.AttentionBenchOptions()
    options.device = engine_options(**engine).device
    assign(options, heads=heads, kv_heads=kv_heads, head_size=head_size)
    assign(options, loads=[_load(each) for each in loads or ()] or None)
    assign(options, working_set_bytes=working_set_mb * 10**6)
    report = _measure(lambda _: _native.bench_attention(options), bar=None)
    if json:
        write_json(report)
        return
    rows = []
    for timing in report["timings"]:
        if timing["kv"] == "exact":
            exact_seconds = timing["seconds"]
        rows.append(
            {
                "load": f"{timing['sequences']} x {timing['tokens']}",
                "kv": timing["kv"],
                "bits": f"{timing['bits_per_value']:.2f}",
                "us": f"{timing['seconds'] * 1e6:.1f}",
                "of limit": f"{timing['fraction_of_limit']:.0%}",
                "vs exact": f"{exact_seconds / timing['seconds']:.2f}x",
                "error": f"{timing['error']:.1%}",
            }
        )
    _write_timings(report, rows)


def _load(text: str) -> _native.AttentionLoad:
    if match := re.fullmatch(r"(\d{1,9})x(\d{1,9})", text):
        return _native.AttentionLoad(int(match[1]), int(match[2]))
    raise typer.BadParameter(f"expected SEQUENCESxTOKENS, such as 16x8192, not {text!r}")


def _write_timings(report: Mapping[str, Any], rows: list[dict[str, str]]) -> None:
    print(
        f"{report['device_description']}, reading {report['read_bytes_per_second'] / 1e9:.1f} GB/s"
    )
    write_table([list(rows[0]), *(list(row.values()) for row in rows)], text_columns=2)


def _matrices(name: str, revision: str | None) -> list[_native.MatrixShape]:
    if match := re.fullmatch(r"(\d{1,9})x(\d{1,9})", name):
        return [_native.MatrixShape(int(match[1]), int(match[2]))]
    if name in _LAYERS and not os.path.isdir(name):
        return [_native.MatrixShape(*shape) for shape in _LAYERS[name]]

    path = hub.resolve(name, revision=revision, need=hub.Need.CONFIG) / "config.json"
    config = read_json(path)
    config = config.get("text_config", config)
    try:
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        heads = config["num_attention_heads"]
        head = config.get("head_dim") or hidden // heads
        projected = head * (heads + 2 * (config.get("num_key_value_heads") or heads))
        layer = [(projected, hidden), (hidden, head * heads), (2 * inner, hidden), (hidden, inner)]
        return [_native.MatrixShape(*shape) for shape in layer]
    except (KeyError, TypeError, ZeroDivisionError):
        raise TareError(f"{path}: does not state a layer's sizes; give ROWSxCOLUMNS") from None


def _matmul_row(timing: Mapping[str, Any]) -> dict[str, str]:
    seconds = timing["seconds"]
    row = {
        "matrix": f"{timing['rows']} x {timing['columns']}",
        "format": timing["format"],
        "bits": f"{timing['bits_per_weight']:.2f}",
        "batch": str(timing["batch"]),
        "us": f"{seconds * 1e6:.1f}",
        "of limit": f"{timing['fraction_of_limit']:.0%}",
    }
    for peer, key in (("dense", "dense_seconds"), ("cuBLASLt", "library_seconds")):
        if timing[key]:
            row[f"{peer} us"] = f"{timing[key] * 1e6:.1f}"
            row[f"vs {peer}"] = f"{timing[key] / seconds:.2f}x"
    return row


def _measure(call: Callable[[_native.Progress], dict[str, Any]], bar: str | None) -> dict[str, Any]:
    report = run_job(call, bar)
    say_notes(report.pop("notes"))
    return report

"""tare convert: smaller weights, and what they cost in quality."""

import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tare.cli import flags
from tare.cli.archive import Force
from tare.cli.output import describe_bytes, describe_saving, say, write_json, write_table
from tare.cli.progress import showing_progress
from tare.llm import conversion


def _calibration(text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Calibration", **limits)


@flags.with_engine_flags("revision", "base", "device", "threads")
def convert(
    source: Annotated[str, typer.Argument(help="A Hugging Face id or folder.")],
    destination: Annotated[str, typer.Argument(help="The folder to create.")],
    format: Annotated[
        Literal["int8", "int4", "sparse", "binary"] | None,
        typer.Option(help="What the weights become."),
    ] = None,
    lora: Annotated[
        str | None,
        typer.Option(help="A LoRA adapter to merge first, or to merge only.", metavar="PATH"),
    ] = None,
    sparsity: Annotated[
        float | None,
        typer.Option(help="For sparse and binary: the share to prune, 0 to 1. By default, 0.5."),
    ] = None,
    pattern: Annotated[
        str | None, typer.Option(help="For sparse: keep N of every M weights, as in 2:4.")
    ] = None,
    calibration: Annotated[
        Path | None, _calibration("A file of UTF-8 text. By default, the model samples its own.")
    ] = None,
    calibration_tokens: Annotated[
        int | None, _calibration("The most tokens to calibrate on. By default, 4096.", min=0)
    ] = None,
    no_calibration: Annotated[
        bool, _calibration("Round plainly, and prune by magnitude alone.", "--no-calibration")
    ] = False,
    held_out_tokens: Annotated[
        int | None, _calibration("The most to measure on: 1024 by default, 0 for none.", min=0)
    ] = None,
    resident_bytes: Annotated[
        int | None, _calibration("Most bytes of weights in memory. By default, 60% of it.", min=0)
    ] = None,
    force: Force = False,
    json: flags.Json = False,
    *,
    engine: dict[str, Any],
) -> None:
    """Trade some quality for smaller, faster weights, and measure the cost."""
    if no_calibration and calibration_tokens:
        raise typer.BadParameter("--no-calibration contradicts --calibration-tokens")
    if format is None and lora is None:
        raise typer.BadParameter(
            "there is nothing to do without it or --lora", param_hint="--format"
        )
    if lora is not None and not os.path.isdir(lora):
        lora = lora.partition("=")[2] or lora  # As the other commands take it.
    start = time.perf_counter()
    with showing_progress() as on_progress:
        result = conversion.convert(
            source,
            destination,
            format or "none",
            lora=lora,
            sparsity=sparsity,
            pattern=pattern,
            calibration=calibration,
            calibration_tokens=0 if no_calibration else calibration_tokens,
            held_out_tokens=held_out_tokens,
            resident_bytes=resident_bytes,
            force=force,
            on_progress=on_progress,
            **engine,
        )
    if json:
        write_json(asdict(result) | {"seconds": time.perf_counter() - start})
    elif format is None:
        say(f"Merged {lora} into {destination}: {describe_bytes(result.stored_bytes)}")
    else:
        write_table(_rows(result, "text" if calibration else "sampled text"), text_columns=2)
    if result.too_damaged:
        cause = "its logits are not finite" if result.kl is None else f"its KL is {result.kl:.2f}"
        say(f"tare: {destination} is too damaged to use: {cause}; try a milder format or sparsity")


def _rows(result: conversion.Conversion, text: str) -> list[list[str]]:
    calibrated = f"on {result.calibration_tokens:,} tokens of {text}"
    rows = [
        ["format", result.format],
        ["bits per weight", f"{result.bits_per_weight:.2f}, metadata included"],
        ["in memory", describe_saving(result.held_bytes, result.source_bytes)],
        ["on disk", describe_bytes(result.stored_bytes)],
        ["calibrated", calibrated if result.calibration_tokens else "no"],
    ]
    if result.kl is not None:
        held_out = f"on {result.held_out_tokens:,} held-out tokens of {text}"
        rows.append(["KL divergence", f"{result.kl:.4g} nats, {held_out}"])
        rows.append(["top-1 agreement", f"{result.top1_agreement:.1%}"])
    if result.too_damaged is None:
        rows.append(["quality", "not measured"])
    elif result.too_damaged:
        rows.append(["quality", "too damaged to use"])
    return rows

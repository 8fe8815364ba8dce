"""Converts a model to a lossy format, and measures what that costs."""

import math
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tare import _native, hub
from tare.core.values import assign
from tare.errors import TareError
from tare.llm.options import engine_options

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Conversion:
    """docs/guide/convert.md defines the fields. The last three are None if nothing was measured."""

    format: str
    weights: int
    bits_per_weight: float
    held_bytes: int
    stored_bytes: int
    source_bytes: int
    calibration_tokens: int
    held_out_tokens: int = 0
    kl: float | None = None
    top1_agreement: float | None = None
    too_damaged: bool | None = None


def convert(
    source: PathLike,
    destination: PathLike,
    format: str = "none",
    *,
    lora: PathLike | None = None,
    sparsity: float | None = None,
    pattern: str | None = None,
    calibration: PathLike | None = None,
    calibration_tokens: int | None = None,
    held_out_tokens: int | None = None,
    device: str = "auto",
    threads: int | None = None,
    resident_bytes: int | None = None,
    revision: str | None = None,
    base: PathLike | None = None,
    force: bool = False,
    on_progress: Callable[[str, int, int], None] | None = None,
) -> Conversion:
    """Writes the folder `destination`, which appears only when it is whole.

    `lora` is an adapter to merge, which is all that the format "none" does.
    `calibration` is a text file; without one, the model samples its own text. `on_progress` is
    called with a stage's name, how far it has come, and its total.
    """
    formats = _native.LossyFormat.__members__
    if format not in formats:
        raise TareError(f"format must be one of {', '.join(formats)}, not {format!r}")
    options = _native.ConvertOptions()
    options.format = formats[format]
    options.device = engine_options(device=device, threads=threads).device
    assign(options, sparsity=sparsity, resident_bytes=resident_bytes, force=force)
    if pattern is not None:
        if sparsity is not None:
            raise TareError("give a sparsity or a pattern, but not both")
        options.sparsity, options.block = _parse_pattern(pattern)
    assign(options.calibration, tokens=calibration_tokens, held_out_tokens=held_out_tokens)

    downloads_show = on_progress is not None and os.isatty(2)
    folder = hub.resolve(source, revision=revision, need=hub.Need.CONVERT, progress=downloads_show)
    if base is not None:
        options.base = hub.resolve_weights(base, progress=downloads_show)
    if lora is not None:
        options.lora = hub.resolve(lora, need=hub.Need.ADAPTER, progress=downloads_show)
    _tokenize(folder, calibration, options.calibration)
    # Each call lets Python act on a signal, so there is one even if nobody watches.
    report = _native.convert(folder, destination, options, on_progress or (lambda *_: None))
    for note in report.notes:
        warnings.warn(note, stacklevel=2)

    quality = report.quality
    is_scored = quality is not None and math.isfinite(quality.kl)
    return Conversion(
        format=format,
        weights=report.weights,
        bits_per_weight=report.bits_per_weight,
        held_bytes=report.held_bytes,
        stored_bytes=report.stored_bytes,
        source_bytes=report.source_bytes,
        calibration_tokens=report.calibration_tokens,
        held_out_tokens=quality.tokens if quality else 0,
        kl=quality.kl if quality and is_scored else None,
        top1_agreement=quality.top1_agreement if quality and is_scored else None,
        too_damaged=quality.is_too_damaged if quality else None,
    )


def _parse_pattern(pattern: str) -> tuple[float, int]:
    match = re.fullmatch(r"([0-9]{1,4}):([0-9]{1,4})", pattern)
    kept, block = map(int, match.groups()) if match else (0, 0)
    if not 0 < kept <= block:
        raise TareError(f"a pattern keeps N of every M weights, as in 2:4; {pattern!r} is not one")
    return 1 - kept / block, block


def _tokenize(folder: Path, file: PathLike | None, options: _native.CalibrationOptions) -> None:
    from tare.text import corpus
    from tare.text.tokenizer import Tokenizer

    text = None if file is None else corpus.read_corpus(file)
    if not os.path.lexists(folder / "tokenizer.json"):
        if text is not None:
            raise TareError(f"{folder}: has no tokenizer.json, so it cannot read {file}")
        return
    tokenizer = Tokenizer(folder)
    start = corpus.start_token(tokenizer)
    options.prefix = [] if start is None else [start]
    if text is not None:
        # Windows are spread over the text, of which far more than they hold would be of no use.
        wanted = max(options.tokens + options.held_out_tokens, 1 << 18)
        options.text = corpus.encode_corpus(tokenizer, text, wanted)

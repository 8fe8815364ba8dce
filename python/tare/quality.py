"""Scores a model on a text, alone or beside another."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tare import _native
from tare.errors import TareError
from tare.job import Job
from tare.options import assign

if TYPE_CHECKING:
    from tare.llm import LLM


@dataclass(frozen=True)
class Quality:
    """The fields from `kl` on are None without a reference. docs/eval.md defines them all."""

    tokens: int
    context: int
    perplexity: float
    kl: float | None = None
    kl_error: float | None = None
    top1_agreement: float | None = None
    reference_perplexity: float | None = None


def measure(
    model: LLM,
    reference: LLM | None,
    text: str | Sequence[int],
    options: _native.EvalOptions,
    *,
    max_tokens: int | None,
    progress: bool,
) -> Quality:
    if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens > 0):
        raise TareError(f"max_tokens must be at least 1, not {reprlib.repr(max_tokens)}")
    if isinstance(text, str):
        tokens, start = _encode(model, text, max_tokens)
        assign(options, start_token=start)
        if reference is not None and reference.has_tokenizer:
            same_ids = reference.tokenizer.vocabulary() == model.tokenizer.vocabulary()
            if not same_ids or _encode(reference, text, max_tokens) != (tokens, start):
                raise TareError("the models cannot be compared: their tokenizers differ")
    elif isinstance(text, Sequence) and all(_is_id(token) for token in text):
        tokens = [int(token) for token in text[:max_tokens]]
    else:
        raise TareError(f"a text is a string or token ids, not {reprlib.repr(text)}")

    other = None if reference is None else reference.engine
    with Job(lambda watch: _native.evaluate(model.engine, other, tokens, options, watch)) as job:
        return Quality(**job.result("Scoring" if progress else None, in_bytes=False))


def _encode(model: LLM, text: str, max_tokens: int | None) -> tuple[list[int], int | None]:
    from tare.text import corpus

    tokenizer = model.tokenizer
    return corpus.encode_corpus(tokenizer, text, max_tokens), corpus.start_token(tokenizer)


def _is_id(value: object) -> bool:
    return isinstance(value, int) and abs(value) < 1 << 31

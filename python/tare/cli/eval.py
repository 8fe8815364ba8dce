"""tare eval: the perplexity of a text, and the divergence from another model or setting."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tare.cli import flags
from tare.cli.output import write_json, write_table
from tare.llm.api import LLM
from tare.llm.quality import Quality
from tare.llm.settings import EngineSettings


def _reference(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Reference")


@flags.with_engine_flags()
def evaluate(
    model: Annotated[str, typer.Argument(help="A Hugging Face id or folder, or a GGUF file.")],
    text: Annotated[Path, typer.Option(help="A file of UTF-8 text.")],
    context: Annotated[
        int | None, typer.Option(help="Tokens in each window. By default, 512.", min=2)
    ] = None,
    unscored: Annotated[
        int, typer.Option(help="Tokens at the start of each window that are not scored.", min=1)
    ] = 1,
    max_tokens: Annotated[
        int | None, typer.Option(help="Take only this many of the text's tokens.", min=1)
    ] = None,
    retrieval: Annotated[
        int | None,
        typer.Option(help="Also hide so many numbers in a window, and ask for each.", min=1),
    ] = None,
    json: flags.Json = False,
    against: Annotated[
        str | None, _reference("The model to compare with. It may be MODEL itself.")
    ] = None,
    against_device: Annotated[
        str | None, flags.device_option("Its device. By default, --device.", "Reference")
    ] = None,
    against_weights: Annotated[
        Literal["lossless", "dense"] | None, _reference("Its weights. By default, lossless.")
    ] = None,
    *,
    engine: EngineSettings,
) -> None:
    """Measure the perplexity of a text, and KL divergence from another model or setting."""
    from tare.retrieval import retrieval_rate
    from tare.text.corpus import read_corpus

    corpus = read_corpus(text)
    engine["max_sequences"] = 1
    if engine["kv"] != "exact":
        engine["deterministic"] = True  # A GPU then prefills with the decode kernels.
    llm = LLM(model, **engine)
    reference = None
    if against is None and (against_device or against_weights):
        against = model
    if against is not None:
        engine |= EngineSettings(
            revision=engine["revision"] if against == model else None,
            base=engine["base"] if against == model else None,
            device=against_device or engine["device"],
            weights=against_weights or "lossless",
            dtype="auto",
            kv="exact",
            kv_calibration=None,
            draft="none",
        )
        reference = LLM(against, **engine)
    quality = llm.evaluate(
        corpus, against=reference, context=context, unscored=unscored, max_tokens=max_tokens
    )
    rates = {
        key: retrieval_rate(each, corpus, context=quality.context, trials=retrieval)
        for key, each in (("retrieval", llm), ("reference_retrieval", reference))
        if retrieval and each
    }
    if json:
        write_json({"model": model, "against": against, **asdict(quality), **rates})
    else:
        found = [[key.replace("_", " "), f"{rate:.0%}"] for key, rate in rates.items()]
        write_table(_rows(quality) + found, text_columns=2)


def _rows(quality: Quality) -> list[list[str]]:
    rows = [
        ["scored", f"{quality.tokens:,} tokens, in windows of {quality.context:,}"],
        ["perplexity", f"{quality.perplexity:.4f}"],
    ]
    if quality.kl is not None:
        rows += [
            ["reference perplexity", f"{quality.reference_perplexity:.4f}"],
            ["KL divergence", f"{quality.kl:.4g} +/- {quality.kl_error:.2g} nats"],
            ["top-1 agreement", f"{quality.top1_agreement:.2%}"],
        ]
    return rows

"""Flags that mean the same in every command."""

from typing import Annotated, Any, Literal

import typer


def _engine(text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Engine", **limits)


Device = Annotated[Literal["auto", "cpu", "cuda"], _engine("auto takes a GPU if one can be used.")]
Threads = Annotated[int | None, _engine("Host threads. By default, one for each core.", min=0)]
Weights = Annotated[Literal["lossless", "dense"], _engine("dense turns packing off.")]
Kv = Annotated[Literal["exact"], _engine("How the KV cache is held.")]
Draft = Annotated[Literal["auto", "none"], _engine("Speculative decoding. Both decode plainly.")]
Deterministic = Annotated[
    bool, _engine("On a GPU, make results independent of batching.", "--deterministic")
]
MaxContext = Annotated[
    int | None, _engine("Most tokens in a prompt and its answer. By default, the model's.", min=0)
]
Base = Annotated[str | None, typer.Option(help="The model whose differences an archive holds.")]

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

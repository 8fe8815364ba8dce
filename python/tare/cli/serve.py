"""tare serve: an OpenAI-compatible server."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tare.cli import flags
from tare.cli.output import describe_saving, say
from tare.files import read_text
from tare.llm import LLM
from tare.options import EngineSettings
from tare.serve.settings import Settings

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def _count(text: str) -> int:
    """As vLLM writes them: 8k is 8,000, 8K is 8,192, and auto or -1 is the default."""
    if text in ("auto", "-1"):
        return 0
    if not (match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)([kmgKMG]?)", text)):
        raise typer.BadParameter(f"{text!r} is not a number such as 8192, 8k or 8K")
    return int(float(match[1]) * _UNITS[match[2]])


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


def _size(text: str, *names: str) -> Any:
    return _option("Capacity", text, *names, parser=_count, metavar="N")


@flags.with_engine_flags
def serve(
    model: flags.ModelOrShape,
    host: Annotated[str, _option("Access", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("Access", "0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, _option("Access", "Require this bearer token. By default, $TARE_API_KEY.")
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None, _option("Access", "A Host header to accept, or *. May be repeated.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, _option("Access", "A web origin to accept, or *. May be repeated.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, _option("Text", "The model's name in the API. May be repeated.")
    ] = None,
    chat_template: Annotated[
        str | None, _option("Text", "A Jinja file or source, or one of the model's by name.")
    ] = None,
    tool_call_parser: Annotated[
        Literal["auto", "hermes", "llama3_json"], _option("Text", "auto reads the template.")
    ] = "auto",
    stream_interval_ms: Annotated[
        float, _option("Text", "Send a stream's tokens this often; 0, at once.", min=0, max=1000)
    ] = Settings.stream_seconds * 1000,
    max_model_len: Annotated[
        int | None,
        _size("Most tokens in a prompt and its answer.", "--max-model-len", "--max-context"),
    ] = None,
    max_num_seqs: Annotated[int, _option("Capacity", "Answers that run at once.", min=1)] = 64,
    max_queue: Annotated[int, _option("Capacity", "Answers that may wait.", min=0)] = 1024,
    max_num_batched_tokens: Annotated[int | None, _size("Most prompt tokens in a step.")] = None,
    gpu_memory_utilization: Annotated[
        float | None,
        _option("Capacity", "The share of free memory for weights and KV cache.", min=0, max=1),
    ] = None,
    kv_cache_memory_bytes: Annotated[int | None, _size("The size of the KV cache.")] = None,
    enable_prefix_caching: Annotated[bool, _option("Capacity", "Reuse prompts' pages.")] = True,
    shutdown_timeout: Annotated[
        float, _option("Capacity", "Seconds for requests to finish after SIGTERM.", min=0)
    ] = Settings.drain_seconds,
    base: flags.Base = None,
    # vLLM needs this for what is always on here.
    enable_auto_tool_choice: Annotated[
        bool, typer.Option("--enable-auto-tool-choice", hidden=True)
    ] = False,
    *,
    engine: EngineSettings,
) -> None:
    """Serve a model through OpenAI's API, with a chat page."""
    from tare.serve import server

    api_key = os.environ.get("TARE_API_KEY") if api_key is None else api_key
    if api_key is not None and not api_key.strip():
        raise typer.BadParameter("the key is empty", param_hint="--api-key or TARE_API_KEY")
    settings = Settings(
        names=served_model_name or [model],
        host=host,
        api_key=api_key and api_key.strip(),
        allowed_hosts=_listed(allowed_hosts, "--allowed-hosts"),
        allowed_origins=_listed(allowed_origins, "--allowed-origins"),
        capacity=max_num_seqs + max_queue,
        tool_call_parser=tool_call_parser,
        stream_seconds=stream_interval_ms / 1000,
        drain_seconds=shutdown_timeout,
    )
    engine |= EngineSettings(
        max_context=max_model_len,
        max_sequences=max_num_seqs,
        step_tokens=max_num_batched_tokens,
        kv_bytes=kv_cache_memory_bytes,
        memory_fraction=gpu_memory_utilization,
        prefix_cache=enable_prefix_caching,
    )
    with server.bind(host, port) as listener:
        llm = LLM(model, chat_template=_template(chat_template), base=base, **engine)
        if chat_template and "{" not in llm.chat_format.source(with_tools=False):
            why = f"{chat_template!r} is no file, Jinja source or name of a template"
            raise typer.BadParameter(why, param_hint="--chat-template")
        info = llm.info
        saving = describe_saving(info.weight_bytes, info.dense_bytes)
        say(f"[{info.device_description}; context {info.context}; weights {saving}]")
        server.serve(llm, settings, listener, say)


def _template(value: str | None) -> str | None:
    return read_text(Path(value)) if value and os.path.exists(value) else value


def _listed(values: list[str] | None, flag: str) -> list[str]:
    """vLLM gives such a list in JSON."""
    listed: list[str] = []
    for value in values or []:
        try:
            listed += map(str, json.loads(value)) if value.startswith('["') else [value]
        except ValueError:
            raise typer.BadParameter(f"{value!r} is not valid JSON", param_hint=flag) from None
    return listed

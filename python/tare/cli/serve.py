"""tare serve: an OpenAI-compatible server."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import typer

from tare import ranks
from tare.cli import flags, prefixes
from tare.cli.output import describe_saving, say
from tare.core.files import read_text
from tare.llm.api import LLM
from tare.llm.options import engine_options
from tare.llm.settings import EngineSettings
from tare.serve.settings import Prefill, Settings
from tare.text.conversation.syntax import SYNTAXES

ToolCallParser: Any = Literal[("auto", *sorted(SYNTAXES))]

_FOR_THE_FIRST = ("revision", "base", "task", "lora", "kv_calibration")


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


@flags.with_engine_flags()
def serve(
    models: Annotated[
        list[str],
        typer.Argument(
            help="Hugging Face ids or folders, or a shape such as llama-1b.", metavar="MODEL..."
        ),
    ],
    host: Annotated[str, _option("Access", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("Access", "0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        list[str] | None,
        _option("Access", "A bearer token to require. May be repeated. By default, $TARE_API_KEY."),
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None, _option("Access", "A Host header to accept, or *. May be repeated.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, _option("Access", "A web origin to accept, or *. May be repeated.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, _option("Text", "The first model's name in the API. May be repeated.")
    ] = None,
    chat_template: Annotated[
        str | None, _option("Text", "A Jinja file or source, or one of the model's by name.")
    ] = None,
    tool_call_parser: Annotated[
        ToolCallParser, _option("Text", "The syntax of calls. auto finds the model's.")
    ] = "auto",
    stream_interval_ms: Annotated[
        float, _option("Text", "Send a stream's tokens this often; 0, at once.", min=0, max=1000)
    ] = Settings.stream_seconds * 1000,
    max_queue: Annotated[int, _option("Capacity", "Answers that may wait.", min=0)] = 1024,
    shutdown_timeout: Annotated[
        float, _option("Capacity", "Seconds for requests to finish after SIGTERM.", min=0)
    ] = Settings.drain_seconds,
    load_prefix: prefixes.Load = None,
    kv_floor: prefixes.Floor = "lossless",
    serve_kv: Annotated[
        bool, prefixes.option("Prefill for other servers, at /v1/kv.", "--serve-kv")
    ] = False,
    prefill_url: Annotated[
        list[str] | None,
        prefixes.option("A server with --serve-kv, for disaggregated prefill. May be repeated."),
    ] = None,
    prefill_api_key: Annotated[
        str | None, prefixes.option("Its key. By default, $TARE_PREFILL_API_KEY.")
    ] = None,
    prefill_min_tokens: Annotated[
        int, prefixes.option("Fewer uncached tokens are prefilled here.", min=1)
    ] = Prefill.min_tokens,
    prefill_timeout: Annotated[
        float, prefixes.option("Seconds to wait for each 256 tokens.", min=0.01, max=86400)
    ] = Prefill.timeout,
    prefill_profile: Annotated[
        Literal["auto", "raw", "lossless", "high", "medium", "low"],
        prefixes.option("auto picks the fastest within the floor."),
    ] = "auto",
    # vLLM needs this for what is always on here.
    enable_auto_tool_choice: Annotated[
        bool, typer.Option("--enable-auto-tool-choice", hidden=True)
    ] = False,
    *,
    engine: EngineSettings,
) -> None:
    """Serve models through OpenAI's and Anthropic's APIs, with a chat page."""
    from tare.serve import server

    model, *others = models
    if others and ranks.launched() > 1:
        raise typer.BadParameter("ranks share only one model", param_hint="MODEL")
    if not engine["prefix_cache"] and (load_prefix or serve_kv or prefill_url):
        why = "prefixes are loaded, sent and received through that cache"
        raise typer.BadParameter(why, param_hint="--no-enable-prefix-caching")
    prefixes.require_within(prefill_profile, kv_floor, "--prefill-profile")
    prefill = Prefill(
        urls=[_peer_url(url) for url in dict.fromkeys(prefill_url or ())],
        api_key=_peer_key(prefill_api_key),
        min_tokens=prefill_min_tokens,
        timeout=prefill_timeout,
        profile=prefill_profile,
    )
    settings = Settings(
        names=served_model_name or [model],
        further_names=others,
        host=host,
        api_keys=_keys(api_key),
        allowed_hosts=_listed(allowed_hosts, "--allowed-hosts"),
        allowed_origins=_listed(allowed_origins, "--allowed-origins"),
        capacity=engine_options(**engine).max_sequences + max_queue,
        tool_call_parser=tool_call_parser,
        stream_seconds=stream_interval_ms / 1000,
        drain_seconds=shutdown_timeout,
        kv_floor=kv_floor,
        serves_kv=serve_kv,
        prefill=prefill,
    )
    if ranks.launched() > 1 and (serve_kv or prefill_url):
        why = "keys and values cannot be sent or received across ranks"
        raise typer.BadParameter(why, param_hint="--serve-kv or --prefill-url")
    if not ranks.lead_or_follow(model, engine):
        return
    with server.bind(host, port) as listener:
        llm = LLM(model, chat_template=_template(chat_template), **engine)
        if chat_template and "{" not in llm.chat_format.source(with_tools=False):
            why = f"{chat_template!r} is no file, Jinja source or name of a template"
            raise typer.BadParameter(why, param_hint="--chat-template")
        shared: Any = {name: value for name, value in engine.items() if name not in _FOR_THE_FIRST}
        llms = [llm, *(LLM(other, **shared) for other in others)]
        for info in (each.info for each in llms):
            saving = describe_saving(info.weight_bytes, info.dense_bytes)
            say(f"[{info.device_description}; context {info.context}; weights {saving}]")
        prefixes.load_all(llm, load_prefix, kv_floor)
        server.serve(llms, settings, listener, say)


def _keys(given: list[str] | None) -> list[str]:
    """The environment's variable has one on each line."""
    if not given and "TARE_API_KEY" in os.environ:
        given = os.environ["TARE_API_KEY"].strip().split("\n")
    keys = [key.strip() for key in given or ()]
    if not all(keys):
        raise typer.BadParameter("the key is empty", param_hint="--api-key or TARE_API_KEY")
    return keys


def _peer_url(url: str) -> str:
    """Without the /v1 that clients of OpenAI's API end it with."""
    try:
        parts = urlsplit(url)
        is_plain = "@" not in parts.netloc and not (parts.query or parts.fragment)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            return url.rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    why = "it must be like http://HOST:PORT, with no password or query"
    raise typer.BadParameter(why, param_hint="--prefill-url")


def _peer_key(key: str | None) -> str | None:
    key = (os.environ.get("TARE_PREFILL_API_KEY", "") if key is None else key).strip()
    if not key.isprintable():
        raise typer.BadParameter("the key has a control character", param_hint="--prefill-api-key")
    return key or None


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

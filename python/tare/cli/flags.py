"""Flags that mean the same in every command. Most follow from the records in llm/settings.py."""

import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

import typer

from tare import ranks
from tare.core.values import read_size
from tare.errors import TareError
from tare.llm.options import engine_options, native_default
from tare.llm.settings import ENGINE_OPTIONS, GENERATION_OPTIONS, Option
from tare.llm.vllm_names import VLLM_NAMES, VllmName, translate

Command = Callable[..., None]
#: A parameter's annotation, as typer reads it, and its default.
Flag = tuple[Any, object]


def _dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def _switch(name: str) -> str:
    return f"{_dashed(name)}/{_dashed('no_' + name)}"


def _parse_count(text: str) -> int:
    """As vLLM writes them: 8k is 8,000, 8K is 8,192, and auto or -1 is the default."""
    if text in ("auto", "-1"):
        return 0
    if (count := read_size(str(text))) is None:
        raise typer.BadParameter(f"{text!r} is not a number such as 8192, 8k or 8K")
    return count


def _checked_as(name: str) -> Callable[[str | None], str | None]:
    """A callback that makes a bad value of that engine option a mistake of usage."""

    def callback(text: str | None) -> str | None:
        try:
            setting: Any = {name: text}
            engine_options(**setting)
        except TareError as error:
            raise typer.BadParameter(str(error)) from None
        return text

    return callback


def _flag(name: str, hint: Any, option: Option, default: Any = None, **details: Any) -> Flag:
    """`default` is the native one. Where that is zero or empty, the flag's is None."""
    kind = get_args(hint)[0] if isinstance(hint, UnionType) else hint
    flag, metavar = option.flag or _dashed(name), option.metavar
    if get_origin(kind) is Sequence:
        kind, default = list[get_args(kind)[0]], None  # type: ignore[misc]
        details["callback"] = _checked_as(name) if option.parse else None
    elif kind is bool:
        flag = flag if default is False else _switch(name)
    elif option.takes_units:
        details["parser"], metavar, default = _parse_count, "N", default or None
    elif kind is not str:
        details["min"], details["max"], default = option.least, option.most, default or None
    else:
        details["callback"] = _checked_as(name) if name in ENGINE_OPTIONS else None
        if isinstance(default, enum.Enum):
            metavar = metavar or f"[{'|'.join(type(default).__members__)}]"
        default = default.name if isinstance(default, enum.Enum) else None
    alias = f" Also {_dashed(option.vllm)}." if option.vllm and option.vllm != name else ""
    declared = typer.Option(flag, help=option.help + alias, metavar=metavar, **details)
    return Annotated[kind | None, declared], default


def _vllm_flag(name: str, known: VllmName) -> Flag:
    """These are hidden, and `translate` turns their values into Tare's."""
    if known.option and not known.values:
        hint, option = ENGINE_OPTIONS[known.option]
        return _flag(name, hint, option._replace(flag=None), hidden=True)
    if known.is_switch:
        return Annotated[bool | None, typer.Option(_switch(name), hidden=True)], None
    names = filter(None, [_dashed(name), known.short])
    return Annotated[str | None, typer.Option(*names, hidden=True)], None


_ENGINE = {
    name: _flag(name, *record, native_default(name), rich_help_panel="Engine")
    for name, record in ENGINE_OPTIONS.items()
}
_SAMPLING = {
    name: _flag(name, *record, rich_help_panel="Sampling (by default, the model's)")
    for name, record in GENERATION_OPTIONS.items()
}
_VLLM = {name: _vllm_flag(name, known) for name, known in VLLM_NAMES.items() if name not in _ENGINE}


def _gathered(keyword: str, flags: Mapping[str, Flag]) -> Callable[[Command], Command]:
    """Gives a command those `flags` that it lacks. It receives them as one dictionary."""

    def decorate(command: Command) -> Command:
        own = dict(inspect.signature(command).parameters)
        del own[keyword]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=hint, default=value)
            for name, (hint, value) in flags.items()
            if name not in own
        ]

        @functools.wraps(command)
        def flagged(**values: Any) -> None:
            given = {each.name: values.pop(each.name) for each in added}
            try:
                given = translate(given, ranks.launched()) if keyword == "engine" else given
            except TareError as error:
                raise typer.BadParameter(str(error)) from None
            command(**values, **{keyword: given})

        flagged.__signature__ = inspect.Signature([*own.values(), *added])  # type: ignore[attr-defined]
        return flagged

    return decorate


def with_engine_flags(*names: str) -> Callable[[Command], Command]:
    """Adds the named flags, or else all of the engine's and vLLM's, as the keyword `engine`."""
    return _gathered("engine", {name: _ENGINE[name] for name in names} or _ENGINE | _VLLM)


with_sampling_flags = _gathered("sampling", _SAMPLING)


def device_option(text: str, panel: str | None = None) -> Any:
    names, check = ENGINE_OPTIONS["device"][1].metavar, _checked_as("device")
    return typer.Option(help=text, metavar=names, callback=check, rich_help_panel=panel)


# For the commands on archives, which run no engine.
Base = Annotated[str | None, get_args(_ENGINE["base"][0])[1]]
Revision = Annotated[str | None, get_args(_ENGINE["revision"][0])[1]]
Threads = Annotated[int | None, get_args(_ENGINE["threads"][0])[1]]

ModelOrShape = Annotated[
    str,
    typer.Argument(
        help="A hub id, a folder, a GGUF file, or a shape: llama-1b, llama-8b or qwen3-30b-a3b."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

"""Users' options, as `settings` declares them, to the engine's structs."""

import os
import reprlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tare import _native, hub
from tare.core.values import assign, parse_device
from tare.errors import TareError
from tare.llm.settings import ENGINE_OPTIONS, EngineSettings, GenerationOptions
from tare.llm.vllm_names import translate
from tare.text.images import images_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MAX_CALIBRATION_TOKENS = 1 << 16


def engine_options(**settings: "Unpack[EngineSettings]") -> _native.EngineOptions:
    """Reads no file: the settings that name one are left to `resolve_model`."""
    ranks = settings.get("ranks")
    given = translate(settings, ranks.size if isinstance(ranks, _native.Transport) else 1)
    require_known(given, EngineSettings.__annotations__)
    options = _native.EngineOptions()
    for name, value in given.items():
        is_file = name == "kv_calibration" and isinstance(value, str | os.PathLike)
        if value is None or is_file or name in ("revision", "base"):
            continue
        if name == "device":
            options.device.device, options.device.gpu = parse_device(name, value)
            continue
        if name in ENGINE_OPTIONS and (parse := ENGINE_OPTIONS[name][1].parse):
            value = parse(name, value)
        assign(_struct_with(name, options), **{name: value})
    return options


def native_default(name: str) -> Any:
    """The value that the library gives an engine option, or None if it has no such field."""
    return getattr(_struct_with(name, _native.EngineOptions()), name, None)


def resolve_model(
    model: str | os.PathLike[str],
    settings: EngineSettings,
    options: _native.EngineOptions,
    *,
    progress: bool,
) -> Path | _native.RandomModel:
    """Finds a folder, a Hugging Face id or a shape with random weights, and fetches what it must.

    It also completes `options` with the archive's base, the adapters and the calibration's tokens.
    """
    revision, source = settings.get("revision"), None
    if model not in _native.random_model_shapes() or os.path.isdir(model) or revision is not None:
        source = hub.resolve(model, revision=revision, progress=progress)
    if isinstance(path := settings.get("kv_calibration"), str | os.PathLike):
        options.kv_calibration = _calibration_tokens(path, source)
    if (base := settings.get("base")) is not None:
        options.base = hub.resolve_weights(base, progress=progress)
    options.lora = {
        name: hub.resolve(str(path), need=hub.Need.ADAPTER, progress=progress)
        for name, path in options.lora.items()
    }
    return source or _native.RandomModel(str(model))


def make_request(prompt: Sequence[int], options: GenerationOptions) -> _native.Request:
    """Takes all of `options` but the stop strings, which the engine knows nothing of."""
    request = _native.Request()
    try:
        request.prompt = prompt
    except TypeError:
        raise TareError(f"a prompt is text or token ids, not {reprlib.repr(prompt)}") from None
    for image in images_of(prompt):
        request.add_image(*image)
    require_known(options, GenerationOptions.__annotations__)
    for name, value in options.items():
        if name != "stop":
            assign(request if hasattr(request, name) else request.sampling, **{name: value})
    return request


def _struct_with(name: str, options: _native.EngineOptions) -> object:
    return options.device if hasattr(options.device, name) else options


def _calibration_tokens(path: str | os.PathLike[str], folder: Path | None) -> list[int]:
    from tare.text import corpus, has_tokenizer, tokenizer

    if folder is None or not has_tokenizer(folder):
        raise TareError("the model has no tokenizer.json, so kv_calibration takes only token ids")
    text = corpus.read_corpus(path)
    return corpus.encode_corpus(tokenizer.Tokenizer(folder), text, _MAX_CALIBRATION_TOKENS)


def require_known(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise TareError(f"unknown option {name!r}; the options are {', '.join(known)}")

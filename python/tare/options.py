"""Users' options to the engine's structs. The engine itself checks their ranges."""

import os
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from tare import _native, hub
from tare.errors import TareError

CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "weights": ("lossless", "dense"),
    "kv": ("exact",),
    "draft": ("auto", "none"),
}


class GenerationOptions(TypedDict, total=False):
    """Sampling options that are absent or None come from the model's generation_config.json."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: dict[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_tokens: Sequence[int] | None
    ignore_eos: bool | None
    cache_salt: str | None


def model_source(model: str | os.PathLike[str], *, progress: bool) -> Path | _native.RandomModel:
    """A folder, a Hugging Face id, or the name of a shape with random weights."""
    if model in _native.random_model_shapes() and not os.path.isdir(model):
        return _native.RandomModel(str(model))
    return hub.resolve(model, progress=progress)


def engine_options(
    *,
    device: str = "auto",
    threads: int | None = None,
    weights: str = "lossless",
    kv: str = "exact",
    draft: str = "auto",
    deterministic: bool = False,
    max_context: int | None = None,
    max_sequences: int | None = None,
    step_tokens: int | None = None,
    kv_bytes: int | None = None,
    memory_fraction: float | None = None,
    prefix_cache: bool = True,
) -> _native.EngineOptions:
    for name, value in {"device": device, "weights": weights, "kv": kv, "draft": draft}.items():
        if value not in CHOICES[name]:
            raise TareError(f"{name} must be {' or '.join(CHOICES[name])}, not {value!r}")
    options = _native.EngineOptions()
    options.device.device = _native.Device[device]
    options.device.weights = _native.Weights[weights]
    assign(options.device, threads=threads, deterministic=deterministic)
    assign(options, max_context=max_context, max_sequences=max_sequences, step_tokens=step_tokens)
    assign(options, kv_bytes=kv_bytes, memory_fraction=memory_fraction, prefix_cache=prefix_cache)
    return options


def make_request(prompt: Sequence[int], options: GenerationOptions) -> _native.Request:
    """Takes all of `options` but the stop strings, which the engine knows nothing of."""
    request = _native.Request()
    try:
        request.prompt = prompt
    except TypeError:
        raise TareError(f"a prompt is text or token ids, not {reprlib.repr(prompt)}") from None
    for name, value in options.items():
        if name not in GenerationOptions.__annotations__:
            known = ", ".join(GenerationOptions.__annotations__)
            raise TareError(f"unknown option {name!r}; the options are {known}")
        if name != "stop":
            assign(request if hasattr(request, name) else request.sampling, **{name: value})
    return request


def assign(struct: object, /, **fields: Any) -> None:
    """Sets those fields of a native struct that are not None."""
    for name, value in fields.items():
        try:
            if value is not None:
                setattr(struct, name, value)
        except TypeError:
            raise TareError(f"{name} cannot be {reprlib.repr(value)}") from None

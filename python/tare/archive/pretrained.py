"""Lets transformers' `from_pretrained` load packed models.

transformers has no hook for a new kind of file, so two of its functions are wrapped: the one that
finds a model's weights, and the one that reads any file that is not safetensors.
"""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

from tare.archive.tensors import safe_open
from tare.errors import TareError

_ENDING = ".safetensors.tare"
_FINDER, _READER = "_get_resolved_checkpoint_files", "load_state_dict"

Found = tuple[list[str] | None, dict[str, Any] | None]


def enable_transformers() -> None:
    """From now on, `from_pretrained` takes a packed folder or repository. Others load as before."""
    try:
        module = importlib.import_module("transformers.modeling_utils")
    except ImportError:
        raise TareError("transformers and PyTorch are not both installed") from None
    if not (hasattr(module, _FINDER) and hasattr(module, "LoadStateDictConfig")):
        raise TareError("archives load only in version 5 of transformers: use `tare unpack`")
    for name, wrapper in ((_FINDER, _find), (_READER, _read)):
        original = getattr(module, name)
        if getattr(original, "func", None) is not wrapper:
            setattr(module, name, functools.partial(wrapper, original))


def _find(original: Callable[..., Found], *args: Any, **options: Any) -> Found:
    try:
        files, metadata = original(*args, **options)
    except OSError:
        if packed := _find_packed(**options):
            return packed
        raise
    # The shards that an index in a folder lists are not checked to exist.
    is_whole = all(map(os.path.exists, files or ()))
    return (None if is_whole else _find_packed(**options)) or (files, metadata)


def _find_packed(
    pretrained_model_name_or_path: Any = None,
    variant: str | None = None,
    download_kwargs: Any = None,
    **_: Any,
) -> Found | None:
    hub = importlib.import_module("transformers.utils.hub")

    def fetch(name: str) -> str | None:
        try:
            path = hub.cached_file(pretrained_model_name_or_path, name, **download_kwargs or {})
        except OSError:
            return None
        return path and str(path)

    infix = f".{variant}" if variant else ""
    if single := fetch(f"model{infix}{_ENDING}"):
        return [single], None
    if not (index := fetch(f"model.safetensors.index{infix}.json")):
        return None
    _, metadata = hub.get_checkpoint_shard_files(os.path.dirname(index), index)
    names = sorted({*metadata["weight_map"].values()})
    files = [path for name in names if (path := fetch(f"{name}.tare") or fetch(name))]
    # transformers chooses its reader by the first file's name.
    files.sort(key=lambda path: not path.endswith(_ENDING))
    return (files, metadata) if len(files) == len(names) else None


def _read(original: Callable[..., Any], checkpoint_file: Any, *args: Any, **options: Any) -> Any:
    if not os.fspath(checkpoint_file).endswith(_ENDING):
        return original(checkpoint_file, *args, **options)
    device = args[0] if args else options.get("map_location")
    with safe_open(checkpoint_file, device=device) as file:
        if device is None:
            # The loader takes slices, as of safetensors, and decodes each tensor as it places it.
            return {name: file.get_slice(name) for name in file.offset_keys()}
        if str(device) != "meta":
            return file.get_tensors()
        torch, module = map(importlib.import_module, ("torch", "transformers.modeling_utils"))
        return {
            name: torch.empty(
                (each := file.get_slice(name)).get_shape(),
                dtype=module.str_to_torch_dtype[each.get_dtype()],
                device="meta",
            )
            for name in file.offset_keys()
        }

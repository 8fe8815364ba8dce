"""Turns a model's name into a folder on this machine."""

import os
import re
from pathlib import Path

from tare.errors import TareError
from tare.hub.cache import Snapshot

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def resolve(model: str | os.PathLike[str], *, progress: bool = False) -> Path:
    """The folder `model`, or else the Hugging Face model of that id, downloaded if need be.

    A model in the cache is used as it is, with no network call.
    """
    name = os.fspath(model)
    if not name:
        raise TareError("the model's name is empty; expected a folder or a Hugging Face id")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise TareError(f"{name}: is a file; expected a model's folder or a Hugging Face id")
    if not isinstance(model, str) or not _HUB_ID.fullmatch(name) or "--" in name or ".." in name:
        raise TareError(f"{name}: no such folder")

    snapshot = Snapshot.of(name)
    if snapshot and snapshot.is_complete():
        return snapshot.folder

    # Importing huggingface_hub takes longer than loading a small model.
    from tare.hub.download import HubUnreachableError, download

    try:
        return download(name, progress=progress)
    except HubUnreachableError:
        if snapshot and snapshot.is_usable():
            return snapshot.folder
        raise


def resolve_weights(model: str | os.PathLike[str], *, progress: bool = False) -> Path:
    """As `resolve`, but a single file will do too."""
    name = os.path.expanduser(model)
    if os.path.exists(name):
        return Path(name)
    if name.endswith((".safetensors", ".tare")):
        raise TareError(f"{name}: no such file")
    return resolve(model, progress=progress)

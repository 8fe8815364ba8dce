"""Turns a model's name into a folder or a GGUF file on this machine."""

import os
import re
from pathlib import Path
from typing import NoReturn

from tare import _native
from tare.errors import TareError
from tare.hub import memo
from tare.hub.selection import CONFIG, Need, only_gguf

__all__ = ["Need", "resolve", "resolve_weights"]

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_TAGGED = re.compile(r"(.+):(\w[\w.-]{0,127})", re.ASCII)


def resolve(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    need: Need = Need.RUN,
    progress: bool = False,
) -> Path:
    """The folder `model`, or else the Hugging Face model of that id, downloaded if need be.

    A GGUF file will do too, and `ID:Q4_K_M` gives the repository's file of that kind.
    `revision` is a branch, a tag or a commit. A model in the cache is used with no network call.
    """
    name = os.fspath(model)
    if not name:
        raise TareError("the model's name is empty; expected a folder or a Hugging Face id")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        if need is Need.RUN and not os.path.lexists(path / CONFIG):
            _refuse_gguf_folder(path)
        return _local(path, revision)
    takes_gguf = need not in (Need.CONFIG, Need.CONVERT)
    if _native.is_gguf(path):
        return _local(path, revision) if takes_gguf else _refuse_gguf(name)
    if os.path.exists(path):
        raise TareError(f"{name}: is a file; expected a model's folder, GGUF or a Hugging Face id")
    key, tag = name, None
    if tagged := _TAGGED.fullmatch(name):
        name, tag = tagged.groups()
    elif name.endswith((".gguf", ".gguf.tare")):
        raise TareError(f"{name}: no such file")
    if not isinstance(model, str) or not _HUB_ID.fullmatch(name) or "--" in name or ".." in name:
        raise TareError(f"{key}: no such folder")
    if tag and not takes_gguf:
        _refuse_gguf(key)
    if revision is None:
        revision = "main"
    if not isinstance(revision, str) or {"", ".", ".."} & set(revision.split("/")):
        raise TareError(f"a revision is a branch, a tag or a commit, not {revision!r}")

    known = memo.recall(key, revision, need)
    if known and known.is_only_commit():
        return known.folder / known.files[0] if tag else known.folder
    if tag:
        from tare.hub.gguf import GgufRepository

        return GgufRepository(name, revision, need, progress, tag).file()

    from tare.hub.client import Repository

    return Repository(name, revision, need, progress).folder(known)


def resolve_weights(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    need: Need = Need.WEIGHTS,
    progress: bool = False,
) -> Path:
    """As `resolve`, but a single file will do too."""
    name = os.path.expanduser(model)
    if os.path.exists(name):
        return _local(Path(name), revision)
    if name.endswith((".safetensors", ".tare")):
        raise TareError(f"{name}: no such file")
    return resolve(model, revision=revision, need=need, progress=progress)


def _refuse_gguf(name: str) -> NoReturn:
    raise TareError(f"{name}: is GGUF, and this needs a model in Hugging Face's format")


def _refuse_gguf_folder(folder: Path) -> None:
    if name := only_gguf({path.name for path in folder.glob("*")}):
        raise TareError(f"{folder}: has GGUF files, such as {name}: give the path of one")


def _local(path: Path, revision: str | None) -> Path:
    if revision is not None:
        raise TareError(f"{path}: is on this machine, and only a Hugging Face id has revisions")
    return path

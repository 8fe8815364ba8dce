"""Remembers where huggingface_hub put a model: importing it is as slow as loading a small one."""

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from tare import _native
from tare.core.files import read_json
from tare.errors import TareError
from tare.hub.selection import Need

# The variables that huggingface_hub documents as moving its cache.
_CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME")
# It changes whenever commands come to need other files than an earlier memo lists.
_SELECTION = 3


@dataclass(frozen=True)
class Snapshot:
    """One commit's folder, and all the files of it that a command needs."""

    folder: Path
    files: list[str]

    def is_whole(self) -> bool:
        return all(os.path.isfile(self.folder / name) for name in self.files)

    def is_only_commit(self) -> bool:
        """Whether the cache has no other commit, to which a program could have moved a branch."""
        return os.listdir(self.folder.parent) == [self.folder.name]


def recall(hub_id: str, revision: str, need: Need) -> Snapshot | None:
    """What `remember` was last told, if those files are still there."""
    with contextlib.suppress(TareError, OSError, KeyError, TypeError):
        memo = read_json(_file_for(hub_id, revision, need))
        snapshot = Snapshot(Path(memo["folder"]), memo["files"])
        if snapshot.files and snapshot.is_whole():
            return snapshot
    return None


def remember(hub_id: str, revision: str, need: Need, snapshot: Snapshot) -> None:
    """A cache that cannot be written only makes the next start slower."""
    memo = json.dumps({"folder": str(snapshot.folder), "files": snapshot.files})
    with contextlib.suppress(TareError, OSError):
        file = _file_for(hub_id, revision, need)
        file.parent.mkdir(parents=True, exist_ok=True)
        _native.write_file(file, memo.encode(), True)


def _file_for(hub_id: str, revision: str, need: Need) -> Path:
    cache = _native.cache_location()
    if not cache.parts:
        raise TareError("there is no folder for a cache")
    key = json.dumps([_SELECTION, hub_id, revision, need.name, *map(os.getenv, _CACHE_VARIABLES)])
    return cache / "hub" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"

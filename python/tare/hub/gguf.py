"""Finds one of the GGUF files of a repository, by the tag in `ID:Q4_K_M`."""

import re
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tare.errors import TareError
from tare.hub.client import Repository
from tare.hub.memo import Snapshot, remember

_GGUF = re.compile(r"(?P<stem>.*?)(-\d{5}-of-(?P<parts>\d{5}))?\.gguf", re.IGNORECASE)
_MAX_NAMED = 40


@dataclass(frozen=True)
class GgufRepository(Repository):
    tag: str

    def file(self) -> Path:
        """The first, if it is split."""
        with self._translated_errors():
            snapshot = self._cached() or self._download_tagged()
        remember(f"{self.id}:{self.tag}", self.revision, self.need, snapshot)
        return snapshot.folder / snapshot.files[0]

    def _cached(self) -> Snapshot | None:
        if (folder := self._cached_folder()) is None:
            return None
        present = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
        models = _tagged(self._cached_listing() or present, self.tag)
        snapshots = [Snapshot(folder, files) for files in models.values()]
        return snapshots[0] if len(snapshots) == 1 and snapshots[0].is_whole() else None

    def _download_tagged(self) -> Snapshot:
        listing = self._list(self.revision, may_wait=True)
        models = _tagged(listing, self.tag)
        if len(models) != 1:
            names = ", ".join(sorted(models or _tagged(listing, ""))[:_MAX_NAMED]) or "none"
            raise TareError(
                f"{self}: the tag {self.tag} must end the name of one GGUF file, and it has {names}"
            )
        (files,) = models.values()
        if absent := [name for name in files if name not in listing]:
            raise TareError(f"{self}: has no {absent[0]}")
        # Fetching a file by a branch's name records the commit, from which the others then come.
        folder = self._fetch(files[0], self.revision).parents[files[0].count("/")]
        for name in files[1:]:
            self._fetch(name, folder.name)
        return Snapshot(folder, files)


def _tagged(listing: Set[str], tag: str) -> dict[str, list[str]]:
    """The files of each model whose name ends in the tag, or of all if it is empty."""
    ending = re.compile(rf"(^|[-._]){re.escape(tag.removesuffix('.gguf'))}$" if tag else "", re.I)
    models: dict[str, list[str]] = {}
    # A whole file comes after the parts of its split copy, and so replaces them.
    for match in filter(None, map(_GGUF.fullmatch, sorted(listing))):
        stem, count = match["stem"], int(match["parts"] or 0)
        name = PurePosixPath(stem).name
        if ending.search(name) and "mmproj" not in name and not name.startswith("."):
            parts = [f"{stem}-{part:05}-of-{count:05}.gguf" for part in range(1, count + 1)]
            models[name] = parts or [match[0]]
    return models

"""Which files a model needs, and whether the Hugging Face cache holds them.

The cache is shared with other programs, which may have fetched any part of a model:

    models--OWNER--NAME/refs/main               a commit
    models--OWNER--NAME/snapshots/COMMIT/FILE   links to whole files
    models--OWNER--NAME/.no_exist/COMMIT/FILE   marks a file that the commit does not have
    models--OWNER--NAME/trees/COMMIT.json       all the commit's files, if somebody listed them
"""

import os
from dataclasses import dataclass
from pathlib import Path

from tare.errors import TareError
from tare.files import read_json, read_text

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
# Nearly every model has these, so a snapshot without one is suspected of being partial.
USUAL_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json")
_RARER_FILES = (INDEX, "special_tokens_map.json", "chat_template.jinja", "chat_template.json")


def describes_model(name: str) -> bool:
    """Whether Tare reads this file of a repository, weights aside."""
    folder, _, file = name.partition("/")
    if folder == "additional_chat_templates":
        return file.endswith(".jinja") and "/" not in file
    return name in (CONFIG, *USUAL_FILES, *_RARER_FILES)


def weight_files(folder: Path) -> list[str]:
    """The shards that the folder's index lists, or else the name of the single file."""
    if not (folder / INDEX).is_file():
        return ["model.safetensors"]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise TareError(f"{folder / INDEX}: has no weight_map")
    for name in shards.values():
        if not isinstance(name, str) or not name.endswith(".safetensors"):
            raise TareError(f"{folder / INDEX}: lists {name!r}, which is not a safetensors file")
        if name.startswith("/") or ".." in name.split("/"):
            raise TareError(f"{folder / INDEX}: lists {name!r}, which lies outside the folder")
    return sorted(set(shards.values()))


def cache_folder() -> Path:
    """Where huggingface_hub keeps models, by the variables that it documents."""
    home = os.getenv("HF_HOME", f"{os.getenv('XDG_CACHE_HOME', '~/.cache')}/huggingface")
    folder = os.getenv("HF_HUB_CACHE", os.getenv("HUGGINGFACE_HUB_CACHE", f"{home}/hub"))
    return Path(os.path.expandvars(os.path.expanduser(folder)))


@dataclass(frozen=True)
class Snapshot:
    """One commit of a model, as far as it has been downloaded."""

    folder: Path

    @classmethod
    def of(cls, hub_id: str) -> "Snapshot | None":
        repository = cache_folder() / f"models--{hub_id.replace('/', '--')}"
        reference = repository / "refs" / "main"
        if not os.path.isfile(reference):
            return None
        return cls(repository / "snapshots" / read_text(reference).strip())

    def is_usable(self) -> bool:
        """Whether no file is known to be missing."""
        listed = filter(describes_model, self._listing())
        return all(map(self._has, [CONFIG, *weight_files(self.folder), *listed]))

    def is_complete(self) -> bool:
        """Whether the hub has nothing to add."""
        return self.is_usable() and (
            bool(self._listing())
            or all(self._has(name) or self._absence_mark(name).exists() for name in USUAL_FILES)
        )

    def mark_absent(self, name: str) -> None:
        mark = self._absence_mark(name)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()

    def _has(self, name: str) -> bool:
        return os.path.isfile(self.folder / name)

    def _listing(self) -> list[str]:
        tree = self.folder.parents[1] / "trees" / f"{self.folder.name}.json"
        return list(read_json(tree).get("files", ()))

    def _absence_mark(self, name: str) -> Path:
        return self.folder.parents[1] / ".no_exist" / self.folder.name / name

"""tare pull and tare list: the models in the Hugging Face cache."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tare import _native, hub
from tare.cli import flags
from tare.cli.output import describe_bytes, say, say_notes, write, write_json, write_table
from tare.core.job import stderr_is_terminal
from tare.errors import TareError, first_line
from tare.hub.selection import CONFIG, only_gguf, wanted_files

if TYPE_CHECKING:
    from huggingface_hub import CachedRepoInfo


def pull(
    model: Annotated[str, typer.Argument(help="A Hugging Face id, or ID:Q4_K_M for a GGUF file.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="It is a LoRA adapter.")] = False,
    revision: flags.Revision = None,
    json: flags.Json = False,
) -> None:
    """Download what running a model needs, and print its folder."""
    need = hub.Need.ADAPTER if adapter else hub.Need.RUN
    folder = hub.resolve(model, revision=revision, need=need, progress=stderr_is_terminal())
    if json:
        write_json({"model": model, "folder": str(folder)})
    else:
        write(f"{folder}\n")


def list_models(json: flags.Json = False) -> None:
    """List the models in the Hugging Face cache, and whether each can run."""
    from huggingface_hub import constants, scan_cache_dir

    cache, models = constants.HF_HUB_CACHE, []
    if Path(cache).exists():
        try:
            scan = scan_cache_dir(cache)
        except ValueError:
            raise TareError(f"{cache}: the Hugging Face cache is not a folder") from None
        say_notes(f"skipped: {first_line(warning)}" for warning in scan.warnings)
        repos = sorted(scan.repos, key=lambda repo: repo.repo_id.lower())
        models = [_describe(repo) for repo in repos if repo.repo_type == "model" and repo.revisions]
    if json:
        write_json({"cache": cache, "models": models})
    elif models:
        write_table([["model", "runs", "size"], *map(_row, models)], text_columns=2)
    else:
        say(f"tare: {cache} has no models; `tare pull ID` fetches one")


def _describe(repo: CachedRepoInfo) -> dict[str, Any]:
    """The bytes are those of all revisions. The rest is of main, or else of the newest."""
    revision = max(repo.revisions, key=lambda each: ("main" in each.refs, each.last_modified))
    folder = revision.snapshot_path
    files = {str(file.file_path.relative_to(folder)) for file in revision.files}
    status, reason = _judge(folder, files)
    return {
        "model": repo.repo_id,
        "bytes": repo.size_on_disk,
        "revision": "main" if "main" in revision.refs else revision.commit_hash,
        "folder": str(folder),
        "runs": reason is None,
        "status": status,
        "reason": reason,
    }


def _judge(folder: Path, files: set[str]) -> tuple[str, str | None]:
    """From the configuration and the files' names: no weights are read."""
    if CONFIG not in files and "adapter_config.json" in files:
        return "adapter", "it is an adapter, which runs only over its base model"
    try:
        if only_gguf(files):
            _native.check_config(folder / min(filter(_is_model, files), default=min(files)))
            return "ready", None
        _native.check_config(folder)
        absent = sorted({CONFIG, *wanted_files(folder, files, hub.Need.RUN)} - files)
    except TareError as error:
        return "unsupported", str(error).replace(f"{folder}/", "").replace(str(folder), "it")
    return ("incomplete", f"{absent[0]} is not in the cache") if absent else ("ready", None)


def _is_model(name: str) -> bool:
    return name.endswith(".gguf") and "mmproj" not in name


def _row(model: dict[str, Any]) -> list[str]:
    runs = "yes" if model["runs"] else f"no: {model['status']}"
    if model["revision"] != "main":
        runs += f", at {model['revision']}"
    return [model["model"], runs, describe_bytes(model["bytes"])]

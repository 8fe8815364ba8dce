"""tare pack, unpack and verify."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from tare import _native, hub
from tare.archive.options import archive_options
from tare.cli import flags
from tare.cli.output import describe_bytes, describe_saving, say_notes, write_json
from tare.core.job import run_job, stderr_is_terminal

Archive = Annotated[
    str, typer.Argument(help="An archive, or a folder or Hugging Face id that pack wrote.")
]
Destination = Annotated[str, typer.Argument(help="The file or folder to create.")]
Force = Annotated[bool, typer.Option("--force", help="Replace files that exist.")]


def pack(
    source: Annotated[
        str, typer.Argument(help="A safetensors, GGUF or PyTorch file, or a hub id or folder.")
    ],
    destination: Destination,
    base: Annotated[
        str | None, typer.Option(help="Store only the differences from this model.")
    ] = None,
    revision: flags.Revision = None,
    force: Force = False,
    threads: flags.Threads = None,
    json: flags.Json = False,
) -> None:
    """Make a lossless archive of a file or a model folder."""
    progress = stderr_is_terminal()
    path = hub.resolve_weights(source, revision=revision, need=hub.Need.PACK, progress=progress)
    options = archive_options(base=base, force=force, threads=threads, progress=progress)
    report = _run("Packing", lambda watcher: _native.pack(path, destination, options, watcher))
    sizes = describe_saving(report["packed_bytes"], report["unpacked_bytes"])
    _show(report, json, f"packed {_files(report['archives'])}: {sizes}", "copied")


def unpack(
    source: Archive,
    destination: Destination,
    base: flags.Base = None,
    revision: flags.Revision = None,
    force: Force = False,
    threads: flags.Threads = None,
    json: flags.Json = False,
) -> None:
    """Restore every byte of what was packed."""
    path = _packed(source, revision)
    options = archive_options(base=base or _own_base(path), force=force, threads=threads)
    report = _run("Unpacking", lambda watch: _native.unpack(path, destination, options, watch))
    size = describe_bytes(report["unpacked_bytes"])
    _show(report, json, f"unpacked {_files(report['archives'])}: {size}", "copied")


def verify(
    path: Archive,
    base: flags.Base = None,
    revision: flags.Revision = None,
    threads: flags.Threads = None,
    json: flags.Json = False,
) -> None:
    """Check that an archive, or every file of a packed folder, is whole."""
    source = _packed(path, revision)
    options = archive_options(base=base or _own_base(source), threads=threads)
    report = _run("Verifying", lambda watcher: _native.verify(source, options, watcher))
    size = describe_bytes(report["packed_bytes"])
    unchecked = report["unchecked_files"]
    fate = f"found, {unchecked} in no manifest and so unchecked" if unchecked else "checked"
    _show(report, json, f"ok: {_files(report['archives'])}, {size}", fate)


def _packed(name: str, revision: str | None) -> Path:
    progress = stderr_is_terminal()
    return hub.resolve_weights(name, revision=revision, need=hub.Need.ALL, progress=progress)


def _own_base(path: Path) -> Path | None:
    """A training checkpoint records where its base is."""
    from tare.archive import checkpoint_index as index

    is_checkpoint = os.path.exists(path / index.INDEX_FILE) and any(path.glob("rank-*.tare"))
    return index.base_of(path, index.read_index(path)) if is_checkpoint else None


def _run(title: str, call: Callable[[_native.Progress], _native.ArchiveSummary]) -> dict[str, Any]:
    start = time.perf_counter()
    summary = run_job(call, title)
    say_notes(summary.notes)
    counts = ("archives", "other_files", "unchecked_files", "unpacked_bytes", "packed_bytes")
    seconds = time.perf_counter() - start
    return {name: getattr(summary, name) for name in counts} | {"seconds": seconds}


def _show(report: dict[str, Any], json: bool, line: str, fate_of_others: str) -> None:
    if json:
        write_json(report)
    elif report["other_files"]:
        print(f"{line}; {_files(report['other_files'], 'other ')} {fate_of_others}")
    else:
        print(line)


def _files(count: int, kind: str = "") -> str:
    return f"{count} {kind}file{'' if count == 1 else 's'}"

"""tare pack, unpack and verify."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tare import _native, hub
from tare.archive.options import archive_options
from tare.cli import flags
from tare.cli.inspect_arrays import holds_arrays
from tare.cli.output import describe_bytes, describe_saving, say_notes, write_json
from tare.core.job import run_job, stderr_is_terminal

Archive = Annotated[
    str, typer.Argument(help="An archive, or a folder or Hugging Face id that pack wrote.")
]
Destination = Annotated[str, typer.Argument(help="The file or folder to create.")]
Force = Annotated[bool, typer.Option("--force", help="Replace files that exist.")]
AbsError = Annotated[
    float | None, typer.Option(help="The most that an F32 or F64 value may be off by.")
]
RelError = Annotated[
    float | None, typer.Option(help="The same, as a share of the range of each array.")
]


def pack(
    source: Annotated[
        str, typer.Argument(help="A safetensors, GGUF, PyTorch or .npy file, a folder or a hub id.")
    ],
    destination: Destination,
    base: Annotated[
        str | None, typer.Option(help="Store only the differences from this model.")
    ] = None,
    abs_error: AbsError = None,
    rel_error: RelError = None,
    fill_value: Annotated[
        float | None, typer.Option(help="With a bound, a value to keep exactly, such as -9999.")
    ] = None,
    revision: flags.Revision = None,
    force: Force = False,
    threads: flags.Threads = None,
    json: flags.Json = False,
) -> None:
    """Make an archive of a file or a model folder. Without an error bound it is lossless."""
    progress = stderr_is_terminal()
    arrays = _bound(abs_error, rel_error, fill_value)
    if arrays or source.lower().endswith(".npy"):
        file, bound = Path(source).expanduser(), arrays or _native.ArrayOptions()
        options = archive_options(base=base, force=force, threads=threads)
        call = partial(_native.pack_arrays, file, destination, bound, options)
    else:
        path = hub.resolve_weights(source, revision=revision, need=hub.Need.PACK, progress=progress)
        options = archive_options(base=base, force=force, threads=threads, progress=progress)
        call = partial(_native.pack, path, destination, options)
    report = _run("Packing", call)
    sizes = describe_saving(report["packed_bytes"], report["unpacked_bytes"])
    _show(report, json, f"packed {_files(report['archives'])}: {sizes}", "copied")


def unpack(
    source: Archive,
    destination: Destination,
    base: flags.Base = None,
    abs_error: AbsError = None,
    rel_error: RelError = None,
    revision: flags.Revision = None,
    force: Force = False,
    threads: flags.Threads = None,
    json: flags.Json = False,
) -> None:
    """Restore what was packed: every byte, or arrays within their bound or a looser one."""
    path = _packed(source, revision)
    options = archive_options(base=base or _own_base(path), force=force, threads=threads)
    bound = _bound(abs_error, rel_error) or _native.ArrayOptions()
    if holds_arrays(path):
        report = _run(
            "Unpacking", partial(_native.unpack_arrays, path, destination, bound, options)
        )
    else:
        report = _run("Unpacking", partial(_native.unpack, path, destination, options))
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
    check = _native.verify_arrays if holds_arrays(source) else _native.verify
    report = _run("Verifying", partial(check, source, options))
    size = describe_bytes(report["packed_bytes"])
    unchecked = report["unchecked_files"]
    fate = f"found, {unchecked} in no manifest and so unchecked" if unchecked else "checked"
    _show(report, json, f"ok: {_files(report['archives'])}, {size}", fate)


def _bound(
    abs_error: float | None, rel_error: float | None, fill_value: float | None = None
) -> _native.ArrayOptions | None:
    if abs_error is None and rel_error is None:
        return None
    from tare.array.views import array_options  # It imports NumPy, which is slow.

    return array_options(abs_error, rel_error, fill_value)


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

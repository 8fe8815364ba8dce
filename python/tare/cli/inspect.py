"""tare inspect: what a checkpoint holds, and what that takes in memory."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from tare import _native, hub
from tare.cli import flags
from tare.cli.inspect_archives import archives_at, inspect_archives, is_converted, write_tensors
from tare.cli.inspect_arrays import holds_arrays, inspect_arrays
from tare.cli.output import describe_saving, say_notes, write_json
from tare.core.job import run_job, stderr_is_terminal
from tare.llm.options import engine_options
from tare.llm.settings import EngineSettings


@flags.with_engine_flags("revision", "device", "threads", "weights")
def inspect(
    path: Annotated[
        str, typer.Argument(help="A safetensors or GGUF file, an archive, or a hub id or folder.")
    ],
    json: flags.Json = False,
    *,
    engine: EngineSettings,
) -> None:
    """List tensors with their formats and bits per value, or arrays' bytes against error."""
    options = engine_options(**engine).device
    source = hub.resolve_weights(path, revision=engine["revision"], progress=stderr_is_terminal())
    if holds_arrays(source):
        inspect_arrays(source, json)
        return
    archives = archives_at(source)
    if archives and not (len(archives) == 1 and is_converted(archives[0])):
        inspect_archives(source, archives, json)
        return
    if archives:
        source = archives[0]
    report = run_job(lambda watcher: _native.inspect(source, options, watcher), "Packing")
    say_notes(report.pop("notes"))
    if json:
        write_json(report)
        return

    heading = ["tensor", "dtype", "format", "shape", "stored", "held", "bits/value"]
    write_tensors(heading, report["tensors"], "stored_bytes", "held_bytes")
    print(
        f"\n{len(report['tensors'])} tensors, {report['values']:,} values, "
        f"{report['bits_per_value']:.2f} bits each on {report['device_description']}: "
        + describe_saving(report["held_bytes"], sum(map(_dense_bytes, report["tensors"])))
    )


def _dense_bytes(tensor: Mapping[str, Any]) -> int:
    """A converted or quantised matrix is stored in fewer bytes than its 16-bit type would take."""
    is_short = tensor["dtype"] in ("BF16", "F16")
    dense: int = 2 * tensor["values"] if is_short else tensor["stored_bytes"]
    return dense

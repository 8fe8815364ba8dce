"""What tare inspect says about archives."""

import math
from pathlib import Path
from typing import Any

from tare import _native
from tare.archive.options import archive_options
from tare.cli.output import describe_bytes, describe_saving, write_json, write_table


def archives_at(path: Path) -> list[Path]:
    """The file if it is an archive, or those of a folder that has no plain weights of its own."""
    if path.is_dir():
        found = [] if any(path.glob("*.safetensors")) else path.rglob("*.safetensors.tare")
        visible = (f for f in found if not any(p[0] == "." for p in f.relative_to(path).parts))
        # A link and the archive that it leads to count once.
        return sorted({file.resolve(): file for file in sorted(visible)}.values())
    return [path] if _native.is_archive(path) and not _native.is_gguf(path) else []


def is_converted(archive: Path) -> bool:
    return "tare.converted" in _native.TensorFile(archive, archive_options()).metadata()


def inspect_archives(root: Path, archives: list[Path], json: bool) -> None:
    """Reads no tensor, and so needs no base."""
    tensors: list[dict[str, Any]] = []
    bases: set[str] = set()
    for path in archives:
        file = _native.TensorFile(path, archive_options())
        base = file.base_name()
        bases |= {base} if base else set()
        for tensor in sorted(file.tensors(), key=lambda tensor: tensor.name):
            row: dict[str, Any] = {
                "name": tensor.name,
                "dtype": tensor.dtype,
                "shape": tensor.shape,
            }
            row["file"] = path.name if path == root else str(path.relative_to(root))
            row["format"] = "difference" if base else "archive"
            tensors.append(row | _sizes(math.prod(tensor.shape), tensor.bytes, tensor.stored_bytes))
    total = _sizes(
        sum(tensor["values"] for tensor in tensors),
        sum(tensor["unpacked_bytes"] for tensor in tensors),
        sum(path.stat().st_size for path in archives),
    )
    if json:
        write_json(total | {"base": ", ".join(sorted(bases)) or None, "tensors": tensors})
        return
    heading = ["tensor", "dtype", "format", "shape", "unpacked", "stored", "bits/value"]
    write_tensors(heading, tensors, "unpacked_bytes", "stored_bytes")
    print(
        f"\n{len(tensors)} tensors, {total['values']:,} values, {total['bits_per_value']:.2f} bits "
        f"each: {describe_saving(total['stored_bytes'], total['unpacked_bytes'])}"
    )
    write_table([["base:", base] for base in sorted(bases)], text_columns=2)


def _sizes(values: int, unpacked: int, stored: int) -> dict[str, Any]:
    bits = 8 * stored / values if values else 0.0
    return {
        "values": values,
        "unpacked_bytes": unpacked,
        "stored_bytes": stored,
        "bits_per_value": bits,
    }


def write_tensors(heading: list[str], tensors: list[dict[str, Any]], *sizes: str) -> None:
    """`sizes` are the keys of the byte counts to show."""
    rows = [
        [
            *(tensor[key] for key in ("name", "dtype", "format")),
            " x ".join(map(str, tensor["shape"])) or "scalar",
            *(describe_bytes(tensor[key]) for key in sizes),
            f"{tensor['bits_per_value']:.2f}",
        ]
        for tensor in tensors
    ]
    write_table([heading, *rows], text_columns=3)

"""What tare inspect says about arrays within an error bound: bytes against error."""

import math
from pathlib import Path

from tare import _native
from tare.cli.output import describe_bytes, write_json, write_table


def holds_arrays(path: Path) -> bool:
    return path.is_file() and _native.is_array_file(path)


def inspect_arrays(path: Path, json: bool) -> None:
    """Reads only the index."""
    arrays = _native.ArrayReader(path).arrays()
    rows = [["array", "dtype", "shape", "abs error", "rel error", "read", "bits/value"]]
    for array in arrays:
        shape = " x ".join(map(str, array["shape"])) or "scalar"
        heading = [array["name"] or path.name, array["dtype"], shape]
        values = math.prod(array["shape"])
        for precision in array["precisions"]:
            error, size = precision["abs_error"], precision["bytes"]
            share = error / array["range"] if array["range"] else 0.0
            bits = 8 * size / values if values else 0.0
            precision |= {"rel_error": share, "bits_per_value": bits}
            rows.append(
                [*heading, f"{error:.3g}", f"{share:.3g}", describe_bytes(size), f"{bits:.2f}"]
            )
            heading = [""] * len(heading)
    if json:
        write_json({"stored_bytes": path.stat().st_size, "arrays": arrays})
    else:
        write_table(rows, text_columns=3)

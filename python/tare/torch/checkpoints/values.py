"""Tensors and plain values as bytes. Nothing else is ever unpickled."""

import io
import re
from typing import Any

import torch

from tare.errors import TareError, first_line


def to_bytes(value: Any) -> memoryview:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getbuffer()


def from_bytes(name: str, data: Any, map_location: Any = None) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location, weights_only=True)
    except Exception as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise TareError(
            f"{name!r} holds {found[1]}, and only tensors, plain values and the types given to"
            " torch.serialization.add_safe_globals are ever loaded"
            if found
            else f"{name!r} is not a tensor or a plain value: {first_line(error)}"
        ) from None


def stored_value(name: str, data: memoryview) -> tuple[str, str, list[int], Any]:
    """As save_tensors takes it. What could not be loaded is refused now, rather than then."""
    from_bytes(name, data, "cpu")
    return name, "U8", [len(data)], data

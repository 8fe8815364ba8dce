"""Users' values to the fields of native structs. The library itself checks their ranges."""

import enum
import os
import re
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from tare import _native
from tare.errors import TareError

Choice = TypeVar("Choice", bound=enum.Enum)


def assign(struct: object, /, **fields: Any) -> None:
    """Sets those fields of a native struct that are not None. An enum takes a member's name."""
    for name, value in fields.items():
        if value is None:
            continue
        if isinstance(current := getattr(struct, name), enum.Enum):
            value = choose(type(current), name, value)
        try:
            setattr(struct, name, value)
        except TypeError:
            raise TareError(f"{name} cannot be {reprlib.repr(value)}") from None


def choose(kind: type[Choice], name: str, value: object) -> Choice:
    if not isinstance(value, str) or value not in kind.__members__:
        raise TareError(f"{name} must be {' or '.join(kind.__members__)}, not {value!r}")
    return kind[value]


def parse_device(name: str, device: object) -> tuple[_native.Device, int]:
    """The kind of device, and the number of the GPU, which is negative if none is named."""
    found = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", str(device))
    if not found:
        raise TareError(f"{name} must be auto or cpu or cuda or cuda:N, not {reprlib.repr(device)}")
    return _native.Device[found[0].partition(":")[0]], int(found[1] or -1)


def read_size(text: str) -> int | None:
    """8GiB is 8 x 2^30 and 8GB is 8 x 10^9. As in vLLM, 8G is the first, and 8g the second."""
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(i?b|i)?|b)?", text.strip(), re.I)
    if not found or not text.isascii():
        return None
    number, prefix, suffix = found.groups("")
    is_binary = "i" in suffix.lower() if suffix else prefix.isupper()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** power)


def parse_size(name: str, size: object) -> int:
    """Bytes, from a number of them or from text."""
    count = read_size(str(size))
    if not count or count >= 1 << 63:
        raise TareError(f"{name} must be a size above zero, such as 8GiB, not {reprlib.repr(size)}")
    return count


def parse_adapters(name: str, given: object) -> dict[str, str]:
    """From a mapping, or from a list of NAME=PATH."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, list | tuple):
        pairs = [str(each).partition("=")[::2] for each in given]
    else:
        pairs = [("", "")]
    if not all(
        isinstance(key, str) and isinstance(path, str | os.PathLike) and key and path
        for key, path in pairs
    ):
        raise TareError(f"{name} must give each adapter as NAME=PATH, not {reprlib.repr(given)}")
    if len(adapters := {key: os.fspath(path) for key, path in pairs}) < len(pairs):
        raise TareError(f"{name} gives one name to two adapters")
    return adapters

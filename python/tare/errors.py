"""The exception that Tare raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class TareError(Exception):
    """The message is one line that names the value and the cause.

    `kind` says whose fault it is: "input" if the same call would fail again; "system" for the
    operating system, a lack of memory, the network or another rank; or "device".
    """

    __module__ = "tare"

    def __init__(self, message: str = "", kind: str = "input") -> None:
        super().__init__(message)
        self.kind = kind


class LimitError(TareError):
    """The input needs more processor time or memory than it may have."""


class ContextError(TareError):
    """A prompt is too long for the model's context."""


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts a name, which ends in a colon and a space, before the message of any error."""
    try:
        yield
    except TareError as error:
        error.args = (f"{name}{error}",)
        raise


def first_line(error: BaseException | str) -> str:
    """What another library's exception says, fit to end one of our messages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__

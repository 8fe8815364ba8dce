"""The one exception type that Tare raises."""


class TareError(Exception):
    """Bad input or a failing device. The message is one line that names the value and the cause."""

    __module__ = "tare"


def first_line(error: BaseException | str) -> str:
    """What another library's exception says, fit to end one of our messages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__

"""The progress of a long command: a bar on a terminal, and otherwise a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tare.cli.output import say
from tare.core.job import stderr_is_terminal

#: Takes a stage's name, how far it has come, and its total.
Progress = Callable[[str, int, int], None]

_SECONDS_BETWEEN_LINES = 10


def showing_progress() -> AbstractContextManager[Progress]:
    return _bar() if stderr_is_terminal() else _lines()


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich.console import Console
    from rich.progress import Progress as Bars

    # The bar appears with the first stage, so that it does not cross those of a download.
    bars = Bars(console=Console(stderr=True), transient=True, redirect_stdout=False)

    def update(stage: str, done: int, total: int) -> None:
        if not bars.tasks:
            bars.add_task("")
            bars.start()
        task = bars.tasks[0]
        if task.description != stage:
            bars.reset(task.id, description=stage)
        bars.update(task.id, completed=done, total=total)

    try:
        yield update
    finally:
        bars.stop()


@contextmanager
def _lines() -> Iterator[Progress]:
    """For a log, in which a long job should show signs of life."""
    last = time.monotonic()

    def update(stage: str, done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES and total:
            last = time.monotonic()
            say(f"{stage}: {done / total:.0%}")

    yield update

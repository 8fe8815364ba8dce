"""Explains what compiled functions and tare.iterate run."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Kernel:
    work: str
    read_bytes: int
    written_bytes: int
    #: C++ or CUDA, without the prelude that all kernels share.
    source: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.work}; reads {self.read_bytes:,} B, writes {self.written_bytes:,} B"


@dataclass
class Plan:
    #: In the order in which they ran: generated kernels, and the names of PyTorch's own operators.
    steps: list[Kernel | str] = field(default_factory=list)

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def in_pytorch(self) -> list[str]:
        return [step for step in self.steps if isinstance(step, str)]

    def __str__(self) -> str:
        return "\n".join(
            f"{'PyTorch' if isinstance(step, str) else 'kernel '}  {step}" for step in self.steps
        )


#: Not one for each thread, since PyTorch runs backward passes on threads of its own.
recording: list[Plan] = []


def record(*steps: Kernel | str) -> None:
    for plan in recording:
        plan.steps += steps


@contextlib.contextmanager
def explain() -> Iterator[Plan]:
    """Gives a plan that lists all that the backend and tare.iterate run within the block."""
    recording.append(plan := Plan())
    try:
        yield plan
    finally:
        recording[:] = [other for other in recording if other is not plan]

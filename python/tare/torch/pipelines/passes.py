"""This rank's layers on one step's microbatches, timed layer by layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from tare.errors import TareError
from tare.torch.timing import Clock


@dataclass
class Microbatch:
    layers: Sequence[nn.Module]  # All of its trial's.
    inputs: tuple[Tensor, ...]
    target: Any
    weight: float  # Of its loss.


class TimedPasses:
    def __init__(
        self,
        microbatches: Sequence[Microbatch],
        own: range,
        loss_fn: Callable[[Any, Any], Tensor],
        place: Callable[[Any], Any],
        clock: Clock,
    ) -> None:
        self._microbatches, self._own, self._loss_fn = microbatches, own, loss_fn
        self._place, self._clock = place, clock
        #: For each microbatch, of each layer. The loss counts towards the last one.
        self.seconds = [[0.0] * len(own) for _ in microbatches]
        self.losses: dict[int, Tensor] = {}
        self._reached: dict[int, float] = {}  # When the backward pass came to each layer.

    def forward(self, microbatch: int, inputs: Sequence[Any]) -> Sequence[Tensor]:
        job = self._microbatches[microbatch]
        values = self._place(job.inputs) if self._own.start == 0 else inputs
        for place, index in enumerate(self._own):
            start = self._clock()
            result = job.layers[index](*values)
            if index == len(job.layers) - 1:
                result = self._loss_fn(result, self._place(job.target)) * job.weight
                self.losses[microbatch] = result.detach()
            values = result if isinstance(result, tuple) else (result,)
            if not all(isinstance(each, Tensor) for each in values):
                raise TareError(f"layer {index} must return a tensor or a tuple of tensors")
            self.seconds[microbatch][place] += self._clock() - start
            for tensor in [each for each in values if each.requires_grad and each.grad_fn][:1]:
                tensor.register_hook(partial(self._reach, place))
        return tuple(values)

    def backward(self, microbatch: int, work: Callable[[], None]) -> None:
        self._reached = {}
        work()
        end = self._clock()
        for place in sorted(self._reached):
            self.seconds[microbatch][place] += max(end - self._reached[place], 0)
            end = self._reached[place]

    def _reach(self, place: int, _: Tensor) -> None:
        self._reached[place] = self._clock()

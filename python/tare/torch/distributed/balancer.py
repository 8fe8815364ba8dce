"""Data parallelism over ranks of unequal speed."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tare import _native
from tare.errors import TareError
from tare.torch.distributed.channel import channel_of
from tare.torch.timing import Clock

Microbatch = TypeVar("Microbatch")


class Balancer:
    """Gives the faster ranks of a DistributedDataParallel more of each step's microbatches."""

    def __init__(self, model: DistributedDataParallel) -> None:
        if not isinstance(model, DistributedDataParallel):
            raise TareError(f"expected a DistributedDataParallel, not a {type(model).__name__}")
        self._model, self._channel = model, channel_of(model.process_group)
        self._planner = _native.RankBalancer(self._channel.size)
        self._steps = 0
        #: The microbatches that each rank took in the last step.
        self.counts: list[int] = []

    def backward(
        self,
        loss_of: Callable[[Microbatch], Tensor],
        microbatches: Sequence[Microbatch],
        work: Sequence[float] | None = None,
    ) -> float:
        """Adds the gradient of the mean of the microbatches' losses, and returns that mean.

        All ranks give the same list, and each calls `loss_of` on its share alone, so the items may
        be mere indices. If they differ in size, `work` says how, as by their tokens.
        """
        work = [1.0] * len(microbatches) if work is None else list(work)
        if len(work) != len(microbatches):
            raise TareError(f"{len(microbatches)} microbatches cannot have {len(work)} sizes")
        rank, ranks, device = self._channel.rank, self._channel.size, self._model.device
        owners = self._planner.assign(work)
        own = [index for index, owner in enumerate(owners) if owner == rank]
        clock = Clock(device, self._steps)
        times, total = [clock()], torch.zeros((), dtype=torch.float64, device=device)

        def stop_before_the_reduction(_: Tensor) -> None:
            # Callbacks run in order, and DDP's, which waits for the other ranks, comes later.
            torch.autograd.Variable._execution_engine.queue_callback(lambda: times.append(clock()))

        for index in own:
            with nullcontext() if index == own[-1] else self._model.no_sync():
                loss = loss_of(microbatches[index])
                scaled = loss * (ranks / len(work))  # DDP divides by the ranks.
                scaled.register_hook(stop_before_the_reduction)  # type: ignore[no-untyped-call]
                scaled.backward()  # type: ignore[no-untyped-call]
            total += loss.detach()

        report = [sum(work[index] for index in own), times[-1] - times[0], float(total), sum(work)]
        found = total.new_empty(ranks, len(report))
        self._channel.run("all_gather", total.new_tensor(report), found, codec="none")
        done, seconds, losses, wholes = found.T.tolist()
        if len(set(wholes)) > 1:
            raise TareError("all ranks must give a Balancer the same microbatches")
        if self._steps:  # The first step also sets DDP and the kernels up.
            self._planner.observe(done, seconds)
        self._steps += 1
        self.counts = [owners.count(each) for each in range(ranks)]
        return float(sum(losses) / len(work))

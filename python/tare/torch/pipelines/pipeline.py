"""Pipeline."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import _init_optim_state
from torch.distributed.pipelining.schedules import Schedule1F1B, ScheduleGPipe
from torch.utils._pytree import tree_map_only

from tare import _native
from tare.errors import TareError
from tare.torch.distributed.groups import require_group, uses_nccl
from tare.torch.distributed.messenger import Messenger
from tare.torch.pipelines.passes import Microbatch, TimedPasses
from tare.torch.pipelines.stage import Stage
from tare.torch.pipelines.trial import Trial
from tare.torch.timing import Clock, size_of

Layers = Sequence[nn.Module] | nn.Sequential | nn.ModuleList
#: The first layer's input, or a tuple of them, and the loss's target.
Microbatches = Sequence[tuple[Any, Any]]


class Pipeline:
    """Runs a stage of `layers` on each rank, and moves layers between ranks as their times change.

    Every rank gives the same layers with the same weights, and an optimiser of all of them. Each
    layer takes what the one before returns, a tensor or a tuple. `split`, the first layer of each
    stage, keeps them in place. `siblings` are further trials: layers of the same shape, each with
    its optimiser.
    """

    def __init__(
        self,
        layers: Layers,
        optimizer: torch.optim.Optimizer,
        loss_fn: Callable[[Any, Any], Tensor],
        *,
        codec: str = "lossless",
        split: Sequence[int] | None = None,
        siblings: Sequence[tuple[Layers, torch.optim.Optimizer]] = (),
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self._group = group = require_group(group)
        count, stages = len(layers), group.size()
        if count < stages or any(len(others) != count for others, _ in siblings):
            raise TareError(f"each trial needs as many layers, and at least {stages}, one a rank")
        if split is not None and len(split) != stages:
            raise TareError(f"split must have the first layer of each of {stages} stages")
        self._is_fixed = split is not None
        self._split = [*(split or (stage * count // stages for stage in range(stages))), count]
        self._planner = _native.StagePlanner(self._split)
        gpu = torch.cuda.current_device() if uses_nccl(group) else None
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self._messenger = Messenger(group)
        self._stage = Stage(group, self._messenger, codec, self._device)
        self._trials = [
            Trial(list(modules), own, self._messenger, self._device)
            for modules, own in ((layers, optimizer), *siblings)
        ]
        self._loss_fn = loss_fn
        self._schedules: dict[int, Any] = {}
        self._steps = 0
        self._seconds_per_byte = 1e-8  # Of weights that move with their state, until it is timed.
        self._place_layers()

    @property
    def split(self) -> list[int]:
        """The first layer of each stage."""
        return self._split[:-1]

    @property
    def bytes_sent(self) -> int:
        """Of activations and their gradients, by this rank."""
        return self._stage.bytes_sent

    def step(self, microbatches: Microbatches) -> float:
        """Adds the gradient of the mean of the losses to this rank's layers, and returns that mean.
        All ranks give the same microbatches, which may differ in shape."""
        return self.step_trials([microbatches])[0]

    def step_trials(self, batches: Sequence[Microbatches]) -> list[float]:
        """The same for each trial. Their microbatches alternate, and fill one another's bubbles."""
        if len(batches) != len(self._trials) or not all(batches):
            raise TareError(f"expected microbatches for each of {len(self._trials)} trials")
        turns = sorted((i, trial) for trial, batch in enumerate(batches) for i in range(len(batch)))
        jobs = []
        for index, trial in turns:
            x, target = batches[trial][index]
            inputs = x if isinstance(x, tuple) else (x,)
            jobs.append(
                Microbatch(self._trials[trial].layers, inputs, target, 1 / len(batches[trial]))
            )
        sizes = [size_of(job.inputs[0]) for job in jobs]
        moved = self._replan(sizes)
        moving = self._place_layers()

        clock, rank = Clock(self._device, self._steps), self._messenger.rank
        place = partial(tree_map_only, Tensor, lambda tensor: tensor.to(self._device))
        own = range(*self._split[rank : rank + 2])
        self._stage.passes = passes = TimedPasses(jobs, own, self._loss_fn, place, clock)
        self._run_schedule(len(jobs))
        self._steps += 1

        losses = [repr(float(loss)) for loss in passes.losses.values()]  # JSON has no NaN.
        shapes = [[size.tokens, size.length] for size in sizes]
        reports = self._messenger.share([passes.seconds, losses, moving, shapes])
        seconds, all_losses, all_moving, all_shapes = zip(*reports, strict=True)
        if any(each != shapes for each in all_shapes):
            raise TareError("all ranks must give a pipeline the same microbatches")
        for size, *stages in zip(sizes, *seconds, strict=True):
            self._planner.observe(size, list(itertools.chain(*stages)))
        if moved:
            self._seconds_per_byte = max(all_moving) / moved
        means = [0.0] * len(batches)
        for (_, trial), loss in zip(turns, all_losses[-1], strict=True):
            means[trial] += float(loss)
        return means

    def clip_grad_norm_(self, max_norm: float, trial: int = 0) -> float:
        """As torch.nn.utils' function, over all stages."""
        own = self._trials[trial]
        gradients = [each.grad for each in own.counted_here() if each.grad is not None]
        parts = self._messenger.share(repr(float(nn.utils.get_total_norm(gradients))))
        norm = torch.tensor(list(map(float, parts))).norm()
        nn.utils.clip_grads_with_norm_([use.tensor for use in own.own()], max_norm, norm)
        return float(norm)

    def gather(self) -> None:
        """Gives every rank every layer until the next step, as for `save_pretrained`."""
        for trial in self._trials:
            trial.move_to(None)

    def state_dict(self) -> dict[str, Any]:
        """This rank's tensors, under names that do not depend on the split, for `dcp.save`."""
        state = {}
        for index, trial in enumerate(self._trials):
            optimizer, own = trial.optimizer, trial.own()
            _init_optim_state(optimizer)
            groups = [{**group, "params": None} for group in optimizer.param_groups]
            state[f"trial{index}"] = {
                "layers": {use.name: use.tensor.detach() for use in own},
                "optimizer": {use.name: optimizer.state.get(use.tensor, {}) for use in own},
                "groups": groups,
            }
        return state

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, trial in enumerate(self._trials):
            saved, optimizer = state[f"trial{index}"], trial.optimizer
            for use in trial.own():
                use.tensor.copy_(saved["layers"][use.name])
                if saved["optimizer"][use.name]:
                    optimizer.state[use.tensor] = saved["optimizer"][use.name]
            for group, settings in zip(optimizer.param_groups, saved["groups"], strict=True):
                group.update(settings, params=group["params"])

    def _replan(self, sizes: list[_native.BatchSize]) -> int:
        """Returns the bytes of the layers that must move."""
        if self._is_fixed:
            return 0
        weights = list(map(sum, zip(*(trial.layer_bytes for trial in self._trials), strict=True)))
        before = self._split
        self._split = self._planner.plan(sizes, [self._seconds_per_byte * n for n in weights])
        return sum(
            sum(weights[min(ends) : max(ends)]) for ends in zip(before, self._split, strict=True)
        )

    def _place_layers(self) -> float:
        """Returns the seconds that it took."""
        start = time.perf_counter()
        for trial in self._trials:
            trial.move_to(self._split)
        return time.perf_counter() - start

    def _run_schedule(self, count: int) -> None:
        if count not in self._schedules:
            kind = Schedule1F1B if count >= self._messenger.size else ScheduleGPipe
            self._schedules[count] = kind(
                self._stage, count, lambda loss, _: loss, scale_grads=False
            )
        self._stage.expect(count)
        with ExitStack() as stack:
            for trial in self._trials:
                stack.enter_context(trial.summing_tied_gradients(self._group))
            schedule = self._schedules[count]
            schedule.step(arg_mbs=[()] * count, target_mbs=[None] * count, return_outputs=False)

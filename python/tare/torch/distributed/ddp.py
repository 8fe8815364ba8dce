"""DistributedDataParallel's gradients, compressed."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket

from tare.errors import TareError
from tare.torch.distributed.channel import SUMMED_TYPES, channel_of
from tare.torch.distributed.feedback import (
    Layout,
    Residuals,
    Scaler,
    has_overflowed,
    wants_feedback,
)


@dataclass
class HookState:
    """Its residuals belong to one rank, so each rank saves and loads its own."""

    codec: str
    group: dist.ProcessGroup | None
    residuals: Residuals | None
    scaler: Scaler | None
    bytes_sent: int = 0
    # After a resume DDP begins with other buckets, so loaded residuals wait here for theirs.
    _loaded: dict[Layout, Tensor] = field(default_factory=dict)
    _loaded_scale: float = 1.0

    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        """Copies of the residuals, by the names that `model` gives its parameters."""
        channel_of(self.group).drain()
        names: dict[Hashable, str] = {
            id(parameter): name for name, parameter in _unwrapped(model).named_parameters()
        }
        residuals = self.residuals or Residuals()
        kept = {} if residuals.overflowed else residuals.kept
        if not all(number in names for layout in kept for number in layout):
            raise TareError("this is not the model that the hook was registered with")
        buckets = [([names[number] for number in key], kept[key].clone()) for key in kept]
        return {"owner": self._owner(), "loss_scale": residuals.loss_scale, "buckets": buckets}

    def load_state_dict(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        if state["owner"] != self._owner():
            raise TareError(f"these residuals are of {state['owner']}, and this is {self._owner()}")
        parameters = dict(_unwrapped(model).named_parameters())
        loaded: dict[Layout, Tensor] = {}
        for names, residual in state["buckets"]:
            found = [parameters[name] for name in names if name in parameters]
            if len(found) < len(names) or sum(map(Tensor.numel, found)) != residual.numel():
                raise TareError(f"the residual of the bucket with {names[0]} is another model's")
            copy = residual.to(found[0].device, torch.float32, copy=True)
            loaded[tuple(map(id, found))] = copy.nan_to_num_(0, 0, 0)
        self.reset()
        self._loaded, self._loaded_scale = loaded, state["loss_scale"]

    def reset(self) -> None:
        """Forgets the residuals, as when the model goes back to an earlier checkpoint."""
        channel_of(self.group).drain()
        self.residuals = self.residuals and Residuals()
        self._loaded = {}

    def _owner(self) -> str:
        channel = channel_of(self.group)
        return f"rank {channel.rank} of {channel.size} with {self.codec}"

    def _average(self, buffer: Tensor, layout: Layout, loss_scale: float) -> Tensor:
        channel = channel_of(self.group)
        residual = self.residuals.take(layout, buffer, loss_scale) if self.residuals else None
        if residual is not None and layout in self._loaded:
            residual.copy_(self._loaded.pop(layout) * (loss_scale / self._loaded_scale))
        self.bytes_sent += channel.call(
            "all_reduce", buffer, codec=self.codec, scale=1 / channel.size, residual=residual
        ).bytes_sent
        if self.residuals and has_overflowed(buffer):
            self.residuals.overflowed = True
        return buffer


def _unwrapped(model: nn.Module) -> nn.Module:
    return (
        cast(nn.Module, model.module)
        if isinstance(model, nn.parallel.DistributedDataParallel)
        else model
    )


def _hook(state: HookState, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    buffer = bucket.buffer()
    channel = channel_of(state.group)
    if buffer.is_sparse or buffer.dtype not in SUMMED_TYPES:
        work: Any = dist.all_reduce(buffer.div_(channel.size), group=state.group, async_op=True)
        return cast(torch.futures.Future[Tensor], work.get_future().then(lambda f: f.value()[0]))

    layout = tuple(map(id, bucket.parameters()))
    loss_scale = state.scaler.get_scale() if state.scaler and state.residuals else 1.0
    averaged = channel.start(buffer.device, lambda: state._average(buffer, layout, loss_scale))
    # DDP sees an error only if it is raised in a callback.
    done: torch.futures.Future[Any] = torch.futures.Future()
    result = done.then(lambda done: done.value().result())
    averaged.add_done_callback(done.set_result)
    return cast(torch.futures.Future[Tensor], result)


def ddp_hook(
    codec: str = "auto",
    *,
    group: dist.ProcessGroup | None = None,
    error_feedback: bool | None = None,
    scaler: Scaler | None = None,
) -> tuple[HookState, Callable[[HookState, GradBucket], torch.futures.Future[Tensor]]]:
    """The arguments of `register_comm_hook`. Buckets are averaged while the backward pass goes on.

    All ranks of `group`, which must be the model's, call this together. `int4` and `topk` get error
    feedback unless told otherwise. With a GradScaler as `scaler`, residuals follow its scale.
    """
    feeds_back = wants_feedback(codec, error_feedback, needy=("int4", "topk"))
    channel_of(group)
    return HookState(codec, group, Residuals() if feeds_back else None, scaler), _hook

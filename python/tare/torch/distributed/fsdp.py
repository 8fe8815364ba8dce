"""FSDP2's gradients and weights, compressed."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tare.errors import TareError
from tare.torch.distributed.channel import SUMMED_TYPES, channel_of, is_lossy
from tare.torch.distributed.feedback import (
    Layout,
    Residuals,
    Scaler,
    has_overflowed,
    wants_feedback,
)


@dataclass
class FsdpState:
    codec: str
    weight_codec: str
    residuals: Residuals | None
    scaler: Scaler | None
    bytes_sent: int = 0

    def reset(self) -> None:
        """Forgets the residuals, as when the model goes back to an earlier checkpoint."""
        self.residuals = self.residuals and Residuals()


class _Gathering(dist.Work):
    def __init__(self, future: Future[None]) -> None:
        super().__init__()
        self._future = future

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self._future.result()
        return True


def _scale_of(op: Any, ranks: int) -> float:
    if op == dist.ReduceOp.PREMUL_SUM:
        return float(op.__getstate__()[1])
    if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
        raise TareError(f"gradients are summed or averaged, not reduced by {op}")
    return 1 / ranks if op == dist.ReduceOp.AVG else 1


@dataclass(eq=False)
class _Collective:
    """One collective of one module, as FSDP's `Comm` interface has it."""

    state: FsdpState
    module: Any

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def _layout(self, shard: Tensor) -> Layout | None:
        """None if FSDP has left out parameters without a gradient, since it does not say which."""
        groups = self.module._get_fsdp_state()._fsdp_param_groups
        held = [p for group in groups for p in group.fsdp_params if p.sharded_param.requires_grad]
        is_whole = sum(p.padded_sharded_param_size.numel() for p in held) == shard.numel()
        return tuple((self, id(p)) for p in held) if is_whole else None

    # FSDP goes on as soon as a reduction returns, and so this one blocks.
    def _reduce(self, name: str, group: dist.ProcessGroup, op: Any, *tensors: Tensor) -> None:
        state, channel = self.state, channel_of(group)
        residual = None
        if state.residuals and (layout := self._layout(tensors[-1])):
            loss_scale = state.scaler.get_scale() if state.scaler else 1.0
            residual = state.residuals.take(layout, tensors[0], loss_scale)
        scale = _scale_of(op, channel.size)
        outcome = channel.run(name, *tensors, codec=state.codec, scale=scale, residual=residual)
        state.bytes_sent += outcome.bytes_sent
        if state.residuals:
            # Only the owner of a shard sees that it has overflowed.
            total = tensors[-1].sum(dtype=torch.float32)
            channel.run("all_reduce", total, codec="none")
            state.residuals.overflowed |= has_overflowed(total)


class _ReduceScatter(_Collective):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        self._reduce("reduce_scatter", group, op, input_tensor, output_tensor)


class _AllReduce(_Collective):
    def __call__(
        self, tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        self._reduce("all_reduce", group, op, tensor)


class _AllGather(_Collective):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work:
        state, channel = self.state, channel_of(group)
        # Weights of several types come as bytes.
        is_exact = input_tensor.dtype not in SUMMED_TYPES and is_lossy(state.weight_codec)
        codec = "auto" if is_exact else state.weight_codec

        def gather() -> None:
            outcome = channel.call("all_gather", input_tensor, output_tensor, codec=codec)
            state.bytes_sent += outcome.bytes_sent

        return _Gathering(channel.start(input_tensor.device, gather))


def fsdp_hook(
    model: nn.Module,
    codec: str = "auto",
    *,
    weight_codec: str = "auto",
    error_feedback: bool | None = None,
    scaler: Scaler | None = None,
) -> FsdpState:
    """Sends the gradients of every `fully_shard` module in `model` through `codec`, and the weights
    that they gather through `weight_codec`.

    A residual is as large as the unsharded gradient, so only `topk` gets error feedback unasked.
    """
    from torch.distributed.fsdp import FSDPModule

    is_lossy(weight_codec)
    feeds_back = wants_feedback(codec, error_feedback, needy=("topk",))
    state = FsdpState(codec, weight_codec, Residuals() if feeds_back else None, scaler)
    sharded: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not sharded:
        raise TareError(f"{type(model).__name__} has no sharded module: call fully_shard first")
    for module in sharded:
        module.set_custom_all_gather(_AllGather(state, module))
        module.set_custom_reduce_scatter(_ReduceScatter(state, module))
        # An older PyTorch lacks it, and a mesh without replicas refuses it.
        with suppress(AttributeError, ValueError):
            module.set_custom_all_reduce(_AllReduce(state, module))
    return state

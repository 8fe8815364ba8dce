"""FSDP2's gradients and weights, compressed."""

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tare.errors import TareError
from tare.torch.distributed.channel import SUMMED_TYPES, Channel, channel_of, drain_all, is_lossy
from tare.torch.distributed.feedback import (
    Residuals,
    Scaler,
    has_overflowed,
    wants_feedback,
)


class _Reduction:
    """One that goes on during the backward pass. FSDP takes a result as soon as its call returns,
    so it is given zeros, to which `finish` adds the true result."""

    def __init__(self, result: Future[Tensor], parameters: list[Any], device: torch.device) -> None:
        self._result: Future[Tensor] | None = result
        self._parameters = parameters
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    @torch.no_grad()
    def finish(self) -> None:
        result, self._result = self._result, None
        if result is None:
            return
        sizes = [each.padded_sharded_param_size.numel() for each in self._parameters]
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for parameter, part in zip(
                self._parameters, result.result().split_with_sizes(sizes), strict=True
            ):
                gradient = parameter.sharded_param.grad._local_tensor
                gradient += part[: gradient.numel()].view_as(gradient).to(gradient.dtype)
        if self._stream:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)


@dataclass
class FsdpState:
    codec: str
    weight_codec: str
    residuals: Residuals | None
    scaler: Scaler | None
    bytes_sent: int = 0
    # Only its backward pass keeps it alive, so one that fails leaves nothing to be added.
    _latest: Callable[[], _Reduction | None] | None = None

    def reset(self) -> None:
        """Forgets the residuals, as when the model goes back to an earlier checkpoint."""
        drain_all()
        self.residuals = self.residuals and Residuals()

    def _finish_latest(self) -> None:
        if self._latest and (reduction := self._latest()):
            reduction.finish()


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

    def _groups(self) -> list[Any]:
        return list(self.module._get_fsdp_state()._fsdp_param_groups)

    def _parameters(self, shard: Tensor) -> list[Any] | None:
        """None if FSDP has left out parameters without a gradient, since it does not say which."""
        groups = self._groups()
        held = [p for group in groups for p in group.fsdp_params if p.sharded_param.requires_grad]
        is_whole = sum(p.padded_sharded_param_size.numel() for p in held) == shard.numel()
        return held if is_whole else None

    def _start(self, name: str, channel: Channel, op: Any, *tensors: Tensor) -> Future[Tensor]:
        state, parameters = self.state, self._parameters(tensors[-1])
        state._finish_latest()  # Like FSDP, this holds one unsharded gradient at a time.
        residual = None
        if state.residuals and parameters:
            loss_scale = state.scaler.get_scale() if state.scaler else 1.0
            layout = tuple((self, id(each)) for each in parameters)
            residual = state.residuals.take(layout, tensors[0], loss_scale)
        options = {"codec": state.codec, "scale": _scale_of(op, channel.size), "residual": residual}
        return channel.start(tensors[0].device, partial(self._run, name, channel, tensors, options))

    def _run(
        self, name: str, channel: Channel, tensors: Sequence[Tensor], options: dict[str, Any]
    ) -> Tensor:
        self.state.bytes_sent += channel.call(name, *tensors, **options).bytes_sent
        if self.state.residuals:
            # Only the owner of a shard sees that it has overflowed.
            total = tensors[-1].sum(dtype=torch.float32)
            channel.call("all_reduce", total, codec="none")
            self.state.residuals.overflowed |= has_overflowed(total)
        return tensors[-1]


class _ReduceScatter(_Collective):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        start = partial(self._start, "reduce_scatter", channel_of(group), op, input_tensor)
        parameters = self._parameters(output_tensor)
        if not parameters or not self._may_overlap(parameters, op):
            start(output_tensor).result()
            return
        result = start(torch.empty_like(output_tensor))
        output_tensor.zero_()
        reduction = _Reduction(result, parameters, output_tensor.device)
        self.state._latest = weakref.ref(reduction)
        torch.autograd.Variable._execution_engine.queue_callback(reduction.finish)

    def _may_overlap(self, parameters: list[Any], op: Any) -> bool:
        """Whether FSDP only casts the result and adds it to the gradients, and nothing reads those
        before the backward pass ends."""
        groups = self._groups()
        return (
            torch._C._current_graph_task_id() >= 0
            and op != dist.ReduceOp.SUM  # FSDP divides a sum.
            and len(groups) == 1
            and not groups[0]._is_hsdp
            and groups[0]._all_reduce_hook is None
            and not any(
                each.offload_to_cpu
                or each.fsdp_placement.dim != 0
                or each.sharded_param._post_accumulate_grad_hooks
                for each in parameters
            )
        )


class _AllReduce(_Collective):
    def __call__(
        self, tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        self._start("all_reduce", channel_of(group), op, tensor).result()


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

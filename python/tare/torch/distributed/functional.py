"""Collectives for tensor-parallel code. Each is differentiable, and leaves its input as it was.

`replicated` says that every rank goes on to compute the same from the result, so that each already
holds the whole gradient. Otherwise the ranks' gradients are parts, and are summed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd.function import once_differentiable

from tare.errors import TareError
from tare.torch.distributed.channel import Channel, channel_of

Step = Callable[[Tensor], Tensor]
Group = dist.ProcessGroup | None


class _Linear(torch.autograd.Function):
    """A linear map, and its transpose."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, forward: Step, backward: Step) -> Tensor:
        context.step = backward
        return forward(tensor)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.step(gradient), None, None


# As torch.compiler.disable, without importing the compiler until it is called.
@_disable_dynamo
def differentiable(tensor: Tensor, forward: Step, backward: Step) -> Tensor:
    return cast(Tensor, _Linear.apply(tensor, forward, backward))


def _same(tensor: Tensor) -> Tensor:
    return tensor


@dataclass
class _Steps:
    channel: Channel
    codec: str
    dim: int = 0

    def sum(self, tensor: Tensor) -> Tensor:
        result = tensor.clone(memory_format=torch.contiguous_format)
        self.channel.run("all_reduce", result, codec=self.codec)
        return result

    def gather(self, tensor: Tensor) -> Tensor:
        ranks, rows = self.channel.size, tensor.size(0)
        stacked = tensor.new_empty(ranks * rows, *tensor.shape[1:])
        self.channel.run("all_gather", tensor.contiguous(), stacked, codec=self.codec)
        if self.dim % tensor.dim() == 0:
            return stacked
        return torch.cat(stacked.view(ranks, *tensor.shape).unbind(), self.dim)

    def scatter(self, tensor: Tensor) -> Tensor:
        shards = self._shards(tensor).contiguous()
        result = shards.new_empty(shards.shape[1:])
        self.channel.run("reduce_scatter", shards, result, codec=self.codec)
        return result

    def own_shard(self, tensor: Tensor) -> Tensor:
        return self._shards(tensor)[self.channel.rank]

    def exchange(self, sent: Sequence[int], received: Sequence[int], tensor: Tensor) -> Tensor:
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        row = tensor.shape[1:].numel()
        counts = ([rows * row for rows in side] for side in (sent, received))
        self.channel.run("all_to_all", tensor.contiguous(), result, *counts, codec=self.codec)
        return result

    def _shards(self, tensor: Tensor) -> Tensor:
        length, ranks = tensor.size(self.dim), self.channel.size
        if length % ranks:
            raise TareError(f"{ranks} ranks do not divide dimension {self.dim}, of length {length}")
        dim = self.dim % tensor.dim()
        return tensor.unflatten(dim, (ranks, length // ranks)).movedim(dim, 0)  # type: ignore[no-untyped-call,no-any-return]


def all_reduce(
    tensor: Tensor, *, codec: str = "auto", group: Group = None, replicated: bool = True
) -> Tensor:
    """The sum over the ranks, as after a row-parallel layer."""
    steps = _Steps(channel_of(group), codec)
    return differentiable(tensor, steps.sum, _same if replicated else steps.sum)


def all_reduce_gradient(tensor: Tensor, *, codec: str = "auto", group: Group = None) -> Tensor:
    """The same tensor, with its gradient summed over ranks, as before a column-parallel layer."""
    return differentiable(tensor, _same, _Steps(channel_of(group), codec).sum)


def all_gather(
    tensor: Tensor,
    dim: int = 0,
    *,
    codec: str = "auto",
    group: Group = None,
    replicated: bool = False,
) -> Tensor:
    """The ranks' tensors, joined along `dim`."""
    tensor.size(dim)
    steps = _Steps(channel_of(group), codec, dim)
    return differentiable(tensor, steps.gather, steps.own_shard if replicated else steps.scatter)


def reduce_scatter(
    tensor: Tensor, dim: int = 0, *, codec: str = "auto", group: Group = None
) -> Tensor:
    """This rank's shard, along `dim`, of the sum over the ranks."""
    steps = _Steps(channel_of(group), codec, dim)
    return differentiable(tensor, steps.scatter, steps.gather)


def all_to_all(
    tensor: Tensor,
    send_rows: Sequence[int] | None = None,
    receive_rows: Sequence[int] | None = None,
    *,
    codec: str = "auto",
    group: Group = None,
) -> Tensor:
    """Shard r of the rows goes to rank r. Shards are equal unless both lists are given."""
    steps = _Steps(channel_of(group), codec)
    if send_rows is None and receive_rows is None:
        send_rows = receive_rows = [steps.own_shard(tensor).size(0)] * steps.channel.size
    if send_rows is None or receive_rows is None:
        raise TareError("all_to_all takes both send_rows and receive_rows, or neither")
    there = partial(steps.exchange, list(send_rows), list(receive_rows))
    back = partial(steps.exchange, list(receive_rows), list(send_rows))
    return differentiable(tensor, there, back)

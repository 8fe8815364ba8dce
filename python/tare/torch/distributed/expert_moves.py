"""Moves experts between ranks to even their load."""

import bisect
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tare import _native
from tare.errors import TareError
from tare.torch.distributed.channel import channel_of
from tare.torch.distributed.functional import all_gather, all_to_all
from tare.torch.distributed.moe import Experts


def _stacks_of(layer: Experts, optimizer: torch.optim.Optimizer | None) -> Iterator[Tensor]:
    """Whatever has a row for each of this rank's experts."""
    for stack in (layer.gate_up_proj, layer.down_proj):
        state = optimizer.state.get(stack, {}) if optimizer else {}
        for each in (stack, stack.grad, *(state[key] for key in sorted(state))):
            if isinstance(each, Tensor) and each.dim() == stack.dim():
                yield each


def _balance(layer: Experts, optimizer: torch.optim.Optimizer | None, tolerance: float) -> int:
    assert layer.placement is not None
    channel, before = channel_of(layer.group), layer.placement.tolist()
    by_slot = all_gather(layer.load[None].to(layer.placement.device), group=layer.group).sum(0)
    layer.load.zero_()
    loads = by_slot[layer.placement.argsort()].tolist()
    after = _native.place_experts(loads, before, channel.size, tolerance)
    moves = [(before.index(expert), to) for to, expert in enumerate(after) if expert != before[to]]
    firsts = [_native.first_expert(r, channel.size, layer.experts) for r in range(channel.size)]

    def own_side(pairs: list[tuple[int, int]], side: int) -> tuple[list[int], list[int]]:
        """This rank's rows in the order of the other ends' ranks, and how many each has."""
        ends = [
            (bisect.bisect(firsts, pair[1 - side]) - 1, pair[1], pair[side] - layer.own.start)
            for pair in pairs
            if pair[side] in layer.own
        ]
        peers = [peer for peer, *_ in ends]
        return [row for *_, row in sorted(ends)], list(map(peers.count, range(channel.size)))

    (leaving, sent), (arriving, received) = own_side(moves, 0), own_side(moves, 1)
    for stack in _stacks_of(layer, optimizer) if moves else ():
        stack[arriving] = all_to_all(stack[leaving], sent, received, group=layer.group)
    layer.placement.copy_(torch.tensor(after))
    return len(moves)


@torch.no_grad()
def balance_experts(
    model: nn.Module, optimizer: torch.optim.Optimizer | None, *, tolerance: float = 0.05
) -> int:
    """Swaps experts, with their gradients and the optimiser's state, until no rank would have had
    more than `tolerance` above the mean of the tokens since the last call. Returns how many moved.

    All ranks call it, between a backward pass and the next forward pass.
    """
    layers = [m for m in model.modules() if isinstance(m, Experts) and m.placement is not None]
    if not layers:
        raise TareError(f"{type(model).__name__} has no experts that were made with movable=True")
    return sum(_balance(layer, optimizer, tolerance) for layer in layers)

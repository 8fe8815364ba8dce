"""One call of a block, which can give up what it saved and compute that again.

Unlike with torch.utils.checkpoint, the choice can be made after the call. So a budget is kept even
where a prediction is wrong.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_flatten, tree_unflatten

from tare.errors import TareError
from tare.torch.activations.held import Saved, Untouched

Hold = Callable[[Tensor], Saved | Untouched]


class _FinishedError(Exception):
    """Ends a recomputation at the last tensor that was saved."""


class Slot:
    """What autograd keeps in place of a tensor that a block saves."""

    __slots__ = ("__weakref__", "call", "saved")

    def __init__(self, call: "BlockCall", saved: Saved | Untouched) -> None:
        self.call = call
        self.saved: Saved | Untouched | None = saved

    def tensor(self) -> Tensor:
        if self.saved is None:
            self.call.recompute()
        assert self.saved is not None
        return self.saved.tensor()


class BlockCall:
    def __init__(
        self,
        block: nn.Module,
        forward: Callable[..., Any],
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        hold_input: Hold,
        hold_again: Hold,
    ) -> None:
        self._block, self._forward, self._hold_again = block, forward, hold_again
        leaves, self._structure = tree_flatten(arguments)
        self._inputs = [
            (hold_input(leaf), leaf.requires_grad) if isinstance(leaf, Tensor) else (leaf, None)
            for leaf in leaves
        ]
        gpus = [leaf.device for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_cuda]
        self._kind = kind = "cuda" if gpus else "cpu"
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._random = torch.get_rng_state(), {g: torch.cuda.get_rng_state(g) for g in gpus[:1]}
        self._slots: list[tuple[weakref.ref[Slot], torch.Size]] = []
        #: Whether it has ended, and still has what it saved, and can compute that again.
        self.may_drop = False

    def add(self, tensor: Tensor, saved: Saved | Untouched) -> Slot:
        slot = Slot(self, saved)
        self._slots.append((weakref.ref(slot), tensor.shape))
        return slot

    def forget_inputs(self) -> None:
        self._inputs = []

    def drop(self) -> None:
        self.may_drop = False
        for reference, _ in self._slots:
            if (slot := reference()) is not None and isinstance(slot.saved, Saved):
                slot.saved = None

    def recompute(self) -> None:
        waiting = self._slots[::-1]

        def refill(tensor: Tensor) -> None:
            reference, shape = waiting.pop()
            if tensor.shape != shape:
                raise self._mismatch()
            if (slot := reference()) is not None and slot.saved is None:
                slot.saved = self._hold_again(tensor)
            if not waiting:
                raise _FinishedError

        leaves = [
            leaf
            if needs_gradient is None
            else leaf.tensor().detach().requires_grad_(needs_gradient)
            for leaf, needs_gradient in self._inputs
        ]
        arguments, options = tree_unflatten(leaves, self._structure)
        with self._as_before(), saved_tensors_hooks(refill, lambda x: x), suppress(_FinishedError):
            self._forward(*arguments, **options)
        if waiting:
            raise self._mismatch()
        self.may_drop = True  # With retain_graph, the backward pass will not free it.

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        """Gives dropout the same noise, and keeps running statistics from being updated twice."""
        buffers = [(buffer, buffer.clone()) for buffer in self._block.buffers()]
        host, gpus = self._random
        autocast = torch.autocast(self._kind, *self._autocast)
        with torch.random.fork_rng(list(gpus), device_type="cuda"), autocast, torch.enable_grad():
            torch.set_rng_state(host)
            for gpu, state in gpus.items():
                torch.cuda.set_rng_state(state, gpu)
            yield
        for buffer, before in buffers:
            buffer.data.copy_(before)

    def _mismatch(self) -> TareError:
        return TareError(
            f"{type(self._block).__name__} saved other tensors when it was recomputed. It must not"
            " change its arguments, as it does a KV cache: pass use_cache=False"
        )

"""One model in a pipeline, and the moving of its layers' tensors between ranks.

Every rank has every layer's modules. The tensors of those that it does not run are empty, so that
the optimiser's parameters stay the same objects wherever the layers go.
"""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tare.errors import TareError
from tare.torch.checkpoints.values import from_bytes, to_bytes
from tare.torch.distributed.messenger import Messenger

#: None stands for every layer on every rank.
Split = list[int] | None


class Use(NamedTuple):
    name: str
    tensor: Tensor
    layers: list[int]  # Several, if it is tied.


class Trial:
    def __init__(
        self,
        layers: Sequence[nn.Module],
        optimizer: torch.optim.Optimizer,
        messenger: Messenger,
        device: torch.device,
    ) -> None:
        self.layers, self.optimizer = list(layers), optimizer
        self._messenger, self._device = messenger, device
        self._split: Split = None
        uses = self._uses()
        if any(use.tensor.is_meta for use in uses):
            raise TareError("a pipeline takes layers that have their weights, not meta tensors")
        self.layer_bytes = [0] * len(self.layers)
        for use in uses:
            self.layer_bytes[use.layers[0]] += use.tensor.nbytes
        self._tied = [use for use in uses if len(use.layers) > 1]

    def own(self) -> list[Use]:
        return [use for use in self._uses() if self._messenger.rank in self._holders(use)]

    def counted_here(self) -> list[Tensor]:
        """Each tensor is on one rank's list."""
        return [use.tensor for use in self.own() if self._holders(use)[0] == self._messenger.rank]

    @torch.no_grad()
    def move_to(self, split: Split) -> None:
        """All ranks go through the tensors in one order, so none waits in a circle."""
        if split == self._split:
            return
        rank, uses = self._messenger.rank, self._uses()
        before = [self._holders(use) for use in uses]
        self._split = split
        for use, old in zip(uses, before, strict=True):
            tensor, new = use.tensor, self._holders(use)
            takers = [each for each in new if each not in old]
            if rank == old[0] and takers:
                data = to_bytes([tensor.data, tensor.grad, self.optimizer.state.get(tensor)])
                for taker in takers:
                    self._messenger.send(taker, data)
                self._messenger.flush()
            if rank in takers:
                self._set(
                    tensor, *from_bytes(use.name, self._messenger.receive(old[0]), self._here)
                )
            elif rank not in new:
                self._set(tensor, tensor.new_empty(0), None, None)
            else:
                tensor.data = tensor.data.to(self._device)

    @contextmanager
    def summing_tied_gradients(self, group: dist.ProcessGroup) -> Iterator[None]:
        """The ranks that hold a tied weight add what each contributes inside it."""
        rank = self._messenger.rank
        tied = [(use.tensor, self._holders(use)) for use in self._tied if use.tensor.requires_grad]
        tied = [(tensor, ranks) for tensor, ranks in tied if rank in ranks and len(ranks) > 1]
        earlier = [tensor.grad for tensor, _ in tied]
        for tensor, _ in tied:
            tensor.grad = None
        yield
        for (tensor, ranks), before in zip(tied, earlier, strict=True):
            own = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.contiguous()
            parts = [own if each == rank else torch.empty_like(own) for each in ranks]
            operations = [
                dist.P2POp(operation, memory, group=group, group_peer=peer)
                for peer, part in zip(ranks, parts, strict=True)
                for operation, memory in ((dist.irecv, part), (dist.isend, own))
                if peer != rank
            ]
            for work in dist.batch_isend_irecv(operations):
                work.wait()
            for part in [*parts[1:], *([] if before is None else [before])]:
                parts[0] += part
            tensor.grad = parts[0]

    def _uses(self) -> list[Use]:
        found: dict[int, Use] = {}
        for index, layer in enumerate(self.layers):
            for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
                found.setdefault(id(tensor), Use(f"{index}.{name}", tensor, [])).layers.append(
                    index
                )
        return list(found.values())

    def _holders(self, use: Use) -> list[int]:
        if self._split is None:
            return list(range(self._messenger.size))
        return sorted({bisect.bisect(self._split, layer) - 1 for layer in use.layers})

    def _here(self, storage: Any, location: str) -> Any:
        """An optimiser keeps some of its state on the host."""
        return storage if location == "cpu" else storage.to(device=self._device)

    def _set(self, tensor: Tensor, data: Tensor, gradient: Tensor | None, state: Any) -> None:
        tensor.grad = None
        tensor.data = data
        tensor.grad = gradient
        self.optimizer.state.pop(tensor, None)
        if state:
            self.optimizer.state[tensor] = state

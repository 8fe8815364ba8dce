"""A stage for PyTorch's schedules whose tensors may change shape, and cross through a codec.

The schedule moves the frames, in the order that keeps NCCL from deadlocking. Their descriptions go
ahead through a Messenger, so that the receiver can make room.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining.stage import _PipelineStageBase

from tare.torch.distributed.messenger import Messenger
from tare.torch.pipelines.frames import Described, Framer

Tensors = Sequence[Tensor | None]


class Passes(Protocol):
    """What a stage computes in one step."""

    def forward(self, microbatch: int, inputs: Tensors) -> Sequence[Tensor]: ...

    def backward(self, microbatch: int, work: Callable[[], None]) -> None: ...


class Stage(_PipelineStageBase):
    passes: Passes

    def __init__(
        self, group: dist.ProcessGroup, messenger: Messenger, codec: str, device: torch.device
    ) -> None:
        super().__init__(nn.Identity(), group.rank(), group.size(), device, group)
        self.bytes_sent = 0
        self._messenger, self._framer = messenger, Framer(codec, device)
        self._before, self._after = self.stage_index - 1, self.stage_index + 1
        # By microbatch, and for what arrives, by its sender too.
        self._arrivals: dict[tuple[int, int], list[tuple[Described, list[Tensor]] | None]] = {}
        self._inputs: dict[int, Tensors] = {}
        self._outputs: dict[int, Sequence[Tensor]] = {}

    def expect(self, microbatches: int) -> None:
        for peer in (self._before, self._after):
            if 0 <= peer < self.num_stages:
                self._messenger.expect(peer, microbatches)

    def forward_one_chunk(self, fwd_chunk_id: int, *_: Any, **__: Any) -> Any:
        inputs = () if self.is_first else self._take(self._before, fwd_chunk_id)
        self._inputs[fwd_chunk_id] = inputs
        # A layer may write to its input, which a leaf forbids.
        copies = [x.clone() if x is not None and x.requires_grad else x for x in inputs]
        self._outputs[fwd_chunk_id] = outputs = self.passes.forward(fwd_chunk_id, copies)
        return outputs[0]

    def backward_one_chunk(self, bwd_chunk_id: int, *_: Any, **__: Any) -> None:
        outputs = self._outputs.pop(bwd_chunk_id)
        if self.is_last:
            gradients: Tensors = [torch.ones_like(outputs[0])]
        else:
            gradients = self._take(self._after, bwd_chunk_id)
        pairs = zip(outputs, gradients, strict=True)
        roots = [(y, gradient) for y, gradient in pairs if y.requires_grad and gradient is not None]
        if roots:
            tensors, given = zip(*roots, strict=True)
            self.passes.backward(bwd_chunk_id, lambda: torch.autograd.backward(tensors, given))

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return [] if self.is_last else self._send(self._after, self._outputs[fwd_chunk_id])

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        gradients = [None if x is None else x.grad for x in self._inputs.pop(bwd_chunk_id)]
        return [] if self.is_first else self._send(self._before, gradients)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return [] if self.is_first else self._receive(self._before, fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return [] if self.is_last else self._receive(self._after, bwd_chunk_id)

    def _send(self, peer: int, tensors: Tensors) -> list[dist.P2POp]:
        encoded = [self._framer.encode(x) if x is not None else (None, []) for x in tensors]
        self._messenger.send(peer, bytearray(msgspec.json.encode([each for each, _ in encoded])))
        frames = [frame for _, frames in encoded for frame in frames]
        self.bytes_sent += sum(map(len, frames))
        return [dist.P2POp(dist.isend, f, group=self.group, group_peer=peer) for f in frames]

    def _receive(self, peer: int, microbatch: int) -> list[dist.P2POp]:
        described = msgspec.json.decode(self._messenger.receive(peer), type=list[Described | None])
        arrivals = [(each, self._framer.room_for(each)) if each else None for each in described]
        self._arrivals[peer, microbatch] = arrivals
        frames = [frame for each in arrivals if each for frame in each[1]]
        return [dist.P2POp(dist.irecv, f, group=self.group, group_peer=peer) for f in frames]

    def _take(self, peer: int, microbatch: int) -> Tensors:
        return [
            self._framer.decode(*each).requires_grad_(each[0].requires_grad) if each else None
            for each in self._arrivals.pop((peer, microbatch))
        ]

    # No shape is known ahead of its microbatch.

    def _prepare_forward_infra(self, *_: Any, **__: Any) -> Any:
        return ()

    def _prepare_backward_infra(self, *_: Any, **__: Any) -> Any:
        return None

    def _create_grad_recv_info(self, *_: Any, **__: Any) -> Any:
        return ()

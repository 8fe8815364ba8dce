"""A mixture of experts whose experts are divided among the ranks of a process group."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

from tare import _native
from tare.errors import TareError
from tare.torch.distributed.channel import channel_of, is_lossy
from tare.torch.distributed.expert_passes import Routed, ThroughExperts
from tare.torch.distributed.groups import ranks_of, require_group


class Experts(nn.Module):
    """Gated MLPs, of which this rank holds those in `own`. Its weights are that slice of
    transformers' fused ones. All ranks of the group call it, and all run its backward pass.

    `chunks` fixes their number for both passes, or as a pair for each. By default it follows from
    the number of tokens. With 0 it is measured, and the last bits may differ from run to run.

    If they are `movable`, `own` is a range of slots, and `placement` has the expert in each slot.
    """

    placement: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        experts: int,
        *,
        activation: Callable[[Tensor], Tensor] = nn.functional.silu,
        codec: str = "auto",
        chunks: int | tuple[int, int] | None = None,
        movable: bool = False,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._sharded_over: frozenset[int] = frozenset()
        if min(sizes := (hidden_size, intermediate_size, experts)) < 1:
            raise TareError(f"the sizes and the number of experts must be positive, not {sizes}")
        is_lossy(codec)
        rank, ranks = require_group(group).rank(), require_group(group).size()
        self.own = range(*(_native.first_expert(r, ranks, experts) for r in (rank, rank + 1)))
        self.experts, self.activation, self.group = experts, activation, group
        self.codec, self.chunks = codec, chunks
        self.gradient_scale = 1.0
        self.bytes_sent = 0
        self.last_chunks = [0, 0]  # Of the forward pass, and of the backward pass.

        def stack(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(len(self.own), *shape, device=device, dtype=dtype))

        self.gate_up_proj = stack(2 * intermediate_size, hidden_size)
        self.down_proj = stack(hidden_size, intermediate_size)
        slots = torch.empty(experts, dtype=torch.int64, device=device) if movable else None
        self.register_buffer("placement", slots)
        self.load = torch.zeros(experts, dtype=torch.int64, device="cpu")  # Tokens, by slot.
        self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        # Only here is fully_shard's mesh visible: in a forward pass the weights are plain again.
        if isinstance(value, Tensor) and hasattr(value, "device_mesh"):
            self._sharded_over = frozenset(value.device_mesh.mesh.flatten().tolist())
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """As nn.Linear's. Ranks with one seed get different experts, whatever their number."""
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        if self.down_proj.is_meta:
            return
        if self.placement is not None:
            torch.arange(self.experts, out=self.placement)
        for index, expert in enumerate(self.own):
            generator = torch.Generator(self.down_proj.device).manual_seed(seed + expert)
            for stack in (self.gate_up_proj, self.down_proj):
                bound = stack.size(2) ** -0.5
                stack.detach()[index].uniform_(-bound, bound, generator=generator)

    # As torch.compiler.disable, without importing the compiler until it is called.
    @_disable_dynamo
    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """`x` is [..., hidden]. Each token's experts and their weights are [..., chosen]."""
        channel = channel_of(self.group)
        if problem := self._problem_with(x, choices, weights):
            with suppress(TareError):  # An empty dispatch tells the other ranks.
                channel.dispatch_and_combine(
                    (), x.device, self, counts=[], width=0, codec="none", chunks=0
                )
            raise TareError(problem)
        tensors = [x.reshape(-1, x.size(-1)), self.gate_up_proj, self.down_proj]
        if torch.is_autocast_enabled(x.device.type):
            tensors = [tensor.to(torch.get_autocast_dtype(x.device.type)) for tensor in tensors]
        chunks = _native.CHUNKS_BY_SIZE if self.chunks is None else self.chunks
        if self.placement is not None:
            choices = self.placement.argsort()[choices.long()]
        counts = choices.flatten().bincount(minlength=self.experts).cpu()
        self.load += counts
        routed = Routed(
            channel,
            order=choices.flatten().argsort(stable=True),
            counts=counts.tolist(),
            chosen=choices.size(-1),
            activation=self.activation,
            codec=self.codec,
            chunks=(chunks, chunks) if isinstance(chunks, int) else chunks,
            gradient_scale=self.gradient_scale,
            needs_gradients=torch.is_grad_enabled() and any(t.requires_grad for t in tensors),
            report=self._note,
        )
        results = cast(Tensor, ThroughExperts.apply(*tensors, routed))
        results = results.view(*choices.shape, x.size(-1))
        return (results * weights.to(results.dtype).unsqueeze(-1)).sum(-2, dtype=results.dtype)

    def extra_repr(self) -> str:
        return f"experts={self.experts}, own={self.own}, codec={self.codec}"

    def _note(self, is_backward: bool, chunks: int, bytes_sent: int) -> None:
        self.last_chunks[is_backward] = chunks
        self.bytes_sent += bytes_sent

    def _problem_with(self, x: Tensor, choices: Tensor, weights: Tensor) -> str | None:
        hidden, shapes = self.down_proj.size(1), [list(t.shape) for t in (x, choices, weights)]
        chosen = choices.size(-1) if choices.dim() else 0
        if not chosen or shapes != [[*x.shape[:-1], n] for n in (hidden, chosen, chosen)]:
            return f"expected [..., {hidden}], and twice [..., chosen], not {shapes}"
        if choices.is_floating_point() or ((choices < 0) | (choices >= self.experts)).any():
            return f"choices must be integers from 0 to {self.experts - 1}"
        ranks = ranks_of(self.group)
        if (ddp := DistributedDataParallel._active_ddp_module) is not None:
            replicas = ranks_of(ddp.process_group)
            if self.group is None and replicas != ranks:
                return "the model has a process group of its own, so give its experts a group="
            # This and the next would take different ranks' experts for the same ones.
            if len(replicas & ranks) > 1 and any(
                p is self.down_proj for p in ddp._module_parameters
            ):
                return "call tare.torch.keep_experts_local(model) before DistributedDataParallel"
        if len(self._sharded_over & ranks) > 1:
            return "give fully_shard ignored_params=tare.torch.keep_experts_local(model)"
        return None


class MoE(nn.Module):
    """Sends each token to the `chosen` experts that its router scores highest, and adds their
    results, weighted by a softmax: over those alone if it `normalises`. No token is dropped.
    Other options are those of Experts."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        experts: int,
        chosen: int,
        *,
        normalises: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        if not 1 <= chosen <= experts:
            raise TareError(f"cannot choose {chosen} of {experts} experts")
        self.chosen, self.normalises = chosen, normalises
        self.experts = Experts(hidden_size, intermediate_size, experts, **options)
        like = self.experts.down_proj
        self.router = nn.Linear(hidden_size, experts, False, like.device, like.dtype)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights."""
        scores = self.router(x.to(self.router.weight.dtype)).float()
        weights, choices = scores.softmax(-1).topk(self.chosen)
        return choices, (weights / weights.sum(-1, keepdim=True) if self.normalises else weights)

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.experts(x, *self.route(x)))


def local_experts(model: nn.Module, group: dist.ProcessGroup | None) -> set[nn.Parameter]:
    """Prepares the experts for data parallelism over `group`, and returns those to skip."""
    layouts = {ranks_of(each.group) for each in model.modules() if isinstance(each, Experts)}
    if all(len(ranks & ranks_of(group)) == 1 for ranks in layouts):
        return set()
    if layouts != {ranks_of(group)}:
        raise TareError("the experts must be divided over the data-parallel group: pass one group=")
    return keep_experts_local(model)


def keep_experts_local(model: nn.Module) -> set[nn.Parameter]:
    """Call it before DistributedDataParallel, or give its result to fully_shard as ignored_params.
    The experts' gradients then are those of the mean of the ranks' losses, as all others are."""
    local: set[nn.Parameter] = set()
    for module in model.modules():
        if isinstance(module, Experts):
            module.gradient_scale = 1 / require_group(module.group).size()
            local |= {module.gate_up_proj, module.down_proj}
    names = [name for name, p in model.named_parameters(remove_duplicate=False) if p in local]
    names += getattr(model, "_ddp_params_and_buffers_to_ignore", [])
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)  # type: ignore[no-untyped-call]
    return local

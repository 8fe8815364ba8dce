"""Packed weights inside any PyTorch model, and compressed traffic between its ranks."""

import importlib
from typing import TYPE_CHECKING

from tare.archive import load_file, save_file
from tare.torch.activations.context import pack_activations
from tare.torch.compiler.plan import explain
from tare.torch.distributed.balancer import Balancer
from tare.torch.distributed.ddp import ddp_hook
from tare.torch.distributed.dear import DeAR
from tare.torch.distributed.expert_moves import balance_experts
from tare.torch.distributed.fsdp import fsdp_hook
from tare.torch.distributed.functional import (
    all_gather,
    all_reduce,
    all_reduce_gradient,
    all_to_all,
    reduce_scatter,
)
from tare.torch.distributed.moe import Experts, MoE, keep_experts_local
from tare.torch.distributed.watch import watch
from tare.torch.modules import Report, compress
from tare.torch.pipelines.models import layers_of
from tare.torch.tensor import PackedTensor

# These import parts of PyTorch that take seconds.
_DEFERRED = {
    "CheckpointReader": "checkpoints.reader",
    "CheckpointWriter": "checkpoints.writer",
    "Pipeline": "pipelines.pipeline",
    "Recovery": "checkpoints.recovery",
}

if TYPE_CHECKING:
    from tare.torch.checkpoints.reader import CheckpointReader
    from tare.torch.checkpoints.recovery import Recovery
    from tare.torch.checkpoints.writer import CheckpointWriter
    from tare.torch.pipelines.pipeline import Pipeline
else:

    def __getattr__(name: str) -> object:
        if name not in _DEFERRED:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_DEFERRED[name]}"), name)


__all__ = [
    "Balancer",
    "CheckpointReader",
    "CheckpointWriter",
    "DeAR",
    "Experts",
    "MoE",
    "PackedTensor",
    "Pipeline",
    "Recovery",
    "Report",
    "all_gather",
    "all_reduce",
    "all_reduce_gradient",
    "all_to_all",
    "balance_experts",
    "compress",
    "ddp_hook",
    "explain",
    "fsdp_hook",
    "keep_experts_local",
    "layers_of",
    "load_file",
    "pack_activations",
    "reduce_scatter",
    "save_file",
    "watch",
]

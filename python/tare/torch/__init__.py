"""Packed weights inside any PyTorch model, and compressed traffic between its ranks."""

from tare.archive import load_file, save_file
from tare.torch.compiler.plan import explain
from tare.torch.distributed.ddp import ddp_hook
from tare.torch.distributed.dear import DeAR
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
from tare.torch.tensor import PackedTensor

__all__ = [
    "DeAR",
    "Experts",
    "MoE",
    "PackedTensor",
    "Report",
    "all_gather",
    "all_reduce",
    "all_reduce_gradient",
    "all_to_all",
    "compress",
    "ddp_hook",
    "explain",
    "fsdp_hook",
    "keep_experts_local",
    "load_file",
    "reduce_scatter",
    "save_file",
    "watch",
]

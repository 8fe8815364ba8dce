"""Runs a PyTorch function on ranks over Gloo, each in a network namespace with one thread."""

import json
import pkgutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from harness.network import INTERFACE, network
from harness.processes import call, name_of


def on_ranks(rate: str, ranks: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result on rank 0. It travels as JSON, as do the arguments."""
    command = call(_as_rank, name_of(function), *arguments)
    with network(rate, ranks) as nodes:
        first, *others = (
            subprocess.Popen(nodes.torch_command(node, command), stdout=subprocess.PIPE)
            for node in range(ranks)
        )
        output, _ = first.communicate()
        for other in others:
            if first.returncode != 0:
                other.kill()
            other.communicate()
    if any(statuses := [process.returncode for process in (first, *others)]):
        sys.exit(f"The ranks ended with statuses {statuses}.")
    return json.loads(output)


def on_two_ranks(rate: str, function: Callable[..., Any], *arguments: Any) -> Any:
    return on_ranks(rate, 2, function, *arguments)


def time_on_link(step: Callable[[], object], repeats: int = 1) -> dict[str, float]:
    """A step's milliseconds on the slower rank, and the MB that this rank's link sent."""
    counter = Path("/sys/class/net", INTERFACE, "statistics", "tx_bytes")
    dist.barrier()
    before, start = int(counter.read_text()), time.perf_counter()
    for _ in range(repeats):
        step()
    slowest = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    sent = int(counter.read_text()) - before
    return {"ms": 1e3 * float(slowest) / repeats, "mb": sent / 1e6 / repeats}


def relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found.float() - exact.float()).norm() / exact.float().norm())


def _as_rank(name: str, *arguments: Any) -> Any:
    function = pkgutil.resolve_name(name)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    result = function(*arguments)
    dist.barrier()
    dist.destroy_process_group()
    return result

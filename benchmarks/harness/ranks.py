"""Runs a PyTorch function on ranks over Gloo, each in a network namespace with one thread."""

import contextlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from harness.network import INTERFACE, Network, network
from harness.processes import call, name_of, run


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


def shape_own_link(rate: str) -> None:
    node, namespace = dist.get_rank(), run("ip", "netns", "identify").strip()
    Network(namespace.removesuffix(str(node)), dist.get_world_size()).shape(node, rate)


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


@contextlib.contextmanager
def steady_core() -> Iterator[None]:
    """Gives this rank a core, which multiplies matrices whenever the rank waits.

    Two virtual cores may share a real one, and a rank would then speed up while its peer is idle,
    as a GPU does not.
    """
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[dist.get_rank() % len(cores)]])
    rank = os.getpid()
    if (filler := os.fork()) == 0:
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        matrix = torch.ones(256, 256, dtype=torch.bfloat16)
        while os.getppid() == rank:
            matrix @ matrix
        os._exit(0)
    try:
        yield
    finally:
        os.kill(filler, signal.SIGKILL)
        os.waitpid(filler, 0)
        os.sched_setaffinity(0, cores)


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

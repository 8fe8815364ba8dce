"""A sharded job that is killed and restarted in several ways. Prints what each start did.

Its argument is a folder. The ranks are forked, so that PyTorch is imported once.
"""

import json
import os
import shutil
import signal
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # Optimizers would import it on each rank.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tare import TareError
from tare.torch import CheckpointWriter, Recovery

RANKS, STEPS = 3, 12
FOLDER = Path(sys.argv[1])


class Job:
    def __init__(self, replicated):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(), nn.Linear(32, 1))
        if replicated:
            self.model = nn.parallel.DistributedDataParallel(self.model)
        else:
            fully_shard(self.model, mesh=init_device_mesh("cpu", (RANKS,)))
        self.optimizer, self.step = torch.optim.AdamW(self.model.parameters(), 0.1), 0

    def state_dict(self):
        parts = get_state_dict(self.model, self.optimizer)
        return {"parts": list(parts), "step": self.step, "random": torch.get_rng_state()}

    def load_state_dict(self, state):
        model, optimizer = state["parts"]
        set_state_dict(
            self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer
        )
        torch.set_rng_state(state["random"])
        self.step = state["step"]


def train(name, killed_in, replicated):
    job, rank, memory = Job(replicated), dist.get_rank(), FOLDER / name / "memory"
    recovery, losses = Recovery(memory, replicated=replicated), {}
    source = recovery.restore({"job": job}, checkpoint=FOLDER / name / "disk")
    try:
        while job.step < STEPS:
            loss = job.model(torch.randn(4, 8) + rank).square().mean()
            if job.step == killed_in and rank == 1:
                recovery.wait()
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            job.optimizer.step()
            job.optimizer.zero_grad()
            losses[job.step], job.step = loss.item(), job.step + 1
            recovery.save({"job": job})
            if job.step == 1:
                dcp.save({"job": job}, storage_writer=CheckpointWriter(FOLDER / name / "disk"))
        recovery.clear()
    except (RuntimeError, TareError):
        if killed_in is None:
            raise
    if rank == 0:
        os.write(1, f"{json.dumps([name, source, losses])}\n".encode())


def start(name, killed_in=None, lost=(), replicated=False):
    for rank in lost:
        shutil.rmtree(FOLDER / name / f"memory/local-rank-{rank}")
    (store := FOLDER / "store").unlink(missing_ok=True)
    for rank in range(RANKS):
        if os.fork() == 0:
            dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=90), RANKS, rank)
            train(name, killed_in, replicated)
            os._exit(0)
    for _ in range(RANKS):
        os.wait()


if __name__ == "__main__":
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    start("unbroken")
    start("broken", killed_in=3)
    start("broken", killed_in=5)
    for path in FOLDER.glob("broken/memory/local-rank-0/*rank-0-of*"):
        path.write_bytes(path.read_bytes()[:-1])
    start("broken", killed_in=7, lost=[2])
    start("broken", lost=[1, 2])
    start("replicated", killed_in=4, replicated=True)
    start("replicated", lost=[0, 1], replicated=True)

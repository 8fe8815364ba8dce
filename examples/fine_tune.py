"""Fine-tunes a language model on texts of mixed lengths, within a memory budget, through failures.

    torchrun --nproc-per-node 2 --max-restarts 3 examples/fine_tune.py OUT --kill-in-step 5

OUT gets checkpoints, and at the end the model. After a restart, the job goes on from the last step,
which is in shared memory, or else from the last checkpoint.
"""

import argparse
import hashlib
import os
import random
import signal
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import tare.torch


class Job:
    """All that a restart needs."""

    def __init__(self, name: str, device: str) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=mesh)
        tare.torch.fsdp_hook(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 5e-5)
        self.step = 0

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        self.step = state["step"]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, Python's reference manual")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=256, help="the most tokens of a paragraph")
    parser.add_argument("--budget", default="128MiB", help="for each rank's activations")
    parser.add_argument("--checkpoint-every", type=int, default=10)
    parser.add_argument("--kill-in-step", type=int, help="the last rank kills itself, once")
    return parser.parse_args()


def join_ranks(device: str) -> None:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # torchrun's store outlives a restart, and would give Gloo the addresses of the dead ranks.
    store, rank, ranks = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)


def main() -> None:
    options, device = parse_options(), "cuda" if torch.cuda.is_available() else "cpu"
    if (options.out / "model").exists():
        raise SystemExit(f"{options.out} already holds a finished model")
    join_ranks(device)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    say = print if rank == 0 else lambda *_, **__: None
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text() if options.text else "\n\n".join(topics.values())
    paragraphs = [each for each in text.split("\n\n") if len(each.split()) > 8]
    random.Random(0).shuffle(paragraphs)

    job = Job(options.model, device)
    name = hashlib.sha256(os.fsencode(options.out.resolve())).hexdigest()[:16]
    recovery = tare.torch.Recovery(f"/dev/shm/fine-tune-{name}")
    source = recovery.restore({"job": job}, max(options.out.glob("step-*"), default=None))
    say(f"resumed from {source} after step {job.step}" if source else "started", flush=True)
    background, saving = dist.new_group(backend="gloo"), None

    while job.step < options.steps:
        paragraph = paragraphs[(job.step * ranks + rank) % len(paragraphs)]
        ids = torch.tensor([tokenizer.encode(paragraph)[: options.length]], device=device)
        with tare.torch.pack_activations(model=job.model, budget=options.budget) as report:
            loss = job.model(ids, labels=ids).loss
        if job.step + 1 == options.kill_in_step and rank == ranks - 1 and not source:
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        job.optimizer.step()
        job.optimizer.zero_grad()
        job.step += 1
        recovery.save({"job": job})
        if job.step % options.checkpoint_every == 0:
            if saving:
                saving.result()
            writer = tare.torch.CheckpointWriter(options.out / f"step-{job.step:08}")
            saving = dcp.async_save({"job": job}, storage_writer=writer, process_group=background)
        say(
            f"step {job.step}: loss {loss.item():.6f} on {ids.numel()} tokens,"
            f" {report.peak_bytes >> 20} MiB held in place of {report.original_bytes >> 20}",
            flush=True,
        )

    if saving:
        saving.result()
    whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = get_model_state_dict(job.model, options=whole)
    if rank == 0:
        job.model.save_pretrained(options.out / "model", state_dict=weights)
        tokenizer.save_pretrained(options.out / "model")
    recovery.clear()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

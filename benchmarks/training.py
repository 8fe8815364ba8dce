"""Training on compressed gradients, on two ranks.

torchrun --nproc-per-node 2 benchmarks/training.py loss [SEED]   300 steps under DDP and FSDP2
python benchmarks/training.py steps [RATE]    step times beside PyTorch's hooks; needs root
"""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from small_transformer import HELD_OUT, TRAINING, Transformer, windows_of
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from two_ranks import launch, link_bytes, say

import tare.torch


def with_ddp(model, hook, **options):
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, **options)
    if hook == "bf16_compress_hook":
        # DDP refuses this hook, by its name, on anything but NCCL.
        ddp.register_comm_hook(
            None, lambda state, bucket: default_hooks.bf16_compress_hook(state, bucket)
        )
    elif hook == "powerSGD_hook":
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, power_sgd_hook)
    elif hook != "plain":
        ddp.register_comm_hook(*tare.torch.ddp_hook(codec=hook))
    return ddp


def power_sgd_hook(state, bucket):
    # Its callbacks start all-reduces, which Gloo's threads would order differently on each rank if
    # two buckets were under way.
    future = powerSGD_hook.powerSGD_hook(state, bucket)
    future.wait()
    return future


def with_fsdp(model, hook):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    if hook != "plain":
        tare.torch.fsdp_hook(model, hook)
    return model


def final_loss(wrap, hook, seed, steps=300, context=32):
    torch.manual_seed(seed)
    model = wrap(Transformer(64, 2, context), hook)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps, pct_start=0.1)
    generator = torch.Generator().manual_seed(seed * dist.get_world_size() + dist.get_rank())
    for _ in range(steps):
        model(windows_of(TRAINING, 8, context, generator)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return float(model(windows_of(HELD_OUT, 1024, context, generator.manual_seed(0))))


def compare_losses(seed="0"):
    for name, wrap, hooks in [
        ("DDP", with_ddp, ("plain", "fp8", "int4", "powerSGD_hook")),
        ("FSDP2", with_fsdp, ("plain", "fp8", "int4")),
    ]:
        losses = {}
        for hook in hooks:
            loss = losses[hook] = final_loss(wrap, hook, int(seed))
            say(f"{name:6}{hook:14} held-out loss {loss:.4f} {loss / losses['plain'] - 1:+.2%}")


def stepper(hook, context=16):
    torch.manual_seed(0)
    model = Transformer(256, 4, context)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    generator = torch.Generator().manual_seed(dist.get_rank())
    if hook.startswith("DeAR"):
        update = tare.torch.DeAR(model, optimizer, hook.split()[1], bucket_bytes=2 << 20).step
    else:
        model, update = with_ddp(model, hook, bucket_cap_mb=2), optimizer.step

    def step():
        model(windows_of(TRAINING, 1, context, generator)).backward()
        update()
        optimizer.zero_grad()

    return step


def compare_steps(rounds=3, steps=3):
    hooks = ("bf16_compress_hook", "plain", "powerSGD_hook", "fp8", "int4", "DeAR int4")
    steppers = {hook: stepper(hook) for hook in hooks}
    seconds, sent = {hook: [] for hook in hooks}, {}
    for _ in range(rounds):
        for hook, step in steppers.items():
            for _ in range(1 if seconds[hook] else 3):
                step()
            dist.barrier()
            before, start = link_bytes(), time.perf_counter()
            for _ in range(steps):
                step()
            seconds[hook].append((time.perf_counter() - start) / steps)
            dist.barrier()
            sent[hook] = (link_bytes() - before) / steps
    for hook in hooks:
        median = statistics.median(seconds[hook])
        speed = statistics.median(seconds[hooks[0]]) / median
        say(f"{hook:20}{median * 1e3:7.1f} ms {speed:5.2f}x {sent[hook] / 1e6:6.2f} MB a step")


if __name__ == "__main__":
    if "RANK" not in os.environ:
        sys.exit(launch(sys.argv[:2], *sys.argv[2:]))
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    compare_losses(*sys.argv[2:]) if sys.argv[1] == "loss" else compare_steps()
    dist.destroy_process_group()

"""All-reduces of real BF16 gradients between two network namespaces, beside Gloo's. It needs root.

python benchmarks/gradients.py make FILE            saves two batches' gradients of SmolLM2-135M
python benchmarks/gradients.py codecs FILE [RATE]   64 MB through each codec
python benchmarks/gradients.py sizes FILE [RATE]    `auto` from 1 KB up, and the cost of `watch`
"""

import os
import statistics
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
from two_ranks import launch, link_bytes, say

import tare.torch
from tare.torch.distributed.channel import channel_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VALUES = 32 << 20


def make(path):
    """Of the last layers, computed in F32 and then rounded."""
    from small_transformer import TEXT
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.requires_grad_(False)
    parameters = list(model.model.layers[-10:].requires_grad_().parameters())
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT[:4000], return_tensors="pt").input_ids
    gradients = []
    for batch in tokens[:, :512].chunk(2, 1):
        parts = torch.autograd.grad(model(batch, labels=batch).loss, parameters)
        gradients.append(torch.cat([part.flatten() for part in parts])[:VALUES].bfloat16())
    torch.save(gradients, path)


def race(ways, own, rounds, repeats=1):
    """Each way's median time, bytes on the link and result. They take turns, after a warm-up."""
    seconds, sent, results = {name: [] for name in ways}, {}, {}
    for _ in range(rounds + 1):
        for name, all_reduce in ways.items():
            copies = [own.clone() for _ in range(repeats)]
            dist.barrier()
            before, start = link_bytes(), time.perf_counter()
            for values in copies:
                all_reduce(values)
            slowest = torch.tensor((time.perf_counter() - start) / repeats)
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            seconds[name].append(float(slowest))
            sent[name], results[name] = (link_bytes() - before) / repeats, copies[0]
    return {
        name: (statistics.median(seconds[name][1:]), sent[name], results[name]) for name in ways
    }


def in_place(codec):
    """As the hooks call it."""
    return partial(channel_of(None).run, "all_reduce", codec=codec)


def compare_codecs(gradients):
    ways = {codec: in_place(codec) for codec in ("auto", "lossless", "fp8", "int8", "int4")}
    found = race({"gloo": dist.all_reduce} | ways, gradients[dist.get_rank()], rounds=3)
    exact = sum(gradient.float() for gradient in gradients)
    for name, (seconds, sent, result) in found.items():
        say(
            f"{name:9}{seconds * 1e3:7.1f} ms {found['gloo'][0] / seconds:5.2f}x "
            f"{sent / 1e6:6.1f} MB sent, error {(result - exact).norm() / exact.norm():.2%}"
        )


def compare_sizes(gradients):
    watched = dist.new_group()
    tare.torch.watch(watched)
    ways = {"gloo": dist.all_reduce, "auto": in_place("auto")}
    ways["watched"] = partial(dist.all_reduce, group=watched)
    for size in (1 << 10, 1 << 13, 1 << 16, 1 << 19, 1 << 22, 1 << 24):
        own = gradients[dist.get_rank()][: size // 2]
        found = race(ways, own, 3 if size >> 24 else 7, repeats=min(max((1 << 21) // size, 1), 40))
        times = [f"{name} {seconds * 1e3:8.3f} ms" for name, (seconds, *_) in found.items()]
        say(f"{size:9} B  {'  '.join(times)}  auto {found['gloo'][0] / found['auto'][0]:.2f}x")


if __name__ == "__main__":
    task, path = sys.argv[1:3]
    if task == "make":
        make(path)
    elif "RANK" not in os.environ:
        sys.exit(launch(sys.argv[:3], *sys.argv[3:]))
    else:
        torch.set_num_threads(1)
        dist.init_process_group("gloo")
        {"codecs": compare_codecs, "sizes": compare_sizes}[task](torch.load(path))
        dist.destroy_process_group()

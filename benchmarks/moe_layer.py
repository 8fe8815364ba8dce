"""An MoE layer's training step between two network namespaces, beside the same layer on PyTorch's
all_to_all_single over Gloo. It needs root.

python benchmarks/moe_layer.py codecs WIDTH...   each codec, for experts of each width
python benchmarks/moe_layer.py chunks WIDTH...   the chosen numbers of chunks, beside forced ones

Tokens travel as BF16. Experts compute in F32, since most CPUs have no fast BF16 products.
"""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from two_ranks import launch, link_bytes, say

import tare.torch

TOKENS, HIDDEN, EXPERTS, CHOSEN = 2048, 1024, 8, 2
LEARNING_STEPS = 4


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(context, rows, sent, received):
        context.counts = received, sent
        result = rows.new_empty(sum(received), rows.size(1))
        dist.all_to_all_single(result, rows.contiguous(), received, sent)
        return result

    @staticmethod
    def backward(context, gradient):
        return AllToAll.apply(gradient, *context.counts), None, None


class Permute(torch.autograd.Function):
    """Its gradient is a gather too, which is faster than autograd's sum into zeros."""

    @staticmethod
    def forward(context, rows, order, inverse, copies):
        context.inverse, context.copies = inverse, copies
        return rows.index_select(0, order // copies)

    @staticmethod
    def backward(context, gradient):
        rows = gradient.index_select(0, context.inverse)
        if context.copies > 1:
            rows = rows.unflatten(0, (-1, context.copies)).sum(1)
        return rows, None, None, None


def plain(layer, x):
    """With the layer's own router and weights."""
    choices, weights = layer.route(x)
    order = choices.flatten().argsort(stable=True)
    inverse = order.argsort()
    sent = choices.flatten().bincount(minlength=EXPERTS).view(2, -1)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    counts = sent.sum(1).tolist(), received.sum(1).tolist()
    arrived = AllToAll.apply(Permute.apply(x, order, inverse, CHOSEN), *counts)
    stacks = layer.experts.gate_up_proj.unbind(), layer.experts.down_proj.unbind()
    results = []
    for index, rows in enumerate(arrived.split(received.flatten().tolist())):
        gate_up, down = (stack[index % len(stack)] for stack in stacks)
        gate, up = (rows.float() @ gate_up.T).chunk(2, 1)
        results.append(((torch.nn.functional.silu(gate) * up) @ down.T).to(x.dtype))
    returned = AllToAll.apply(torch.cat(results), *reversed(counts))
    pairs = Permute.apply(returned, inverse, order, 1).view(-1, CHOSEN, HIDDEN)
    return (pairs * weights.to(x.dtype).unsqueeze(2)).sum(1)


def race(width, ways, rounds=7):
    """Ways are a codec, or None for PyTorch, and chunks. They take turns. For chunks, None is the
    scheduler's first choice from its costs, made before it can learn from the forced ones."""
    torch.manual_seed(0)
    layer = tare.torch.MoE(HIDDEN, width, EXPERTS, CHOSEN)
    torch.manual_seed(1 + dist.get_rank())
    x, target = (torch.randn(TOKENS, HIDDEN).bfloat16() for _ in range(2))

    def step(codec, chunks):
        layer.experts.codec, layer.experts.chunks, layer.experts.last_chunks = codec, chunks, [0, 0]
        layer.zero_grad()
        inputs = x.detach().requires_grad_()
        dist.barrier()
        before, start = link_bytes(), time.perf_counter()
        (layer(inputs) if codec else plain(layer, inputs)).backward(target)
        slowest = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return float(slowest), link_bytes() - before, layer.experts.last_chunks, inputs.grad.float()

    exact = step(None, 0)[3]
    for codec in dict.fromkeys(codec for codec, _ in ways if codec):
        for _ in range(LEARNING_STEPS):
            step(codec, 0)
    ways = [
        (codec, tuple(step(codec, 0)[2]) if chunks is None else chunks) for codec, chunks in ways
    ]
    steps = [[step(*way) for way in ways] for _ in range(rounds)]
    seconds = [statistics.median(taken[i][0] for taken in steps) for i in range(len(ways))]
    for (codec, _), median, (_, sent, chunks, found) in zip(ways, seconds, steps[-1], strict=True):
        say(
            f"width {width:4}  {codec or 'PyTorch':9} chunks {chunks!s:9}{median * 1e3:7.1f} ms "
            f"{seconds[0] / median:5.2f}x {sent / 1e6:5.1f} MB sent, "
            f"error of x's gradient {(found - exact).norm() / exact.norm():.2%}"
        )


def time_exchanges():
    """PyTorch's four of a step, with nothing between them."""
    rows = torch.zeros(TOKENS * CHOSEN, HIDDEN, dtype=torch.bfloat16)
    seconds = []
    for _ in range(5):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(4):
            dist.all_to_all_single(torch.empty_like(rows), rows)
        seconds.append(time.perf_counter() - start)
    say(f"four calls of all_to_all_single: {statistics.median(seconds) * 1e3:.1f} ms")


if __name__ == "__main__":
    if "RANK" not in os.environ:
        # Both layers then reuse freed memory, as they would with a GPU's caching allocator.
        os.environ.update(MALLOC_MMAP_THRESHOLD_=str(1 << 30), MALLOC_TRIM_THRESHOLD_=str(1 << 30))
        sys.exit(launch(sys.argv))
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    time_exchanges()
    for width in map(int, sys.argv[2:]):
        if sys.argv[1] == "codecs":
            race(width, [(None, 0), ("none", 0), ("lossless", 0), ("fp8", 0), ("fp8", 1)])
        else:
            for codec in ("lossless", "fp8"):
                race(width, [(codec, chunks) for chunks in (None, 1, 2, 4, 8, 16)])
    dist.destroy_process_group()

"""Seeded random functions of tensors, and their comparison with eager PyTorch.

`python random_graphs.py FIRST COUNT` checks more of them than the tests do.
"""

import collections
import math
import random
import sys
import warnings

import torch
from torch.nn import functional

from tare.torch import explain
from tare.torch.compiler.backend import backend

DTYPES = [torch.float32] * 6 + [
    torch.float64,
    torch.bfloat16,
    torch.float16,
    torch.int64,
    torch.int32,
    torch.bool,
]
SIZES = [1, 2, 3, 3, 4, 5, 5, 7, 8, 8, 9, 16, 19, 33]
# In these, a and b are values, d and e are axes of a, n is the size of d, and i indexes d.
# They only move elements, and so take any value.
MOVES = """
    a.transpose(d, e); a.flip(d); a.roll(k, d); a.unsqueeze(d); a.select(d, -1); a.flatten()
    a.narrow(d, n // 3, n // 2); a[..., 1::2]; a[1:]; a.reshape(-1, n); a.contiguous(); a.clone()
    torch.cat([a, a.flip(e)], d); torch.stack([a, a], d); F.pad(a, (k, 1), value=1)
    a.chunk(2, d)[-1]; a.index_select(d, i); a[i - n]; a.unsqueeze(0).expand(3, *a.shape); a.amax(d)
    a.amin((d, e), True); -a; a.abs(); a.relu(); a.clamp(-1, 2)
    F.pad(a[None], (1, 2), mode="circular"); a.tril(); a.gather(d, (a > 100).long())
    F.pad(a[None], (2, 1), mode="reflect"); a.max()
"""
# These round as PyTorch does, or are sums that need no rounding.
EXACT = """
    a + b; a - b; a * b; a + b; a * b; a * 0.5 + k; 1 - a; a > b; a == b; a <= 1; a != b; a.floor()
    torch.where(a > 0, a, b); torch.maximum(a, b); a.minimum(b); a.float(); a.double(); a.bfloat16()
    a.half(); a.bool(); a & b; ~a; a.round(); a.isnan(); a.masked_fill(b < 0, 2); a.square()
    a.sign(); a.sum(d); a.sum((d, e), keepdim=True); a.sum(); a - a.sum(d, keepdim=True); a.any(d)
    a.all(); a.index_add(d, i, a.index_select(d, i.flip(0))); a + torch.arange(a.shape[-1])
    a.cumsum(d); a.mul_(b); a.add_(k); a[..., 1:].copy_(a[..., :-1].clone()); a.select(d, 0).zero_()
    a.sort(d)[0]; a.copy_(a.flip(d)); a.sub_(a.amax(d, True)); a / 4; a @ a.mT
"""
# PyTorch's own GELU of infinity is NaN in oneDNN, and infinity elsewhere.
INEXACT = """
    a.exp(); a.tanh(); a.sigmoid(); a.softmax(d); a.log_softmax(d); a.mean(d); a.var(d); a.erf()
    a.abs().log(); a.abs().rsqrt(); a / b; F.gelu(a.clamp(max=99)); F.silu(a)
    F.layer_norm(a, a.shape[-1:]); a.sin(); a.log1p(); a.sqrt(); a.logsumexp(d); a.norm(dim=d)
"""


def templates(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def random_inputs(seed):
    """Quarters, with some NaNs and infinities, in views of larger tensors that may overlap."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 4))]
    if rng.random() < 0.15:
        shape[rng.randrange(len(shape))] = rng.choice([0, 0, 150])
    while math.prod(shape) > 20_000:
        shape.remove(min(shape))
    inputs = []
    for _ in range(3):
        if inputs and rng.random() < 0.15:
            inputs.append(inputs[0][...] if rng.random() < 0.5 else inputs[0][:1])
            continue
        own = [size if not inputs or rng.random() < 0.8 else 1 for size in shape]
        order, step = rng.sample(range(len(own)), len(own)), rng.choice([1, 1, 2])
        order = order if rng.random() < 0.4 else sorted(order)
        x = (
            torch.randint(-12, 13, [step * own[axis] + 1 for axis in order], generator=generator)
            / 4
        )
        x = x.to(rng.choice(DTYPES))
        if x.is_floating_point() and rng.random() < 0.3:
            for special in (torch.nan, torch.inf, -torch.inf):
                x.view(-1)[rng.randrange(x.numel())] = special
        x = x[(slice(1, None, step),) * x.ndim].permute([order.index(a) for a in range(x.ndim)])
        inputs.append(x if rng.random() < 0.5 else x.clone())
    return inputs


def sums_exactly(x):
    x = x.double().nan_to_num(0, 0, 0) * 16
    return bool((x == x.round()).all() and x.abs().sum() < 2**18)


def random_source(seed, length):
    rng, lines = random.Random(seed), []
    values = {f"v{at}": x for at, x in enumerate(random_inputs(seed))}
    inexact, unread = set(), set()
    while len(lines) < length:
        kind = rng.choice([MOVES, EXACT, EXACT, INEXACT if rng.random() < 0.6 else MOVES])
        template = rng.choice(templates(kind))
        names = [name for name in values if kind is MOVES or name not in inexact]
        a, b = rng.choice(names[-2:] if rng.random() < 0.6 else names), rng.choice(names)
        x = values[a]
        d, e = (rng.randrange(max(x.ndim, 1)) for _ in "de")
        n = x.shape[d] if x.ndim else 1
        adds = any(word in template for word in ("sum", "index_add", "@"))
        # PyTorch's own sums of half floats round more often than Tare's.
        is_rough = x.itemsize == 2 and any(
            w in template for w in ("index_add", "softmax", "logsumexp")
        )
        if (adds and not sums_exactly(x)) or is_rough or x.numel() > 30_000:
            continue
        if kind is INEXACT and not (x.nan_to_num(0, 0, 0).double().abs() < 30).all():
            continue
        index = f"(torch.arange({rng.randint(0, 9)}) * 7 % {max(n, 1)})"
        bound = f"a, b, d, e, n, k, i = {a}, {b}, {d}, {e}, {n}, {rng.randint(-1, 3)}, "
        line = f"{bound}{index if ' i' in template or '[i' in template else 0}; result = {template}"
        scope = {"torch": torch, "F": functional, **values}
        try:
            exec(line, scope)
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            continue
        name = f"v{len(values)}"
        values[name] = scope["result"]
        inexact |= {name} if kind is INEXACT or a in inexact else set()
        unread = unread - {a} | {name}
        lines.append(f"{line}; {name} = result")
    body = "".join(f"    {line}\n" for line in lines)
    return f"def function(v0, v1, v2):\n{body}    return [{', '.join(sorted(unread))}]\n"


def compare(seed, backend, length=8):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        source, scope = random_source(seed, length), {"torch": torch, "F": functional}
        exec(source, scope)
        theirs, ours = random_inputs(seed), random_inputs(seed)
        expected = scope["function"](*theirs)
        compiled = torch.compile(scope["function"], backend=backend, dynamic=seed % 8 == 7)
        with explain() as plan:
            found = compiled(*ours)
    for a, b in zip(found + ours, expected + theirs, strict=True):
        tolerance = (
            2e-2
            if any(x.itemsize == 2 for x in theirs) or "half" in source or "bfloat" in source
            else 2e-5
        )
        options = {"rtol": tolerance, "atol": tolerance} if a.is_floating_point() else {}
        torch.testing.assert_close(a, b, equal_nan=True, msg=lambda m: f"{m}\n{source}", **options)
    return plan


def check(seed):
    """Returns the plan, or None for a function that PyTorch's own tracing gets wrong."""
    try:
        return compare(seed, backend)
    except Exception:
        try:
            compare(seed, "aot_eager")
        except Exception:
            return None
        raise


def main():
    first, count = map(int, sys.argv[1:])
    tally = collections.Counter()
    for seed in range(first, first + count):
        try:
            tally["match" if check(seed) else "cannot be traced"] += 1
        except Exception as error:
            tally["differ"] += 1
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
        if (seed + 1) % 100 == 0 or seed + 1 == first + count:
            print(f"up to seed {seed}: {dict(tally)}", flush=True)
    sys.exit(tally["differ"] > 0 or tally["match"] < 0.9 * count)


if __name__ == "__main__":
    main()

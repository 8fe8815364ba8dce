"""Packed activations and checkpoints, in one process."""

import contextlib
import itertools
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import zstandard
from harness import Rows, figure, main, ratio, take_turns, timed
from harness.inputs import MODEL
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_state_dict
from training import HELD_OUT, TEXT, TRAINING, Transformer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tare.torch import CheckpointReader, CheckpointWriter, pack_activations


def _model(dtype: torch.dtype, layers: int) -> Any:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).train()
    del model.model.layers[layers:]
    model.config.use_cache = False
    return model


def _tokens(count: int) -> Tensor:
    return AutoTokenizer.from_pretrained(MODEL)(TEXT[: 8 * count], return_tensors="pt").input_ids[
        :, :count
    ]


def _pass(model: Any, ids: Tensor, context: Any = None) -> Any:
    model.zero_grad()
    with context or contextlib.nullcontext() as report:
        loss = model(ids, labels=ids).loss
    loss.backward()
    return report


def activations(
    *, dtype: str = "bfloat16", layers: int = 30, tokens: int = 256, rounds: int = 3
) -> Rows:
    """The bytes that each codec holds, and the time of a forward and backward pass."""
    model, ids, exact = _model(getattr(torch, dtype), layers), _tokens(tokens), []

    def once(codec: str) -> dict[str, float]:
        seconds, report = timed(_pass, model, ids, codec != "none" and pack_activations(codec))
        found = torch.cat([p.grad.flatten().float() for p in model.parameters()])
        exact[:] = exact or [found]
        share = report.held_bytes / report.original_bytes if report else 1
        return {
            "s": seconds,
            "share": share,
            "error": float((found - exact[0]).norm() / exact[0].norm()),
        }

    once("none")
    found = take_turns({c: partial(once, c) for c in ("none", "lossless", "fp8", "int4")}, rounds)
    for codec, samples in found.items():
        yield {
            "Codec": f"`{codec}`",
            "Bytes": figure(samples["share"], ".1%"),
            "Seconds": figure(samples["s"], ".2f"),
            "Time": ratio(samples["s"], found["none"]["s"], spread=True),
            "Error of the gradient": figure(samples["error"], ".2%"),
        }


def loss(*, seed: int = 0, steps: int = 300) -> Rows:
    """The held-out loss of a two-layer transformer, 64 wide, on Python's reference manual."""

    def train(codec: str) -> float:
        torch.manual_seed(seed)
        model, generator = Transformer(64, 2, context=32), torch.Generator().manual_seed(seed)
        optimizer = torch.optim.AdamW(model.parameters(), 5e-3, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps, pct_start=0.1)
        for _ in range(steps):
            with contextlib.nullcontext() if codec == "none" else pack_activations(codec):
                mean = model(TRAINING, 16, generator)
            mean.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        with torch.no_grad():
            return float(model(HELD_OUT, 1024, generator.manual_seed(0)))

    plain = train("none")
    changes = {f"`{c}`": figure(train(c) / plain - 1, "+.2%") for c in ("lossless", "fp8", "int4")}
    yield {"Loss, unpacked": figure(plain, ".4f"), **changes}


def budget(
    *,
    lengths: Sequence[int] = (48, 96, 32, 256, 64, 128),
    dtype: str = "float32",
    shares: Sequence[float] = (0.5,),
    rounds: int = 2,
) -> Rows:
    """Passes over texts of mixed lengths, within a share of what the longest would hold."""
    warnings.filterwarnings("ignore", "`gradient_checkpointing")
    model, ids = _model(getattr(torch, dtype), 30), _tokens(max(lengths))
    with pack_activations() as whole:
        model(ids, labels=ids)

    def once(length: int, share: float | None) -> dict[str, float]:
        if share is None:
            model.gradient_checkpointing_enable()
            seconds, _ = timed(_pass, model, ids[:, :length])
            model.gradient_checkpointing_disable()
            return {"s": seconds}
        context = pack_activations(model=model, budget=int(share * whole.original_bytes))
        seconds, report = timed(_pass, model, ids[:, :length], context)
        return {"s": seconds, "peak": report.peak_bytes}

    for share in shares:
        once(lengths[0], share), once(lengths[1], share)
        ways = itertools.product(lengths, (None, share))
        found = take_turns({way: partial(once, *way) for way in ways}, rounds)
        peer, own = (
            list(map(sum, zip(*(found[n, way]["s"] for n in lengths), strict=True)))
            for way in (None, share)
        )
        yield {
            "Budget, MB": figure(share * whole.original_bytes / 1e6),
            "Peak": figure(max(max(found[n, share]["peak"]) for n in lengths) / 1e6),
            "Seconds": figure(own, ".2f"),
            "With gradient checkpointing": figure(peer, ".2f"),
            "Speed-up": ratio(peer, own, spread=True),
        }


def checkpoints(*, layers: int = 30, rounds: int = 3, folder: Path | None = None) -> Rows:
    """Saves of the model in F32 with AdamW's state. Differences are from the step before."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    model, ids = _model(torch.float32, layers), _tokens(4 * 32).view(4, 1, 32)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        base, path = Path(scratch, "base"), Path(scratch, "step")
        for step, batch in enumerate(ids):
            _pass(model, batch)
            optimizer.step()
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            if step == len(ids) - 2:
                dcp.save(state, storage_writer=CheckpointWriter(base))

        def once(save: Callable[..., Any], writer: Any, reader: Any) -> dict[str, float]:
            shutil.rmtree(path, ignore_errors=True)
            stall, pending = timed(save, state, storage_writer=writer(path))
            rest = timed(pending.result)[0] if save is dcp.async_save else 0
            loading, _ = timed(dcp.load, state, storage_reader=reader(path))
            size = sum(file.stat().st_size for file in path.iterdir())
            return {"stall": stall, "whole": stall + rest, "load": loading, "mb": size / 1e6}

        plain, packed = (
            (dcp.FileSystemWriter, dcp.FileSystemReader),
            (CheckpointWriter, CheckpointReader),
        )
        ways = {
            "`dcp.save`": (dcp.save, *plain),
            "`dcp.async_save`": (dcp.async_save, *plain),
            "Tare, `save`": (dcp.save, *packed),
            "Tare, `async_save`": (dcp.async_save, *packed),
            "The same, as differences": (
                dcp.async_save,
                partial(CheckpointWriter, base=base),
                CheckpointReader,
            ),
        }
        found = take_turns({name: partial(once, *way) for name, way in ways.items()}, rounds)
        for name, samples in found.items():
            yield {
                "Writer": name,
                "Stall, s": figure(samples["stall"], ".2f", spread=True),
                "Until on disk": figure(samples["whole"], ".2f"),
                "Loading": figure(samples["load"], ".2f"),
                "MB": figure(samples["mb"], ",.0f"),
            }
        once(*ways["`dcp.save`"])
        zstd = zstandard.ZstdCompressor(level=3, threads=-1)
        size = sum(len(zstd.compress(file.read_bytes())) for file in path.iterdir())
        yield {"PyTorch's files under zstd -3, MB": figure(size / 1e6, ",.0f")}


if __name__ == "__main__":
    main(activations, loss, budget, checkpoints)

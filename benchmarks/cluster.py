"""Uneven ranks, pipelines, and the simulator beside real runs."""

import copy
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from harness import Rows, Samples, figure, main, ratio, take_turns
from harness.inputs import MODEL, model_folder
from harness.network import UNLIMITED
from harness.ranks import (
    on_ranks,
    on_two_ranks,
    relative_error,
    shape_own_link,
    steady_core,
    time_on_link,
)
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from training import TRAINING, Transformer, with_ddp

import tare.torch
from tare import _native
from tare.torch.distributed.channel import channel_of


def _on_both_kinds_of_core(
    ways: Mapping[str, Callable[[], dict[str, float]]], rounds: int, warm_up: int
) -> dict[str, dict[str, Samples]]:
    with steady_core():
        steady = take_turns(ways, rounds, warm_up)
    return {"Kept busy": steady, "Left idle": take_turns(ways, rounds)}


def _balanced(microbatches: int, rounds: int) -> Any:
    torch.manual_seed(0)
    model, rank = Transformer(256, 4, context=64), dist.get_rank()
    twin, ddp = copy.deepcopy(model), DistributedDataParallel(model)
    balancer, even = tare.torch.Balancer(ddp), []

    def loss_of(index: int) -> Tensor:
        if rank == 1:  # It does all its work twice.
            twin(TRAINING, 2, torch.Generator()).backward()
        return ddp(TRAINING, 2, torch.Generator().manual_seed(index))

    def evenly() -> None:
        for index in (own := range(rank, microbatches, 2)):
            with nullcontext() if index == own[-1] else ddp.no_sync():
                (loss_of(index) / len(own)).backward()

    def once(step: Callable[[], object]) -> dict[str, float]:
        ddp.zero_grad()
        found = time_on_link(step)
        gradient = torch.cat([p.grad.flatten() for p in ddp.parameters()])
        even[:] = even or [gradient]
        return found | {"error": relative_error(gradient, even[0])}

    balanced = partial(balancer.backward, loss_of, range(microbatches))
    ways = {"DDP": partial(once, evenly), "Balancer": partial(once, balanced)}
    return _on_both_kinds_of_core(ways, rounds, 2)


def balance(*, microbatches: int = 12, rounds: int = 5) -> Rows:
    """Both passes of a 3.3M-parameter transformer on two ranks, of which one has half the speed."""
    for cores, found in on_two_ranks(UNLIMITED, _balanced, microbatches, rounds).items():
        yield {
            "Waiting cores": cores,
            "DDP, ms": figure(found["DDP"]["ms"], ",.0f"),
            "Balancer": figure(found["Balancer"]["ms"], ",.0f"),
            "Speed-up": ratio(found["DDP"]["ms"], found["Balancer"]["ms"], spread=True),
            "Difference of the gradients": figure(found["Balancer"]["error"], ".0e"),
        }


def _token_loss(logits: Tensor, target: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())


def _pipelines(
    folder: str, layers: int, lengths: Sequence[int], microbatches: int, rounds: int
) -> Any:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B
    from transformers import AutoModelForCausalLM

    def fresh() -> tuple[nn.Sequential, torch.optim.Optimizer]:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).train()
        del model.model.layers[layers:]
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())  # PyTorch's cannot tie.
        stack = nn.Sequential(*tare.torch.layers_of(model))
        return stack, torch.optim.SGD(stack.parameters())

    half, rank, generator = (layers + 2) // 2, dist.get_rank(), torch.Generator().manual_seed(0)
    steps = [torch.randint(49152, (microbatches, 2, 1, n), generator=generator) for n in lengths]

    pipeline = tare.torch.Pipeline(*fresh(), _token_loss)

    def tares(batch: Tensor) -> None:
        pipeline.step([tuple(pair) for pair in batch])

    # PyTorch's stages have fixed shapes, so each length gets its own, and none is padded.
    module = fresh()[0][half:] if rank else fresh()[0][:half]
    schedules = {
        n: Schedule1F1B(
            PipelineStage(module, rank, 2, torch.device("cpu")),
            microbatches,
            _token_loss,
            scale_grads=False,
        )
        for n in lengths
    }

    def pytorchs(batch: Tensor) -> None:
        step = partial(schedules[batch.size(-1)].step, return_outputs=False)
        step(target=batch[:, 1, 0]) if rank else step(batch[:, 0, 0])

    def once(step: Callable[[Tensor], object]) -> dict[str, float]:
        return time_on_link(lambda: list(map(step, steps)))

    ways = {"even": partial(once, pytorchs), "planned": partial(once, tares)}
    return _on_both_kinds_of_core(ways, rounds, 1), pipeline.split


def pipeline(
    *,
    layers: int = 12,
    lengths: Sequence[int] = (32, 128, 64),
    microbatches: int = 8,
    rounds: int = 2,
) -> Rows:
    """A step at each length on two ranks, with the model's first layers and its head, in BF16."""
    folder = str(model_folder(MODEL))  # The ranks cannot reach the hub.
    kinds, split = on_two_ranks(
        UNLIMITED, _pipelines, folder, layers, lengths, microbatches, rounds
    )
    for cores, found in kinds.items():
        yield {
            "Waiting cores": cores,
            "PyTorch's even split, ms": figure(found["even"]["ms"], ",.0f"),
            "Tare's": figure(found["planned"]["ms"], ",.0f"),
            "Speed-up": ratio(found["even"]["ms"], found["planned"]["ms"], spread=True),
            "Blocks in the first stage": split[1] - 1,
        }


_WIDTH, _LAYERS, _LENGTH, _BUCKET_MIB = 128, 4, 32, 1


_CODECS = ("none", "fp8", "int4")


def _measured(count: int, rounds: int) -> dict[str, float]:
    """On the first ranks, the seconds of both passes alone and with each codec, and those of an
    all-reduce of next to nothing, in two rounds of messages."""
    generator, bare = torch.Generator(), Transformer(_WIDTH, _LAYERS, _LENGTH)
    group, tiny = dist.new_group([*range(count)]), torch.zeros(count)

    def passes(model: nn.Module) -> None:
        model(TRAINING, 1, generator).backward()

    def once(step: Callable[[], object], repeats: int = 1) -> dict[str, float]:
        step()  # This spends the burst that a shaped link allows.
        return time_on_link(step, repeats)

    # The other ranks do nothing.
    steps: dict[str, Callable[[], object]] = dict.fromkeys(["tiny", "alone", *_CODECS], tuple)
    if dist.get_rank() < count:
        way = {"codec": "none", "recipe": "two-shot"}
        steps["tiny"] = partial(channel_of(group).run, "all_reduce", tiny, **way)
        steps["alone"] = partial(passes, bare)
        for name in _CODECS:
            ddp = with_ddp(
                copy.deepcopy(bare), name, process_group=group, bucket_cap_mb=_BUCKET_MIB
            )
            steps[name] = partial(passes, ddp)
    ways = {name: partial(once, step, 1 + 7 * (name == "tiny")) for name, step in steps.items()}
    found = take_turns(ways, rounds, 1)
    return {name: statistics.median(each["ms"]) / 1e3 for name, each in found.items()}


def _runs(megabits: Sequence[int], counts: Sequence[int], rounds: int) -> Any:
    runs = []
    for rate in megabits:
        shape_own_link(f"{rate}mbit")
        runs += [(rate, count, _measured(count, rounds)) for count in counts]
    return runs


def simulator(
    *, megabits: Sequence[int] = (50, 200), ranks: Sequence[int] = (2, 4, 8), rounds: int = 3
) -> Rows:
    """Predicted over measured time of DDP's passes, for a transformer of 0.9M parameters in F32.

    The simulator is told the link's nominal speed, the time of the passes without DDP, that of an
    empty message, and the codecs' speeds on a rank's share of the cores.
    """
    parameters = sum(map(Tensor.numel, Transformer(_WIDTH, _LAYERS, _LENGTH).parameters()))
    job = _native.TrainingJob(_native.ModelShape(parameters, parameters, _LAYERS, 0))
    job.tokens, job.gradient_bytes, job.bucket_bytes = _LENGTH, 4, _BUCKET_MIB << 20
    for rate, count, found in on_ranks(UNLIMITED, max(ranks), _runs, megabits, ranks, rounds):
        cluster, share = _native.Cluster(), min(len(os.sched_getaffinity(0)) / count, 1)
        cluster.gpus, cluster.gpus_per_node, cluster.node_bandwidth = count, 1, rate * 1e6 / 8
        cluster.flops = 6 * parameters * job.tokens / found["alone"]
        cluster.message_seconds = found["tiny"] / (2 * (count - 1))
        row: dict[str, Any] = {"Mbit/s": rate, "Ranks": count}
        for name in _CODECS:
            codec = _native.measure_codec(name, "F32", _native.Device.cpu)
            for speed in ("encode", "decode", "add"):
                setattr(codec, speed, share * getattr(codec, speed))
            steps = {s["algorithm"]: s["seconds"] for s in _native.simulate(job, cluster, codec)}
            algorithm = "native" if name == "none" else "one-shot" if count == 2 else "two-shot"
            row[f"`{name}`, ms"] = figure(1e3 * found[name], ",.0f")
            row[f"`{name}`, error"] = figure(steps[algorithm] / found[name] - 1, "+.0%")
        yield row


if __name__ == "__main__":
    # This policy keeps Gloo's threads from spinning where there are few cores.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    main(balance, pipeline, simulator)

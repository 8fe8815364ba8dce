"""What test_distributed.py checks, on three ranks. Prints each check's name and each rank's result.

Its arguments are a folder, the device, and the checks. The ranks are forked, so that PyTorch is
imported once.
"""

import copy
import gc
import io
import json
import os
import signal
import time
import traceback
from contextlib import nullcontext, redirect_stderr
from datetime import timedelta

import distributed_graph_checks
import distributed_moe_checks
import pytest
import torch
import torch.distributed as dist
from distributed_support import (
    CHECKS,
    DEVICE,
    FOLDER,
    RANKS,
    assert_same_on_all_ranks,
    batch,
    error,
    gradient,
    hooked,
    network,
    noise,
    own_group,
)
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import tare.torch
from tare import TareError
from tare.torch.distributed import order
from tare.torch.distributed.channel import Channel


def check_ddp_matches_pytorch_and_keeps_replicas_equal():
    expected = gradient(DistributedDataParallel(network()), 0)
    sent = {}
    for codec, bound in {"none": 1e-6, "auto": 1e-6, "fp8": 0.05, "int4": 0.2}.items():
        ddp, state = hooked(codec)
        found = gradient(ddp, 0)
        assert error(found, expected) < bound, codec
        assert_same_on_all_ranks(found)
        sent[codec] = state.bytes_sent
    assert sent["int4"] < sent["fp8"] < sent["none"] / 1.9
    with pytest.raises(TareError, match="fp9"):
        tare.torch.ddp_hook(codec="fp9")


def check_ddp_averages_over_the_models_own_group():
    group = own_group()
    expected = gradient(DistributedDataParallel(network(), process_group=group), 0)
    whole = hooked("none")[0]
    ddp, state = hooked("none", process_group=group)
    wrapped = DistributedDataParallel(network(), process_group=group)
    inner, hook = tare.torch.ddp_hook()
    wrapped.register_comm_hook(None, lambda _, bucket: hook(inner, bucket))
    for model in (ddp, wrapped):
        assert error(gradient(model, 0), expected) < 1e-6
    assert_same_on_all_ranks(gradient(whole, 0))
    assert f"of {group.size()} " in state.state_dict(ddp.module)["owner"]
    with pytest.raises(TareError, match="ranks that the model's process_group lacks"):
        gradient(hooked("none", process_group=group, group=dist.group.WORLD)[0], 0)

    hidden, told = (hooked("none", process_group=group, group=each)[0] for each in (None, group))
    gc.freeze()
    assert error(gradient(told, 0), expected) < 1e-6
    with pytest.raises(TareError, match="pass it as group="):
        gradient(hidden, 0)
    gc.unfreeze()


def check_default_sums_add_in_the_order_of_the_ranks():
    for count in (5, 3000, 100_000):
        parts = [noise(seed, count) for seed in range(RANKS)]
        assert torch.equal(tare.torch.all_reduce(parts[dist.get_rank()]), sum(parts))


def check_nccl_is_launched_in_the_programs_order():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "uses_nccl", lambda _: True)
        groups = [dist.new_group() for _ in range(2)]
        channels = [Channel(group) for group in groups]
        events = []

        def work(name, seconds):
            time.sleep(seconds)
            events.append(name)

        first = channels[0].start(torch.device(DEVICE), lambda: work("first", 0.2))
        channels[1].start(torch.device(DEVICE), lambda: work("second", 0))
        first.add_done_callback(lambda _: channels[1].drain())
        dist.all_reduce(torch.ones(1), group=groups[0])
        assert events == ["first", "second"]


def check_ddp_leaves_sparse_and_double_gradients_to_pytorch():
    for model in (nn.Embedding(RANKS, 2, sparse=True), nn.Embedding(RANKS, 2).double()):
        ddp, _ = hooked("int4", model)
        ddp(torch.tensor([dist.get_rank()])).sum().backward()
        assert_close(model.weight.grad.to_dense(), torch.full_like(model.weight, 1 / RANKS))


def check_feedback_repays_what_was_dropped_across_a_rebuild_and_a_new_loss_scale():
    class Scaler:
        def get_scale(self):
            return 4.0 ** (step % 3)

    expected = gradient(DistributedDataParallel(network()), 0)
    ddp, _ = hooked("int4", scaler=Scaler())
    found = []
    for step in range(24):  # noqa: B007
        found.append(gradient(ddp, 0, Scaler().get_scale()))
    assert error(torch.stack(found[1:]).mean(0), expected) < error(found[0], expected) / 8


def check_an_overflow_on_one_rank_reaches_all_and_leaves_no_trace():
    ddp, _ = hooked("int4")
    gradient(ddp, 0)
    fresh = gradient(ddp, 1)
    assert not torch.equal(gradient(ddp, 1), fresh)
    spoil = ddp.module[3].bias.register_hook(lambda grad: grad / (dist.get_rank() != 1))
    assert not gradient(ddp, 2, 1e20).isfinite().all()
    spoil.remove()
    assert torch.equal(gradient(ddp, 1), fresh)


def check_no_sync_sends_nothing_and_a_resume_restores_the_residuals():
    ddp, state = hooked("topk")
    for step in range(3):
        gradient(ddp, step)
    file = io.BytesIO()
    torch.save(state.state_dict(ddp), file)
    sent = state.bytes_sent
    with ddp.no_sync():
        gradient(ddp, 9)
    assert state.bytes_sent == sent

    resumed, resumed_state = hooked("topk")
    saved = torch.load(io.BytesIO(file.getvalue()))
    resumed_state.load_state_dict(resumed, saved)
    # DDP's first step has other buckets, to which the residuals must not be applied.
    assert torch.equal(gradient(resumed, 0), gradient(hooked("topk")[0], 0))
    assert torch.equal(gradient(resumed, 3), gradient(ddp, 3))
    with pytest.raises(TareError, match=r"of 3 with topk, and this is .* int4"):
        hooked("int4")[1].load_state_dict(resumed, saved)


def check_fsdp_matches_pytorch():
    def sharded(mesh, dtype=None):
        model = network()
        for module in (model[0], model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
        return model

    line = init_device_mesh(DEVICE, (RANKS,))
    replicas = init_device_mesh(DEVICE, (RANKS, 1), mesh_dim_names=("replicas", "shards"))
    expected = gradient(sharded(line), 0)
    for mesh, dtype, options, bound in [
        (line, None, {}, 1e-6),
        (line, torch.bfloat16, {"codec": "fp8", "weight_codec": "int8"}, 0.06),
        (replicas, None, {"codec": "int8"}, 0.02),
        (line, None, {"codec": "int4", "error_feedback": True}, 0.2),
    ]:
        model = sharded(mesh, dtype)
        state = tare.torch.fsdp_hook(model, **options)
        found = gradient(model, 0)
        assert state.bytes_sent > 0
        assert error(found, expected) < bound, options
    assert not torch.equal(gradient(model, 0), found)
    gradient(model, 1, float("inf") if dist.get_rank() == 2 else 1e20)
    assert torch.equal(gradient(model, 0), found)

    model = sharded(line)
    tare.torch.fsdp_hook(model)
    for module in (model[0], model):
        module.set_gradient_divide_factor(2 * RANKS)
    assert error(2 * gradient(model, 0), expected) < 1e-6

    part = DeviceMesh.from_group(own_group(), DEVICE)
    model = sharded(part)
    tare.torch.fsdp_hook(model)
    assert error(gradient(model, 0), gradient(sharded(part), 0)) < 1e-6


def check_tensor_parallel_layers_match_whole_ones():
    rank = dist.get_rank()
    whole = [
        noise(seed, *shape).requires_grad_()
        for seed, shape in enumerate([(2, 6, 5), (5, 9), (9, 5)])
    ]
    expected = (whole[0] @ whole[1]).relu() @ whole[2]
    gradients = torch.autograd.grad(expected.sin().sum(), whole)
    for splits_sequence in (False, True):
        x, up, down = (tensor.detach().requires_grad_() for tensor in whole)
        if splits_sequence:
            full = tare.torch.all_gather(x.chunk(RANKS, 1)[rank], 1)
        else:
            full = tare.torch.all_reduce_gradient(x)
        part = (full @ up.chunk(RANKS, 1)[rank]).relu() @ down.chunk(RANKS)[rank]
        if splits_sequence:
            found = tare.torch.all_gather(tare.torch.reduce_scatter(part, -2), 1, replicated=True)
        else:
            found = tare.torch.all_reduce(part)
        found.sin().sum().backward()
        assert_close(found, expected)
        for tensor, wanted, dim in zip((x, up, down), gradients, (1, 1, 0), strict=True):
            assert_close(tensor.grad.chunk(RANKS, dim)[rank], wanted.chunk(RANKS, dim)[rank])


def check_uneven_all_to_all_and_its_gradient():
    rank = dist.get_rank()
    sent, received = list(range(RANKS)), [rank] * RANKS
    x = noise(rank, sum(sent), 7).requires_grad_()
    expected = torch.empty(sum(received), 7)
    dist.all_to_all_single(expected, x.detach(), received, sent)
    found = tare.torch.all_to_all(x, sent, received)
    (found.square().sum() / 2).backward()
    assert torch.equal(found, expected)
    assert torch.equal(x.grad, x)
    assert tare.torch.all_to_all(torch.arange(RANKS)).tolist() == [rank] * RANKS


def check_odd_counts_bf16_and_non_finite_values():
    rank = dist.get_rank()
    for count in (0, 1, 1001, 400_003):
        parts = [noise(seed, count).bfloat16() for seed in range(RANKS)]
        expected = sum(part.float() for part in parts).bfloat16()
        assert torch.equal(tare.torch.all_reduce(parts[rank], codec="lossless"), expected)
    for codec in ("auto", "fp8", "int4", "topk"):
        values = noise(rank, 999)
        values[500] = float("nan") if rank == 1 else 0
        assert not tare.torch.all_reduce(values, codec=codec)[500].isfinite()


def check_ranks_that_disagree_get_an_error_and_can_go_on():
    with pytest.raises(TareError, match="rank"):
        tare.torch.all_reduce(torch.ones(8 + (dist.get_rank() == 1)))
    ddp, _ = hooked("fp8" if dist.get_rank() else "int8")
    with pytest.raises(RuntimeError, match=r"TareError.*int8"):
        gradient(ddp, 0)
    assert tare.torch.all_reduce(torch.ones(())) == RANKS


def check_dear_trains_as_ddp_does():
    def train(uses_dear):
        model = network()
        model.register_parameter("spare", nn.Parameter(torch.ones(3)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        if uses_dear:
            forward, job = model, tare.torch.DeAR(model, optimizer, bucket_bytes=1000)
        else:
            forward = job = DistributedDataParallel(model, find_unused_parameters=True)
        norms = []
        for step in range(4):
            for part, context in enumerate((job.no_sync(), nullcontext())):
                with context:
                    forward(batch(2 * step + part)).square().mean().backward()
            if uses_dear:
                norms.append(job.step(max_norm=0.2))
            else:
                norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.2)))
                optimizer.step()
                optimizer.zero_grad()
            schedule.step()
        assert max(norms) > 0.2
        return norms, model.state_dict()

    assert_close(train(uses_dear=True), train(uses_dear=False), rtol=1e-5, atol=1e-6)


def check_dear_skips_an_overflow_and_keeps_replicas_equal():
    model = network()
    nn.init.constant_(model[1].bias, dist.get_rank())
    dear = tare.torch.DeAR(model, torch.optim.AdamW(model.parameters()), "int4", bucket_bytes=3000)
    start = copy.deepcopy(model.state_dict())
    (model(batch(0)).sum() / torch.tensor(dist.get_rank())).backward()
    assert not dear.step() < float("inf")
    assert_close(model.state_dict(), start, rtol=0, atol=0)
    for step in range(3):
        model(batch(step)).sum().backward()
        assert dear.step() < float("inf")
    dear.synchronize()
    assert not torch.equal(model[1].weight, start["1.weight"])
    assert_same_on_all_ranks(nn.utils.parameters_to_vector(model.parameters()).detach())


def check_dear_keeps_to_its_group_and_leaves_experts_and_packed_weights_alone():
    def train(uses_dear):
        torch.manual_seed(0)
        frozen = nn.Linear(16, 256, dtype=torch.bfloat16).requires_grad_(False)
        model = nn.Sequential(nn.Linear(16, 16), tare.torch.MoE(16, 8, 5, 2, group=group))
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        if uses_dear:
            model[0].spare = nn.Parameter(tare.torch.PackedTensor(frozen.weight), False)
            forward, dear = model, tare.torch.DeAR(model, optimizer, group=group)
        else:
            tare.torch.keep_experts_local(model)
            forward = DistributedDataParallel(model, process_group=group)
        for step in range(3):
            forward(batch(step)).square().sum().backward()
            if uses_dear:
                dear.step()
            else:
                optimizer.step()
                optimizer.zero_grad()
        return {"0.spare": frozen.weight} | {k: v.clone() for k, v in model.state_dict().items()}

    group = own_group()
    assert_close(train(uses_dear=True), train(uses_dear=False))
    model = tare.torch.MoE(16, 8, 6, 2)
    wrapped = DistributedDataParallel(network(), process_group=group)
    with pytest.raises(TareError, match="bare model"):
        tare.torch.DeAR(wrapped, torch.optim.SGD(wrapped.parameters()))
    if group.size() > 1:
        with pytest.raises(TareError, match="pass one group="):
            tare.torch.DeAR(model, torch.optim.SGD(model.parameters()), group=group)


def check_a_watched_group_prints_who_never_entered():
    group = dist.new_group()
    tare.torch.watch(group)
    gradient(DistributedDataParallel(network(), process_group=group), 0)
    printed = io.StringIO()
    if dist.get_rank() != 1:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=0.5)
        with redirect_stderr(printed), pytest.raises(RuntimeError):
            group.allreduce([torch.ones(5)], options).wait()
    dist.barrier()
    text = printed.getvalue()
    assert dist.get_rank() == 1 or text.startswith("tare: diagnosis: rank 1: never entered"), text


def check_a_rank_that_misses_the_first_operation_is_named():
    group = dist.new_group()
    if dist.get_rank() != 1:
        dist.set_timeout(timedelta(seconds=2), group)
        with pytest.raises(TareError, match=r"1.*: never entered"):
            tare.torch.all_reduce(torch.ones(5), group=group)
    dist.barrier()


def check_the_others_name_a_rank_that_dies():
    os.environ["TARE_RECORD_DIR"] += "-killed"
    group = dist.new_group()
    tare.torch.all_reduce(torch.ones(5), group=group)
    if dist.get_rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(TareError, match=r"diagnosis: rank 2: never entered .* has ended"):
        tare.torch.all_reduce(torch.ones(5), group=group)


def run_rank(rank):
    os.environ["RANK"] = str(rank)
    os.environ["TARE_RECORD_DIR"] = f"{FOLDER}/records"
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        if torch.cuda.device_count() < RANKS:  # NCCL lets only other hosts' ranks share a GPU.
            os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.set_default_device(DEVICE)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{FOLDER}/store", timedelta(seconds=90), RANKS, rank)
    for name in CHECKS:
        try:
            (vars(distributed_graph_checks) | vars(distributed_moe_checks) | globals())[
                f"check_{name}"
            ]()
            problem = ""
        except BaseException:
            problem = traceback.format_exc()
        os.write(1, f"{json.dumps([name, problem])}\n".encode())


if __name__ == "__main__":
    import torch._dynamo  # Optimizers would import it on each rank.

    # Gloo's thread spins if it takes the core of one that holds its lock. Now it waits its turn.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    for rank in range(RANKS):
        if os.fork() == 0:
            run_rank(rank)
            os._exit(0)
    for _ in range(RANKS):
        os.wait()

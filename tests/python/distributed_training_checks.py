"""The checks of checkpoints, pipelines and balancing that distributed_checks.py runs."""

import copy
import random
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed_support import DEVICE, FOLDER, RANKS, batch, gradient, network, noise, own_group
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import tare.torch
from tare import TareError
from tare.torch import CheckpointReader, CheckpointWriter, Pipeline
from tare.torch.distributed.channel import channel_of
from tare.torch.distributed.messenger import Messenger


def assert_equal(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def check_fsdp_reduces_during_the_backward_pass_and_accumulates():
    def sharded():
        model = network()
        for module in (model[0], model[3], model):
            fully_shard(module, mesh=init_device_mesh(DEVICE, (RANKS,)))
        return model

    def twice(model):
        gradient(model, 0)
        model(batch(1)).square().mean().backward()
        return [p.grad.full_tensor() for p in model.parameters()]

    model, channel, events = sharded(), channel_of(None), []
    tare.torch.fsdp_hook(model)
    assert_close(twice(model), twice(sharded()))

    # The last layer's reduction ends only once the backward pass has gone on to the layer before.
    def call(operation, *arguments, **options):
        deadline = time.monotonic() + 20
        while operation == "reduce_scatter" and not events and time.monotonic() < deadline:
            time.sleep(0.001)
        events.append(operation) if operation == "reduce_scatter" else None
        return type(channel).call(channel, operation, *arguments, **options)

    model[1].register_full_backward_hook(lambda *_: events.append("backward"))
    channel.call = call
    try:
        gradient(model, 0)
    finally:
        del channel.call
    assert events[:2] == ["backward", "reduce_scatter"]


def check_a_checkpoint_saved_in_the_background_is_read_at_other_numbers_of_ranks():
    def job(mesh, steps):
        model = fully_shard(network(), mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(steps):
            gradient(model, step)
            optimizer.step()
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        columns = distribute_tensor(noise(steps, 5, 7), mesh, [Shard(1)])
        return state | {"columns": columns, "step": steps}

    def whole(state):
        state = tree_map_only(DTensor, DTensor.full_tensor, state)
        state = copy.deepcopy(state)
        return state | {"optimizer": state["optimizer"]["state"]}

    mesh, background = init_device_mesh(DEVICE, (RANKS,)), dist.new_group(backend="gloo")
    first, second = Path(FOLDER, "saved/1"), Path(FOLDER, "saved/2")
    dcp.save(job(mesh, 1), storage_writer=CheckpointWriter(first))
    state = job(mesh, 2)
    expected, writer = whole(state), CheckpointWriter(second, base=first)
    saving = dcp.async_save(state, storage_writer=writer, process_group=background)
    tree_map_only(torch.Tensor, torch.Tensor.zero_, state)
    saving.result()
    assert len(list(second.glob("rank-*"))) == RANKS

    group = own_group()
    loaded = job(DeviceMesh.from_group(group, DEVICE), 0)
    dcp.load(loaded, storage_reader=CheckpointReader(second), process_group=group)
    assert_equal(whole(loaded), expected)


def check_a_save_that_fails_on_one_rank_fails_on_all_and_leaves_nothing():
    state = {f"rank {dist.get_rank()}": Path() if dist.get_rank() == 1 else noise(0, 9)}
    with pytest.raises(dcp.CheckpointException, match="'rank 1' holds pathlib"):
        dcp.save(state, storage_writer=CheckpointWriter(Path(FOLDER, "failed/1")))
    assert not list(Path(FOLDER, "failed").iterdir())


def check_messages_of_any_length_arrive_in_order():
    messenger, rank = Messenger(dist.group.WORLD), dist.get_rank()
    sizes = [1, 504, 505, 504 + (16 << 20), 505 + (16 << 20), 7]
    messages = [bytearray(random.Random(size).randbytes(size)) for size in sizes]
    messenger.expect((rank - 1) % RANKS, 3)
    for message in messages:
        messenger.send((rank + 1) % RANKS, message)
    assert all(messenger.receive((rank - 1) % RANKS) == message for message in messages)
    assert messenger.share(rank) == list(range(RANKS))


class Pause(nn.Module):
    """Takes a time that follows the length."""

    def __init__(self, seconds_of):
        super().__init__()
        self.seconds_of, self.inner = seconds_of, nn.Linear(16, 16)

    def forward(self, x):
        time.sleep(self.seconds_of(x.size(1)))
        return self.inner(x).tanh()


def tied_layers(seed=0, first=lambda _: 0, last=lambda _: 0):
    torch.manual_seed(seed)
    embedding, head = nn.Embedding(50, 16), nn.Linear(16, 50)
    head.weight = embedding.weight
    middle = [nn.Linear(16, 16), nn.ReLU(inplace=True), nn.LayerNorm(16)]
    model = nn.Sequential(embedding, Pause(first), *middle, Pause(last), Pause(last), head)
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def texts(seed, *lengths):
    generator = torch.Generator().manual_seed(seed)
    draw = [torch.randint(50, (2, 2, n), generator=generator, device="cpu") for n in lengths]
    return [tuple(each.to(DEVICE)) for each in draw]


def token_loss(logits, target):
    return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())


def step_alone(model, microbatches):
    loss = sum(token_loss(model(x), target) for x, target in microbatches) / len(microbatches)
    loss.backward()
    return float(loss.detach())


def check_a_pipeline_trains_as_one_process_does_while_its_layers_move():
    pauses = {"first": lambda n: 3e-5 * n * n, "last": lambda _: 0.05}
    (model, optimizer), (plain, plain_optimizer) = tied_layers(**pauses), tied_layers()
    pipeline, splits = Pipeline(model, optimizer, token_loss), []
    assert sum(map(torch.numel, model.parameters())) < sum(map(torch.numel, plain.parameters()))
    for step, lengths in enumerate([(5, 9, 7), (4, 8), (6, 5, 9), *[(30, 41, 35)] * 3]):
        for part in range(1 + (step == 1)):
            microbatches = texts(2 * step + part, *lengths)
            assert pipeline.step(microbatches) == pytest.approx(step_alone(plain, microbatches))
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 1)
        assert pipeline.clip_grad_norm_(1) == pytest.approx(float(norm), rel=1e-5)
        for each in (optimizer, plain_optimizer):
            each.step()
            each.zero_grad()
        splits.append(tuple(pipeline.split))
    assert splits[0] == (0, 2, 5)
    assert any(6 in split for split in splits)  # It parts the two slow layers.

    dcp.save({"job": pipeline}, storage_writer=CheckpointWriter(Path(FOLDER, "pipeline")))
    model, optimizer = tied_layers(seed=1)
    resumed = Pipeline(model, optimizer, token_loss, split=[0, 1, 2])
    dcp.load({"job": resumed}, storage_reader=CheckpointReader(Path(FOLDER, "pipeline")))
    resumed.step(microbatches), step_alone(plain, microbatches)
    optimizer.step(), plain_optimizer.step()
    resumed.gather()
    assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)


def check_a_pipeline_sends_through_a_codec_and_takes_sibling_trials():
    def run(codec):
        trials = [tied_layers(seed) for seed in range(2)]
        pipeline = Pipeline(*trials[0], token_loss, codec=codec, siblings=trials[1:])
        losses = pipeline.step_trials(batches)
        pipeline.gather()
        gradients = [[p.grad for p in model.parameters()] for model, _ in trials]
        return losses, gradients, pipeline.bytes_sent

    batches = [texts(0, 64, 96), texts(1, 80, 48, 64)]
    plain = [tied_layers(seed)[0] for seed in range(2)]
    expected = list(map(step_alone, plain, batches))
    bare, lossless, fp8 = map(run, ("none", "lossless", "fp8"))
    assert_close(bare[0], expected, rtol=1e-6, atol=0)
    assert_close(bare[1], [[p.grad for p in model.parameters()] for model in plain])
    assert_equal(lossless[:2], bare[:2])
    assert_close(fp8[0], expected, rtol=0.01, atol=0)
    assert fp8[2] < 0.27 * bare[2]
    assert lossless[2] < 0.92 * bare[2]
    with pytest.raises(TareError, match="at least 3"):
        Pipeline([nn.ReLU()], tied_layers()[1], token_loss)
    with pytest.raises(TareError, match="must rise"):
        Pipeline(*tied_layers(), token_loss, split=[0, 4, 4])


def check_a_slow_rank_gets_fewer_microbatches_and_the_gradient_is_the_same():
    def loss_of(index):
        time.sleep(0.1 if dist.get_rank() == 1 else 0.01)
        return ddp(noise(index, 4, 5, 16)).square().mean()

    ddp, plain = DistributedDataParallel(network()), network()
    expected = sum(plain(noise(index, 4, 5, 16)).square().mean() for index in range(7)) / 7
    expected.backward()
    balancer = tare.torch.Balancer(ddp)
    for _ in range(3):
        ddp.zero_grad()
        assert balancer.backward(loss_of, range(7)) == pytest.approx(expected.item())
        assert_close([p.grad for p in ddp.parameters()], [p.grad for p in plain.parameters()])
    assert balancer.counts[1] == 1
    with pytest.raises(TareError, match="3 ranks cannot share 2"):
        balancer.backward(loss_of, range(2))


def check_experts_move_with_their_optimiser_and_change_no_result():
    def train(moves):
        torch.manual_seed(0)
        layer = tare.torch.Experts(16, 8, 7, movable=True)
        optimizer, outputs, loads = torch.optim.AdamW(layer.parameters(), 0.01), [], []
        choices = torch.tensor([0, 1, 0, 1, 0, 1, 2, 4, 6, 0]).view(10, 1)
        for step in range(3):
            outputs.append(layer(batch(step).view(20, 16)[:10], choices, torch.ones(10, 1)))
            outputs[-1].square().sum().backward()
            loads.append(int(tare.torch.all_gather(layer.load[None]).sum(0)[layer.own].sum()))
            if moves:
                assert (tare.torch.balance_experts(layer, optimizer) > 0) == (step == 0)
            optimizer.step()
            optimizer.zero_grad()
        return layer, outputs, loads

    (layer, outputs, loads), (_, expected, even_loads) = train(True), train(False)
    assert_close(outputs, expected)
    assert loads[-1] <= 12
    assert dist.get_rank() > 0 or even_loads[0] == 21
    loaded = tare.torch.Experts(16, 8, 7, movable=True)
    loaded.load_state_dict(copy.deepcopy(layer.state_dict()))
    arguments = batch(0)[0], torch.arange(5).view(5, 1), torch.ones(5, 1)
    assert_equal(loaded(*arguments), layer(*arguments))
    with pytest.raises(TareError, match="movable=True"):
        tare.torch.balance_experts(tare.torch.Experts(16, 8, 7), None)

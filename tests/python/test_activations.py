"""pack_activations, and transformers' models as a pipeline's layers."""

import contextlib
import re

import pytest
import torch
import transformers
from torch import nn

import tare.torch
from tare import TareError
from tare.torch import pack_activations

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def language_model(dtype=torch.bfloat16, family="llama", **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 192, "head_dim": 32}
    counts = {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(family, **sizes, **counts, **options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def gradients(model, length, context=None):
    torch.manual_seed(length)
    ids = torch.randint(128, (2, length)).to(model.device)
    model.zero_grad()
    with context or contextlib.nullcontext() as report:
        loss = model(ids, labels=ids).loss
    loss.backward()
    return torch.cat([p.grad.flatten().float() for p in model.parameters()]), report


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("codec", "share", "error"), [("lossless", 0.78, 0), ("fp8", 0.53, 0.1), ("int4", 0.36, 0.3)]
)
def test_a_codec_holds_its_share_and_keeps_the_gradient(device, codec, share, error):
    model = language_model().to(device)
    expected, _ = gradients(model, 64)
    found, report = gradients(model, 64, pack_activations(codec))
    assert (found - expected).norm() <= error * expected.norm()
    assert 0 < report.held_bytes < share * report.original_bytes


def test_sharp_attention_survives_rounding():
    def gradient(context):
        x = torch.randn(3, 1, 2, 64, 32, generator=torch.Generator().manual_seed(0))
        with context:
            query, key, value = (5 * part for part in x.requires_grad_())
            y = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return torch.autograd.grad(y.sum(), x)[0][2]

    assert torch.equal(gradient(pack_activations("int4")), gradient(contextlib.nullcontext()))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_shared_tensor_is_held_once_and_a_weight_never(autocast):
    layers = [nn.Linear(256, 256, bias=False) for _ in range(2)]
    x = torch.randn(32, 256, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast), pack_activations() as report:
        y = x.bfloat16() if autocast else x + 0
        layers[0](y) + layers[1](y.view(4, 8, 256)).flatten(0, 1) + layers[1](y[:16]).sum()
    assert report.original_bytes == y.nbytes


def test_every_bit_pattern_and_stride_comes_back():
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(context, x, *tensors):
            context.save_for_backward(*tensors)
            return x.clone()

    bits = torch.arange(1 << 16).to(torch.int16).view(64, 32, 32)
    every, wide = bits.view(torch.bfloat16), torch.randn(9, 40000)
    tensors = [every, every.permute(2, 0, 1)[3:], every[0].expand(5, -1, -1), every.half(), bits]
    tensors += [wide, wide[1:, ::97], wide.double(), wide[:0], wide[0, 0], wide > 0]
    with pack_activations():
        node = Saving.apply(torch.ones(1, requires_grad=True), *tensors).grad_fn
    for found, expected in zip(node.saved_tensors, tensors, strict=True):
        assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
        as_bytes = [each.flatten().contiguous().view(torch.uint8) for each in (found, expected)]
        assert torch.equal(*as_bytes)


def test_a_tensor_that_is_changed_in_place_is_still_noticed():
    x = torch.randn(8, requires_grad=True).exp()
    with pack_activations():
        y = x.sin()
    x.add_(1)
    with pytest.raises(TareError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize("device", DEVICES)
def test_a_budget_is_kept_on_mixed_lengths_with_the_same_gradients(device):
    model = language_model(torch.float32, attention_dropout=0.1).to(device)
    budget, plans = gradients(model, 40, pack_activations())[1].original_bytes, {}
    for length in (72, 16, 44, 80, 24, 16, 80):
        found, report = gradients(model, length, pack_activations(model=model, budget=budget))
        assert torch.equal(found, gradients(model, length)[0])
        assert report.held_bytes <= report.peak_bytes <= budget
        plans[length] = report.plan
    assert plans[16] == ["keep"] * 4
    assert 1 < plans[80].count("recompute") < 4


def test_a_budget_is_kept_when_the_graph_is_retained():
    model, ids = language_model(), torch.arange(96).view(2, 48)
    _, whole = gradients(model, 48, pack_activations())
    with pack_activations(model=model, budget=whole.original_bytes // 2) as report:
        loss = model(ids, labels=ids).loss
    first, second = (
        torch.autograd.grad(loss, [*model.parameters()], retain_graph=True) for _ in "ab"
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert report.peak_bytes <= whole.original_bytes // 2


def test_a_budget_that_cannot_be_met_says_one_that_can():
    model = language_model()
    with pytest.raises(TareError, match=r"need \d+ bytes") as error:
        gradients(model, 48, pack_activations(model=model, budget=1000))
    needed = int(re.search(r"need (\d+)", str(error.value))[1])
    for _ in range(2):
        assert (
            gradients(model, 48, pack_activations(model=model, budget=needed))[1].peak_bytes
            <= needed
        )
    with pytest.raises(TareError, match="cannot be met"):
        gradients(model, 48, pack_activations(model=model, budget=int(0.9 * needed)))


def test_recomputing_updates_running_statistics_once():
    def run(**options):
        torch.manual_seed(0)
        layers = [nn.Linear(32, 128), nn.BatchNorm1d(128), nn.Dropout(), nn.Linear(128, 32)]
        model = nn.Sequential(*(nn.Sequential(*layers) for _ in range(4)))
        with pack_activations(model=model, **options) as report:
            loss = model(torch.randn(64, 32)).square().sum()
        loss.backward()
        return [*model.buffers(), *(p.grad for p in model.parameters())], report

    expected, whole = run()
    torch.testing.assert_close(run(budget=whole.held_bytes // 2)[0], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "topk"}, "held as lossless"),
        ({"budget": 1 << 20}, "needs model="),
        ({"budget": -1}, "positive number"),
        ({"budget": "1GiB", "model": nn.Linear(1, 1)}, "no ModuleList"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(TareError, match=message), pack_activations(**options):
        pass


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_the_layers_of_a_model_give_its_logits(family):
    model, ids = (
        language_model(torch.float32, family, sliding_window=None),
        torch.arange(24).view(2, 12),
    )
    assert torch.equal(nn.Sequential(*tare.torch.layers_of(model))(ids), model(ids).logits)
    model.set_attn_implementation("eager")
    with pytest.raises(TareError, match="need masks"):
        tare.torch.layers_of(model)

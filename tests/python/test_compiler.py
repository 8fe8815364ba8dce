"""torch.compile(backend="tare") beside eager PyTorch."""

import copy
import json
import os
import sys
from pathlib import Path

import pytest
import random_graphs
import torch
from support import EMULATOR, TARE, output_of, run
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import tare
import tare.torch
from tare.sparse import Matrix, spmm
from tare.torch import explain

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, **options):
    return torch.compile(function, backend="tare", fullgraph=True, **options)


def plan_of(function, *inputs, **tolerances):
    """Checks the result, and the gradients of the inputs that require one."""
    wanted = [x for x in inputs if x.requires_grad]

    def results(function):
        out = function(*inputs)
        seed = torch.linspace(-1, 2, out.numel(), device=out.device).view(out.shape)
        return out, torch.autograd.grad(out, wanted, seed) if wanted else ()

    with explain() as plan:
        found = results(compiled(function))
    torch.testing.assert_close(found, results(function), equal_nan=True, **tolerances)
    return plan


def test_random_graphs_match_eager():
    count = 2000 if os.getenv("TARE_LARGE_TESTS") else 12
    plans = [random_graphs.check(seed) for seed in range(count)]
    assert sum(bool(plan and plan.kernels) for plan in plans) > 0.8 * count


@pytest.mark.skipif(not (EMULATOR / "libtare.so").exists(), reason="needs the CUDA emulator")
def test_random_graphs_match_eager_on_the_emulator():
    count = "500" if os.getenv("TARE_LARGE_TESTS") else "6"
    command = sys.executable, Path(__file__).with_name("emulated_graphs.py"), "5000", count
    found = output_of(*command, env={"LD_LIBRARY_PATH": str(EMULATOR)})
    assert "match" in found


@pytest.mark.parametrize("device", DEVICES)
def test_a_norm_a_matmul_and_a_loss_go_both_ways(device):
    def loss(x, scale, weight, target):
        hidden = functional.gelu(functional.layer_norm(x, [70], scale))
        return functional.cross_entropy(hidden @ weight, target)

    inputs = [
        torch.randn(shape, device=device, requires_grad=True) for shape in ([9, 70], [70], [70, 21])
    ]
    target = torch.tensor([0, 20, -100, 3, 3, 7, 1, -100, 5], device=device)
    assert plan_of(loss, *inputs, target).in_pytorch == ["aten.mm.default"] * 3


@pytest.mark.parametrize("device", DEVICES)
def test_message_passing_stores_nothing_for_an_edge(device):
    def messages(x, source, target, weight):
        return torch.zeros_like(x).index_add_(0, target, (x[source] * weight[:, None]).relu())

    x, edges = torch.randn(50, 19, device=device), torch.randint(50, [2, 4000], device=device)
    weight, close = torch.rand(4000, device=device), {"atol": 1e-4, "rtol": 1e-4}
    (kernel,) = plan_of(messages, x, *edges, weight, **close).steps
    assert kernel.written_bytes == x.nbytes
    edges[1] = edges[1].flip(0)  # At the same address.
    assert not plan_of(messages, x.requires_grad_(), *edges, weight, **close).in_pytorch


@pytest.mark.parametrize("device", DEVICES)
def test_a_sparse_product_joins_the_operators_around_it(device):
    a = Matrix(torch.randint(1, 40, [2, 300]), (50, 40), torch.randn(300))
    x, bias = torch.randn(40, 70, device=device), torch.randn(70, device=device)
    (kernel,) = plan_of(lambda x: (spmm(a, x * 2) + bias).relu(), x).steps
    assert kernel.written_bytes == 4 * 50 * 70

    def layers(x, values):
        return spmm(a.T, spmm(a, x, "mean", values=values).tanh())

    values = torch.randn(300, device=device, requires_grad=True)
    plan_of(layers, x.requires_grad_(), values, atol=1e-4, rtol=1e-4)
    assert plan_of(lambda x: spmm(a, x), x.detach()).steps == ["tare.spmm.default"]


def test_an_index_out_of_range_is_an_error():
    take = compiled(lambda x, index: x[index] + 1)
    assert take(torch.arange(4.0), torch.tensor([-4, 3])).tolist() == [1, 4]
    with pytest.raises(tare.TareError, match="out of range"):
        take(torch.arange(4.0), torch.tensor([0, 4]))


def test_a_gather_from_an_empty_batch_checks_nothing():
    index = torch.tensor([2, 0])
    plan_of(lambda x: x.index_select(2, index).sum((0, 1)), torch.zeros(0, 4, 3))


def test_an_optimisers_step_writes_in_place():
    weights = torch.randn(40, 33)
    theirs, ours = (torch.optim.AdamW([weights.clone()], 0.1, foreach=True) for _ in range(2))
    step = torch.compile(lambda: ours.step(), backend="tare")
    for _ in range(3):
        (a,), (b,) = (each.param_groups[0]["params"] for each in (ours, theirs))
        a.grad = b.grad = torch.randn_like(weights)
        with explain() as plan:
            step()
        theirs.step()
    torch.testing.assert_close(a, b)
    assert 3 * a.nbytes <= sum(kernel.written_bytes for kernel in plan.kernels) < 3.1 * a.nbytes


def test_an_update_of_memory_that_another_input_shares():
    def shift(x, y):
        x.copy_(y + 1)

    function, shared = compiled(shift), torch.arange(100.0)
    function(torch.zeros(99), torch.zeros(99))
    function(torch.from_numpy(shared.numpy()[1:]), torch.from_numpy(shared.numpy()[:-1]))
    assert torch.equal(shared, torch.arange(100.0))


def test_other_sizes_and_threads_compile_nothing_and_change_no_bit(monkeypatch):
    def spread(x):
        return (x - x.mean()).square().sum(1)

    function, x, threads = (
        compiled(spread, dynamic=True),
        torch.randn(700, 301),
        torch.get_num_threads(),
    )
    function(torch.randn(600, 200))
    monkeypatch.setenv("CXX", "absent")
    try:
        found = [(torch.set_num_threads(count), function(x))[1] for count in (1, 3)]
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*found)
    torch.testing.assert_close(found[0], spread(x))


def test_functions_are_within_a_few_last_places():
    names = ["exp", "log", "log1p", "tanh", "erf", "sigmoid", "sqrt"]
    x = torch.randint(-(2**31), 2**31, [200_000]).int().view(torch.float32)
    x = torch.cat([x, torch.linspace(-9, 9, 200_000), torch.tensor([0, -1, torch.inf, -torch.inf])])
    found = compiled(lambda x: [getattr(torch, name)(x) for name in names])(x)
    expected = [getattr(torch, name)(x.double()).float() for name in names]
    torch.testing.assert_close(found, expected, rtol=5e-7, atol=1e-38, equal_nan=True)


def test_a_packed_matrix_is_decoded_a_slab_at_a_time():
    dense = torch.randn(3000, 1500).bfloat16()
    packed = tare.torch.PackedTensor(dense)
    function = compiled(lambda weight, x: (weight.float() * x).amax(1))
    with explain() as plan:
        found = function(packed, x := torch.randn(1500))
    assert torch.equal(found, (dense.float() * x).amax(1))
    assert [step.written_bytes for step in plan.steps] == [found.nbytes]


def test_a_real_model_gives_eagers_logits_packed_or_not(real_folder):
    layers = {} if os.getenv("TARE_LARGE_TESTS") else {"num_hidden_layers": 2}
    dense = AutoModelForCausalLM.from_pretrained(real_folder, dtype=torch.bfloat16, **layers)
    packed = copy.deepcopy(dense)
    tare.torch.compress(packed)
    ids = AutoTokenizer.from_pretrained(real_folder)(
        "The capital of France is", return_tensors="pt"
    ).input_ids
    for model in (dense, packed):
        with torch.no_grad(), explain() as plan:
            found, expected = (run(ids, use_cache=False).logits for run in (compiled(model), model))
        assert (found - expected).norm() < 0.02 * expected.norm()
        assert not {"aten.mul.Tensor", "aten.add.Tensor", "aten.silu.default"} & set(
            plan.in_pytorch
        )


def test_no_name_or_number_of_the_users_enters_the_source():
    def my_secret_function(my_secret_input):
        return my_secret_input[3:] * 12345.678

    (kernel,) = plan_of(my_secret_function, torch.randn(98765)).kernels
    assert not any(text in kernel.source for text in ("secret", "12345", "9876"))


def probe(cache, **variables):
    result = run(
        *TARE, "probe", "--device", "cpu", "--json", env={"TARE_CACHE": str(cache), **variables}
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def test_the_probe_needs_a_compiler_only_for_its_own_kernel(tmp_path):
    report, note = probe(tmp_path, CXX="absent")
    assert report["read_bytes_per_second"] > 1e8
    assert note == (
        "tare: generated kernels need a C++ compiler, and CXX is 'absent', "
        "which is no program: install g++ or clang++\n"
    )
    report, _ = probe(tmp_path)
    assert report["flops"] > 1e8
    assert report["levels"][0]["latency_seconds"] < report["levels"][-1]["latency_seconds"]


def test_the_cache_is_private_and_a_damaged_one_is_ignored(tmp_path):
    cache, calls, compiler = tmp_path / "a cache; $(false)", tmp_path / "calls", tmp_path / "cxx"
    compiler.write_text(f'#!/bin/sh\necho >>{calls}\nexec c++ "$@"\n')
    compiler.chmod(0o700)
    code = """if True:
        from tare._native import Element, TensorGraph, TensorProgram
        graph = TensorGraph()
        graph.output(graph.input(Element.float32, [5], []), [])
        TensorProgram(graph, False)"""

    def compilations():
        output_of(sys.executable, "-c", code, env={"TARE_CACHE": str(cache), "CXX": str(compiler)})
        return len(calls.read_text())

    assert (compilations(), compilations()) == (1, 1)
    (entry,) = (cache / "kernels").iterdir()
    assert entry.parent.stat().st_mode & 0o77 == 0
    entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert (compilations(), compilations()) == (2, 2)
    entry.parent.chmod(0o777)
    assert compilations() == 3

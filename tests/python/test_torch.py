"""tare.torch.compress, beside the same modules left dense."""

import copy
import gc
import io
import multiprocessing
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_checkpoints import relative_error
from support import output_of
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from tare import TareError, _native
from tare.torch import PackedTensor, compress, handles, kernels
from tare.torch.tensor import pack

BF16 = torch.bfloat16
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def random(*shape, device="cpu"):
    return torch.randn(shape).to(device, BF16)


def pair(module, device):
    """The module in BF16, dense and packed."""
    dense = module.to(device, BF16)
    packed = copy.deepcopy(dense)
    assert compress(packed).packed
    return dense, packed


def mlp():
    return nn.Sequential(nn.Linear(250, 190), nn.GELU(), nn.Linear(190, 128, bias=False))


def language_model(family="llama"):
    sizes = {"vocab_size": 510, "hidden_size": 128, "intermediate_size": 250, "head_dim": 32}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, **sizes, tie_word_embeddings=True)
    return AutoModelForCausalLM.from_config(config, dtype=BF16).eval()


def close(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return relative_error(found.detach().float(), expected.detach().float()) < 0.02


def gradient_of(model, x):
    return torch.autograd.grad(model(x).float().square().sum(), x)[0]


def count_packed(model):
    return sum(isinstance(each, PackedTensor) for each in model.parameters())


def same_bits(found, expected):
    return torch.equal(found.cpu().view(torch.int16), expected.cpu().view(torch.int16))


def test_tare_imports_torch_only_when_asked():
    script = "import sys, tare; assert 'torch' not in sys.modules; tare.torch.compress"
    output_of(sys.executable, "-c", script)


def test_nvidias_libraries_are_those_that_torch_will_want():
    folder = Path(torch.__file__).parents[1] / "nvidia"
    paths = [*folder.glob("*/lib/libnccl.so.2"), *folder.glob("*/lib/libcublasLt.so.*")]
    if not paths:
        pytest.skip("needs a PyTorch with pip's CUDA libraries")
    loads = "for name in sys.argv[1:]: print(tare._native.load_cuda_library(name))"
    script = f"import sys, tare\n{loads}\nimport torch"
    found = output_of(sys.executable, "-c", script, *(path.name for path in paths))
    assert [Path(line).resolve() for line in found.splitlines()] == [p.resolve() for p in paths]
    with pytest.raises(TareError, match="cannot load libabsent"):
        _native.load_cuda_library("libabsent.so")


@settings(max_examples=25)
@given(st.integers(1, 200), st.integers(1, 300), st.sampled_from([0, 1, 3, 20, 150]), st.booleans())
def test_products_are_right_for_any_shape(device, rows, columns, count, biased):
    weight, x = random(rows, columns, device=device), random(count, columns, device=device)
    bias = random(2 * rows, device=device)[::2] if biased else None
    exact = functional.linear(x.double(), weight.double(), bias.double() if biased else None)
    packed = PackedTensor(weight)
    assert same_bits(packed.unpack(), weight)
    odd = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    for each in (x, x.t().contiguous().t(), odd, x[None]):
        found = functional.linear(each, packed, bias).double().view(exact.shape)
        torch.testing.assert_close(found, exact, rtol=1 / 100, atol=0.15 if count > 20 else 1e-3)


def test_many_rows_are_multiplied_slab_by_slab(device, monkeypatch):
    monkeypatch.setattr(kernels, "FUSED_CPU_ROWS", 8)
    monkeypatch.setattr(kernels, "SLAB_CPU_WEIGHTS", 1)
    monkeypatch.setattr(kernels, "SLAB_GPU_WEIGHTS", 1)
    for layer in (nn.Linear(250, 600), nn.Linear(250, 600, bias=False), Conv1D(600, 250)):
        dense, packed = pair(layer, device)
        x = random(2, 60, 250, device=device).requires_grad_()
        assert close(packed(x), dense(x))
        assert close(gradient_of(packed, x), gradient_of(dense, x))


@settings(max_examples=25)
@given(st.integers(1, 400), st.integers(1, 300), st.sampled_from([0, 1, 3, 20, 300]), st.booleans())
def test_both_products_are_right_however_a_weight_is_held(device, rows, columns, count, transposed):
    weight = random(rows, columns, device=device)
    packed = pack(weight, weight.device, transposed=transposed)
    assert same_bits(packed.unpack(), weight)
    ids = torch.randint(rows, (5,), device=device)
    assert same_bits(functional.embedding(ids, packed), weight[ids])
    for found, dense in ((packed, weight), (packed.T, weight.T)):
        x = random(len(dense), count, device=device).t()
        exact = x.double() @ dense.double()
        slack = 0.15 if count > 20 else 1e-3
        torch.testing.assert_close((x @ found).double(), exact, rtol=1 / 100, atol=slack)


def test_gpt2s_conv1d_layers_are_packed_and_never_unpacked_to_run(device, monkeypatch, tmp_path):
    config = AutoConfig.for_model("gpt2", vocab_size=510, n_embd=128, n_layer=2, n_head=4)
    dense, packed = pair(AutoModelForCausalLM.from_config(config, dtype=BF16).eval(), device)
    assert not compress(packed).dense
    for name, model in (("dense", dense), ("packed", packed)):
        model.save_pretrained(tmp_path / name)
    files = [tmp_path / name / "model.safetensors" for name in ("dense", "packed")]
    assert files[0].read_bytes() == files[1].read_bytes()

    monkeypatch.setattr(kernels, "_unpack_rows", None)
    x = random(2, 7, 128, device=device).requires_grad_()
    found, expected = (
        lambda x, model=model: model(inputs_embeds=x, use_cache=False).logits
        for model in (packed, dense)
    )
    for run in (found, torch.compile(found, backend="aot_eager", fullgraph=True)):
        assert close(run(x), expected(x))
        assert close(gradient_of(run, x), gradient_of(expected, x))
    packed(inputs_embeds=x).logits.sum().backward()
    layer = packed.transformer.h[0].mlp.c_fc
    assert layer.weight.grad is None
    assert layer.bias.grad is not None


def test_a_conv1d_keeps_its_layout_when_it_is_written_or_copied(device):
    dense, packed = pair(Conv1D(190, 250), device)
    copies = [pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed).cpu().to(device)]
    for assign in (False, True):
        copies.append(copy.deepcopy(packed))
        copies[-1].load_state_dict(dense.state_dict(), assign=assign)
    x = random(3, 250, device=device)
    for layer in copies:
        assert layer.weight.is_held_transposed
        assert close(layer(x), dense(x))
    with torch.autocast(device, BF16):
        assert close(packed(x.float()), dense(x.float()))
    for each in (*dense.parameters(), *packed.parameters()):
        each.data = each.data.float()
    assert packed.weight.is_held_transposed
    assert close(packed(x.float()), dense(x.float()))


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_language_model_runs_stays_tied_and_saves_its_own_bytes(device, family, tmp_path):
    dense, packed = pair(language_model(family), device)
    assert isinstance(packed.lm_head.weight, PackedTensor)
    assert packed.lm_head.weight is packed.model.embed_tokens.weight
    assert (packed.dtype, packed.device) == (dense.dtype, dense.device)
    ids = torch.randint(510, (2, 60), device=device)
    assert torch.equal(packed.model.embed_tokens(ids), dense.model.embed_tokens(ids))
    with torch.inference_mode():
        for some in (ids, ids[:, :3]):
            assert close(packed(some).logits, dense(some).logits)
    dense.save_pretrained(tmp_path / "dense")
    packed.save_pretrained(tmp_path / "packed")
    files = [tmp_path / name / "model.safetensors" for name in ("dense", "packed")]
    assert files[0].read_bytes() == files[1].read_bytes()
    packed.resize_token_embeddings(520, mean_resizing=False)
    assert close(packed(ids).logits[..., :510], dense(ids).logits)


def test_the_real_model_holds_three_quarters_and_answers_alike(real_folder):
    model = AutoModelForCausalLM.from_pretrained(real_folder, dtype=BF16)
    ids = torch.tensor([[504, 3575, 282, 4649, 314]])
    expected = model.generate(ids, max_new_tokens=2, do_sample=False)
    report = compress(model)
    assert report.held_bytes < 0.77 * report.original_bytes
    assert not report.dense
    assert torch.equal(model.generate(ids, max_new_tokens=2, do_sample=False), expected)


def test_every_bit_pattern_comes_back(device):
    table = nn.Embedding(2048, 512, padding_idx=3, dtype=BF16)
    table.weight.data.view(torch.int16).view(-1)[::16] = torch.arange(-(1 << 15), 1 << 15)
    original = table.weight.detach().clone()
    assert compress(table, device).packed == ["weight"]
    assert type(table.state_dict()["weight"]) is torch.Tensor
    assert same_bits(table.state_dict()["weight"], original)
    ids = torch.tensor([[2047, 3], [0, 77]], dtype=torch.int32)
    assert same_bits(table(ids.to(device)), original[ids])


def test_bad_inputs_fail_as_they_do_on_dense_weights():
    _, linear = pair(nn.Linear(128, 64), "cpu")
    for x in (random(2, 127), random(2, 128).float(), random()):
        with pytest.raises(RuntimeError):
            linear(x)
    plain = random(64, 128)
    plain.data = linear.weight.data
    with pytest.raises(RuntimeError, match="clone"):
        plain.sum()
    _, table = pair(nn.Embedding(63, 128), "cpu")
    for index in (63, -1, 1 << 32):
        with pytest.raises(IndexError):
            table(torch.tensor([index]))
    for arguments in ({"skip": ["absent"]}, {"device": "meta"}):
        with pytest.raises(TareError, match=r"absent|meta"):
            compress(linear, **arguments)


def test_the_report_says_what_stayed_dense(device):
    layers = {name: nn.Linear(128, 64, dtype=BF16) for name in ("packed", "tied", "kept", "noise")}
    layers["tied"].weight = nn.Parameter(layers["packed"].weight.data)
    layers["noise"].weight.data.view(torch.int16).random_(-(1 << 15), 1 << 15)
    layers["wide"] = nn.Linear(128, 64)
    layers["conv"] = nn.Conv1d(8, 8, 3, dtype=BF16)
    layers["normed"] = nn.Embedding(64, 128, max_norm=1, dtype=BF16)
    model = nn.ModuleDict(layers)
    report = compress(model, device, skip=["kept"])
    assert report.packed == ["packed.weight"]
    assert model["tied"].weight.data_ptr() == model["packed"].weight.data_ptr()
    assert {name.split(".")[0] for name in report.dense} == set(layers) - {"packed", "tied"}
    assert "dense: wide.weight (torch.float32, not torch.bfloat16)" in str(report)
    assert {each.device.type for each in model.parameters()} == {device}
    assert compress(model, skip=["kept"]) == report


def test_writes_reach_the_weight(device):
    dense, packed = pair(mlp(), device)
    other = mlp().to(BF16).state_dict()
    other["2.weight"] = torch.randint(1 << 14, (128, 190), dtype=torch.int16).view(BF16)
    copied = copy.deepcopy(packed)
    for model in (dense, packed):
        model.load_state_dict(other)
        weight = model[0].weight
        with torch.no_grad():
            weight[3].zero_()
            weight.t()[5:9] = 0.25
        weight.data += 0.125
        weight.data = weight.data * 2
    assert isinstance(packed[0].weight, PackedTensor)
    assert all(map(same_bits, packed.state_dict().values(), dense.state_dict().values()))
    x = random(2, 250, device=device)
    assert close(packed(x), dense(x))
    assert not close(copied(x), dense(x))
    copied.load_state_dict(dense.state_dict(), assign=True)
    assert count_packed(copied) == 2
    assert close(copied(x), dense(x))


def test_modules_that_read_their_weights_work(device):
    dense, packed = pair(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True).eval(), device)
    x = random(2, 5, 128, device=device)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert close(packed(x), dense(x))
            found, expected = packed.linear1.weight, dense.linear1.weight
            assert close(x @ found.T, x @ expected.T)
            assert found.reshape(-1, 8)[3:5].tolist() == expected.reshape(-1, 8)[3:5].tolist()
            assert torch.equal(found.t().contiguous(), expected.t())
    assert close(torch.vmap(packed.linear1)(x), dense.linear1(x))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_autocast_is_followed(device, dtype):
    dense, packed = pair(mlp(), device)
    x = torch.randn(3, 250, device=device)
    with torch.autocast(device, dtype):
        assert close(packed(x), dense(x))


def test_moves_conversions_copies_and_pickles_keep_ties(device):
    dense, packed = pair(language_model(), "cpu")
    file = io.BytesIO()
    torch.save(packed.to(device), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    for model in (copy.deepcopy(packed), loaded, copy.deepcopy(packed).cpu()):
        assert isinstance(model.lm_head.weight, PackedTensor)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert all(map(same_bits, model.state_dict().values(), dense.state_dict().values()))
    assert (packed.device.type, loaded.device.type) == (device, "cpu")
    with pytest.warns(UserWarning, match="replaced by dense torch.float32"):
        weight = packed.float().lm_head.weight
    assert type(weight) is nn.Parameter
    assert weight is packed.model.embed_tokens.weight
    assert torch.equal(weight.cpu(), dense.lm_head.weight.float())
    assert loaded.to("meta").lm_head.weight.is_meta


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(250, 32, bias=False), nn.Linear(32, 128, bias=False)

    def forward(self, x):
        return self.base(x + functional.pad(self.up(self.down(x)), (0, 122)))


def test_gradients_pass_through_and_adapters_train(device):
    dense, packed = pair(mlp(), device)
    for count in (3, 130):
        x = random(count, 250, device=device).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            found, expected = (
                torch.autograd.grad(model(x).square().sum(), [x, model[0].bias])
                for model in (packed, dense)
            )
        assert all(map(close, found, expected))

    _, model = pair(Adapted(mlp()), device)
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(x.detach()).float().square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("held_elsewhere", [False, True])
def test_training_a_packed_weight_is_an_error(held_elsewhere):
    model = mlp().to(BF16)
    earlier = torch.optim.SGD(model.parameters())
    _views = [each[0] for each in model.parameters() if held_elsewhere]
    assert len(compress(model).packed) == 2
    model(random(2, 250)).sum().backward()
    for optimizer in (earlier, torch.optim.SGD(model.parameters())):
        with pytest.raises(TareError, match="cannot be trained"):
            optimizer.step()
    model.requires_grad_(False)
    with pytest.raises(TareError, match="cannot be trained"):
        model.requires_grad_(True)
    with pytest.raises(TareError, match="cannot be trained"):
        model[0].weight.requires_grad = True


def test_a_copy_becomes_dense_when_it_is_to_be_trained(device):
    dense, packed = pair(mlp().requires_grad_(False), device)
    copied = copy.deepcopy(packed)
    copied[2].requires_grad_(True)
    assert (count_packed(packed), count_packed(copied)) == (2, 1)
    x = random(3, 250, device=device)
    for model in (copied, dense.requires_grad_(True)):
        model(x).square().sum().backward()
    assert close(copied[2].weight.grad, dense[2].weight.grad)
    torch.optim.SGD(copied.parameters(), 0.1).step()
    assert same_bits(packed[2].weight.unpack(), dense[2].weight.detach())


@pytest.mark.filterwarnings("error:packed weights")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_weight_given_its_own_values_in_another_type_stays_packed(device, dtype):
    dense, packed = pair(nn.Sequential(nn.Embedding(64, 250), *mlp()), device)
    for each in (*dense.parameters(), *packed.parameters()):
        each.data = each.data.to(dtype)
    ids, x = torch.randint(64, (5,), device=device), random(3, 190, device=device).to(dtype)
    compiled = torch.compile(packed, backend="aot_eager", fullgraph=True)
    for model in (compiled, copy.deepcopy(packed).to(device), pickle.loads(pickle.dumps(packed))):
        assert count_packed(model) == 3
        assert close(model(ids), dense(ids))
    assert close(x @ packed[3].weight.T, x @ dense[3].weight.T)
    assert close(packed[0].weight[ids], dense[0].weight[ids])
    assert close(packed.bfloat16()(ids), dense.bfloat16()(ids))
    assert count_packed(packed) == 3

    weight = packed[0].weight.requires_grad_(False)
    weight.data = torch.cat([weight.data, weight.data])
    assert isinstance(weight, PackedTensor)
    with pytest.warns(UserWarning, match="replaced by dense"):
        weight.data = weight.data.float() / 3
    assert torch.equal(weight[:64], dense[0].weight.float() / 3)


def test_no_dense_weight_is_kept_for_the_backward_pass(device):
    _, packed = pair(mlp().requires_grad_(False), device)
    sizes = []
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id)
    for dtype in (BF16, torch.float16):
        with torch.autocast(device, dtype), keeping:
            packed(torch.randn(3, 250, device=device, requires_grad=True))
    assert max(sizes) == 3 * 190


@pytest.mark.filterwarnings("error:packed weights")
@pytest.mark.parametrize("prepared", [False, True])
def test_peft_trains_a_packed_model_as_it_does_a_dense_one(device, prepared):
    peft = pytest.importorskip("peft")  # tools/gpu-check runs where it may be absent.
    ids, losses = torch.randint(510, (2, 9), device=device), []
    for base in pair(language_model(), device):
        before = count_packed(base)
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
        model = peft.get_peft_model(
            peft.prepare_model_for_kbit_training(base) if prepared else base, config
        )
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(3):
            losses.append(model(ids, labels=ids).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        assert count_packed(model) == before
    assert losses[-1] < 0.9 * losses[0]
    torch.testing.assert_close(losses[3:], losses[:3], rtol=5e-3, atol=0)


def test_record_stream_reaches_the_packed_bytes_and_leaves_them_alone(device, monkeypatch):
    weight = PackedTensor(random(64, 128, device=device))
    matrix, recorded = handles.matrix_of(weight.handle), []
    record_stream = torch.Tensor.record_stream

    def record(memory, stream):
        recorded.append(memory.nbytes)
        if memory.is_cuda:
            record_stream(memory, stream)

    monkeypatch.setattr(torch.Tensor, "record_stream", record)
    record_stream(weight, torch.Stream(device))
    assert handles.matrix_of(weight.handle) is matrix
    assert sum(recorded) > 0.9 * weight.packed_bytes


def test_one_compilation_serves_every_layer_in_both_directions(device):
    counter = CompileCounterWithBackend("aot_eager")
    for pruned in (False, True):
        model = mlp()
        model[0].weight.data[:, ::2] *= not pruned
        dense, packed = pair(model, device)
        packed = torch.compile(packed, backend=counter, fullgraph=True)
        x = random(3, 250, device=device).requires_grad_()
        assert close(packed(x), dense(x))
        assert close(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (packed, dense)))
        packed.to(device)
    assert counter.frame_count == 1
    assert close(packed.float()(x.float()), dense.float()(x.float()))


def test_an_uncompiled_caller_compiles_none_of_tare():
    counter = CompileCounterWithBackend("eager")
    dense, packed = pair(mlp(), "cpu")
    skipped = torch.compiler.disable(lambda x: packed(x), recursive=False)
    x = random(3, 250)
    assert close(torch.compile(lambda: skipped(x), backend=counter)(), dense(x))
    assert counter.frame_count == 0


def test_a_whole_model_compiles(device):
    dense, packed = pair(language_model(), device)
    compiled = torch.compile(packed, backend="aot_eager", fullgraph=True)
    ids = torch.randint(510, (1, 4), device=device)
    with torch.no_grad():
        assert close(compiled(ids, use_cache=False).logits, dense(ids).logits)


def test_inductor_follows_new_weights(device):
    dense, packed = pair(nn.Sequential(nn.Embedding(64, 256), nn.Linear(256, 64)), device)
    mode = "reduce-overhead" if device == "cuda" else None
    compiled = torch.compile(packed, mode=mode, fullgraph=True)
    with torch.no_grad():
        for step in range(6):
            ids = torch.randint(64, (2,), device=device)
            assert close(compiled(ids), dense(ids))
            if step == 2:
                dense[1].weight.neg_()
                packed.load_state_dict(dense.state_dict())


def test_a_matrix_is_freed_with_its_module(device):
    _, packed = pair(mlp(), device)
    matrix = weakref.ref(handles.matrix_of(packed[0].weight.handle))
    packed(random(2, 250, device=device)).sum().backward()
    gc.collect()
    assert matrix() is not None
    del packed
    assert matrix() is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forked_processes_get_the_same_result():
    _, packed = pair(mlp()[2].requires_grad_(False), "cpu")
    x = random(3, 190)
    expected = packed(x)
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(each, expected) for each in pool.map(packed, [x] * 50))
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: sys.exit(not torch.equal(packed(x), expected)), daemon=True)
    child.start()
    child.join(20)
    assert child.exitcode == 0


@needs_cuda
@pytest.mark.parametrize("count", [1, 130])
def test_cuda_graphs_replay_on_a_side_stream(count):
    dense, packed = pair(nn.Sequential(nn.Embedding(64, 250), *mlp()), "cuda")
    ids = torch.zeros(count, dtype=torch.int64, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad():
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            packed(ids)
        with torch.cuda.graph(graph, stream=stream):
            out = packed(ids)
        for _ in range(3):
            ids.random_(64)
            graph.replay()
            assert close(out, dense(ids))


@needs_cuda
def test_cuda_never_holds_the_dense_model():
    model = nn.Sequential(*(nn.Linear(1024, 1024, dtype=BF16) for _ in range(24)))
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    report = compress(model, "cuda")
    assert torch.cuda.max_memory_allocated() - before < 0.9 * report.original_bytes
    assert torch.cuda.memory_allocated() - before == pytest.approx(report.held_bytes, rel=0.15)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_cuda_work_goes_to_the_tensors_own_gpu():
    dense, packed = pair(mlp(), "cuda:1")
    x = random(3, 250, device="cuda:1")
    assert close(packed(x), dense(x))
    assert close(packed.to("cuda:0")(x.to("cuda:0")).cpu(), dense(x).cpu())
    assert torch.cuda.current_device() == 0

"""safe_open, load_file and save_file, against the safetensors package."""

import sys

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from support import output_of

import tare
import tare.numpy
from tare.archive import pack_bytes, unpack_bytes

NAMES = "uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
NAMES += " complex64 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
SHAPE = (300, 7, 100)


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


@pytest.fixture(scope="module")
def tensors():
    noise = torch.randint(256, [3, 40], generator=torch.manual_seed(0), dtype=torch.uint8)
    return {name: noise.clone().view(getattr(torch, name)) for name in NAMES.split()} | {
        "größe": noise > 99,
        "scalar": torch.tensor(1.5),
        "empty": torch.zeros(0, 3),
        "cube": torch.randn(SHAPE),
    }


@pytest.fixture(scope="module", params=["x.safetensors", "x.safetensors.tare"])
def file(request, tensors, tmp_path_factory):
    data = safetensors.torch.save(tensors, {"clé": "value"})
    path = tmp_path_factory.mktemp("tensors") / request.param
    path.write_bytes(pack_bytes(data) if path.suffix == ".tare" else data)
    return path


def test_every_type_is_read(file, tensors):
    loaded = tare.load_file(file)
    with tare.safe_open(file, framework="pt") as opened:
        assert (opened.keys(), opened.metadata()) == (sorted(tensors), {"clé": "value"})
        for name, tensor in tensors.items():
            assert bits(opened.get_tensor(name)) == bits(loaded[name]) == bits(tensor)
            assert bits(opened.get_slice(name)[...]) == bits(tensor)
        cube = opened.get_slice("cube")
        assert (cube.get_shape(), cube.get_dtype()) == (list(SHAPE), "F32")
        with pytest.raises(tare.TareError, match="has no tensor 'absent'"):
            opened.get_tensor("absent")
    assert tare.load_file(file, device="meta")["cube"].is_meta


@given(index=basic_indices(SHAPE, allow_newaxis=True) | st.lists(st.integers(0, 299), min_size=1))
def test_a_slice_is_that_of_the_whole(file, tensors, index):
    found = tare.safe_open(file, "np").get_slice("cube")[index]
    np.testing.assert_array_equal(found, tensors["cube"].numpy()[index], strict=True)


def test_a_tensor_is_read_without_the_rest(tensors, tmp_path):
    tare.save_file(tensors, path := tmp_path / "x.tare")
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    path.write_bytes(damaged)
    with tare.safe_open(path) as opened:
        assert torch.equal(opened.get_slice("cube")[2:5, 1], tensors["cube"][2:5, 1])
        assert bits(opened.get_tensor("int8")) == bits(tensors["int8"])
        with pytest.raises(tare.TareError, match=r'x\.tare is damaged in "cube"'):
            opened.get_tensor("cube")


def test_safetensors_reads_what_is_saved(tensors, tmp_path):
    cube = tensors["cube"]
    given = tensors | {"turned": cube[0].T, "one": cube[:1, 0, 0], "grad": torch.nn.Parameter(cube)}
    tare.save_file(given, plain := tmp_path / "x.safetensors", {"a": "b"})
    tare.save_file(given, archive := tmp_path / "x.safetensors.tare", {"a": "b"})
    assert unpack_bytes(archive.read_bytes()) == plain.read_bytes()
    loaded = safetensors.torch.load_file(plain)
    for name, tensor in given.items():
        assert bits(loaded[name]) == bits(
            torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).detach()
        )

    with pytest.raises(tare.TareError, match="already exists"):
        tare.save_file({}, archive)
    tare.save_file({}, archive, force=True)
    assert (tare.load_file(archive), tare.safe_open(archive).metadata()) == ({}, None)


def test_arrays_are_saved_by_their_values(tmp_path):
    grid = np.arange(12).reshape(3, 4)
    arrays = {"turned": grid.T, "big-endian": grid.astype(">f4"), "scalar": np.array(True)}
    tare.numpy.save_file(arrays, path := tmp_path / "x.safetensors")
    for loaded in (tare.numpy.load_file(path), safetensors.numpy.load_file(path)):
        assert {n: a.tolist() for n, a in loaded.items()} == {
            n: a.tolist() for n, a in arrays.items()
        }


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({"w": [1]}, None, "'w' is list"),
        ({"w": np.array(["x"])}, None, "cannot hold"),
        ({"__metadata__": np.zeros(1)}, None, "is taken"),
        ({}, {"step": 1}, "must be text"),
    ],
)
def test_what_cannot_be_saved_is_named(tmp_path, tensors, metadata, cause):
    with pytest.raises(tare.TareError, match=cause):
        tare.save_file(tensors, tmp_path / "x.tare", metadata)
    assert not list(tmp_path.iterdir())


def test_numpy_needs_no_torch(file):
    code = "import sys, tare; tare.safe_open(sys.argv[1], 'np').get_tensor('cube')"
    assert (
        output_of(sys.executable, "-c", f"{code}; print('torch' in sys.modules)", file) == "False\n"
    )

"""Arrays within an error bound: the Python interface, the format and the commands."""

import hashlib
import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import array_decoder
import numpy as np
import pytest
import safetensors.numpy
import spec_decoder
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import TARE, output_of, run

import tare
from tare import _native
from tare.archive.options import archive_options
from tare.array import Reader, compress, decompress

GOLDEN = Path(__file__).parents[1] / "golden/arrays"
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def waves(*shape, dtype=np.float32):
    grid = np.indices(shape, sparse=True)
    noise = np.random.default_rng(0).normal(0, 0.01, shape)
    return (noise + sum(np.sin(along / (5 + axis)) for axis, along in enumerate(grid))).astype(
        dtype
    )


def error_of(found, values):
    """Among finite values. The others must have their very bits."""
    assert (found.dtype, found.shape) == (values.dtype, values.shape)
    finite = np.isfinite(values)
    assert found[~finite].tobytes() == values[~finite].tobytes()
    return np.abs(found[finite].astype(np.longdouble) - values[finite]).max(initial=0)


def pack(source, destination, **bound):
    options = tare.array.views.array_options(**bound)
    return _native.pack_arrays(source, destination, options, archive_options(), _native.Progress())


def unpack(source, destination):
    options = _native.ArrayOptions()
    _native.unpack_arrays(source, destination, options, archive_options(), _native.Progress())
    return destination


@SEEDED
@given(
    arrays.arrays(st.sampled_from("fd"), arrays.array_shapes(min_dims=0, max_dims=4, min_side=0)),
    st.sampled_from(["abs_error", "rel_error"]),
    st.floats(0, 1) | st.floats(0, allow_infinity=False),
)
def test_every_precision_holds_for_any_values(values, kind, bound):
    reader = Reader(compress(values, **{kind: bound}))
    scale = reader.range if kind == "rel_error" else 1
    assert reader.precisions[-1].abs_error <= bound * scale
    for precision in reader.precisions:
        assert error_of(reader.read(abs_error=precision.abs_error), values) <= precision.abs_error


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bounds_hold_down_to_the_types_own_rounding_and_are_then_lossless(dtype):
    values = 1000 + waves(40, 50, dtype=dtype)
    step = float(np.spacing(dtype(1000)))
    for bound in step * np.geomspace(0.3, 300, 40):
        assert error_of(decompress(compress(values, abs_error=bound)), values) <= bound
    for options in ({}, {"abs_error": 0}, {"abs_error": step / 3}, {"rel_error": 1e-30}):
        assert decompress(compress(values, **options)).tobytes() == values.tobytes()


@SEEDED
@given(arrays.basic_indices((70, 60, 80)))
def test_a_region_is_what_numpy_takes_from_the_whole(stored, region):
    data, whole = stored
    assert np.array_equal(Reader(data)[region], whole[region])


@pytest.fixture(scope="module")
def stored():
    data = compress(waves(70, 60, 80), rel_error=1e-4)
    return data, decompress(data)


def test_a_tighter_read_fetches_only_the_rest(stored, tmp_path):
    data, whole = stored
    (tmp_path / "x").write_bytes(data)
    reader = Reader(tmp_path / "x")
    index = reader.bytes_read
    for precision in reader.precisions:
        reader.read(abs_error=precision.abs_error)
        assert reader.bytes_read == index + precision.bytes
    assert reader.bytes_read == len(data) > 5 * reader.precisions[1].bytes
    assert np.array_equal(reader.read(), whole)


def test_the_bytes_do_not_depend_on_strides_threads_or_the_framework():
    values = waves(90, 100, 110)[::-1, :, ::2]
    data = compress(values.copy(), abs_error=0.01, threads=1)
    tensor = torch.from_numpy(values.T.copy()).permute(2, 1, 0).requires_grad_()
    unaligned = np.frombuffer(b"0" + values.tobytes(), np.float32, offset=1).reshape(values.shape)
    for same in (values, np.asfortranarray(values), values.astype(">f4"), unaligned, tensor):
        assert compress(same, abs_error=0.01, threads=3) == data
    assert np.array_equal(decompress(data, device="cpu").numpy(), decompress(data, threads=2))


@pytest.mark.parametrize("fill", [np.nan, -np.inf, 1e35, -1e10, 9.96921e36, -99.9])
def test_fill_values_come_back_and_spoil_neither_the_range_nor_the_size(fill):
    values = waves(200, 300)
    holes = values > 1
    holed = np.where(holes, np.float32(fill), values)
    data = compress(holed, rel_error=1e-3, fill_value=fill if fill == -99.9 else None)
    span = np.ptp(values[~holes].astype(float))
    assert Reader(data).range == span
    assert len(data) < 1.15 * len(compress(values, abs_error=1e-3 * span))
    for share in (0.1, 1e-3):
        found = decompress(data, rel_error=share)
        assert found[holes].tobytes() == holed[holes].tobytes()
        assert error_of(found, holed) <= share * span
    masked = np.ma.array(values, mask=holes, fill_value=fill)
    assert compress(masked, rel_error=1e-3) == data


def test_constants_shrink_and_noise_hardly_grows():
    for constant in (0, 273.15, np.nan, 1e35):
        values = np.full((300, 300), constant, np.float32)
        for bound in ({"rel_error": 1e-3}, {"abs_error": 1e-3}):
            data = compress(values, **bound)
            assert len(data) < 200
            assert decompress(data, **bound).tobytes() == values.tobytes()
    random = np.random.default_rng(0)
    for dtype in (np.float32, np.float64):
        bits = np.frombuffer(random.bytes(1 << 18), dtype)
        for noise in (bits, random.uniform(-1, 1, 1 << 16).astype(dtype)):
            for share in (None, 1e-3, 1e-6, 1e-7, 1e-14, 1e-15):
                assert len(compress(noise, rel_error=share)) < 1.01 * noise.nbytes


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda data: compress([1.0], abs_error=-1), "abs_error must be a finite number"),
        (lambda data: compress([1.0], rel_error=np.nan), "rel_error must be a finite number"),
        (lambda data: compress([1.0], abs_error="1"), "abs_error cannot be"),
        (lambda data: compress([1.0], threads=-1), "threads is -1"),
        (lambda data: compress(np.zeros([1] * 5)), "4 axes, not 5"),
        (lambda data: compress(["a"]), "expected an array of numbers"),
        (lambda data: decompress(data, rel_error=9e-5), "cannot be read within"),
        (lambda data: decompress(data, abs_error=0), "cannot be read within 0"),
        (lambda data: decompress(data, abs_error=np.nan), "must be a finite number"),
        (lambda data: decompress(data, region=70), "has no region 70"),
        (lambda data: decompress(data, region=np.s_[0, 0, 0, 0]), "has no region"),
        (lambda data: decompress(data[:-1]), "truncated"),
        (lambda data: decompress(b""), "not a Tare array"),
        (lambda data: decompress(None), "expected bytes or a path"),
        (lambda data: Reader(data, "x"), "name must be one of"),
    ],
)
def test_bad_arguments_are_refused(stored, call, words):
    with pytest.raises(tare.TareError, match=words):
        call(stored[0])


def test_every_flipped_bit_is_caught():
    values = waves(9, 11)
    values[3, 4] = np.nan
    for data in (compress(values, rel_error=1e-3), compress(values)):
        for bit in range(8 * len(data)):
            damaged = bytearray(data)
            damaged[bit // 8] ^= 1 << bit % 8
            with pytest.raises(tare.TareError):
                decompress(damaged)


@pytest.mark.parametrize("line", (GOLDEN / "valid/SHA256SUMS").read_text().splitlines())
def test_both_decoders_read_the_valid_golden_files_at_every_precision(line, tmp_path):
    digest, name = line.split()
    path = GOLDEN / f"valid/{name}.tare"
    assert hashlib.sha256(unpack(path, tmp_path / name).read_bytes()).hexdigest() == digest
    for dropped in (0, 1, 16):
        for key, values in array_decoder.arrays(path.read_bytes(), dropped).items():
            reader = Reader(path, key)
            bound = reader.precisions[max(len(reader.precisions) - 1 - dropped, 0)].abs_error
            assert reader.read(abs_error=bound).tobytes() == values.tobytes()


@pytest.mark.parametrize("path", sorted((GOLDEN / "invalid").iterdir()), ids=lambda path: path.stem)
def test_both_decoders_refuse_the_invalid_golden_files(path):
    with pytest.raises(tare.TareError, match=r"damaged|truncated|newer Tare"):
        decompress(path)
    with pytest.raises(spec_decoder.InvalidError):
        array_decoder.arrays(path.read_bytes())


def test_the_second_decoder_reads_what_is_written_today():
    values = waves(3, 5, 9, 21) ** 5
    values[values < -1] = np.inf
    data = compress(values, rel_error=3e-5)
    assert array_decoder.arrays(data)[""].tobytes() == decompress(data).tobytes()


@pytest.mark.parametrize(
    "values",
    [
        waves(40, 30).astype(">f8"),
        np.asfortranarray(waves(3, 40, 30)),
        waves(2, 3, 4, 5, 6),
        np.zeros((0, 3), np.float32),
        np.float32(2.5),
        np.arange(70).reshape(7, 10),
    ],
    ids=["big-endian", "column-major", "five-axes", "empty", "scalar", "integers"],
)
def test_npy_files_as_numpy_writes_them_come_back(values, tmp_path):
    np.save(tmp_path / "x.npy", values)
    pack(tmp_path / "x.npy", tmp_path / "x.tare", abs_error=0.01)
    found = np.load(unpack(tmp_path / "x.tare", tmp_path / "y.npy"))
    assert error_of(found, np.asarray(values, values.dtype.name)) <= 0.01
    if values.ndim <= 4:
        assert np.array_equal(decompress(tmp_path / "x.tare"), found)
        (tmp_path / "z.tare").write_bytes(compress(values))
        assert np.array_equal(np.load(unpack(tmp_path / "z.tare", tmp_path / "z.npy")), values)


def test_the_commands_on_a_safetensors_file(tmp_path):
    tensors = {"wind": waves(50, 60), "heat": 100 * waves(999, dtype=float), "steps": np.arange(9)}
    source, packed, loose = (tmp_path / name for name in ("x.safetensors", "x.tare", "y"))
    safetensors.numpy.save_file(tensors, source, {"by": "me"})
    assert (
        "1 of 3 arrays are exact" in run(*TARE, "pack", source, packed, "--rel-error", 1e-4).stderr
    )
    assert output_of(*TARE, "verify", packed).startswith("ok")
    report = json.loads(output_of(*TARE, "inspect", packed, "--json"))
    wind = next(array for array in report["arrays"] if array["name"] == "wind")
    assert [p["rel_error"] for p in wind["precisions"]] == pytest.approx([0.1, 0.01, 1e-3, 1e-4])
    assert "50 x 60" in output_of(*TARE, "inspect", packed)
    read = json.loads(output_of(*TARE, "unpack", packed, loose, "--rel-error", 0.01, "--json"))
    assert read["packed_bytes"] < packed.stat().st_size / 2
    for name, found in safetensors.numpy.load_file(loose).items():
        assert error_of(found, tensors[name]) <= 0.01 * np.ptp(tensors[name])
        assert np.array_equal(found, Reader(packed, name).read(rel_error=0.01))
    refused = run(*TARE, "unpack", packed, tmp_path / "z", "--rel-error", 1e-5)
    assert (refused.returncode, (tmp_path / "z").exists()) == (1, False)
    assert "cannot be read within" in refused.stderr


def test_packing_refuses_bad_files_and_leaves_nothing(tmp_path):
    source, packed = tmp_path / "x.npy", tmp_path / "x.tare"
    for values, words in [
        (np.array(["a"]), "values of the type"),
        (np.array([None]), "values of the type"),
        (np.zeros(2, "f4,f4"), "records"),
    ]:
        np.save(source, values)
        with pytest.raises(tare.TareError, match=words):
            pack(source, packed)
    np.save(source, waves(99))
    whole = source.read_bytes()
    for data, words in [
        (whole[:-1], "truncated"),
        (whole + b"0", "spare"),
        (b"CDF" * 9, "neither"),
    ]:
        source.write_bytes(data)
        with pytest.raises(tare.TareError, match=words):
            pack(source, packed)
    source.write_bytes(whole)
    with pytest.raises(tare.TareError, match="is a folder"):
        pack(tmp_path, packed, abs_error=1)
    with pytest.raises(tare.TareError, match="overlaps"):
        pack(source, source, abs_error=1)
    assert list(tmp_path.iterdir()) == [source]


def test_a_large_file_is_packed_in_little_memory_and_exactly_without_a_bound(tmp_path):
    source = tmp_path / "x.npy"
    values = np.lib.format.open_memmap(source, "w+", np.float32, (160, 600, 700))
    values[:] = waves(600, 700)
    values[-1, -1, -1] = 9
    peak = "print(next(l for l in open('/proc/self/status') if 'HWM' in l).split()[1])"
    script = f"import atexit, tare.cli; atexit.register(lambda: {peak}); tare.cli.main()"
    for step in (["pack", source, "x.tare", "--abs-error", 0.1], ["unpack", "x.tare", "y.npy"]):
        output = output_of(sys.executable, "-c", script, *step, "--threads", 2, cwd=tmp_path)
        assert 1024 * int(output.split()[-1]) < values.nbytes / 2
    found = np.load(tmp_path / "y.npy", mmap_mode="r")
    assert all(np.abs(a - b).max() <= 0.1 for a, b in zip(found, values, strict=True))
    np.save(tmp_path / "part.npy", values[0])
    output_of(*TARE, "pack", "part.npy", "part.tare", cwd=tmp_path)
    restored = unpack(tmp_path / "part.tare", tmp_path / "z.npy")
    assert restored.read_bytes() == (tmp_path / "part.npy").read_bytes()


def test_bench_plots_size_against_error(tmp_path):
    source, plot = tmp_path / "a<b.npy", tmp_path / "plot.svg"
    np.save(source, waves(60, 70))
    report = json.loads(output_of(*TARE, "bench", "array", source, "--plot", plot, "--json"))
    sizes = [result["bytes"] for result in report["results"] if result["program"] == "Tare"]
    assert len(sizes) == 5
    assert sizes == sorted(sizes)
    assert "a<b.npy" in "".join(ElementTree.parse(plot).getroot().itertext())

"""CheckpointWriter, CheckpointReader and Recovery. test_distributed.py checks them across ranks."""

import io
import json
import os
import pickle
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import safetensors.torch
import spec_decoder
import torch
import torch.distributed.checkpoint as dcp
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TARE, output_of, run, tree, verify

import tare
from tare.archive import checkpoint_index
from tare.torch import CheckpointReader, CheckpointWriter

GOLDEN = Path(__file__).parents[1] / "golden/checkpoints"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def state_of(seed, drift=0.0):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(300, 500, generator=generator)
    weight += drift * torch.randn(300, 500, generator=generator)
    tensors = {"weight": weight, "half": weight.T[:9].bfloat16(), "none": torch.empty(0, 3)}
    others = [torch.tensor(seed), weight[0] > 0, weight[1].to(torch.complex64)]
    return {"model": tensors, "others": others, "step": seed, "betas": (0.9, seed / 7)}


def save(state, path, **options):
    dcp.save(state, storage_writer=CheckpointWriter(path, **options))
    return path


def load(path, state=None, **options):
    state = state_of(99) if state is None else state
    dcp.load(state, storage_reader=CheckpointReader(path, **options))
    return state


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def refused(match):
    return pytest.raises(dcp.CheckpointException, match=match)


def size_of(folder):
    return sum(map(len, tree(folder).values()))


def test_every_bit_comes_back_from_less_than_zstd_makes_of_pytorchs_checkpoint(tmp_path):
    dcp.save(state_of(1), checkpoint_id=tmp_path / "plain")
    (empty := tmp_path / "packed").mkdir()
    assert_equal(load(save(state_of(1), empty)), state_of(1))
    assert size_of(empty) < len(zstandard.compress(b"".join(tree(tmp_path / "plain").values())))
    widened = load(empty, {"model": {"half": torch.empty(9, 300)}})
    assert_equal(widened["model"]["half"], state_of(1)["model"]["half"].float())


def test_differences_are_smaller_and_name_their_base_if_it_is_missing(tmp_path):
    first = save(state_of(1), tmp_path / "step-1")
    second = save(state_of(1, 1e-5), tmp_path / "step-2", base=first)
    third = save(state_of(1, 2e-5), tmp_path / "later/step-3", base=second)
    assert size_of(second) < 0.6 * size_of(first)
    shutil.rmtree(second)
    assert_equal(load(third), state_of(1, 2e-5))
    assert output_of(*TARE, "verify", third).startswith("ok: 2 files")
    with refused("cannot replace the base"):
        save(state_of(1), first, base=third, overwrite=True)

    moved = first.rename(tmp_path / "moved")
    with refused(f"differences from {first}, which is missing"):
        load(third)
    assert f"{first}, which is missing" in run(*TARE, "verify", third).stderr
    assert_equal(load(third, base=moved), state_of(1, 2e-5))
    with refused("is not that base"):
        load(third, base=save(state_of(2), tmp_path / "other"))


def test_nothing_is_overwritten_unasked_nor_anything_but_a_checkpoint(tmp_path):
    path = save(state_of(1), tmp_path / "step")
    with refused("already exists"):
        save(state_of(2), path)
    assert_equal(load(save(state_of(2), path, overwrite=True)), state_of(2))
    with refused("other than a checkpoint"):
        save(state_of(2), tmp_path, overwrite=True)
    with pytest.raises(tare.TareError, match="path of a folder"):
        CheckpointWriter("s3://bucket/step")


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_full_disk_or_a_kill_leaves_the_last_checkpoint_whole(tmp_path, is_killed):
    path, state = save(state_of(1), tmp_path / "step"), state_of(2)
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_killed else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            with refused("cannot write"):
                save(state, path, overwrite=True)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ * is_killed
    assert len(os.listdir(tmp_path)) == 1 + is_killed
    assert_equal(load(path), state_of(1))
    save(state, path, overwrite=True)
    assert os.listdir(tmp_path) == ["step"]


@pytest.mark.parametrize("name", ["rank-00000.safetensors.tare", "index.safetensors.tare"])
def test_a_changed_missing_or_foreign_file_is_found(tmp_path, name):
    path, other = save(state_of(1), tmp_path / "a"), save(state_of(1), tmp_path / "b")
    changed = bytearray((path / name).read_bytes())
    changed[len(changed) // 2] ^= 1
    for content in (changed, (other / name).read_bytes(), None):
        (path / name).write_bytes(content) if content else (path / name).unlink()
        with refused(r"damaged|another checkpoint|No such file|has no index"):
            load(path)
        with pytest.raises(tare.TareError, match=name):
            verify(path)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_reading_never_runs_a_pickle(tmp_path):
    with refused("'step' holds posix.mkdir"):
        save({"step": Trap(tmp_path / "sprung")}, tmp_path / "step")
    file = save({"step": 1}, tmp_path / "step") / "rank-00000.safetensors.tare"
    metadata, archived = tare.safe_open(file).metadata(), io.BytesIO()
    torch.save(Trap(tmp_path / "sprung"), archived)
    for data in (archived.getvalue(), pickle.dumps(Trap(tmp_path / "sprung"), 2)):
        planted = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        tare.save_file({"step": planted}, file, metadata, force=True)
        with refused("'step' (holds posix.mkdir|is not a tensor or a plain value)"):
            load(file.parent, {"step": 0})
    assert not (tmp_path / "sprung").exists()


def decode_from_the_specification(folder):
    files = {
        name: safetensors.torch.load(data)
        for name, data in spec_decoder.unpack_folder(folder).items()
    }
    index, state = json.loads(files["index.safetensors"]["index"].numpy().tobytes()), {}
    for key, entry in index["entries"].items():
        for rank, offsets, sizes in entry["shards"]:
            name = key + ("@" + ",".join(map(str, offsets))) * any(offsets)
            stored = files[f"rank-{rank:05}.safetensors"][name]
            if "dtype" not in entry:
                state[key] = torch.load(io.BytesIO(stored.numpy().tobytes()), weights_only=True)
                continue
            whole = state.setdefault(key, stored.new_empty(entry.get("shape", [])))
            whole[tuple(slice(a, a + n) for a, n in zip(offsets, sizes, strict=True))] = stored
    return state


def test_the_golden_checkpoints_of_two_ranks_still_open():
    expected = {
        "weight": ((torch.arange(600) * 37 % 101 - 50) / 8).view(30, 20).bfloat16(),
        "step": 1,
    }
    assert_equal(decode_from_the_specification(GOLDEN / "whole"), expected)
    for name, step in (("whole", 1), ("differences", 2)):
        found = load(GOLDEN / name, {"weight": torch.empty(30, 20).bfloat16(), "step": 0})
        assert_equal(found, expected | {"step": step})


@pytest.fixture(scope="module")
def fuzzed(tmp_path_factory):
    folder = shutil.copytree(GOLDEN / "whole", tmp_path_factory.mktemp("fuzzed") / "step")
    return folder, tare.load_file(folder / checkpoint_index.INDEX_FILE)["index"]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 999), st.sampled_from(b'0139-,[]"BF\xff')), max_size=3))
def test_any_index_is_read_or_refused(fuzzed, edits):
    folder, text = fuzzed[0], fuzzed[1].clone()
    for place, byte in edits:
        text[place % len(text)] = byte
    tare.save_file({"index": text}, folder / checkpoint_index.INDEX_FILE, force=True)
    try:
        entries = CheckpointReader(folder).read_metadata().state_dict_metadata
    except tare.TareError:
        return
    assert len(entries) == 2


def test_a_killed_job_goes_on_from_memory_or_else_from_disk_with_the_same_losses(tmp_path):
    script = Path(__file__).with_name("recovery_ranks.py")
    result = run(sys.executable, script, tmp_path, env={"OMP_NUM_THREADS": "1"})
    starts = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(name, source, next(iter(losses))) for name, source, losses in starts] == [
        ("unbroken", None, "0"),
        ("broken", None, "0"),
        ("broken", "memory", "3"),  # After a kill.
        ("broken", "memory", "5"),  # One rank's memory is gone, and another's copy is damaged.
        ("broken", "disk", "1"),  # A rank's memory is gone, and its peer's too.
        ("replicated", None, "0"),
        ("replicated", "memory", "4"),
    ], result.stderr
    for name, _, losses in starts:
        unbroken = {step: starts[0][2][step] for step in losses}
        assert losses == (pytest.approx(unbroken, rel=1e-3) if name == "replicated" else unbroken)
    assert not list(tmp_path.glob("*/memory"))

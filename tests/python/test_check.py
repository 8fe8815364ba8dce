"""tare check and the self-check, with faults planted in the library that runs on the emulator."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from launch import tare_server
from serving import connect
from support import EMULATOR, TARE, output_of, run

import tare
from tare import _native

BUILD = Path(_native.__file__).resolve().parents[1]
pytestmark = pytest.mark.skipif(
    not (EMULATOR / "libtare.so").exists(), reason="needs the build that `make test` makes"
)
GREEDY = ["1 2 3", "--ids", "--temperature=0", "--max-tokens=3", "--threads=1", "--json"]


@pytest.fixture(scope="module")
def report():
    return json.loads(output_of(*TARE, "check", "--device=cpu", "--json"))


@pytest.fixture(scope="module")
def targets(report):
    names = list(dict.fromkeys(each["group"] for each in report["devices"][0]["kernels"]))
    if len(names) < 2:
        pytest.skip("the processor has one SIMD target")
    return names


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, report):
    monkeypatch.setenv("TARE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(EMULATOR))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path / "cache" / "checks"


@pytest.fixture
def answer(ids_folder):
    """Runs the tiny model, checks its tokens, and gives the device and the notes."""
    llm = tare.LLM(ids_folder, device="cpu", threads=1)
    expected = llm.generate([1, 2, 3], temperature=0, max_tokens=3).tokens
    script = f"""import json, sys, tare
llm = tare.LLM({str(ids_folder)!r}, device=sys.argv[1], threads=1, max_sequences=1)
tokens = llm.generate([1, 2, 3], temperature=0, max_tokens=3).tokens
print(json.dumps([tokens, llm.info.device_description, llm.info.notes]))"""

    def answer(device, faults="", **env):
        env["PLANTED_FAULTS"] = faults
        tokens, description, notes = json.loads(output_of(TARE[0], "-c", script, device, env=env))
        assert tokens == expected
        return description.split(",")[0], notes

    return answer


def test_the_report_has_every_kind_of_kernel_for_each_simd_target(report):
    [cpu] = report["devices"]
    assert report["ok"] is True
    assert all(each["ok"] for each in cpu["kernels"])
    groups = {each["group"] for each in cpu["kernels"]}
    assert groups & {"SSSE3", "NEON"}
    for kind in ("matmul", "routed", "attention", "delta", "sampling", "collectives", "archives"):
        having = {each["group"] for each in cpu["kernels"] if each["kernel"].startswith(kind)}
        assert having == groups


@pytest.mark.parametrize(
    ("fault", "problem"),
    [("wrong", "activation 0: value 0 is"), ("trap", "died of signal"), ("hang", "did not end")],
)
def test_a_simd_target_that_fails_gives_way_to_the_next(answer, targets, fault, problem):
    used, [note] = answer("cpu", f"{targets[0]}:{fault}", TARE_CHECK_TIMEOUT="2")
    assert used == targets[1]
    assert note.startswith(f"{targets[0]} is unused")
    assert problem in note


def test_verdicts_are_cached_for_every_way_in_and_tare_check_renews_them(
    answer, targets, ids_folder, tmp_path
):
    planted = {"PLANTED_FAULTS": f"{targets[0]}:wrong"}
    output_of(*TARE, "pack", ids_folder / "model.safetensors", tmp_path / "x.tare", env=planted)
    assert answer("cpu")[0] == targets[1]

    failed = run(*TARE, "check", "--device=cpu", env=planted)
    assert failed.returncode == 1
    rows = [line.split()[:2] for line in failed.stdout.splitlines()]
    assert [targets[0], "FAILED,"] in rows
    assert [targets[1], "ok"] in rows
    assert f"{targets[0]}, activations: activation 0" in failed.stdout

    assert output_of(*TARE, "check", "--device=cpu").endswith("Every kernel passed.\n")
    assert answer("cpu") == (targets[0], [])


def test_nothing_runs_if_every_simd_target_fails(ids_folder, targets):
    planted = {"PLANTED_FAULTS": " ".join(f"{name}:wrong" for name in targets)}
    result = run(*TARE, "run", ids_folder, *GREEDY, "--device=cpu", env=planted)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("tare: the CPU has no kernels that are right")


def test_a_cache_may_be_shared_damaged_or_unwritable(answer, targets, cache):
    faults = f"{targets[0]}:wrong"
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(lambda _: answer("cpu", faults)[0], range(3))) == {targets[1]}
    [record] = cache.iterdir()
    whole = record.read_bytes()
    record.write_bytes(whole.replace(b"activation 0", b"\n"))  # Now it shows no failure.
    assert answer("cpu", faults)[0] == targets[1]
    assert record.read_bytes() == whole
    assert answer("cpu", faults, TARE_CACHE=str(record))[0] == targets[1]


def test_without_the_child_program_only_the_plainest_kernels_run(answer, targets, cache, tmp_path):
    shutil.copy(EMULATOR / "libtare.so", tmp_path)
    used, notes = answer("auto", LD_LIBRARY_PATH=str(tmp_path))
    assert used == targets[-1]
    assert len(notes) == 2
    assert all(f"cannot start {tmp_path}/tare-check" in note for note in notes)
    assert not cache.exists()


def test_a_gpu_that_fails_gives_way_to_the_cpu_unless_it_was_asked_for(answer, targets, ids_folder):
    used, [note] = answer("auto", "activations:wrong")
    assert used == targets[0]
    assert note.startswith("the GPU is unused: its kernels failed the self-check (activations")
    result = run(*TARE, "run", ids_folder, *GREEDY, "--device=cuda")
    assert result.returncode == 1
    assert result.stderr.startswith("tare: cannot use device cuda: its kernels failed")


def test_the_server_answers_on_a_gpu_whose_faulty_kernels_are_unused(
    answer, text_folder, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("PLANTED_FAULTS", "tiles:wrong sampling:trap")
    llm = tare.LLM(text_folder, device="cpu", threads=1)
    with tare_server(text_folder, "--device=cuda:1", "--threads=1") as (url, _), connect(url) as ai:
        name = ai.models.list().data[0].id
        reply = ai.completions.create(model=name, prompt="a cab", max_tokens=3, temperature=0)
    assert reply.choices[0].text == llm.generate("a cab", max_tokens=3, temperature=0).text

    used, notes = answer("cuda:1", "tiles:wrong sampling:trap")
    assert used.endswith(" 1")
    assert [note.split(" is unused")[0] for note in notes] == [
        "the GPU's tiled attention",
        "the GPU's split sampling",
    ]


@pytest.mark.parametrize(
    ("device", "status", "cause"),
    [("cuda:1", 1, "there is no GPU 1"), ("cuda:-1", 2, "cuda:N"), ("cpu:0", 2, "cuda:N")],
)
def test_a_device_that_does_not_exist_is_refused(device, status, cause):
    result = run(*TARE, "check", "--device", device)
    assert (result.returncode, result.stdout) == (status, "")
    assert cause in result.stderr

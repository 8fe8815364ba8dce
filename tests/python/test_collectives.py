"""Collectives over MPI, their benchmark, and models under mpirun."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from serving import connect
from support import TARE, TINY_CONFIG, output_of, run, user

from tare import _native

needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")


def mpirun(ranks):
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)]


@needs_mpi
def test_operations_match_mpis_own_and_models_divide(tmp_path):
    sizes = {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3}
    _native.write_random_model(json.dumps(TINY_CONFIG | sizes), tmp_path / "plain")
    output_of(
        *TARE, "convert", tmp_path / "plain", tmp_path / "int4", "--format", "int4", "--force"
    )
    experts = {"model_type": "mixtral", "num_local_experts": 7, "torch_dtype": "float32"}
    _native.write_random_model(json.dumps(TINY_CONFIG | sizes | experts), tmp_path / "moe")
    folders = [tmp_path / "int4", tmp_path / "moe"]
    # One has a sink for each head, and the other a latent that all heads share.
    latent = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_nope_head_dim": 4, "v_head_dim": 4}
    shape = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
    for family, more in {
        "gpt_oss": {"num_local_experts": 6},
        "deepseek_v2": latent | shape,
    }.items():
        config = {"model_type": family, "torch_dtype": "float32", "initializer_range": 0.1, **more}
        _native.write_random_model(json.dumps(TINY_CONFIG | sizes | config), tmp_path / family)
        folders.append(tmp_path / family)
    script = [Path(__file__).with_name("mpi_ranks.py"), *folders]
    assert output_of(*mpirun(3), sys.executable, *script).count("is done") == 3


SINGLE_THREADED = """
import ctypes, pathlib, threading
from tare import _native

loaded = pathlib.Path("/proc/self/maps").read_text().split()
library = pathlib.Path(next(word for word in loaded if "libtare.so" in word))
mpi = ctypes.CDLL(library.with_name("libtare_mpi.so"), ctypes.RTLD_GLOBAL)
mpi.MPI_Init(None, None)
group = _native.Communicator(_native.open_mpi())
group.barrier()
thread = threading.Thread(target=group.barrier)
thread.start()
thread.join()
mpi.MPI_Finalize()
"""


@needs_mpi
def test_mpi_is_called_only_as_its_thread_level_allows():
    result = run(*mpirun(2), sys.executable, "-c", SINGLE_THREADED)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("ask MPI_Init_thread for MPI_THREAD_MULTIPLE") == 2


@needs_mpi
def test_the_benchmark_reports_each_operation_beside_mpi_and_draws_them(tmp_path):
    options = ["--size", "64K", "--codec", "lossless,int4", "--repeats", 1, "--json"]
    plot = tmp_path / "plot.svg"
    report = json.loads(
        output_of(*mpirun(2), *TARE, "bench", "collectives", *options, "--plot", plot)
    )
    assert (report["transport"], report["ranks"], len(report["timings"])) == ("mpi", 2, 12)
    for exact, lossy in zip(report["timings"][::2], report["timings"][1::2], strict=True):
        assert exact["plain_seconds"] > 0
        assert exact["max_error"] == 0 < lossy["max_error"]
        assert 2.7 < exact["bytes_sent"] / lossy["bytes_sent"] < 2.9
    assert "reduce_scatter" in ElementTree.parse(plot).getroot().itertext()


def test_the_benchmark_runs_without_mpirun_and_refuses_bad_options(tmp_path):
    command = [*TARE, "bench", "collectives", "--operation", "all-gather", "--repeats", 1]
    assert re.search(r"all_gather +fp8 .* dB", output_of(*command, "--size", "1K"))
    for options, status, why in [
        (["--size", "1 parsec"], 2, "expected a size"),
        (["--codec", "zip"], 1, "no codec is called 'zip'"),
        (["--plot", tmp_path], 1, "already exists"),
    ]:
        result = run(*command, *options)
        assert (result.returncode, why in result.stderr) == (status, True), result.stderr


@needs_mpi
def test_the_real_model_answers_across_two_ranks_as_on_one(real_folder, real_llm):
    question = "What is the capital of France?"
    expected = real_llm.chat([user(question)], temperature=0, max_tokens=8).text
    options = ["--temperature", 0, "--max-tokens", 8, "--device", "cpu"]
    assert output_of(*mpirun(2), *TARE, "run", real_folder, question, *options) == expected + "\n"


@needs_mpi
def test_a_server_runs_across_two_ranks(chat_folder):
    command = [*mpirun(2), *TARE, "serve", str(chat_folder), "--port", "0", "--device", "cpu"]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            url = next(m[0] for line in job.stderr if (m := re.search(r"http://[\d.:]+", line)))
            with connect(url) as client:
                answer = client.completions.create(
                    model=str(chat_folder), prompt="Hi", max_tokens=5
                )
            assert answer.usage.completion_tokens == 5
        finally:
            job.terminate()

"""Collectives under PyTorch, and `tare diagnose` on their records. One launch makes every check."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from support import TARE, output_of, run

SCRIPT = Path(__file__).with_name("distributed_checks.py")
SOURCE = "".join(
    map(Path.read_text, [*sorted(SCRIPT.parent.glob("distributed_*_checks.py")), SCRIPT])
)
CHECKS = re.findall(r"^def check_(\w+)", SOURCE, re.MULTILINE)
CUDA_CHECKS = [
    check
    for check in CHECKS
    if re.match(
        "partitioned|ddp_matches|feedback|default_sums|nccl|fsdp|dear|moe_matches|moe_under", check
    )
]


def launch(folder, device, checks):
    printed = output_of(
        sys.executable, SCRIPT, folder, device, *checks, env={"OMP_NUM_THREADS": "1"}
    )
    return [json.loads(line) for line in printed.splitlines() if line.startswith('["')]


def assert_passed(results, check):
    problems = [problem for name, problem in results if name == check]
    assert not any(problems), "\n".join(problems)
    assert len(problems) == (2 if check == CHECKS[-1] else 3)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return folder, launch(folder, "cpu", CHECKS)


@pytest.fixture(scope="module")
def gpu_job(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("job"), "cuda", CUDA_CHECKS)


@pytest.mark.parametrize("check", CHECKS)
def test_on_three_ranks(job, check):
    assert_passed(job[1], check)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("check", CUDA_CHECKS)
def test_on_cuda(gpu_job, check):
    assert_passed(gpu_job, check)


PLAIN_DDP = """
import os, sys, time
from datetime import timedelta
import torch, torch.distributed as dist, tare.torch

rank = int(os.fork() == 0)
dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", timedelta(seconds=90), 2, rank)
tare.torch.watch()
layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(6)))
model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
for step in range(4):
    if step == 3:
        dist.barrier()
        dist.set_timeout(timedelta(seconds=1))
        time.sleep(3 * rank)
    model(torch.ones(2, 64)).sum().backward()
"""


def test_watched_ddp_names_a_rank_that_sleeps_and_ends_with_its_error(tmp_path):
    result = run(sys.executable, "-c", PLAIN_DDP, tmp_path, env={"TARE_RECORD_DIR": str(tmp_path)})
    assert result.returncode == 1, result.stderr
    assert result.stderr.index("diagnosis: rank 1: never entered") < result.stderr.index(
        "Traceback"
    )
    found = json.loads(output_of(*TARE, "diagnose", tmp_path, "--json"))
    assert (found["fault"], found["ranks"]) == ("never_entered", [1])


def test_diagnose_names_the_killed_rank_and_writes_a_timeline(job, tmp_path):
    records, timeline = job[0] / "records-killed", tmp_path / "timeline.json"
    found = json.loads(output_of(*TARE, "diagnose", records, "--json", "--timeline", timeline))
    assert (found["fault"], found["ranks"], found["records"]) == ("never_entered", [2], 3)
    events = [event for event in json.loads(timeline.read_text())["traceEvents"] if "dur" in event]
    assert sorted(event["args"]["outcome"] for event in events) == ["complete"] * 3 + ["failed"] * 2

    text = output_of(*TARE, "diagnose", env={"TARE_RECORD_DIR": str(records)})
    assert text.startswith("rank 2: never entered\n  operation 1 (all_reduce of 5 F32")
    again = run(*TARE, "diagnose", records, "--timeline", timeline)
    assert (again.returncode, again.stderr) == (1, f"tare: {timeline} already exists\n")


def test_diagnose_refuses_a_folder_without_records(tmp_path):
    result = run(*TARE, "diagnose", tmp_path)
    assert (result.returncode, result.stderr) == (1, f"tare: {tmp_path} holds no records\n")

"""Collectives under PyTorch, and `tare diagnose` on their records. One launch makes every check."""

import json
import re
import sys
from pathlib import Path

import pytest
from support import TARE, output_of, run

SCRIPT = Path(__file__).with_name("distributed_checks.py")
CHECKS = re.findall(r"^def check_(\w+)", SCRIPT.read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    lines = output_of(sys.executable, SCRIPT, folder, env={"OMP_NUM_THREADS": "1"}).splitlines()
    return folder, [json.loads(line) for line in lines]


@pytest.mark.parametrize("check", CHECKS)
def test_on_three_ranks(job, check):
    problems = [problem for name, problem in job[1] if name == check]
    assert not any(problems), "\n".join(problems)
    assert len(problems) == (2 if check == CHECKS[-1] else 3)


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

"""Runs programs, `tare`, and the benchmarks' own functions in other processes."""

import inspect
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

TARE = (sys.executable, "-m", "tare")
THREADS = len(os.sched_getaffinity(0))

_CALL = """\
import json, pkgutil, sys
folder, function, arguments = sys.argv[1:]
sys.path.insert(0, folder)
print(json.dumps(pkgutil.resolve_name(function)(*json.loads(arguments))))"""


def run(*command: object) -> str:
    """A program's output. What it writes to stderr is shown only if it fails."""
    words = list(map(str, command))
    result = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} ended with status {result.returncode}:\n{result.stderr}")
    return result.stdout


def time_command(*command: object, **variables: str) -> dict[str, float]:
    """The seconds and the peak resident memory of a program, with these environment variables."""
    words, start = list(map(str, command)), time.perf_counter()
    silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(words, env=os.environ | variables, **silent) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), words)
    return {"seconds": time.perf_counter() - start, "peak_mb": 1024 * usage.ru_maxrss / 1e6}


def json_from(command: Sequence[object]) -> Any:
    """Of a command that prints JSON."""
    return json.loads(run(*command))


def tare_json(*arguments: object) -> Any:
    return json_from([*TARE, *arguments, "--json"])


def name_of(function: Callable[..., Any]) -> str:
    """The name by which another process can import a function, even one of the running script."""
    module = function.__module__
    if module == "__main__":
        module = Path(inspect.getfile(function)).stem
    return f"{module}:{function.__name__}"


def call(function: Callable[..., Any], *arguments: Any) -> list[str]:
    """A command that calls a function and prints its result. Both that and `arguments` are JSON."""
    folder = str(Path(__file__).resolve().parents[1])
    return [sys.executable, "-c", _CALL, folder, name_of(function), json.dumps(arguments)]

"""Runs clang-tidy on all host C++ of a build, skipping what has passed before unchanged.

CUDA sources are covered where the host twin compiles them as C++.
"""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# From version 22 on it skips system headers, which makes it more than twice as fast.
CLANG_TIDY = os.getenv("CLANG_TIDY", "clang-tidy-22")
ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("include", "src", "python", "tests", "benchmarks", "examples")


def host_commands(build: Path) -> dict[Path, tuple[str, list[str]]]:
    """Each source's compiler and flags."""
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        compiler, *words = shlex.split(entry["command"])
        if "nvcc" not in compiler and any(source.is_relative_to(ROOT / f) for f in FOLDERS):
            flags = words[: words.index("-o")]
            commands[source] = compiler, [flag for flag in flags if flag != "-mtls-dialect=gnu2"]
    return commands


def check(source: Path, compiler: str, flags: list[str], passed: Path) -> bool:
    # With comments and definitions, the preprocessed text holds all that clang-tidy reads.
    text = subprocess.run([compiler, *flags, "-E", "-C", "-dD", source], capture_output=True).stdout
    settings = subprocess.check_output([CLANG_TIDY, "--dump-config", source, "--"])
    key = hashlib.sha256(repr([CLANG_TIDY, flags, settings]).encode() + text).hexdigest()
    if (passed / key).exists():
        return True
    # The compiler's own warnings are left to the compiler that builds.
    command = [CLANG_TIDY, "--quiet", source, "--", *flags, "-w"]
    result = subprocess.run(command, capture_output=True, text=True)
    print(f"clang-tidy {source.relative_to(ROOT)}\n{result.stdout}", end="", flush=True)
    if result.returncode == 0:
        (passed / key).touch()
    elif not result.stdout:
        print(result.stderr, file=sys.stderr)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("only", type=Path, nargs="*", help="files or folders; by default all")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()

    passed = arguments.build / "tidy"
    passed.mkdir(exist_ok=True)
    commands = host_commands(arguments.build)
    wanted = [path.resolve() for path in arguments.only or [ROOT]]
    sources = [source for source in commands if any(map(source.is_relative_to, wanted))]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(lambda source: check(source, *commands[source], passed), sources))
    print(f"clang-tidy: {sum(results)} of {len(results)} files pass")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

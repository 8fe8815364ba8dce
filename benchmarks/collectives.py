"""The default all-reduce beside Open MPI's own, on links from slow to fast. It needs root.

Prints a table of Tare's speed over MPI_Allreduce's. MPI has no BF16, so there it adds with a
vectorised function that Tare gives it.
"""

import argparse
import json
import statistics
import subprocess
import sys

from namespaces import network

LINKS = {"1 Gbit/s": "1gbit", "TCP, not shaped": "", "Shared memory": None}


def speed_ups(rate: str | None, ranks: int, options: list[str]) -> list[float]:
    command = [sys.executable, "-m", "tare", "bench", "collectives", "--json", *options]
    if rate is None:
        output = subprocess.check_output(
            ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks), *command]
        )
    else:
        with network(ranks, rate) as made:
            output = subprocess.check_output(made.mpirun(command))
    return [row["plain_seconds"] / row["seconds"] for row in json.loads(output)["timings"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3, help="each chooses its recipes anew")
    parser.add_argument("--operation", default="all_reduce")
    parser.add_argument("--sizes", default="1K,8K,64K,512K,4M,16M")
    arguments = parser.parse_args()
    sizes = arguments.sizes.split(",")
    print(f"| Link | Type | {' | '.join(sizes)} |\n|---|---{'|--:' * len(sizes)}|")
    for link, rate in LINKS.items():
        for dtype in ("bf16", "f32"):
            options = ["--operation", arguments.operation, "--codec", "auto", "--dtype", dtype]
            options += ["--size", arguments.sizes, "--repeats", "3" if rate else "15"]
            runs = [speed_ups(rate, arguments.ranks, options) for _ in range(arguments.runs)]
            cells = [f"{statistics.median(ratios):.2f}" for ratios in zip(*runs, strict=True)]
            print(f"| {link} | {dtype.upper()} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

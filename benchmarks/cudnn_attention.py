"""Times Tare's attention on a GPU beside cuDNN's BF16, through PyTorch.

    python benchmarks/cudnn_attention.py PATH/TO/bench_attention [SEQUENCESxTOKENS...]

Both replay a CUDA graph that cycles through 400 MB of caches, with 32 query and 8 KV heads of 128.
cuDNN's cache is contiguous. It is timed with the query heads grouped in both ways that it takes,
and the better counts.
"""

import csv
import functools
import statistics
import subprocess
import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
WORKING_SET_BYTES = 400e6
CALLS = 192


def random(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def time_calls(queries: torch.Tensor, caches: list[torch.Tensor]) -> float:
    def attend_to_all() -> None:
        for call in range(CALLS):
            keys, values = caches[call % len(caches)]
            scaled_dot_product_attention(queries, keys, values, enable_gqa=True)

    graph = torch.cuda.CUDAGraph()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        attend_to_all()
        with torch.cuda.graph(graph):
            attend_to_all()
    times = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / CALLS)
    return float(statistics.median(times))


@functools.cache
def time_cudnn(sequences: int, tokens: int) -> float:
    caches: list[torch.Tensor] = []
    while len(caches) < CALLS and sum(each.nbytes for each in caches) < WORKING_SET_BYTES:
        caches.append(random(2, sequences, KV_HEADS, tokens, HEAD_SIZE))
    groupings = ((HEADS, 1), (KV_HEADS, HEADS // KV_HEADS))
    return min(time_calls(random(sequences, *each, HEAD_SIZE), caches) for each in groupings)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    table = subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE, text=True).stdout
    print("sequences   tokens  kv     Tare us  cuDNN us  ratio")
    for row in csv.DictReader(table.splitlines()):
        own, peer = float(row["seconds"]), time_cudnn(int(row["sequences"]), int(row["tokens"]))
        print(
            f"{row['sequences']:>9} {row['tokens']:>8}  {row['kv']:5} "
            f"{own * 1e6:8.1f} {peer * 1e6:9.1f} {peer / own:6.2f}"
        )


if __name__ == "__main__":
    main()

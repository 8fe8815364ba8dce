"""What each rank of test_collectives.py's mpirun does."""

import itertools
import sys

import numpy as np
import pytest

import tare
from tare import _native, ranks

transport = ranks.open_mpi()
group = _native.Communicator(ranks.open_mpi(), timeout=120, slice_values=4096)
rank, size = group.rank, group.size


def values_of(owner, count, dtype):
    """Small integers, whose sums are exact in any order and type."""
    return np.random.default_rng(owner).integers(-40, 40, count).astype(dtype)


def run(operation, count, dtype, **options):
    values = values_of(rank, count * size, dtype)
    if operation == "all_reduce":
        group.all_reduce(values, **options)
        return values
    if operation == "broadcast":
        group.broadcast(values, 1, **options)
        return values
    out = np.zeros(count if operation == "reduce_scatter" else count * size, dtype)
    getattr(group, operation)(
        values[:count] if operation == "all_gather" else values, out, **options
    )
    return out


def check_against_mpi():
    operations = ["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast"]
    for operation, count, dtype in itertools.product(operations, [0, 7, 20001], ["f4", "f2"]):
        expected = run(operation, count, dtype, codec="none", recipe="native")
        assert count == 0 or expected.any()
        for codec in ["none", "lossless"]:
            found = run(operation, count, dtype, codec=codec, recipe="one-shot")
            np.testing.assert_array_equal(found, expected, f"{operation} {codec}")
        found = run(operation, count, dtype, codec="int8", recipe="one-shot")
        np.testing.assert_allclose(found, expected, atol=0.7)
    expected = sum(values_of(owner, 20001 * size, "f4") for owner in range(size))
    np.testing.assert_array_equal(run("all_reduce", 20001, "f4"), expected)


def check_refusals():
    with pytest.raises(tare.TareError, match="rank 0 is in all_reduce of 100000 F32"):
        group.all_reduce(np.zeros(100000 if rank == 0 else 10, "f4"), codec="none")
    with pytest.raises(tare.TareError, match="not contiguous"):
        group.all_reduce(np.zeros(10, "f4")[::2])
    with pytest.raises(tare.TareError, match="one F32 for each value"):
        group.all_reduce(np.zeros(10, "f4"), residual=np.zeros(9, "f4"))


def check_model(folder):
    """One has int4 matrices, which can be cut only between their groups. Another has experts."""
    if rank > 0:
        return ranks.follow(folder, ranks=transport, device="cpu", threads=1)
    tokens = list(range(40))
    whole = tare.LLM(folder, device="cpu", threads=1)
    divided = tare.LLM(folder, ranks=transport, device="cpu", threads=1)
    expected = whole.logits(tokens)
    np.testing.assert_allclose(divided.logits(tokens), expected, atol=0.02 * expected.max())
    assert divided.weight_bytes < 0.5 * whole.weight_bytes
    return None


check_against_mpi()
check_refusals()
for folder in sys.argv[1:]:
    check_model(folder)
group.barrier()
print(f"rank {rank} of {size} is done")

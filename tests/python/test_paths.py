"""tare.sparse.shortest_paths, beside SciPy's."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import shortest_path

from tare import TareError, _native
from tare.sparse import Matrix, partition, set_threads, shortest_paths
from tare.sparse.arrays import numpy

WEIGHTS = {
    "whole": lambda rng, count: rng.integers(0, 3, count).astype(float),
    "large": lambda rng, count: rng.integers(1, 1 << 30, count).astype(float),
    "fractions": lambda rng, count: 10 ** rng.uniform(-12, 3, count),
}


def graph_of(weights, rows, columns, nodes):
    return scipy.sparse.csr_array((weights, (rows, columns)), (nodes, nodes))


def grid(side):
    line = scipy.sparse.diags_array([np.ones(side - 1)] * 2, offsets=[-1, 1])
    return scipy.sparse.kronsum(line, line, "csr")


@settings(max_examples=120)
@given(
    st.integers(0, 1 << 30),
    st.sampled_from([*WEIGHTS, "negative"]),
    st.booleans(),
    st.sampled_from(["auto", "elimination", "relaxation"]),
)
def test_distances_are_scipys_and_predecessors_lead_along_them(seed, kind, directed, method):
    rng = np.random.default_rng(seed)
    nodes = int(rng.choice([1, 2, 9, 40, 75]))
    rows, columns = np.nonzero(rng.random((nodes, nodes)) < rng.choice([0, 1.3, 4]) / nodes)
    weights = WEIGHTS.get(kind, WEIGHTS["whole"])(rng, len(rows))
    if kind == "negative":
        heights, directed = rng.integers(0, 9, nodes), True
        weights += heights[rows] - heights[columns]
    a = graph_of(weights, rows, columns, nodes)
    distances, predecessors = shortest_paths(a, method, directed, True)
    expected = shortest_path(a, "BF", directed)
    np.testing.assert_allclose(distances, expected, rtol=1e-14 * (kind == "fractions"), strict=True)

    assert ((predecessors == -9999) == (np.isinf(expected) | np.eye(nodes, dtype=bool))).all()
    dense = np.full((nodes, nodes), np.inf)
    dense[rows, columns] = weights
    dense = dense if directed else np.minimum(dense, dense.T)
    sources, at = np.nonzero(predecessors >= 0)
    left = expected[sources, at]
    lengths = np.zeros(len(at))
    for _ in range(nodes):
        before = np.where(at == sources, at, predecessors[sources, at])
        lengths, at = lengths + np.where(at == sources, 0, dense[before, at]), before
    assert (at == sources).all()
    np.testing.assert_allclose(lengths, left, rtol=1e-12)


def test_a_mesh_is_eliminated_and_a_small_world_is_relaxed():
    def method_for(a):
        out, options = np.empty(a.shape), _native.PathOptions()
        method = _native.shortest_paths(
            Matrix(a)._native, numpy.rows(out), 0, options, _native.Progress()
        )
        assert (out == shortest_path(a)).all()
        return method.name

    order = np.random.default_rng(0).permutation(1600)
    assert method_for(grid(40)[order][:, order]) == "elimination"
    assert (
        method_for(scipy.sparse.random_array((900, 900), density=0.02, rng=0).ceil())
        == "relaxation"
    )


def test_results_do_not_depend_on_threads():
    a = grid(17)
    a.data = np.random.default_rng(0).random(a.nnz)
    results = {set_threads(threads) or shortest_paths(a).tobytes() for threads in (1, 3, 0)}
    assert len(results) == 1


@pytest.mark.parametrize(
    "options",
    [{"indices": 3}, {"indices": [5, -1, 5]}, {"indices": [[1], [2]]}, {"unweighted": True}],
)
def test_scipys_other_arguments_and_dense_graphs_work(options):
    dense = np.random.default_rng(0).choice([0, 0, np.inf, np.nan, 2, 5], (12, 12))
    for graph in (
        dense,
        np.ma.masked_not_equal(dense, 0) if "indices" in options else dense.tolist(),
    ):
        np.testing.assert_array_equal(
            shortest_paths(graph, **options), shortest_path(graph, "D", **options), strict=True
        )


def test_edges_keep_their_direction_and_the_lightest_of_parallel_ones_counts():
    a = Matrix([[0, 0, 1], [1, 1, 2]], values=[5, 2, np.inf])
    distances, predecessors = shortest_paths(a, return_predecessors=True, dtype=np.float32)
    assert distances[0].tolist() == [0, 2, np.inf]
    assert predecessors[0].tolist() == [-9999, 0, -9999]
    assert shortest_paths(a.T)[1, 0] == 2
    assert shortest_paths(scipy.sparse.csr_array((0, 0))).shape == (0, 0)


def test_a_file_is_written_whole_or_not_at_all(tmp_path):
    path = tmp_path / "paths.npy"
    with pytest.raises(TareError, match="negative cycle"):
        shortest_paths(-grid(3), out=path)
    assert not list(tmp_path.iterdir())
    assert isinstance(shortest_paths(grid(6), out=path), np.memmap)
    with pytest.raises(TareError, match="already exists"):
        shortest_paths(grid(3), out=path)
    assert (np.load(path) == shortest_path(grid(6))).all()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (graph_of([1, 1, -3, 1], [0, 1, 2, 3], [1, 2, 3, 1], 5), {}, "cycle: 1 -> 2 -> 3 -> 1$"),
        (graph_of([-1], [2], [2], 3), {}, "cycle: 2 -> 2$"),
        (graph_of([-1], [0], [2], 3), {"directed": False}, "cycle: 0 -> 2 -> 0$"),
        (graph_of([np.nan], [0], [2], 3), {}, "from 0 to 2 weighs nan"),
        (scipy.sparse.csr_array((3, 4)), {}, "3 x 4; expected a square"),
        (np.ones((2, 5), int), {}, "or a Matrix of edges"),
        (grid(2), {"indices": [0, 4]}, "source 1 is 4"),
        (grid(2), {"indices": [0.5]}, "expected integers"),
        (grid(2), {"method": "D"}, "method must be auto or"),
        (scipy.sparse.csr_array((3_000_000, 3_000_000)), {}, r"needs 72000\.0 GB of memory"),
    ],
)
def test_bad_input_is_refused_by_name(graph, options, message):
    with pytest.raises(TareError, match=message):
        shortest_paths(graph, **options)


def test_parts_are_even_and_cut_few_edges():
    a = grid(30)
    owners = partition(a, 4)
    assert np.bincount(owners).max() <= 1.04 * 225
    assert np.not_equal(*owners[np.array(a.nonzero())]).mean() < 0.06
    assert partition(grid(2), 9).tolist() == [0, 1, 2, 3]

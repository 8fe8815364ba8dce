"""tare.sparse, beside SciPy and dense float64."""

import copy
import gc
import gzip
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TARE, output_of

from tare import TareError
from tare.sparse import Matrix, attention, sddmm, set_threads, spmm

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TOLERANCES = {torch.float64: 1e-11, torch.float32: 1e-4, torch.bfloat16: 4e-2, torch.float16: 4e-3}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@st.composite
def problems(draw):
    """Edges in no order and with repeats, of which one row or one column may have nearly all."""
    rng = np.random.default_rng(draw(st.integers(0, 1 << 30)))
    rows, columns = draw(st.integers(1, 40)), draw(st.integers(1, 40))
    count = draw(st.sampled_from([0, 1, 30, 300, 2500]))
    edges = np.stack([rng.integers(columns, size=count), rng.integers(rows, size=count)])
    if (heavy := draw(st.sampled_from([None, 0, 1]))) is not None:
        edges[heavy, rng.random(count) < 0.9] = 0
    torch.manual_seed(int(rng.integers(1 << 30)))
    edges = torch.from_numpy(edges).to(draw(st.sampled_from([torch.int32, torch.int64])))
    a = Matrix(edges, (rows, columns), reorder=draw(st.booleans()))
    if draw(st.booleans()):
        a, edges = a.T, edges.flip(0)
    return a, edges[1].long(), edges[0].long(), draw(st.sampled_from(list(TOLERANCES)))


def expect_same(ours, dense, inputs, dtype, device):
    """Results and gradients. Ours gets strided copies."""
    inputs = [each.to(dtype).double().requires_grad_() for each in inputs]
    wide = [torch.cat([each.detach()] * 2, -1).to(device, dtype) for each in inputs]
    given = [each[..., each.shape[-1] // 2 :].requires_grad_() for each in wide]
    found, expected = ours(*given), dense(*inputs)
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    gradient = torch.randn(expected.shape).to(dtype)
    pairs = zip(
        (found, *torch.autograd.grad(found, given, gradient.to(device))),
        (expected, *torch.autograd.grad(expected, inputs, gradient.double())),
        strict=True,
    )
    for index, (ours, theirs) in enumerate(pairs):
        scale = max(theirs.abs().max().item(), 2) if theirs.numel() else 1
        torch.testing.assert_close(
            ours.cpu().double(),
            theirs,
            rtol=0,
            atol=scale * TOLERANCES[dtype],
            msg=lambda text, at=index: f"{at}: {text}",
        )


@settings(max_examples=80)
@given(problems(), st.sampled_from([1, 3, 16, 50, 130]), st.sampled_from(["sum", "mean", "max"]))
def test_products_and_their_gradients_match_dense_float64(device, problem, width, reduce):
    a, rows, columns, dtype = problem
    member = (rows == torch.arange(a.shape[0])[:, None]).double()

    def dense(x, values):
        terms = values[:, None] * x[columns]
        if reduce == "max":
            lowest = torch.full((a.shape[0], width), -torch.inf, dtype=torch.float64)
            return lowest.scatter_reduce(
                0, rows[:, None].expand_as(terms), terms, "amax"
            ).nan_to_num(neginf=0)
        return member @ terms / (member.sum(1, True).clamp(min=1) if reduce == "mean" else 1)

    # Whole numbers make ties for the maximum.
    inputs = torch.randn(a.shape[1], width).mul(3).round(), torch.randn(a.nnz).mul(2).round()
    expect_same(lambda x, values: spmm(a, x, reduce, values=values), dense, inputs, dtype, device)


@settings(max_examples=30)
@given(problems(), st.sampled_from([1, 5, 32, 70]))
def test_sampled_products_and_their_gradients_match_dense_float64(device, problem, width):
    a, rows, columns, dtype = problem
    inputs = [torch.randn(count, width) for count in a.shape]
    expect_same(
        lambda x, y: sddmm(a, x, y), lambda x, y: (x @ y.T)[rows, columns], inputs, dtype, device
    )


@settings(max_examples=80)
@given(
    problems(),
    st.sampled_from([1, 4, 9]),
    st.sampled_from([0, 3, 16, 40]),
    st.sampled_from([1, 8, 70]),
)
def test_attention_and_its_gradients_match_dense_float64(device, problem, heads, keys, values):
    a, rows, columns, dtype = problem
    member = rows == torch.arange(a.shape[0])[:, None]

    def dense(q, k, v, bias):
        if keys:
            scores = (q[rows] * k[columns]).sum(-1) / keys**0.5 + bias
        else:
            scores = torch.nn.functional.leaky_relu(q[rows] + k[columns] + bias, 0.2)
        weights = torch.where(member[..., None], scores, -1e9).softmax(1) * member[..., None]
        return torch.einsum("reh,ehw->rhw", weights, v[columns])

    def ours(q, k, v, bias):
        return attention(a, q, k, v, bias=bias, negative_slope=None if keys else 0.2)

    q, k = (torch.randn(count, heads, *[keys] * (keys > 0)) for count in a.shape)
    inputs = q, k, torch.randn(a.shape[1], heads, values), torch.randn(a.nnz, heads)
    expect_same(ours, dense, inputs, dtype, device)


def random_matrix(rows=60, columns=45, dtype=np.float32):
    return scipy.sparse.random_array((rows, columns), density=0.1, dtype=dtype, rng=1).tocsr()


def test_attention_takes_huge_scores_and_masks_and_drops_what_it_is_asked_to():
    a = Matrix(np.ones((1, 3000)).nonzero()[::-1])
    q, k = np.full((3000, 1, 1), 1e4), np.linspace(0, 3000, 3000)[:, None, None]
    v, bias = np.arange(3000.0)[:, None, None], np.zeros(3000)
    assert attention(a, q, k, v)[:2, 0, 0].tolist() == [2999, 0]
    bias[10:] = -np.inf
    assert attention(a, q, k, v, bias=bias)[0, 0, 0] == 9
    assert attention(a, q, k, v, bias=bias - np.inf)[0, 0, 0] == 0
    weights = attention(a, 0 * q, k, np.eye(3000)[:, None], dropout=0.25)[0, 0] * 3000
    assert np.unique(weights.round(6)).tolist() == [0, 1.333333]
    assert 0.2 < np.mean(weights == 0) < 0.3


def test_dropout_follows_the_seed_and_has_the_right_gradient():
    a = Matrix(random_matrix(6, 20))

    def seeded(*inputs):
        torch.manual_seed(3)
        return attention(a, *inputs, dropout=0.5)

    inputs = [
        torch.randn(count, 2, 2, dtype=torch.float64, requires_grad=True) for count in (6, 20, 20)
    ]
    assert torch.autograd.gradcheck(seeded, inputs, fast_mode=True)
    assert not seeded(*inputs).equal(attention(a, *inputs, dropout=0.5))


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "lil", "bsr", "dok"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, bool])
def test_scipys_matrices_give_scipys_results_and_types(kind, dtype):
    theirs = (random_matrix() * 9).astype(dtype).asformat(kind)
    a, x = Matrix(theirs), np.random.default_rng(0).normal(size=(2, 45, 9)).astype(np.float32)
    dense = theirs.toarray()
    for features in (x[0], x[0, :, 0], x[0, ::-1, ::2], np.asfortranarray(x[0]), x, x[0, :, :0]):
        np.testing.assert_allclose(a @ features, dense @ features, atol=1e-4, strict=True)
    np.testing.assert_allclose(x[0].T @ a.T, x[0].T @ dense.T, atol=1e-4, strict=True)
    rows, columns, values = a.entries()
    y = dense @ x[0]
    np.testing.assert_allclose(
        sddmm(a, y, x[1]), values * (y @ x[1].T)[rows, columns], rtol=1e-4, atol=1e-2
    )


def test_repeats_in_a_matrix_are_summed_where_they_first_stand():
    rows, columns = [1, 0, 1, 1, 0], [2, 1, 0, 2, 1]
    coo = scipy.sparse.coo_array((np.ones(5), (rows, columns)), shape=(3, 3))
    assert np.stack(Matrix(coo).entries()).T.tolist() == [[1, 2, 2], [0, 1, 2], [1, 0, 1]]
    csr = scipy.sparse.csr_array(([1.0, 2, 3, 4], [2, 0, 2, 2], [0, 3, 3, 4]), shape=(3, 3))
    assert np.stack(Matrix(csr).T.entries()).T.tolist() == [[2, 0, 4], [0, 0, 2], [2, 2, 4]]
    assert csr.nnz == 4
    assert Matrix([columns, rows]).nnz == 5


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_tensor_gets_its_gradient(layout):
    dense = torch.tensor(random_matrix().toarray(), requires_grad=True)
    a, x = Matrix(dense.to_sparse(layout=layout)), torch.randn(45, 4)
    torch.testing.assert_close(a @ x, dense @ x)
    (a @ x).sum().backward()
    torch.testing.assert_close(dense.grad.to_dense(), x.sum(1) * (dense != 0))


def test_sums_have_second_derivatives():
    a = Matrix(random_matrix(9, 7))
    inputs = [
        torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((7, 2), a.nnz)
    ]
    assert torch.autograd.gradgradcheck(lambda x, v: spmm(a, x, "mean", values=v), inputs)


@pytest.mark.parametrize("shape", [(0, 0), (0, 4), (4, 0), (4, 3)])
def test_a_matrix_without_entries_gives_zeros(shape):
    a, x = Matrix(scipy.sparse.csr_array(shape)), torch.ones(shape[1], 2, 3, requires_grad=True)
    out = attention(a, torch.ones(shape[0], 2, 3), x, x) + spmm(a, x[:, 0], "max")[:, None]
    out.sum().backward()
    assert out.shape == (shape[0], 2, 3)
    assert not out.any()
    assert not x.grad.any()


def test_a_nan_reaches_only_the_rows_that_name_it():
    theirs, x = random_matrix(), np.ones((45, 20), np.float32)
    x[3, 5] = np.nan
    for reduce in ("sum", "max"):
        assert (np.isnan(spmm(Matrix(theirs), x, reduce)) == np.isnan(theirs @ x)).all()


def test_results_do_not_depend_on_threads_or_on_where_they_are_written():
    rng = np.random.default_rng(0)
    edges = (rng.random((2, 300_000)) ** 4 * 70_000).astype(np.int64)
    a, x = Matrix(edges, (70_000, 70_000)), rng.normal(size=(70_000, 32)).astype(np.float32)
    heads = x.reshape(-1, 2, 16)
    results = []
    for threads in (1, 3, 0):
        set_threads(threads)
        results.append((a @ x).tobytes() + attention(a, heads, heads, heads).tobytes())
    assert len(set(results)) == 1
    product, out = a @ x, np.zeros((70_000, 35), np.float32)
    theirs = scipy.sparse.coo_array((np.ones(300_000), edges[::-1]), a.shape)
    np.testing.assert_allclose(product, theirs @ x, rtol=1e-3, atol=1e-2)
    assert (spmm(a, x, out=out[:, 1:33]) == product).all()
    assert not out[:, [0, 33]].any()
    with ThreadPoolExecutor(4) as pool:
        products = pool.map(a.__matmul__, [x, torch.from_numpy(x)] * 2)
        assert all((np.asarray(each) == product).all() for each in products)


def test_a_pattern_holds_no_values_and_small_indices():
    full = scipy.sparse.csr_array(np.ones((100, 1000)))
    assert Matrix(full).nbytes < 2.1 * full.nnz < 10 * full.nnz < Matrix(2 * full).nbytes


def test_a_matrix_can_be_pickled_and_a_backward_pass_outlives_it():
    a, x = Matrix(random_matrix()).T, torch.randn(60, 3, requires_grad=True)
    expected = a.T @ torch.ones(45, 3)
    out = pickle.loads(pickle.dumps(copy.deepcopy(a))) @ x
    gc.collect()
    out.sum().backward()
    torch.testing.assert_close(x.grad, expected)


def test_torch_compiles_whole_graphs_for_any_matrix(device):
    def step(a, x):
        heads = spmm(a, a.T @ x, "mean").unflatten(1, (2, 3))
        mixed = attention(a, heads, heads, heads).flatten(1)
        return (spmm(a, mixed, "max") ** 2).sum() + sddmm(a, x, mixed).sum()

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for seed in (1, 2):
        a = Matrix(scipy.sparse.random_array((30, 30), density=0.2, rng=seed))
        x = torch.randn(30, 6, device=device, requires_grad=True)
        found, expected = compiled(a, x), step(a, x)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, x)[0] for y in (found, expected)))


@needs_cuda
@pytest.mark.parametrize("tiles", ["never", "always", "measure"])
def test_a_cuda_graph_replays_a_product(tiles):
    edges = (torch.rand(2, 50_000) ** 3 * 2000).long()
    a, x = Matrix(edges, (2000, 2000), tiles=tiles), torch.randn(2000, 64).cuda().bfloat16()
    a @ x
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = a @ x
    x.normal_()
    graph.replay()
    assert out.equal(a @ x)
    torch.testing.assert_close(out.float().cpu(), a @ x.float().cpu(), rtol=1e-2, atol=1e-2)


def corrupt(kind, field, index, value):
    matrix = random_matrix().asformat(kind)
    getattr(matrix, field)[index] = value
    return matrix


A = Matrix(random_matrix())
X = np.ones((45, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Matrix(corrupt("csr", "indices", 7, 45)), "column of entry 7 is 45"),
        (lambda: Matrix(corrupt("csr", "indptr", 7, 0)), "do not ascend"),
        (lambda: Matrix(corrupt("csc", "indptr", 7, 0)), "do not ascend"),
        (lambda: Matrix(corrupt("csc", "indices", 2, -1)), "row of entry 2 is -1"),
        (lambda: Matrix([[0, 1 << 32], [0, 0]], (3, 3)), "entry 1 is 4294967296"),
        (lambda: Matrix([[0, 1 << 40], [0, 0]]), "expected at most"),
        (lambda: Matrix(torch.ones(2, 5)), "edge_index of integers"),
        (lambda: Matrix([[0], [0]], (1, 1.5)), "shape"),
        (lambda: Matrix([[0], [0]], values=[1, 2]), "1 entries have 2 values"),
        (lambda: Matrix(random_matrix().astype(complex)), "real number"),
        (lambda: Matrix("absent.mtx"), "absent.mtx: No such file"),
        (lambda: A.T @ X, r"x has the shape \[45, 2\]; expected \[60, any\]"),
        (lambda: A @ torch.ones(45, 2, dtype=torch.int64), "expected dense floats"),
        (lambda: A @ X.astype(complex), "real numbers"),
        (lambda: spmm(A, X, "min"), "reduce must be"),
        (lambda: spmm(A, X, values=np.ones(3)), "values has the shape"),
        (lambda: spmm(A, X, out=X), "apart from x"),
        (lambda: spmm(A, X, out=X.copy()), r"out is F32 \[45, 2\]; expected F32 \[60, 2\]"),
        (lambda: sddmm(A, torch.ones(60, 2), X), "as tensors"),
        (lambda: attention(A, X, X, X), "q has the shape"),
        (
            lambda: attention(A, *(np.ones((n, 1, 1)) for n in (60, 45, 45)), dropout=2),
            "dropout is 2",
        ),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(TareError, match=message):
        call()


@pytest.mark.parametrize(
    ("kind", "lines", "expected"),
    [
        ("pattern symmetric", ["2 1", "3 3"], [[0, 1, 0], [1, 0, 0], [0, 0, 1]]),
        ("integer general", ["1 3 7", "1 3 -2"], [[0, 0, 5], [0, 0, 0], [0, 0, 0]]),
        (
            "real skew-symmetric",
            ["2 1 0.1", "3 1 1e2"],
            [[0, -0.1, -100], [0.1, 0, 0], [100, 0, 0]],
        ),
    ],
)
def test_matrix_market_files_are_read_as_people_save_them(tmp_path, kind, lines, expected):
    lines = [
        f"%%MatrixMarket matrix coordinate {kind}",
        "% Café",
        "",
        "3 3 2",
        lines[0],
        "",
        lines[1],
    ]
    files = {
        "plain.mtx": "\n".join([*lines, ""]).encode(),
        "windows.mtx": "\r\n".join(lines).encode("utf-8-sig"),
        "latin.mtx.gz": gzip.compress("\n".join([*lines, "", ""]).encode("latin-1")),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        assert (Matrix(tmp_path / name) @ np.eye(3)).tolist() == expected
    for broken in ([*lines[:4], "4 1 1", lines[4]], lines[:5], lines[1:]):
        (tmp_path / "broken.mtx").write_text("\n".join(broken))
        with pytest.raises(TareError, match=r"broken\.mtx: "):
            Matrix(tmp_path / "broken.mtx")


def test_numpys_users_never_import_torch():
    source = (
        "import sys, tare; print(*tare.sparse.Matrix([[0], [1]]) @ [3, 4], 'torch' in sys.modules)"
    )
    assert output_of(sys.executable, "-c", source) == "0.0 3.0 False\n"


def test_the_benchmark_reports_peers_and_draws_a_step(tmp_path):
    scipy.io.mmwrite(tmp_path / "<a>.mtx", random_matrix(50, 50))
    options = "--width", "8", "--repeats", "1", "--plot", tmp_path / "plot.svg", "--json"
    report = json.loads(output_of(TARE, "bench", "sparse", tmp_path / "<a>.mtx", *options))
    by_kernel = {timing["kernel"]: timing for timing in report["timings"]}
    assert {"SciPy", "torch"} <= by_kernel["SpMM sum"]["peers"].keys()
    assert all(timing["seconds"] > 0 for timing in by_kernel.values())
    assert report["steps"]["GCNConv"]["sparse kernels"] > 0
    assert "<a>.mtx" in "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())

"""Each sparse kernel as a call of Tare's, and of each peer that is installed.

A contender writes into a result that exists already, wherever its interface allows that.
"""

import ctypes
import ctypes.util
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tare import sparse

Call = Callable[[], Any]
HEADS = 4


class Kernel(NamedTuple):
    name: str
    least_bytes: int  # Each argument and each result, once.
    calls: dict[str, Call]  # Tare's is the first.


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def kernels(matrix: Any, width: int, device: str) -> Iterator[Kernel]:
    """`matrix` is SciPy's CSR of float32."""
    a = sparse.Matrix(matrix)
    random = np.random.default_rng(0).standard_normal
    x, y = (_aligned(random((count, width), np.float32)) for count in matrix.shape[::-1])
    out = _aligned(y)
    least = a.nbytes + x.nbytes + y.nbytes
    sums: dict[str, Call] = {"Tare": partial(sparse.spmm, a, x, out=out)}
    if device == "cpu":
        sums["SciPy"] = partial(matrix.__matmul__, x)
        if is_installed("graphblas"):
            sums["GraphBLAS"] = _graphblas(matrix, x)
        if library := ctypes.util.find_library("mkl_rt"):
            sums["MKL"] = _Mkl(library, matrix, x, out)
    if not is_installed("torch"):
        yield Kernel("SpMM sum", least, sums)
        return

    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch calls its sparse tensors a beta.
        arrays = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
        theirs = torch.sparse_csr_tensor(*arrays, matrix.shape).to(device)  # type: ignore[arg-type,call-arg]
    xs, ys, outs = (torch.from_numpy(each).to(device) for each in (x, y, out))
    peer = "torch" if device == "cpu" else "cuSPARSE"
    sums["Tare"] = partial(sparse.spmm, a, xs, out=outs)
    sums[peer] = partial(torch.addmm, outs, theirs, xs, beta=0, out=outs)
    if device == "cpu":
        sums["torch, reducing"] = partial(torch.sparse.mm, theirs, xs, "sum")
    yield Kernel("SpMM sum", least, sums)
    for reduce in ("mean", "max"):
        calls: dict[str, Call] = {"Tare": partial(sparse.spmm, a, xs, reduce)}
        if device == "cpu":
            calls[peer] = partial(torch.sparse.mm, theirs, xs, reduce)
        yield Kernel(f"SpMM {reduce}", least, calls)
    sampled = partial(torch.sparse.sampled_addmm, theirs, ys, xs.T, beta=0)
    calls = {"Tare": partial(sparse.sddmm, a, ys, xs), peer: sampled}
    yield Kernel("SDDMM", least + 4 * a.nnz, calls)
    yield Kernel("attention, both passes", 2 * a.nbytes + 4 * least, attentions(a, ys, xs))


def attentions(a: sparse.Matrix, queries: Any, keys: Any) -> dict[str, Call]:
    """Forward and backward. The peer is what PyG's TransformerConv does."""
    import torch

    heads = HEADS if keys.shape[1] % HEADS == 0 else 1
    inputs = [each.unflatten(1, (heads, -1)).clone() for each in (queries, keys, keys)]
    inputs = [each.requires_grad_() for each in inputs]

    def both_passes(attend: Callable[..., Any]) -> Any:
        return torch.autograd.grad(attend(*inputs), inputs, inputs[0].detach())

    calls: dict[str, Call] = {"Tare": partial(both_passes, partial(sparse.attention, a))}
    if has_room_for_edges(a, keys.shape[1]):
        utils = importlib.import_module("torch_geometric.utils")
        rows, columns = (torch.from_numpy(each).to(keys.device).long() for each in a.entries()[:2])

        def with_pyg(q: Any, k: Any, v: Any) -> Any:
            scores = (q.index_select(0, rows) * k.index_select(0, columns)).sum(-1)
            weights = utils.softmax(scores / q.shape[2] ** 0.5, rows, num_nodes=len(q))
            return utils.scatter(v.index_select(0, columns) * weights[..., None], rows, 0, len(q))

        calls["PyG"] = partial(both_passes, with_pyg)
    return calls


def has_room_for_edges(a: sparse.Matrix, width: int) -> bool:
    """Whether PyG is there, and each of its several tensors of edges' features is under 1 GiB."""
    return is_installed("torch_geometric") and 4 * a.nnz * width < 1 << 30


def _aligned(array: Any) -> Any:
    """A copy that begins on a cache line, as PyTorch's tensors do."""
    copy = sparse.arrays.numpy.empty(array, *array.shape)
    copy[:] = array
    return copy


def _graphblas(matrix: Any, x: Any) -> Call:
    graphblas = importlib.import_module("graphblas")
    a, dense = graphblas.io.from_scipy_sparse(matrix), graphblas.Matrix.from_dense(x)
    out = graphblas.Matrix("FP32", matrix.shape[0], x.shape[1])

    def multiply() -> None:
        out << 0  # It is quickest when it adds to a full matrix.
        out("+") << a @ dense
        out.wait()

    return multiply


class _Mkl:
    """Its inspector-executor interface, told that the product will be repeated."""

    class Kind(ctypes.Structure):
        _fields_ = tuple((name, ctypes.c_int) for name in ("type", "mode", "diagonal"))

    def __init__(self, library: str, matrix: Any, x: Any, out: Any) -> None:
        plain, general, row_major = 10, self.Kind(20, 40, 50), 101
        self.mkl, self.handle = ctypes.CDLL(library), ctypes.c_void_p()
        self.arrays = [matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32), matrix.data]
        starts, width = self.arrays[0], x.shape[1]
        self.operands = x, out
        pointers = [each.ctypes for each in (starts, starts[1:], *self.arrays[1:])]
        self._call("s_create_csr", ctypes.byref(self.handle), 0, *matrix.shape, *pointers)
        self._call("set_mm_hint", self.handle, plain, general, row_major, width, 10_000)
        self._call("optimize", self.handle)
        self.product: tuple[Any, ...] = (plain, ctypes.c_float(1), self.handle, general, row_major)
        self.product += (x.ctypes, width, width, ctypes.c_float(0), out.ctypes, width)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.mkl, f"mkl_sparse_{name}")(*arguments):
            raise OSError(f"mkl_sparse_{name} failed with status {status}")

    def __call__(self) -> None:
        self._call("s_mm", *self.product)

    def __del__(self) -> None:
        self.mkl.mkl_sparse_destroy(self.handle)

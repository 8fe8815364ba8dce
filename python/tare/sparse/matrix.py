"""The sparse matrix, and what can be done with one."""

import math
import secrets
from types import ModuleType, SimpleNamespace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tare import _native
from tare._native import Reduce, SparseTiles
from tare.core.values import choose
from tare.errors import TareError
from tare.sparse import calls, sources
from tare.sparse.arrays import numpy
from tare.sparse.sources import is_tensor


class Matrix:
    """A sparse matrix, planned once.

    `source` is a SciPy or PyTorch sparse matrix, whose repeats are summed; the path of a Matrix
    Market file; or PyG's `edge_index`, with its `shape` and `values` if it needs them. An edge from
    j to i is an entry in row i and column j, and parallel edges stay apart. Entries keep the order
    in which they were given.

    `reorder` takes rows that share columns one after another. `tiles` says whether a GPU adds up
    BF16 features on tensor cores, which changes the last bits.
    """

    __array_ufunc__ = None  # NumPy then leaves x @ a to __rmatmul__.

    def __init__(
        self,
        source: Any,
        shape: tuple[int, int] | None = None,
        values: Any = None,
        *,
        reorder: bool = False,
        tiles: Literal["never", "always", "measure"] = "never",
    ) -> None:
        if isinstance(source, Matrix):
            self._shared: SimpleNamespace = source._shared
            self._is_transposed: bool = source._is_transposed
            self.shape: tuple[int, int] = source.shape
            if shape is not None or values is not None or reorder or tiles != "never":
                raise TareError("a Matrix keeps its plan; make another from the same source")
            return
        read = source if isinstance(source, sources.Source) else sources.read(source, shape, values)
        options = bool(reorder), choose(SparseTiles, "tiles", tiles)
        native = read.plan(*options)
        learned = next((t for t in (source, values) if is_tensor(t) and t.requires_grad), None)
        if learned is not None and learned.is_sparse and not learned.is_coalesced():
            native = sources.read(learned.coalesce(), None, None).plan(*options)
        # A matrix and its transpose share this, and PyTorch's side keeps what it derives here too.
        self._shared = SimpleNamespace(
            sides=(native, native.transposed()),
            nnz=native.entries,
            has_values=native.has_values,
            dtype=np.float32 if read.values is None else sources.float_type(read.values.dtype),
            learned=learned,
            is_edge_list=read.is_edge_list,
            options={"reorder": reorder, "tiles": tiles},
        )
        self._is_transposed = False
        self.shape = native.rows, native.columns

    @property
    def _native(self) -> Any:
        return self._shared.sides[self._is_transposed]

    @property
    def nnz(self) -> int:
        return self._shared.nnz  # type: ignore[no-any-return]

    @property
    def nbytes(self) -> int:
        """What a product on the CPU reads of the matrix."""
        return self._native.bytes()  # type: ignore[no-any-return]

    @property
    def T(self) -> "Matrix":  # noqa: N802
        """The transpose, whose entries are in the same order."""
        other = Matrix(self)
        other._is_transposed, other.shape = not self._is_transposed, (self.shape[1], self.shape[0])
        return other

    def entries(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """The row, the column and the value of each entry."""
        rows, columns, values = self._native.list_entries()
        if self._shared.learned is not None:
            values = _tensors().given_values(self).detach().double().cpu().numpy()
        return (
            rows,
            columns,
            (values if len(values) else np.ones(self.nnz)).astype(self._shared.dtype),
        )

    def __matmul__(self, x: Any) -> Any:
        return spmm(self, x)

    def __rmatmul__(self, x: Any) -> Any:
        x = x if is_tensor(x) else np.asarray(x)
        return self.T @ x if x.ndim < 2 else (self.T @ x.swapaxes(-1, -2)).swapaxes(-1, -2)

    def __repr__(self) -> str:
        return f"<tare.sparse.Matrix of {self.shape[0]} x {self.shape[1]}, {self.nnz} entries>"

    def __deepcopy__(self, memo: Any) -> "Matrix":
        return self

    def __getstate__(self) -> Any:
        rows, columns, values = self.entries()
        source = sources.Source(self.shape, rows, columns, values, False, self._shared.is_edge_list)
        return source, self._shared.options

    def __setstate__(self, state: Any) -> None:
        Matrix.__init__(self, state[0], **state[1])


def _tensors() -> ModuleType:
    import tare.sparse.tensors

    return tare.sparse.tensors


def _as_matrix(a: Any) -> Matrix:
    return a if isinstance(a, Matrix) else Matrix(a)


def _floats(arrays: list[Any], *other_types: Any) -> list[Any]:
    """NumPy's arrays, in the type to which they promote. None stays."""
    if any(map(is_tensor, arrays)):
        raise TareError("some arguments are PyTorch's tensors, and others are not")
    arrays = [None if each is None else np.asarray(each) for each in arrays]
    dtypes = [each.dtype for each in arrays if each is not None]
    if unfit := [dtype for dtype in dtypes if dtype.kind not in "biuf"]:
        raise TareError(f"features are {unfit[0]}; expected real numbers")
    dtype = sources.float_type(*dtypes, *other_types)
    return [None if each is None else each.astype(dtype, copy=False) for each in arrays]


def _expect(name: str, array: Any, *shape: int | None) -> None:
    if array.ndim != len(shape) or any(
        n is not None and n != m for n, m in zip(shape, array.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise TareError(f"{name} has the shape {list(array.shape)}; expected [{wanted}]")


def spmm(
    a: Any,
    x: Any,
    reduce: Literal["sum", "mean", "max"] = "sum",
    *,
    values: Any = None,
    out: Any = None,
) -> Any:
    """Row i is the sum, mean or maximum of value * x[j] over its entries, or zeros without any.

    `x` is [columns], [columns, width], or a batch of those matrices. `values`, one for each entry,
    replace the matrix's own. `out` takes the product of a matrix, without gradients.
    """
    a = _as_matrix(a)
    if reduce not in ("sum", "mean", "max"):
        raise TareError(f"reduce must be sum or mean or max, not {reduce!r}")
    is_torch = is_tensor(x)
    if not is_torch:
        if values is None and a._shared.learned is not None:
            values = a.entries()[2]
        x, values = _floats([x, values], *([a._shared.dtype] if values is None else []))
    if x.ndim != 2 and out is None:
        _expect("x", x, *[None] * (x.ndim - 2), a.shape[1], *[None] * (x.ndim > 1))
        moved = x.swapaxes(0, -2) if x.ndim > 2 else x
        flat = moved.reshape(a.shape[1], math.prod(moved.shape[1:]))
        product = spmm(a, flat, reduce, values=values).reshape(a.shape[0], *moved.shape[1:])
        return product.swapaxes(0, -2) if x.ndim > 2 else product
    _expect("x", x, a.shape[1], None)
    if is_torch:
        if values is not None:
            values = values if is_tensor(values) else x.new_tensor(values)
            _expect("values", values, a.nnz)
        return _tensors().spmm(a, x, values, reduce, out)
    if values is not None:
        _expect("values", values, a.nnz)
    if out is not None and not (
        isinstance(out, np.ndarray)
        and (out.dtype, out.ndim, out.flags.writeable) == (x.dtype, 2, True)
        and numpy.packed(out) is out
        and not any(np.may_share_memory(out, each) for each in (x, values) if each is not None)
    ):
        raise TareError(f"out must be a matrix of {x.dtype}, with contiguous rows, apart from x")
    return calls.multiply(numpy, a._native, x, values, Reduce[reduce], out)


def sddmm(a: Any, x: Any, y: Any) -> Any:
    """value * (x[i] . y[j]) for each entry, in the order of `a.entries()`."""
    a = _as_matrix(a)
    if not is_tensor(x):
        x, y = _floats([x, y], a._shared.dtype)
    _expect("x", x, a.shape[0], None)
    _expect("y", y, a.shape[1], x.shape[1])
    if is_tensor(x):
        return _tensors().sddmm(a, x, y)
    dots = calls.sample_product(numpy, a._native, x, y)
    if a._shared.has_values or a._shared.learned is not None:
        dots *= a.entries()[2]
    return dots


def attention(
    a: Any,
    q: Any,
    k: Any,
    v: Any,
    *,
    bias: Any = None,
    scale: float | None = None,
    negative_slope: float | None = None,
    dropout: float = 0.0,
) -> Any:
    """Row i attends to the columns j of its entries, and an empty row gives zeros.

    q, k and v are [nodes, heads, width]. A score is scale * (q[i] . k[j]) + bias, and the scale is
    1 / sqrt(width) unless given. With `negative_slope`, q and k are [nodes, heads], and a score is
    GAT's leaky_relu(q[i] + k[j] + bias). `bias` is [entries] or [entries, heads].
    """
    a = _as_matrix(a)
    is_torch, is_additive = is_tensor(q), negative_slope is not None
    if not is_torch:
        q, k, v, bias = _floats([q, k, v, bias])
    if is_additive and scale is not None:
        raise TareError("additive attention has a negative_slope, and no scale")
    _expect("q", q, a.shape[0], None, *([] if is_additive else [None]))
    _expect("k", k, a.shape[1], *q.shape[1:])
    _expect("v", v, a.shape[1], q.shape[1], None)
    heads, key_size, value_size = q.shape[1], math.prod(q.shape[2:]), v.shape[2]
    if bias is not None:
        _expect("bias", bias, a.nnz, *([heads] if bias.ndim > 1 else []))
        bias = bias if bias.ndim > 1 else bias[:, None][:, [0] * heads]
    if negative_slope is None:
        factor = max(key_size, 1) ** -0.5 if scale is None else scale
    else:
        factor = negative_slope
    scoring = calls.Scoring(heads, is_additive, float(factor), float(dropout))
    q, k = q.reshape(a.shape[0], heads * key_size), k.reshape(a.shape[1], heads * key_size)
    inputs = [q, k, v.reshape(a.shape[1], heads * value_size), bias]
    if is_torch:
        out = _tensors().attention(a, inputs, scoring)
    else:
        seed = np.array([secrets.randbits(63)]) if dropout else None
        out, _ = calls.attend(numpy, a._native, inputs, seed, scoring)
    return out.reshape(a.shape[0], heads, value_size)


def partition(graph: Any, parts: int) -> NDArray[np.int32]:
    """Each node's part, by METIS. Parts are about equal, and few edges run between them."""
    return _native.partition(_as_matrix(graph)._native, parts)

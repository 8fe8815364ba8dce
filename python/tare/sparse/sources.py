"""What a sparse matrix can be made from: SciPy's, PyTorch's, a list of edges, or a file."""

import bz2
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from tare._native import SparseMatrix, SparseTiles
from tare.errors import TareError, first_line
from tare.sparse.arrays import numpy

Shape = tuple[int, int]


class Source(NamedTuple):
    shape: Shape
    rows: NDArray[Any]  # Or the starts of the rows.
    columns: NDArray[Any]
    values: NDArray[Any] | None
    is_compressed: bool = False
    is_edge_list: bool = False  # Its repeats stay apart.

    def plan(self, reorder: bool, tiles: SparseTiles) -> SparseMatrix:
        arrays = [as_indices(self.rows), as_indices(self.columns), _values(self.values)]
        rows, columns, values = (None if each is None else numpy.rows(each) for each in arrays)
        assert rows
        assert columns
        make = SparseMatrix.from_csr if self.is_compressed else SparseMatrix.from_coo
        return make(*self.shape, rows, columns, values, not self.is_edge_list, reorder, tiles)


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def read(given: Any, shape: Shape | None, values: Any) -> Source:
    if isinstance(given, str | os.PathLike):
        given = read_matrix_market(os.fspath(given))
    if hasattr(given, "tocoo"):
        source = _from_scipy(given)
    elif is_tensor(given) and given.layout != sys.modules["torch"].strided:
        source = _from_torch(given)
    else:
        return _from_edges(on_host(given), shape, None if values is None else on_host(values))
    if values is not None or (shape is not None and tuple(shape) != source.shape):
        raise TareError(f"the matrix has values of its own, and the shape {source.shape}")
    return source


def on_host(array: Any) -> NDArray[Any]:
    if is_tensor(array):
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() and array.element_size() < 4 else array
    return np.asarray(array)


def as_indices(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind not in "iu" and array.size:
        raise TareError(f"indices are {array.dtype}; expected integers")
    return np.ascontiguousarray(array, np.int32 if array.dtype == np.int32 else np.int64)


def _values(array: NDArray[Any] | None) -> NDArray[Any] | None:
    if array is None:
        return None
    if array.dtype.kind not in "biuf" or array.ndim != 1:
        raise TareError(
            f"values are {array.dtype} {list(array.shape)}; expected a real number an entry"
        )
    return np.ascontiguousarray(array, float_type(array.dtype))


def float_type(*dtypes: Any) -> Any:
    """F32 if it holds all of those types, and otherwise F64."""
    return np.float32 if np.result_type(np.float32, *dtypes) == np.float32 else np.float64


def _expanded(starts: NDArray[Any], entries: int) -> NDArray[Any]:
    sizes = np.diff(starts)
    if not len(starts) or starts[0] != 0 or starts[-1] != entries or (sizes < 0).any():
        raise TareError(f"the starts of the columns do not ascend from 0 to the {entries} entries")
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)


def _from_scipy(matrix: Any) -> Source:
    """SciPy's own conversions would trust the indices."""
    if len(matrix.shape) != 2:
        raise TareError(f"the matrix has the shape {matrix.shape}; expected two axes")
    if matrix.format == "csr":
        return Source(matrix.shape, matrix.indptr, matrix.indices, matrix.data, is_compressed=True)
    if matrix.format == "csc":
        columns = _expanded(matrix.indptr, len(matrix.indices))
        return Source(matrix.shape, matrix.indices, columns, matrix.data)
    matrix = matrix.tocoo(copy=False)
    return Source(matrix.shape, matrix.row, matrix.col, matrix.data)


def _from_torch(tensor: Any) -> Source:
    layout = str(tensor.layout).removeprefix("torch.sparse_")
    if tensor.ndim != 2 or tensor.dense_dim() or layout not in ("coo", "csr", "csc"):
        raise TareError(
            f"the tensor is {layout} {list(tensor.shape)}; expected a COO, CSR or CSC matrix"
        )
    shape, tensor = (tensor.shape[0], tensor.shape[1]), tensor.detach()
    if layout == "coo":
        rows, columns = on_host(tensor._indices())
        return Source(shape, rows, columns, on_host(tensor._values()))
    values = on_host(tensor.values())
    if layout == "csr":
        starts, columns = on_host(tensor.crow_indices()), on_host(tensor.col_indices())
        return Source(shape, starts, columns, values, is_compressed=True)
    columns = _expanded(on_host(tensor.ccol_indices()), len(values))
    return Source(shape, on_host(tensor.row_indices()), columns, values)


def _from_edges(edges: NDArray[Any], shape: Shape | None, values: NDArray[Any] | None) -> Source:
    if edges.ndim != 2 or len(edges) != 2 or (edges.dtype.kind not in "iu" and edges.size):
        raise TareError(
            "expected a sparse matrix, a Matrix Market file, or an edge_index of integers "
            f"[2, edges], not {edges.dtype} {list(edges.shape)}"
        )
    if shape is None:
        nodes = int(edges.max()) + 1 if edges.size else 0
        shape = (min(max(nodes, 0), sys.maxsize),) * 2
    if np.shape(shape) != (2,) or np.asarray(shape).dtype.kind != "i":
        raise TareError(f"shape is {shape!r}; expected the numbers of rows and columns")
    return Source((int(shape[0]), int(shape[1])), edges[1], edges[0], values, is_edge_list=True)


def read_matrix_market(path: str) -> Any:
    try:
        import scipy.io  # type: ignore[import-untyped]
        import scipy.sparse  # type: ignore[import-untyped]
    except ImportError:
        raise TareError("Matrix Market files need SciPy: pip install 'tare-llm[sparse]'") from None
    with text_of(path) as text:
        return scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(text.read().encode())))


@contextmanager
def text_of(path: str) -> Iterator[TextIO]:
    """A file, compressed or not, whose name goes into whatever error its reader raises."""
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
    opener = openers.get(os.path.splitext(path)[1].lower(), open)
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as text:
            yield text
    except (
        OSError,
        EOFError,
        ValueError,
        OverflowError,
        MemoryError,
        RuntimeError,
        zlib.error,
    ) as error:
        raise TareError(
            f"{path}: {getattr(error, 'strerror', None) or first_line(error)}"
        ) from None

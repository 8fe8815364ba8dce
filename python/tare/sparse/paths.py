"""Shortest paths, with the arguments and the results of SciPy's."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tare import _native
from tare.core.job import run_job
from tare.core.values import assign
from tare.errors import TareError
from tare.sparse.arrays import device_options, numpy
from tare.sparse.matrix import Matrix
from tare.sparse.sources import Source, is_tensor


def shortest_paths(
    graph: Any,
    method: Literal["auto", "elimination", "relaxation"] = "auto",
    directed: bool = True,
    return_predecessors: bool = False,
    unweighted: bool = False,
    *,
    indices: Any = None,
    dtype: Any = np.float64,
    out: str | os.PathLike[str] | None = None,
    device: str = "cpu",
) -> Any:
    """The distances [sources, nodes], which are infinite where there is no path.

    The entry in row i and column j is an edge from i to j, but a Matrix of an `edge_index` keeps
    its edges' directions. `indices` are the sources, by default all. `out` names a new .npy file,
    and the distances are then that file, mapped into memory.
    """
    a = _as_graph(graph)
    sources = np.arange(a.shape[0]) if indices is None else np.asarray(indices)
    if sources.dtype.kind not in "iu" and sources.size:
        raise TareError(f"indices are {sources.dtype}; expected integers")
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TareError(f"dtype is {np.dtype(dtype)}; expected float64 or float32")
    options = _native.PathOptions()
    assign(options, method=method, directed=bool(directed), unweighted=bool(unweighted))
    from_end = (sources < 0) & (sources >= -a.shape[0])
    assign(options, sources=(sources.astype(np.int64) + from_end * a.shape[0]).ravel().tolist())
    options.device = device_options(device)

    shape = (*sources.shape, a.shape[0])
    each = (np.dtype(dtype).itemsize if out is None else 0) + 4 * bool(return_predecessors)
    what = f"a result of {sources.size:,} x {a.shape[0]:,} paths"
    _native.require_host_memory(what, each * sources.size * a.shape[0])
    predecessors = np.empty(shape, np.int32) if return_predecessors else None
    with (
        nullcontext(np.empty(shape, dtype))
        if out is None
        else _new_file(Path(out), shape, dtype) as distances
    ):

        def search(progress: _native.Progress) -> None:  # It keeps the arrays, even after Ctrl-C.
            rows = numpy.rows(distances.reshape(sources.size, a.shape[0]))
            address = 0 if predecessors is None else predecessors.ctypes.data
            _native.shortest_paths(a._native, rows, address, options, progress)

        run_job(search)
    return (distances, predecessors) if return_predecessors else distances


def _as_graph(graph: Any) -> Matrix:
    if isinstance(graph, Matrix):
        a = graph.T if graph._shared.is_edge_list else graph
        return (
            a
            if a._shared.learned is None
            else Matrix(Source(a.shape, *a.entries(), is_edge_list=True))
        )
    is_sparse = hasattr(graph, "tocoo") or (is_tensor(graph) and "sparse" in str(graph.layout))
    if is_sparse or isinstance(graph, str | os.PathLike):
        return Matrix(graph)
    dense = np.asarray(graph.detach().cpu() if is_tensor(graph) else graph)
    if dense.ndim != 2 or dense.shape[0] != dense.shape[1] or dense.dtype.kind not in "biuf":
        raise TareError(
            f"the graph is {dense.dtype} {list(dense.shape)}; "
            "expected a square matrix, or a Matrix of edges"
        )
    # As in SciPy, a dense matrix has no edge where it is masked, or else zero, infinite or a NaN.
    is_edge = ~np.ma.getmaskarray(graph) if np.ma.isMaskedArray(graph) else dense != 0
    rows, columns = np.nonzero(is_edge & np.isfinite(dense))
    return Matrix(Source((len(dense), len(dense)), rows, columns, dense[rows, columns]))


@contextmanager
def _new_file(path: Path, shape: tuple[int, ...], dtype: Any) -> Iterator[NDArray[Any]]:
    """It gets its name only once it is whole."""
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    try:
        if os.path.lexists(path):
            raise OSError(errno.EEXIST, "already exists")
        with tempfile.TemporaryDirectory(prefix=".tare-", dir=path.parent) as folder:
            array = np.lib.format.open_memmap(partial := Path(folder, "paths"), "w+", dtype, shape)
            with partial.open("r+b") as file:  # A full disk would otherwise end the process.
                os.posix_fallocate(file.fileno(), 0, partial.stat().st_size)
            yield array
            array.flush()
            os.link(partial, path)
    except OSError as error:
        raise TareError(f"{path}, of {size / 1e9:.1f} GB: {error.strerror}") from None

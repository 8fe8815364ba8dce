"""The matrices that layers derive from the graphs that they are given, each planned once."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tare.errors import TareError
from tare.sparse.matrix import Matrix
from tare.sparse.sources import Source
from tare.sparse.tensors import derived


class _Seen(NamedTuple):
    version: int | None
    copy: Tensor | None
    matrices: dict[tuple[int, int], Matrix]


_seen: Any = WeakIdKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _planned(graph: Tensor, shape: tuple[int, int]) -> Matrix:
    """NumPy can change a CPU's tensor and leave its version, so that is compared with a copy."""
    is_edges = graph.layout == torch.strided
    if graph.requires_grad:  # Its matrix would keep it alive.
        return Matrix(graph)
    version = None if graph.is_inference() else graph._version
    seen: _Seen | None = _seen.get(graph)
    if seen is None or seen.version != version or not (seen.copy is None or graph.equal(seen.copy)):
        is_compared = is_edges and (graph.is_cpu or version is None)
        seen = _Seen(version, graph.clone() if is_compared else None, {})
        if is_compared or version is not None:
            _seen[graph] = seen
    if shape not in seen.matrices:
        seen.matrices[shape] = Matrix(graph, shape if is_edges else None)
    return seen.matrices[shape]


def matrix_of(graph: Any, targets: int, sources: int, is_reversed: bool) -> Matrix:
    """Of an edge_index, a transposed adjacency matrix or a Matrix, with a row for each target."""
    if not isinstance(graph, Matrix):
        if not isinstance(graph, Tensor):
            raise TareError(
                f"a graph is a tensor or a tare.sparse.Matrix, not {type(graph).__name__}"
            )
        graph = _planned(graph, (sources, targets) if is_reversed else (targets, sources))
    a: Matrix = graph.T if is_reversed else graph
    if a.shape != (targets, sources):
        raise TareError(
            f"the graph is {a.shape[0]} x {a.shape[1]}, "
            f"but the features are of {targets} and {sources} nodes"
        )
    return a


class Looped(NamedTuple):
    """A graph's entries that are `kept`, and then a loop on each node."""

    matrix: Matrix
    kept: Tensor
    old_loops: Tensor  # The entries that are not kept,
    looped_nodes: Tensor  # and their nodes.


def _edges(
    shared: SimpleNamespace, shape: Any, rows: Any, columns: Any, values: Any = None
) -> Matrix:
    return Matrix(Source(shape, rows, columns, values, is_edge_list=True), **shared.options)


def _with_loops(shared: SimpleNamespace, transposed: bool, replace: bool) -> tuple[Any, ...]:
    """Rows and columns, and for each old entry, its row and whether it is kept."""
    a = shared.sides[transposed]
    rows, columns, _ = a.list_entries()
    is_kept = (rows != columns) | (not replace)
    nodes = np.arange(min(a.rows, a.columns), dtype=np.int32)
    return np.append(rows[is_kept], nodes), np.append(columns[is_kept], nodes), rows, is_kept


def _looped(shared: SimpleNamespace, transposed: bool, replace: bool, device: str) -> Looped:
    a = shared.sides[transposed]
    rows, columns, old_rows, is_kept = _with_loops(shared, transposed, replace)
    indices = np.flatnonzero(is_kept), np.flatnonzero(~is_kept), old_rows[~is_kept].astype(np.int64)
    matrix = _edges(shared, (a.rows, a.columns), rows, columns)
    return Looped(matrix, *(torch.from_numpy(each).to(device) for each in indices))


def with_loops(a: Matrix, replace: bool, like: Tensor) -> Looped:
    """`replace` drops the loops that it has."""
    return derived(a, _looped, a._is_transposed, replace, str(like.device))  # type: ignore[no-any-return]


def _normalised(shared: SimpleNamespace, transposed: bool, loop: float, is_double: bool) -> Matrix:
    a = shared.sides[transposed]
    rows, columns, values = a.list_entries()
    values = values if len(values) else np.ones(len(rows))
    if loop:
        rows, columns, old_rows, is_kept = _with_loops(shared, transposed, shared.is_edge_list)
        loops = np.full(a.rows, loop)
        loops[old_rows[~is_kept]] = values[~is_kept]
        values = np.append(values[is_kept], loops)
    degrees = np.bincount(rows, values, a.rows)
    scales = np.divide(1, np.sqrt(degrees), out=np.zeros(a.rows), where=degrees != 0)
    values = scales[rows] * values * scales[columns]
    return _edges(
        shared,
        (a.rows, a.columns),
        rows,
        columns,
        values if is_double else values.astype(np.float32),
    )


def normalised(a: Matrix, loop: float, like: Tensor) -> Matrix:
    """D^-1/2 (A + loop * I) D^-1/2. In a list of edges, a node that has a loop keeps it instead."""
    return derived(a, _normalised, a._is_transposed, loop, like.dtype == torch.float64)  # type: ignore[no-any-return]


def _incidence(shared: SimpleNamespace, transposed: bool) -> Matrix:
    a = shared.sides[transposed]
    return _edges(shared, (a.rows, a.entries), a.list_entries()[0], np.arange(a.entries))


def incidence(a: Matrix) -> Matrix:
    """The same rows, with a column of its own for each entry."""
    return derived(a, _incidence, a._is_transposed)  # type: ignore[no-any-return]

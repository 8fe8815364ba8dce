"""Rewrites products with a tare.sparse.Matrix as a gather and a sum over each row's entries.

The operators before and after such a product then join its kernel.
"""

import operator
import weakref
from typing import Any

import torch
from torch import Tensor, fx

from tare.torch.compiler.nodes import is_free, pays_to_lower
from tare.torch.handles import held_by

aten = torch.ops.aten

_compressed: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def compressed_rows(handle: Tensor, transposed: bool, dtype: torch.dtype) -> list[Tensor]:
    """The starts, columns and values of CSR, and each entry's number in the matrix's own order."""
    known = _compressed.setdefault(matrix := held_by(handle), {})
    if (transposed, dtype) not in known:
        side = matrix.transposed() if transposed else matrix
        rows, columns, values = map(torch.from_numpy, side.list_entries())
        rows, order = rows.sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(side.rows + 1, dtype=rows.dtype))
        values = values[order] if len(values) else torch.ones(len(order))
        parts = starts, columns[order], values.to(dtype), order.int()
        known[transposed, dtype] = [part.to(handle.device) for part in parts]
    return known[transposed, dtype]  # type: ignore[no-any-return]


def _expand(product: fx.Node) -> fx.Node:
    x, given, sizes, handle, transposed, rows = product.args
    graph, result = product.graph, product.meta["val"]
    wide = torch.promote_types(result.dtype, torch.float32)
    # A traced handle does not know its matrix. Kernels are made for the sizes that they are given.
    edges, (rows, width) = 8, result.shape

    def add(target: Any, *arguments: Any, like: tuple[Any, Any], **options: Any) -> fx.Node:
        node = graph.call_function(target, arguments, options)
        node.meta["val"] = result.new_empty(like[0], dtype=like[1])
        return node

    parts = graph.call_function(compressed_rows, (handle, transposed, wide))
    likes = (
        ([rows + 1], torch.int64),
        *(([edges], each) for each in (torch.int32, wide, torch.int32)),
    )
    starts, columns, values, order = (
        add(operator.getitem, parts, at, like=like) for at, like in enumerate(likes)
    )
    if given is not None:
        values = add(aten.index_select.default, given, 0, order, like=([edges], wide))
    values = add(aten.unsqueeze.default, values, 1, like=([edges, 1], wide))
    terms = add(aten.index_select.default, x, 0, columns, like=([edges, width], result.dtype))
    terms = add(aten.mul.Tensor, terms, values, like=([edges, width], wide))
    sums = add(aten.segment_reduce.default, terms, "sum", offsets=starts, like=(result.shape, wide))
    if sizes is not None:
        sums = add(aten.div.Tensor, sums, sizes, like=(result.shape, wide))
    return add(aten._to_copy.default, sums, dtype=result.dtype, like=(result.shape, result.dtype))


def expand_sparse_products(graph: fx.Graph) -> None:
    """A product that has nothing to be fused with stays on the matrix's own kernel."""
    for node in list(graph.nodes):
        if str(node.target) != "tare.spmm.default":
            continue
        if any(pays_to_lower(each) and not is_free(each) for each in (node.args[0], *node.users)):
            with graph.inserting_before(node):
                node.replace_all_uses_with(_expand(node))
            graph.erase_node(node)

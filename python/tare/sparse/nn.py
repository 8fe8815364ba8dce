"""Graph layers that take PyG's arguments and load its weights, and hold no features for an edge.

A graph is an `edge_index`, a transposed adjacency matrix as a sparse tensor, a Matrix, or a
rank's PartitionedGraph.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tare.errors import TareError
from tare.sparse import graphs, tensors
from tare.sparse.matrix import Matrix, attention, spmm

__all__ = ["GATConv", "GCNConv", "SAGEConv", "TransformerConv"]

#: One for all nodes, or the sources' and the targets'.
Channels = int | tuple[int, int]
Features = Tensor | tuple[Tensor, Tensor | None]
_REDUCTIONS = {"add": "sum", "sum": "sum", "mean": "mean", "max": "max"}


class _Glorot(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)


class _LazyGlorot(nn.LazyLinear):
    cls_to_become = _Glorot

    def reset_parameters(self) -> None:
        if self.in_features != 0 and not self.has_uninitialized_params():
            nn.init.xavier_uniform_(self.weight)


def _linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    """As in PyG, the first call gives a size of -1."""
    return nn.Linear(inputs, outputs, bias) if inputs > 0 else nn.LazyLinear(outputs, bias)


def _glorot(inputs: int, outputs: int) -> nn.Linear:
    return _Glorot(inputs, outputs, False) if inputs > 0 else _LazyGlorot(outputs, False)


def _pair(value: Any) -> tuple[Any, Any]:
    return (value[0], value[1]) if isinstance(value, tuple | list) else (value, value)


def _is_partitioned(graph: Any) -> bool:
    return hasattr(graph, "with_halo")


def _softmax_weights(a: Matrix, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The edges, and the weights that attention gives them before dropout."""
    ends = tensors.ends_of(a, scores)
    by_row = graphs.incidence(a)
    powers = (scores - spmm(by_row, scores.detach(), "max")[ends[0]]).exp()
    return ends, powers / (by_row @ powers)[ends[0]]


class _Layer(nn.Module):
    def __init__(
        self, in_channels: Channels, out_channels: int, aggr: Any, flow: str, reductions: Any
    ) -> None:
        super().__init__()
        if not isinstance(aggr, str) or _REDUCTIONS.get(aggr) not in reductions:
            raise TareError(f"aggr must be {' or '.join(reductions)}, not {aggr!r}")
        if flow not in ("source_to_target", "target_to_source"):
            raise TareError(f"flow must be source_to_target or target_to_source, not {flow!r}")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.aggr: Any = _REDUCTIONS[aggr]
        self.flow = flow

    def reset_parameters(self) -> None:
        for child in self.children():
            child.reset_parameters()  # type: ignore[operator]
        for name, parameter in self.named_parameters(recurse=False):
            if name == "bias":
                nn.init.zeros_(parameter)
            else:
                nn.init.xavier_uniform_(parameter[0])

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}"

    def _matrix(
        self, graph: Any, sources: Tensor, targets: Tensor | None, size: Any = None
    ) -> Matrix:
        is_reversed = self.flow == "target_to_source"
        if _is_partitioned(graph):
            if is_reversed:
                raise TareError("a partitioned graph's flow is source_to_target")
            return graph.matrix  # type: ignore[no-any-return]
        if targets is not None:
            count = targets.shape[-2]
        elif size is not None:
            count = size[not is_reversed]
        else:
            is_edges = isinstance(graph, Tensor) and graph.layout == torch.strided
            count = sources.shape[-2] if is_edges else graph.shape[is_reversed]
        return graphs.matrix_of(graph, count, sources.shape[-2], is_reversed)

    def _with_halo(self, graph: Any, x: Tensor, name: str = "") -> Any:
        """A row for each of the matrix's columns."""
        return graph.with_halo(x, (self, name, self.training)) if _is_partitioned(graph) else x

    def _with_weights(self, out: Tensor, a: Matrix, scores: Tensor) -> Any:
        ends, weights = _softmax_weights(a, scores)
        return out, (ends.flip(0) if self.flow == "source_to_target" else ends, weights)


class GCNConv(_Layer):
    """Kipf and Welling's graph convolution."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
        *,
        aggr: str = "add",
        flow: str = "source_to_target",
    ) -> None:
        super().__init__(in_channels, out_channels, aggr, flow, ("sum", "mean", "max"))
        self.improved, self.cached, self.normalize = improved, cached, normalize
        self.add_self_loops = normalize if add_self_loops is None else add_self_loops
        if self.add_self_loops and not normalize:
            raise TareError("add_self_loops needs normalize")
        self.lin = _glorot(in_channels, out_channels)
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        self._first_graph: tuple[Any, Tensor | None] | None = None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._first_graph = None

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        if not isinstance(x, Tensor):
            raise TareError("GCNConv takes one tensor of features; SAGEConv takes a pair")
        graph, weights = self._first_graph or (edge_index, edge_weight)
        a = self._matrix(graph, x, x)
        if self.cached and self.normalize and self._first_graph is None:
            self._first_graph = (
                graph if _is_partitioned(graph) else a if self.flow == "source_to_target" else a.T,
                weights,
            )
        weights = tensors.given_values(a) if weights is None else weights.reshape(-1)
        x, loop = self.lin(x), self._loop(a, weights)
        if not self.normalize:
            out = spmm(a, self._with_halo(graph, x), self.aggr, values=weights)
        elif weights is None and not _is_partitioned(graph):
            out = spmm(graphs.normalised(a, loop, x), x, self.aggr)
        else:
            a, weights, scales = self._weighted(a, weights, loop, x)
            out = spmm(a, self._with_halo(graph, scales * x), self.aggr, values=weights)
            out = (scales * out).to(x.dtype)
        return out if self.bias is None else out + self.bias  # type: ignore[no-any-return]

    def _loop(self, a: Matrix, weights: Tensor | None) -> float:
        # PyG's models were trained so: `improved` does nothing to edges that have no weights.
        is_weighted = weights is not None or a._shared.has_values or not a._shared.is_edge_list
        return self.add_self_loops * (2.0 if self.improved and is_weighted else 1.0)

    def _weighted(
        self, a: Matrix, weights: Any, loop: float, like: Tensor
    ) -> tuple[Matrix, Any, Tensor]:
        """The matrix and the weights with their loops, and 1 / sqrt(degree) for each row."""
        weights = tensors.values_of(a, like) if weights is None else weights
        if weights is not None and weights.shape[0] != a.nnz:
            raise TareError(f"{a.nnz} edges have {weights.shape[0]} weights")
        if loop:
            if weights is None and loop != 1:
                weights = like.new_ones(a.nnz)
            a, kept, old_loops, nodes = graphs.with_loops(a, a._shared.is_edge_list, like)
            if weights is not None:
                loops = weights.new_full((a.shape[0],), loop).index_put(
                    (nodes,), weights[old_loops]
                )
                weights = torch.cat([weights[kept], loops])
        ones = like.new_ones(a.shape[1], 1, dtype=torch.promote_types(like.dtype, torch.float32))
        degrees = spmm(a, ones, values=weights)
        return a, weights, torch.where(degrees == 0, 1, degrees).rsqrt() * (degrees != 0)


class SAGEConv(_Layer):
    """Hamilton, Ying and Leskovec's GraphSAGE."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        aggr: str = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        project: bool = False,
        bias: bool = True,
        *,
        flow: str = "source_to_target",
    ) -> None:
        super().__init__(in_channels, out_channels, aggr, flow, ("sum", "mean", "max"))
        sources, targets = _pair(in_channels)
        if project and sources <= 0:
            raise TareError("project needs the number of input channels")
        self.normalize = normalize
        self.lin = nn.Linear(sources, sources) if project else None
        self.lin_l = _linear(sources, out_channels, bias)
        self.lin_r = _linear(targets, out_channels, False) if root_weight else None

    def forward(self, x: Features, edge_index: Any, size: tuple[int, int] | None = None) -> Tensor:
        sources, targets = _pair(x)
        a = self._matrix(edge_index, sources, targets, size)
        if self.lin is not None:
            sources = self.lin(sources).relu()
        linear = self.lin_l
        if (
            self.aggr != "max"
            and type(linear) is nn.Linear
            and linear.out_features < linear.in_features
        ):
            # A sum commutes with the linear map, which leaves fewer features to gather.
            out = spmm(
                a, self._with_halo(edge_index, functional.linear(sources, linear.weight)), self.aggr
            )
            out = out if linear.bias is None else out + linear.bias
        else:
            out = linear(spmm(a, self._with_halo(edge_index, sources), self.aggr))
        if self.lin_r is not None and targets is not None:
            out = out + self.lin_r(targets)
        return functional.normalize(out, dim=-1) if self.normalize else out


class GATConv(_Layer):
    """The graph attention of Velickovic and others."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        residual: bool = False,
        *,
        aggr: str = "add",
        flow: str = "source_to_target",
    ) -> None:
        super().__init__(in_channels, out_channels, aggr, flow, ("sum",))
        if isinstance(fill_value, str) and fill_value not in (*_REDUCTIONS, "min"):
            raise TareError(
                f"fill_value must be a number, add, mean, min or max, not {fill_value!r}"
            )
        self.heads, self.concat, self.negative_slope = heads, concat, negative_slope
        self.dropout, self.add_self_loops, self.fill_value = dropout, add_self_loops, fill_value
        sources, targets = _pair(in_channels)
        width, is_shared = heads * out_channels, isinstance(in_channels, int)
        self.lin = _glorot(sources, width) if is_shared else None
        self.lin_src = None if is_shared else _glorot(sources, width)
        self.lin_dst = None if is_shared else _glorot(targets, width)
        self.lin_edge = None if edge_dim is None else _glorot(edge_dim, width)
        self.att_src = nn.Parameter(torch.empty(1, heads, out_channels))
        self.att_dst = nn.Parameter(torch.empty(1, heads, out_channels))
        self.att_edge = (
            None if edge_dim is None else nn.Parameter(torch.empty(1, heads, out_channels))
        )
        self.res = _glorot(targets, width if concat else out_channels) if residual else None
        self.bias = nn.Parameter(torch.empty(width if concat else out_channels)) if bias else None
        self.reset_parameters()

    def forward(
        self,
        x: Features,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        sources, targets = _pair(x)
        a = self._matrix(edge_index, sources, targets, size)
        by_head = self.heads, self.out_channels
        of_sources: Any = self.lin or self.lin_src
        of_targets: Any = self.lin or self.lin_dst
        v = self._with_halo(edge_index, of_sources(sources)).unflatten(1, by_head)
        k = torch.einsum("nhc,hc->nh", v, self.att_src[0])
        if targets is None:
            q = k.new_zeros(a.shape[0], self.heads)
        else:
            is_same = targets is sources and self.lin is not None
            own = v[: len(targets)] if is_same else of_targets(targets).unflatten(1, by_head)
            q = torch.einsum("nhc,hc->nh", own, self.att_dst[0])
        if edge_attr is not None and edge_attr.shape[0] != a.nnz:
            raise TareError(f"{a.nnz} edges have {edge_attr.shape[0]} rows of edge_attr")
        kept = None
        if self.add_self_loops:
            a, kept, _, _ = graphs.with_loops(a, True, v)
        bias = (
            None
            if edge_attr is None or self.lin_edge is None
            else self._edge_scores(a, edge_attr, kept)
        )
        dropout = self.dropout if self.training else 0.0
        out = attention(a, q, k, v, bias=bias, negative_slope=self.negative_slope, dropout=dropout)
        out = out.flatten(1) if self.concat else out.mean(1)
        if self.res is not None and targets is not None:
            out = out + self.res(targets)
        if self.bias is not None:
            out = out + self.bias
        if not return_attention_weights:
            return out
        rows, columns = tensors.ends_of(a, v)
        scores = q[rows] + k[columns] + (0 if bias is None else bias)
        return self._with_weights(out, a, functional.leaky_relu(scores, self.negative_slope))

    def _edge_scores(self, a: Matrix, features: Tensor, kept: Tensor | None) -> Tensor:
        assert self.lin_edge is not None
        features = features if features.ndim > 1 else features[:, None]
        if kept is not None:
            features, fill = features[kept], self.fill_value
            count = a.nnz - features.shape[0]
            side = int(self.flow == "target_to_source")  # PyG reduces over edge_index[1] in both.
            loops = features.new_zeros(a.shape[side], features.shape[1])
            if isinstance(fill, str):
                nodes = tensors.ends_of(a, features)[side, : features.shape[0], None]
                rows = nodes.expand_as(features)
                reduction = {"add": "sum", "min": "amin", "max": "amax"}.get(fill, fill)
                loops = loops.scatter_reduce(0, rows, features, reduction, include_self=False)
            else:
                loops = loops + fill
            features = torch.cat([features, loops[:count]])
        # The two linear maps are folded into one, which gives an edge a single number a head.
        mapped = self.lin_edge(torch.eye(features.shape[1]).to(features))
        return features @ torch.einsum(
            "ehc,xhc->eh", mapped.unflatten(1, (self.heads, -1)), self.att_edge
        )


class TransformerConv(_Layer):
    """The graph transformer of Shi and others. Edges' features make a key and a value for each."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        beta: bool = False,
        dropout: float = 0.0,
        edge_dim: int | None = None,
        bias: bool = True,
        root_weight: bool = True,
        *,
        aggr: str = "add",
        flow: str = "source_to_target",
    ) -> None:
        super().__init__(in_channels, out_channels, aggr, flow, ("sum",))
        self.heads, self.concat, self.dropout, self.root_weight = (
            heads,
            concat,
            dropout,
            root_weight,
        )
        sources, targets = _pair(in_channels)
        width = heads * out_channels
        self.lin_key = _linear(sources, width, bias)
        self.lin_query = _linear(targets, width, bias)
        self.lin_value = _linear(sources, width, bias)
        self.lin_edge = None if edge_dim is None else _linear(edge_dim, width, False)
        width = width if concat else out_channels
        self.lin_skip = _linear(targets, width, bias)
        self.lin_beta = nn.Linear(3 * width, 1, False) if beta and root_weight else None

    def forward(
        self,
        x: Features,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        sources, targets = _pair(x)
        a = attended = self._matrix(edge_index, sources, targets)
        q, k, v = self.lin_query(targets), self.lin_key(sources), self.lin_value(sources)
        k, v = self._with_halo(edge_index, k, "keys"), self._with_halo(edge_index, v, "values")
        if (edge_attr is None) != (self.lin_edge is None):
            raise TareError("edge_attr and the layer's edge_dim go together")
        if self.lin_edge is not None:
            of_edges, columns = self.lin_edge(edge_attr), tensors.ends_of(a, v)[1]
            k, v, attended = k[columns] + of_edges, v[columns] + of_edges, graphs.incidence(a)
        q, k, v = (each.unflatten(1, (self.heads, self.out_channels)) for each in (q, k, v))
        out = attention(attended, q, k, v, dropout=self.dropout if self.training else 0.0)
        out = out.flatten(1) if self.concat else out.mean(1)
        if self.root_weight:
            root = self.lin_skip(targets)
            if self.lin_beta is None:
                out = out + root
            else:
                gate = self.lin_beta(torch.cat([out, root, out - root], -1)).sigmoid()
                out = gate * root + (1 - gate) * out
        if not return_attention_weights:
            return out
        rows, columns = tensors.ends_of(attended, v)
        return self._with_weights(out, a, (q[rows] * k[columns]).sum(-1) * self.out_channels**-0.5)

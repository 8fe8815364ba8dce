"""Sparse kernels and graph layers, beside MKL, PyTorch, SciPy, GraphBLAS and PyG."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from harness import Rows, figure, main
from harness.graph_data import graph, pubmed
from pyg import nn as theirs

from tare import sparse
from tare.cli.bench_sparse import take_turns, waiting_for
from tare.cli.sparse_contenders import attentions, kernels


def products(
    graphs: Sequence[str] = ("mdual", "BlogCatalog", "R-MAT"),
    *,
    widths: Sequence[int] = (16, 64, 256),
    rounds: int = 3,
    device: str = "cpu",
) -> Rows:
    """SpMM in F32, and what it costs to plan."""
    for name in graphs:
        matrix = graph(name)
        planning = take_turns({"": lambda: sparse.Matrix(matrix).nbytes}, rounds)[""]  # noqa: B023
        for width in widths:
            calls = next(kernels(matrix, width, device)).calls
            seconds = take_turns(calls, rounds, waiting_for(device))
            ours = seconds.pop("Tare")
            yield {
                "Graph": name,
                "Width": width,
                "Tare, ms": figure(1e3 * ours, ".2f"),
                **{peer: figure(1e3 * each, ".2f") for peer, each in seconds.items()},
                "Against the best": figure(min(seconds.values()) / ours, ".2f", "x"),
                "Planning, in products": figure(planning / ours),
            }


def small(*, rounds: int = 5) -> Rows:
    """`a @ x` on Cora, with NumPy's arrays."""
    matrix = graph("Cora")
    for width in (1, 16, 64):
        x = np.ones((matrix.shape[1], width), np.float32)
        matrices = {"Tare": sparse.Matrix(matrix), "SciPy": matrix}
        seconds = take_turns({k: partial(a.__matmul__, x) for k, a in matrices.items()}, rounds)
        yield {"Width": width, **{f"{k}, us": figure(1e6 * each) for k, each in seconds.items()}}


def attention(
    graphs: Sequence[str] = ("mdual", "BlogCatalog", "AstroPh"),
    *,
    width: int = 64,
    rounds: int = 3,
    device: str = "cpu",
) -> Rows:
    """Forward and backward, in four heads. Memory is the peak beyond the inputs."""
    for name in graphs:
        a = sparse.Matrix(graph(name))
        x = torch.randn(a.shape[0], width, device=device)
        calls = attentions(a, x, x)
        seconds = take_turns(calls, rounds, waiting_for(device))
        yield {
            "Graph": name,
            **{f"{k}, ms": figure(1e3 * each) for k, each in seconds.items()},
            "Speed": figure(seconds["PyG"] / seconds["Tare"], ".1f", "x"),
            **{f"{k}, MB": figure(_peak_bytes(call) / 1e6) for k, call in calls.items()},
        }


def epoch(
    graphs: Sequence[str] = ("PubMed", "BlogCatalog", "mdual"), *, hidden: int = 64, rounds: int = 3
) -> Rows:
    """A step of Adam on two GCN layers. Graphs other than PubMed get `hidden` random features."""
    for name in graphs:
        if name == "PubMed":
            data = pubmed()
            x, edges = data.x, data.edge_index
        else:
            edges = torch.from_numpy(np.stack(graph(name).nonzero())).long()
            x = torch.randn(int(edges.max()) + 1, hidden)
        ones = torch.ones(edges.shape[1])
        adjacency = torch.sparse_coo_tensor(edges.flip(0), ones, (len(x),) * 2).to_sparse_csr()
        calls = {
            "Tare": _training(sparse.nn, x, edges, hidden),
            "PyG, edge_index": _training(theirs, x, edges, hidden),
            "PyG, CSR": _training(theirs, x, adjacency, hidden),
        }
        seconds = take_turns(calls, rounds)
        ours, *peers = seconds.values()
        yield {
            "Graph": name,
            **{f"{k}, ms": figure(1e3 * each) for k, each in seconds.items()},
            "Against the best": figure(min(peers) / ours, ".2f", "x"),
        }


def _training(library: Any, x: torch.Tensor, edges: Any, hidden: int) -> Callable[[], None]:
    sizes = itertools.pairwise([x.shape[1], hidden, 16])
    first, second = layers = torch.nn.ModuleList(library.GCNConv(*s, cached=True) for s in sizes)
    optimiser, labels = torch.optim.Adam(layers.parameters()), torch.randint(16, (len(x),))

    def step() -> None:
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(second(first(x, edges).relu(), edges), labels).backward()
        optimiser.step()

    return step


def _peak_bytes(call: Callable[[], Any]) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [
        each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events))


if __name__ == "__main__":
    main(products, small, attention, epoch)

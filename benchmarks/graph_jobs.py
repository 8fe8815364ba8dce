"""Shortest paths, sparse tensors, and GNNs across ranks and in time, beside their peers."""

import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from harness import Rows, figure, main, ratio, timed
from harness.graph_data import college_messages, graph, pubmed, tensor
from harness.ranks import on_two_ranks, time_on_link
from pyg import StepByStep
from scipy.sparse import csgraph
from torch.nn import functional

from tare import _native, sparse
from tare.cli.bench_sparse import take_turns


def paths(
    graphs: Sequence[str] = ("4elt", "copter2", "BlogCatalog", "AstroPh"),
    *,
    sample: int = 256,
    rounds: int = 1,
    device: str = "cpu",
) -> Rows:
    """All pairs, or 16,384 sources. SciPy's Dijkstra takes them one by one, and gets a sample."""
    for name in graphs:
        matrix = graph(name).astype(np.float64)
        sources = np.arange(min(matrix.shape[0], 16384))
        some = sources[:: max(len(sources) // sample, 1)]
        ours, theirs = [], []
        np.ones((len(sources), matrix.shape[0]))  # A virtual machine's first touch is slow.
        for _ in range(rounds):
            seconds, found = timed(sparse.shortest_paths, matrix, indices=sources, device=device)
            ours.append(seconds)
            seconds, expected = timed(csgraph.dijkstra, matrix, indices=some)
            theirs.append(seconds * len(sources) / len(some))
            np.testing.assert_allclose(found[some], expected, rtol=1e-12)
            del found
        yield {
            "Graph": name,
            "Sources": len(sources),
            "Tare, s": figure(ours, ".2f"),
            "SciPy, s, scaled": figure(theirs),
            "Speed": ratio(theirs, ours),
        }


def mttkrp(
    tensors: Sequence[str] = ("flights", "uniform", "skewed"), *, rank: int = 16, rounds: int = 1
) -> Rows:
    """All modes in turn. The limit is that of reading the layout and the factors once."""
    import pyttb

    bandwidth = _native.probe(sparse.arrays.device_options("cpu"))["read_bytes_per_second"]
    for name in tensors:
        indices, values = tensor(name)
        planning, ours = timed(sparse.Tensor, indices, values)
        theirs = pyttb.sptensor(indices, values[:, None])
        factors = [np.random.default_rng(0).random((size, rank)) for size in ours.shape]
        modes = range(len(factors))
        peer, expected = timed(list, map(partial(theirs.mttkrp, factors), modes))
        call = partial(_all_modes, ours, factors)
        for found, wanted in zip(call(), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-9)
        seconds = take_turns({"": call}, 3 * rounds)[""]
        least = sum(ours._native.bytes(mode) + 8 * rank * sum(ours.shape) for mode in modes)
        yield {
            "Tensor": name,
            "Entries": f"{ours.nnz:,}",
            "Layout, s": figure(planning, ".2f"),
            "Tare, ms": figure(1e3 * seconds),
            "pyttb, ms": figure(1e3 * peer, ",.0f"),
            "Speed": figure(peer / seconds, ".0f", "x"),
            "Of the limit": figure(least / bandwidth / seconds, ".0%"),
        }


def _all_modes(x: sparse.Tensor, factors: Any) -> Any:
    return [x.mttkrp(factors, mode) for mode in range(len(factors))]


def decomposition(name: str = "flights", *, rank: int = 16, iterations: int = 10) -> Rows:
    """CP from the same start."""
    import pyttb

    indices, values = tensor(name)
    theirs = pyttb.sptensor(indices, values[:, None])
    start = pyttb.ktensor([np.random.default_rng(0).random((n, rank)) for n in theirs.shape])
    seconds, model = timed(
        sparse.cp, indices, values, rank=rank, init=start, max_iterations=iterations, tolerance=0
    )
    yield {"Program": "Tare", "Seconds": figure(seconds, ".3f"), "Fit": figure(model.fit, ".8f")}
    seconds, (*_, found) = timed(pyttb.cp_als, theirs, rank, 0, iterations, init=start, printitn=0)
    yield {
        "Program": "pyttb",
        "Seconds": figure(seconds, ".3f"),
        "Fit": figure(found["fit"], ".8f"),
    }


def exchange(
    *, errors: Sequence[float] = (0.0, 0.02), seeds: int = 5, rate: str = "1gbit", epochs: int = 100
) -> Rows:
    """Two GCN layers on PubMed, on two ranks. The link also carries the weights' gradients."""
    pubmed()
    for error in errors:
        runs = on_two_ranks(rate, _train_on_ranks, error, seeds, epochs)
        mean = {key: statistics.mean(run[key] for run in runs) for key in runs[0]}
        yield {
            "Error": error,
            "Exchange, KB an epoch": figure(mean["bytes"] / 1e3 / epochs),
            "Link, KB an epoch": figure(mean["mb"] * 1e3),
            "ms an epoch": figure(mean["ms"]),
            "Accuracy": figure(mean["accuracy"], ".2%"),
        }


def _train_on_ranks(error: float, seeds: int, epochs: int) -> Any:
    data = pubmed()
    return [_train_part(data, error, seed, epochs) for seed in range(seeds)]


def _train_part(data: Any, error: float, seed: int, epochs: int) -> dict[str, float]:
    part = sparse.distributed.PartitionedGraph(data.edge_index, data.num_nodes, error=error)
    x, y, is_train, is_test = (data[k][part.nodes] for k in ("x", "y", "train_mask", "test_mask"))
    torch.manual_seed(seed)
    first, second = (sparse.nn.GCNConv(*sizes, cached=True) for sizes in ((500, 64), (64, 3)))
    layers = torch.nn.ModuleList([first, second])
    optimiser = torch.optim.Adam(layers.parameters(), lr=0.01, weight_decay=5e-4)

    def predict() -> torch.Tensor:
        return second(functional.dropout(first(x, part).relu(), 0.5, layers.training), part)

    def step() -> None:
        optimiser.zero_grad()
        loss = functional.cross_entropy(predict()[is_train], y[is_train], reduction="sum")
        (loss / data.train_mask.sum()).backward()
        for parameter in layers.parameters():
            dist.all_reduce(parameter.grad)
        optimiser.step()

    found = {**time_on_link(step, epochs), "bytes": part.bytes_sent}
    layers.eval()
    dist.all_reduce(right := (predict().argmax(1) == y)[is_test].sum())
    return {**found, "accuracy": float(right / data.test_mask.sum())}


def temporal(*, epochs: int = 3, batch: int = 200, seeds: int = 1) -> Rows:
    """TGN on CollegeMsg, from the same weights. The last 15% of the events are held out."""
    events = [torch.from_numpy(each) for each in college_messages()]
    for seed in range(seeds):
        for name in ("Tare", "PyG"):
            torch.manual_seed(seed)
            model = sparse.temporal.TGN(int(max(events[0].max(), events[1].max())) + 1, 1)
            found = _predict_links(model, name == "PyG", events, epochs, batch)
            yield {"Program": name, "Seed": seed, **found}


def _predict_links(model: Any, is_peer: bool, events: Any, epochs: int, batch: int) -> Any:
    """With the link predictor and the settings of PyG's example."""
    from sklearn.metrics import average_precision_score

    count, nodes = len(events[0]), len(model.memory)
    split = count * 85 // 100 // batch * batch
    events = [*events, torch.ones(count, 1)]
    sender, receiver, final = head = [torch.nn.Linear(100, size) for size in (100, 100, 1)]
    strangers = torch.randint(nodes, (epochs + 1, count))
    model = StepByStep(model) if is_peer else model
    optimiser = torch.optim.Adam(torch.nn.ModuleList([model, *head]).parameters(), lr=1e-4)

    def scores(first: int, size: int, epoch: int, **options: int) -> torch.Tensor:
        out = model(*(each[first:][:size] for each in (*events, strangers[epoch])), **options)
        return final((sender(out[0]) + receiver(out[1:])).relu()).squeeze(2)

    def train(epoch: int) -> None:
        model.reset_state()
        for first in range(0, split, batch):
            optimiser.zero_grad()
            true, false = scores(first, batch, epoch)
            (functional.softplus(-true) + functional.softplus(false)).mean().backward()
            optimiser.step()

    @torch.no_grad()
    def infer() -> torch.Tensor:
        if not is_peer:
            return scores(split, count, epochs, batch_size=batch)
        return torch.cat([scores(first, batch, epochs) for first in range(split, count, batch)], 1)

    training = [timed(train, epoch)[0] for epoch in range(epochs)]
    model.eval()
    seconds, found = timed(infer)
    precision = average_precision_score(np.repeat([1, 0], count - split), found.flatten())
    return {
        "Training, s an epoch": figure(training, ".2f"),
        "Inference, ms": figure(1e3 * seconds),
        "Average precision": figure(precision, ".4f"),
    }


if __name__ == "__main__":
    main(paths, mttkrp, decomposition, exchange, temporal)

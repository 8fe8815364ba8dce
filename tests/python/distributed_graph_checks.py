"""The checks of distributed_checks.py that train on a partitioned graph."""

import copy

import pytest
import torch
import torch.distributed as dist
from distributed_support import DEVICE, RANKS, noise
from torch.testing import assert_close

from tare import TareError
from tare.sparse import nn
from tare.sparse.distributed import PartitionedGraph

NODES = 400


def edges():
    return (noise(0, 2, 3000).abs() * 1000).long() % (NODES - 1)


def check_partitioned_layers_match_a_single_process():
    torch.manual_seed(0)
    x, of_edges = noise(1, NODES, 6).double(), noise(2, 3000, 2).double()
    cases = [
        (nn.GCNConv(6, 4, cached=True), []),
        (nn.GCNConv(6, 4, improved=True), [of_edges[:, 0].abs()]),
        (nn.SAGEConv(6, 4), []),
        (nn.SAGEConv(6, 4, "max"), []),
        (nn.GATConv(6, 4, 2, edge_dim=2), [of_edges]),
        (nn.TransformerConv(6, 4, 2), []),
    ]
    for owners in (None, torch.arange(NODES) % 2):  # The second leaves a rank without nodes.
        graph = PartitionedGraph(edges(), NODES, owners=owners)
        for layer, extra in copy.deepcopy(cases):
            whole = copy.deepcopy(layer.double())
            inputs = x[graph.nodes].requires_grad_(), x.clone().requires_grad_()
            found = layer(inputs[0], graph, *(each[graph.edges] for each in extra))
            expected = whole(inputs[1], edges(), *extra)
            (found.sin().sum() + expected.sin().sum()).backward()
            assert_close(found, expected[graph.nodes])
            assert_close(inputs[0].grad, inputs[1].grad[graph.nodes])
            for ours, theirs in zip(layer.parameters(), whole.parameters(), strict=True):
                dist.all_reduce(ours.grad)
                assert_close(ours.grad, theirs.grad)
    with pytest.raises(TareError, match="a row for each of this rank's"):
        graph.with_halo(x, "all")
    with pytest.raises(TareError, match=f"node 0 is in part {RANKS}"):
        PartitionedGraph(edges(), NODES, owners=torch.full((NODES,), 1 << 32))


def check_partitioned_features_keep_their_bound_in_fewer_bytes():
    exact, bounded = (PartitionedGraph(edges(), NODES, error=error) for error in (0, 0.02))
    x = noise(0, NODES, 32) * noise(1, NODES, 1).mul(9).exp()
    for step in range(8):
        x = x * (1 + noise(step, NODES, 32) / 30) * (1e-6 if step == 4 else 1)
        x[step * 9] = 0
        rows = x[exact.nodes].to(DEVICE)
        found, expected = bounded.with_halo(rows, "x"), exact.with_halo(rows, "x")
        assert ((found - expected).abs() <= 0.02 * expected.abs().amax(1, True)).all()
    assert 0 < bounded.bytes_sent < exact.bytes_sent / 6
    x[::2, 3] = torch.inf
    found, expected = (each.with_halo(x[each.nodes], "x") for each in (bounded, exact))
    assert found.isfinite().all(1).equal(expected.isfinite().all(1))
    assert bounded.with_halo(rows, "x").isfinite().all()

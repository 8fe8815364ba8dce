"""tare.sparse.nn, beside PyG's layers with the same weights."""

import copy

import pytest
import torch
from pyg import nn as theirs

from tare import TareError
from tare.sparse import Matrix
from tare.sparse import nn as ours

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
NODES, EDGES = 23, 140


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def random_edges(sources=NODES, targets=NODES):
    """With parallel edges, a few loops, and a last node that has none."""
    edges = torch.stack([torch.randint(count - 1, (EDGES,)) for count in (sources, targets)])
    edges[1, edges[0] == edges[1]] += 1
    edges[:, :3] = torch.arange(3)
    edges[:, -1] = edges[:, -2]
    return edges


def both(name, *arguments, **options):
    reference = getattr(theirs, name)(*arguments, **options).double()
    for parameter in reference.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    layer = getattr(ours, name)(*arguments, **options).double()
    layer.load_state_dict(reference.state_dict())
    return layer, reference


def expect_same(layers, inputs, call):
    results = []
    for layer in layers:
        out = call(layer)
        out, extra = out if isinstance(out, tuple) else (out, ())
        wanted = [*inputs, *(value for _, value in sorted(layer.named_parameters()))]
        results.append(
            (out, extra, torch.autograd.grad(out.sin().sum(), wanted, allow_unused=True))
        )
    torch.testing.assert_close(*results)


CASES = [
    ("GCNConv", {}),
    ("GCNConv", {"improved": True, "bias": False}),
    ("GCNConv", {"add_self_loops": False, "flow": "target_to_source"}),
    ("GCNConv", {"normalize": False, "aggr": "mean"}),
    ("SAGEConv", {}),
    ("SAGEConv", {"aggr": "max", "normalize": True, "root_weight": False}),
    ("SAGEConv", {"aggr": "sum", "project": True, "flow": "target_to_source"}),
    ("GATConv", {"heads": 3}),
    ("GATConv", {"heads": 2, "concat": False, "add_self_loops": False, "residual": True}),
    ("GATConv", {"heads": 2, "edge_dim": 3, "flow": "target_to_source"}),
    ("GATConv", {"edge_dim": 3, "fill_value": 0.5, "negative_slope": 0.0}),
    ("TransformerConv", {"heads": 3}),
    ("TransformerConv", {"heads": 2, "concat": False, "beta": True, "bias": False}),
    ("TransformerConv", {"heads": 2, "edge_dim": 3, "root_weight": False}),
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_layer_gives_pygs_results_and_gradients(name, options):
    layers, x, edges = both(name, 6, 4, **options), random(NODES, 6), random_edges()
    extra = [random(EDGES, 3)] if "edge_dim" in options else []
    weights = {"return_attention_weights": True} if name in ("GATConv", "TransformerConv") else {}
    expect_same(layers, [x, *extra], lambda layer: layer(x, edges, *extra, **weights))
    if name == "GCNConv":
        weight = (torch.rand(EDGES, dtype=torch.float64) + 0.1).requires_grad_()
        expect_same(layers, [x, weight], lambda layer: layer(x, edges, weight))
        batch = random(2, NODES, 6)
        expect_same(layers, [batch], lambda layer: layer(batch, edges))


@pytest.mark.parametrize("name", ["SAGEConv", "GATConv", "TransformerConv"])
def test_sources_and_targets_may_differ(name):
    layers, edges = both(name, (5, 3), 7), random_edges(NODES, 11)
    pair = random(NODES, 5), random(11, 3)
    expect_same(layers, pair, lambda layer: layer(pair, edges))
    if name != "TransformerConv":
        expect_same(layers, pair[:1], lambda layer: layer((pair[0], None), edges, size=(NODES, 11)))


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv"])
def test_an_adjacency_matrix_is_a_graph(name):
    dense = torch.rand(NODES, NODES, dtype=torch.float64) * (torch.rand(NODES, NODES) < 0.2)
    x, adjacency = random(NODES, 6), dense.to_sparse_csr()
    layers = both(name, 6, 4)
    expect_same(layers, [x], lambda layer: layer(x, adjacency))
    assert layers[0](x, Matrix(adjacency)).equal(layers[0](x, adjacency))


def test_a_changed_edge_index_is_planned_again_and_a_bad_one_is_refused():
    layers, x, edges = both("SAGEConv", 6, 4), random(NODES, 6), random_edges()
    for _ in range(2):
        expect_same(layers, [x], lambda layer: layer(x, edges))
        edges.numpy()[0, 5:50] = 3
    edges[1, 9] = NODES
    with pytest.raises(TareError, match=f"entry 9 is {NODES}"):
        layers[0](x, edges)


@pytest.mark.parametrize("name", ours.__all__)
def test_a_lazy_layer_learns_its_size_compiles_and_runs_under_autocast(name):
    layer, x, edges = getattr(ours, name)(-1, 4), torch.randn(NODES, 6), random_edges()
    with torch.no_grad():
        expected = layer(x, edges)
    compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, Matrix(edges, (NODES, NODES))), expected)
    with torch.inference_mode(), torch.autocast("cpu"):
        torch.testing.assert_close(layer(x, edges.clone()).float(), expected, atol=0.1, rtol=0)

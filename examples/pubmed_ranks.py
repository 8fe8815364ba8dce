"""Trains GraphSAGE on PubMed with its nodes divided among ranks, and a bounded exchange.

torchrun --nproc-per-node 2 examples/pubmed_ranks.py FOLDER     # as examples/pubmed.py left it
"""

import sys

import torch
import torch.distributed as dist
from torch.nn import functional
from torch_geometric.datasets import Planetoid
from torch_geometric.transforms import NormalizeFeatures

from tare.sparse.distributed import PartitionedGraph
from tare.sparse.nn import SAGEConv

dist.init_process_group("gloo")
data = Planetoid(sys.argv[1], "PubMed", transform=NormalizeFeatures())[0]
graph = PartitionedGraph(data.edge_index, data.num_nodes, error=0.02)
x, y, is_train, is_test = (data[key][graph.nodes] for key in ("x", "y", "train_mask", "test_mask"))

torch.manual_seed(0)  # All ranks begin with the same weights.
first, second = layers = torch.nn.ModuleList([SAGEConv(500, 64), SAGEConv(64, 3)])
optimiser = torch.optim.Adam(layers.parameters(), lr=0.01, weight_decay=5e-4)
for _ in range(100):
    optimiser.zero_grad()
    logits = second(first(x, graph).relu(), graph)
    loss = functional.cross_entropy(logits[is_train], y[is_train], reduction="sum")
    (loss / data.train_mask.sum()).backward()
    for parameter in layers.parameters():
        dist.all_reduce(parameter.grad)
    optimiser.step()

dist.all_reduce(right := (logits.argmax(1) == y)[is_test].sum())
if dist.get_rank() == 0:
    print(f"Accuracy {right / data.test_mask.sum():.1%}, {graph.bytes_sent / 1e6:.1f} MB sent")
dist.destroy_process_group()

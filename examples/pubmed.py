"""Trains a GCN and a graph transformer on PubMed's citations, with Tare's layers for PyG's.

python examples/pubmed.py FOLDER     # PyG downloads the data there
"""

import sys

import torch
from torch.nn import functional
from torch_geometric.datasets import Planetoid
from torch_geometric.transforms import NormalizeFeatures

from tare.sparse.nn import GCNConv, TransformerConv

device = "cuda" if torch.cuda.is_available() else "cpu"
data = Planetoid(sys.argv[1], "PubMed", transform=NormalizeFeatures())[0].to(device)


def train(first, second):
    """Returns the test accuracy at the epoch that was best on the validation nodes."""
    layers = torch.nn.ModuleList([first, second]).to(device)
    optimiser = torch.optim.Adam(layers.parameters(), lr=0.01, weight_decay=5e-4)

    def predict():
        hidden = functional.dropout(first(data.x, data.edge_index).relu(), 0.5, layers.training)
        return second(hidden, data.edge_index)

    scores = []
    for _ in range(200):
        layers.train()
        optimiser.zero_grad()
        functional.cross_entropy(predict()[data.train_mask], data.y[data.train_mask]).backward()
        optimiser.step()
        layers.eval()
        with torch.no_grad():
            is_right = (predict().argmax(1) == data.y).float()
        scores.append((is_right[data.val_mask].mean(), is_right[data.test_mask].mean()))
    return max(scores, key=lambda pair: pair[0])[1]


torch.manual_seed(0)
print(f"GCN: {train(GCNConv(500, 16), GCNConv(16, 3)):.1%}")
transformer = TransformerConv(500, 8, 2, dropout=0.5), TransformerConv(16, 3, dropout=0.5)
print(f"Graph transformer: {train(*transformer):.1%}")

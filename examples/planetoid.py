"""PubMed's citations, which PyG downloads for the examples."""

import torch


def load_pubmed(folder):
    if not hasattr(torch.jit, "script"):  # PyG 2.8 needs it, and PyTorch 2.16 lacks it.
        torch.jit.script = lambda function: function
    from torch_geometric import datasets, transforms

    return datasets.Planetoid(folder, "PubMed", transform=transforms.NormalizeFeatures())[0]

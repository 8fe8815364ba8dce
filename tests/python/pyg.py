"""PyG's layers. It compiles a few helpers with TorchScript, which newer versions of PyTorch lack."""

import torch

if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function

import torch_geometric.nn as nn

__all__ = ["nn"]

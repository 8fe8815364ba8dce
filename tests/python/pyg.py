"""PyG's layers, and its TGN."""

import torch

# It compiles a few helpers with TorchScript, which newer versions of PyTorch lack.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function

from torch_geometric import datasets, nn, transforms
from torch_geometric.nn.models import tgn

__all__ = ["StepByStep", "datasets", "nn", "transforms"]


class StepByStep(torch.nn.Module):
    """PyG's modules, called as tare.sparse.temporal.TGN is, and with the weights of one."""

    def __init__(self, ours):
        super().__init__()
        (nodes, width), raw = ours.memory.shape, ours.features.shape[1]
        conv, time = ours.conv, ours.time_enc["lin"].out_features
        self.memory = nn.TGNMemory(
            nodes, raw, width, time, tgn.IdentityMessage(raw, width, time), tgn.LastAggregator()
        )
        self.conv = nn.TransformerConv(
            width, conv.out_channels, conv.heads, dropout=conv.dropout, edge_dim=time + raw
        )
        self.loader = tgn.LastNeighborLoader(nodes, ours.neighbors)
        self.to(ours.memory.dtype)
        for module, name in ((self.memory, "gru"), (self.memory, "time_enc"), (self, "conv")):
            getattr(module, name).load_state_dict(getattr(ours, name).state_dict())
        self.reset_state()

    def reset_state(self):
        self.memory.reset_state()
        self.loader.reset_state()
        self.times, self.features = (
            torch.empty(0).long(),
            self.memory.memory.new_empty(0, self.memory.raw_msg_dim),
        )

    def forward(self, src, dst, t, msg, others):
        self.memory.detach()
        asked = torch.cat([src, dst, others.flatten()])
        nodes, edges, events = self.loader(asked.unique())
        states, updated = self.memory(nodes)
        ages = self.memory.time_enc((updated[edges[0]] - self.times[events]).to(states.dtype))
        out = self.conv(states, edges, torch.cat([ages, self.features[events]], 1))
        self.memory.update_state(src, dst, t, msg)
        self.loader.insert(src, dst)
        self.times, self.features = torch.cat([self.times, t]), torch.cat([self.features, msg])
        return out[torch.searchsorted(nodes, asked)].unflatten(0, (-1, len(t)))

"""A byte-level transformer and its text, for the training benchmarks."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

# Python's reference manual, as every installation has it.
TEXT = "".join(topics[name] for name in sorted(topics))
_BYTES = torch.tensor(list(TEXT.encode()))
_HELD_OUT = len(_BYTES) // 10
TRAINING, HELD_OUT = _BYTES[_HELD_OUT:], _BYTES[:_HELD_OUT]


class Transformer(nn.Module):
    def __init__(self, width, layers, context):
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.positions = nn.Embedding(context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, width // 32, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, windows):
        """The mean loss of each byte but the first."""
        length = windows.size(1) - 1
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        x = self.embedding(windows[:, :-1]) + self.positions(torch.arange(length))
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), windows[:, 1:].flatten())


def windows_of(text, count, context, generator):
    starts = torch.randint(len(text) - context, (count,), generator=generator)
    return text.unfold(0, context + 1, 1)[starts]

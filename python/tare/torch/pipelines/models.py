"""transformers' language models as lists of layers."""

from typing import Any

import torch
from torch import Tensor, nn

from tare.errors import TareError

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class _Block(nn.Module):
    def __init__(self, layer: nn.Module, rope: nn.Module) -> None:
        super().__init__()
        self.layer, self.rope = layer, rope

    def forward(self, x: Tensor) -> Any:
        positions = torch.arange(x.size(1), device=x.device)[None]
        return self.layer(x, position_embeddings=self.rope(x, positions), position_ids=positions)


def layers_of(model: Any) -> list[nn.Module]:
    """The embedding, each block, and the head of a causal language model, from token ids to logits.
    Attention is causal and has no other mask, so pad on the right."""
    config = getattr(model, "config", None)
    if getattr(config, "model_type", None) not in _FAMILIES or not hasattr(model, "lm_head"):
        raise TareError(f"expected a causal language model of {', '.join(_FAMILIES)}")
    if model.config._attn_implementation == "eager" or getattr(config, "sliding_window", None):
        raise TareError(
            "eager attention and sliding windows need masks, which layers are not given"
        )
    inner = model.model
    blocks = [_Block(layer, inner.rotary_emb) for layer in inner.layers]
    return [inner.embed_tokens, *blocks, nn.Sequential(inner.norm, model.lm_head)]

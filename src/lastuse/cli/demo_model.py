"""The demo's model: a plain transformer encoder with random weights."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention


class EncoderLayer(nn.Module):
    """A transformer layer: attention, then a feed-forward network."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        """Apply attention and the feed-forward block."""
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.mix(attended))
        result: Tensor = self.second_norm(x + self.narrow(gelu(self.widen(x))))
        return result


class Encoder(nn.Module):
    """A transformer encoder over token ids."""

    def __init__(self, words: int, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.layers = nn.Sequential(*(EncoderLayer(width, width // 64) for _ in range(depth)))

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the mean of each sequence's last hidden states."""
        states: Tensor = self.layers(self.embedding(tokens))
        return states.mean(1)


def demo_model() -> tuple[Encoder, tuple[Tensor]]:
    """Build the demo's model, and the arguments of one call."""
    torch.manual_seed(0)
    return Encoder(words=8000, width=256, depth=4).eval(), (torch.randint(8000, (32, 256)),)

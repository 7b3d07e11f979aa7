"""A small language model whose cache forgets the position of a new token.

twinrun check examples/decoder.py --against decode
"""

import torch
from torch import nn


class Decoder(nn.Module):
    def __init__(self, vocabulary: int = 50, width: int = 32) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(64, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.head = nn.Linear(width, vocabulary)

    def forward(
        self, ids: torch.Tensor, cache: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        places = torch.arange(ids.shape[1]).expand_as(ids)  # should start at the cache's length
        x = self.tokens(ids) + self.positions(places)
        q, kv = self.qkv(x).tensor_split([x.shape[-1]], -1)
        kv = kv if cache is None else torch.cat([cache, kv], 1)
        x = x + nn.functional.scaled_dot_product_attention(
            q, *kv.chunk(2, -1), is_causal=cache is None
        )
        return self.head(x), kv


def model() -> nn.Module:
    return Decoder()


def batch(step: int) -> tuple[torch.Tensor, None]:
    return torch.randint(50, (2, 12)), None

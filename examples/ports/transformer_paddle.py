"""The port of transformer_torch.py."""

import numpy as np
import paddle
from paddle import nn


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.norm1, self.norm2 = nn.LayerNorm(32), nn.LayerNorm(32)
        self.attention = nn.MultiHeadAttention(32, 4, dropout=0.1)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Dropout(0.1))
        self.head = nn.Linear(32, 50)

    def forward(self, tokens):
        x = self.embed(tokens)
        y, future = self.norm1(x), paddle.triu(paddle.full([12, 12], -np.inf), 1)
        x = x + self.attention(y, y, y, attn_mask=future)
        return self.head(x + self.mlp(self.norm2(x)))


def model():
    return Block()


def batch(step):
    tokens = paddle.to_tensor(np.random.randint(50, size=(4, 13)))
    return tokens[:, :-1], tokens[:, 1:]


def loss(output, target):
    return nn.functional.cross_entropy(output.flatten(0, 1), target.flatten())


def optimizer(params):
    return paddle.optimizer.AdamW(1e-3, parameters=params, weight_decay=0.1)

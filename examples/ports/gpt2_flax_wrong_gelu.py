"""gpt2_flax.py with the exact GELU, where GPT-2 has the one with tanh."""

import gpt2_flax
from flax import nnx
from gpt2_flax import batch, model  # noqa: F401

gpt2_flax.Mlp.__call__ = lambda self, x: self.c_proj(nnx.gelu(self.c_fc(x), approximate=False))

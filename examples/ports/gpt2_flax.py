"""distilgpt2 in Flax NNX, with its layers under a scan and its weights converted.

twinrun inputs hf:distilbert/distilgpt2 -o inputs.npz
twinrun check hf:distilbert/distilgpt2 --against examples/ports/gpt2_flax.py --steps 1
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

LAYERS, WIDTH, HEADS, TOKENS, POSITIONS = 6, 768, 12, 50257, 1024
NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight", "bias": "bias"}


class Attention(nnx.Module):
    def __init__(self, rngs):
        self.c_attn = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.c_proj = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        heads = (t.reshape(*x.shape[:2], HEADS, -1) for t in jnp.split(self.c_attn(x), 3, -1))
        return self.c_proj(jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape))


class Mlp(nnx.Module):
    def __init__(self, rngs):
        self.c_fc = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.c_proj = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return self.c_proj(nnx.gelu(self.c_fc(x)))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.ln_1, self.ln_2 = (nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attn, self.mlp = Attention(rngs), Mlp(rngs)

    def __call__(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.wte, self.wpe = (nnx.Embed(n, WIDTH, rngs=rngs) for n in (TOKENS, POSITIONS))
        self.h = nnx.vmap(Block)(rngs.fork(split=LAYERS))
        self.ln_f = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, input_ids):
        x = self.wte(input_ids) + self.wpe(jnp.arange(input_ids.shape[1])[None])
        layers = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.ln_f(layers(x, self.h))


class Gpt2(nnx.Module):
    def __init__(self, rngs):
        self.transformer = Transformer(rngs)

    def __call__(self, input_ids):
        return {"logits": self.transformer.wte.attend(self.transformer(input_ids))}


def model():
    stored = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))

    def converted(path, _):
        *layer, last = (key.key for key in path[:-1])
        name = ".".join([*layer, NAMES[last]])
        if layer[1] != "h":
            return jnp.asarray(stored[name])
        return jnp.stack([stored[name.replace(".h.", f".h.{n}.")] for n in range(LAYERS)])

    graph, state = nnx.split(nnx.eval_shape(lambda: Gpt2(nnx.Rngs(0))))
    return nnx.merge(graph, jax.tree.map_with_path(converted, state))


def batch(step):
    return dict(np.load("inputs.npz")), None

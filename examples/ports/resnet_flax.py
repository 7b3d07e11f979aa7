"""resnet_torch.py in Flax NNX, with its channels last.

twinrun check examples/ports/resnet_torch.py --against examples/ports/resnet_flax.py
twinrun check examples/ports/resnet_flax.py --against jit --against remat
"""

import numpy as np
import optax
from flax import nnx

BOTH_ENDS = ((1, 1), (1, 1))  # with a stride, "SAME" pads only the far end


class Block(nnx.Module):
    def __init__(self, rngs):
        self.conv1 = nnx.Conv(8, 16, (3, 3), 2, padding=BOTH_ENDS, use_bias=False, rngs=rngs)
        self.bn1 = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.conv2 = nnx.Conv(16, 16, (3, 3), use_bias=False, rngs=rngs)
        self.bn2 = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.shortcut = nnx.Conv(8, 16, (1, 1), rngs=rngs)
        self.head = nnx.Linear(16, 16, rngs=rngs)

    def __call__(self, x):
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        pooled = nnx.avg_pool(x, (3, 3), (2, 2), BOTH_ENDS)
        return self.head(nnx.relu(y + self.shortcut(pooled)).mean((1, 2)))


def model():
    return Block(nnx.Rngs(0))


def batch(step):
    images = np.random.randn(4, 8, 12, 12).astype("float32")
    return images.transpose(0, 2, 3, 1), np.random.randint(16, size=4)


def loss(output, target):
    return optax.softmax_cross_entropy_with_integer_labels(output, target).mean()


def optimizer(params):
    return optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(0.05, momentum=0.9))

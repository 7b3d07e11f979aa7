"""The same network, with another eps in its second BatchNorm.

twinrun check examples/nnabla/convnet.py --against examples/nnabla/convnet_wrong_eps.py
"""

from convnet import batch, loss, network, optimizer, scheduler  # noqa: F401


def model():
    return lambda x: network(x, eps=1e-6)

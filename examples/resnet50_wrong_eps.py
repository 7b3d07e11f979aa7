"""ResNet-50 with one norm's eps changed.

twinrun check examples/resnet50.py --against examples/resnet50_wrong_eps.py+channels-last
"""

import resnet50
from resnet50 import batch, loss, optimizer  # noqa: F401


def model():
    built = resnet50.model()
    built.resnet.encoder.stages[2].layers[1].layer[1].normalization.eps = 2e-5
    return built

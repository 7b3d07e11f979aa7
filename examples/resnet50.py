"""Fine-tune ResNet-50 on crops of four photographs that ship with scikit-image.

twinrun check examples/resnet50.py --against channels-last
"""

import torch
from skimage import data
from torch.nn import functional
from transformers import AutoModelForImageClassification

NAME = "microsoft/resnet-50"
SIDE = 224
MEAN, SPREAD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
# With their ImageNet classes: tabby cat, espresso, missile, space shuttle.
PHOTOS = {data.chelsea: 281, data.coffee: 967, data.rocket: 657, data.astronaut: 812}


def model():
    return AutoModelForImageClassification.from_pretrained(NAME)


def crop(photo):
    pixels = torch.from_numpy(photo()).permute(2, 0, 1) / 255
    top, left = (int(torch.randint(length - SIDE, ())) for length in pixels.shape[1:])
    return (pixels[:, top : top + SIDE, left : left + SIDE] - MEAN) / SPREAD


def batch(step):
    images = torch.stack([crop(photo) for photo in PHOTOS]).contiguous()
    return images, torch.tensor(list(PHOTOS.values()))


def loss(output, target):
    return functional.cross_entropy(output.logits, target)


def optimizer(params):
    return torch.optim.SGD(params, lr=1e-3, momentum=0.9)

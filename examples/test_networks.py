"""Networks in another layout and on every device. Run it with pytest."""

import numpy as np
import torch
from hypothesis import given, settings
from torch import nn
from torch.nn import functional as F

import twinrun
from twinrun import strategies as ts

quick = settings(max_examples=12, deadline=None, derandomize=True, database=None)


class AlexNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 16, 5, 2, 2), nn.Conv2d(16, 32, 3, padding=1)
        self.pool1 = nn.MaxPool2d(3, 2, return_indices=True)
        self.pool2 = nn.MaxPool2d(3, 2, return_indices=True)
        self.norm, self.drop, self.head = nn.LocalResponseNorm(5), nn.Dropout(), nn.Linear(288, 10)

    def forward(self, x):
        x, _ = self.pool1(self.norm(self.conv1(x).relu()))
        x, _ = self.pool2(self.conv2(x).relu())
        return self.head(self.drop(x.flatten(1)))


def training(model, *shape, device="cpu"):
    return twinrun.Case(
        model=lambda: model().to(device),
        batch=lambda step: (torch.randn(shape).to(device), torch.randint(10, shape[:1]).to(device)),
        loss=F.cross_entropy,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.01, momentum=0.9),
    )


def test_alexnet_in_both_layouts():
    # Among equal values, each kernel may point at another.
    indices = "pool*.output.1"
    report = twinrun.assert_same(training(AlexNet, 4, 3, 32, 32), "channels-last", ignore=indices)
    assert not any("nothing matches" in note for note in report.notes)


def mnist():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )


@quick
@given(device=ts.devices())
def test_mnist_on_every_device(device):
    on_cpu, on_device = (training(mnist, 8, 1, 28, 28, device=own) for own in ("cpu", device))
    twinrun.assert_same(on_cpu, on_device, reference="float64")


def sum_in_place(total, *others):
    for other in others:
        total += other
    return total


@quick
@given(
    total=ts.tensors((5, 7), layout=ts.layouts("contiguous", "transposed", "strided")),
    other=ts.tensors((5, 7)),
    device=ts.devices(),
)
def test_a_sum_in_place_on_every_device(total, other, device):
    total, other = total.to(device), other.to(device)
    case = twinrun.Case.from_function(sum_in_place, total, other, other)
    twinrun.assert_same(case, lambda *terms: np.sum(terms, axis=0), steps=1)
    twinrun.assert_same(case, "finite-differences")

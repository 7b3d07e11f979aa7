"""Cases whose weights and inputs another engine can make again."""

import torch
from helpers import inference, net, wrap

X = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
IDS = torch.randint(3, 64, (1, 24), generator=torch.Generator().manual_seed(0))


def seeded(model):
    return lambda: torch.manual_seed(1) and model()


def of(model=net, x=X, **changes):
    return inference(model=seeded(model), batch=lambda step: (x, None), **changes)


def scaled(path, factor):
    return wrap(path, lambda forward, *args: forward(*args) * factor)

"""A script for one process or several. With --same-rows, every rank takes the first rank's rows."""

import os
import sys

import torch
from torch import distributed, nn

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
if ranks > 1:
    distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _ in range(2):
    inputs, target = torch.randn(16, 16), torch.randint(4, (16,))
    rows = slice(0 if "--same-rows" in sys.argv else rank, None, ranks)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs[rows]), target[rows]).backward()
    optimizer.step()

if ranks > 1:
    distributed.destroy_process_group()

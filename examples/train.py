"""A plain training script, whose --resume forgets two things."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--resume", action="store_true", help="go on from checkpoint.pt")
args = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
batches = iter([(torch.randn(8, 16), torch.randint(4, (8,))) for _ in range(6)])
if args.resume:
    model.load_state_dict(torch.load("checkpoint.pt"))

for step in range(3 if args.resume else 0, 6):
    inputs, target = next(batches)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), target).backward()
    optimizer.step()
    if step == 2:
        torch.save(model.state_dict(), "checkpoint.pt")

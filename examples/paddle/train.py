"""A plain training script in Paddle, whose --resume forgets the optimizer.

twinrun record -o trace -- python examples/paddle/train.py
twinrun replay trace -- python examples/paddle/train.py --resume
"""

import argparse

import paddle
from paddle import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--resume", action="store_true", help="go on from checkpoint.pdparams")
args = parser.parse_args()

paddle.seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters())
batches = [(paddle.randn([8, 16]), paddle.randint(0, 4, [8])) for _ in range(6)]
if args.resume:
    model.set_state_dict(paddle.load("checkpoint.pdparams"))

for step in range(3 if args.resume else 0, 6):
    inputs, target = batches[step]
    nn.functional.cross_entropy(model(inputs), target).backward()
    optimizer.step()
    optimizer.clear_grad()
    if step == 2:
        paddle.save(model.state_dict(), "checkpoint.pdparams")

"""Checkpoint code that trusts `save_states`, which leaves out the learning rate.

twinrun check examples/nnabla/convnet_lossy_resume.py --against resume:5 --steps 10
"""

import convnet
import nnabla as nn

model, batch, loss = convnet.model, convnet.batch, convnet.loss
optimizer, scheduler = convnet.optimizer, convnet.scheduler


def save(folder, model, optimizers):
    nn.save_parameters(str(folder / "parameters.h5"))
    optimizers["optimizer"].save_states(str(folder / "solver.h5"))


def load(folder, model, optimizers):
    nn.load_parameters(str(folder / "parameters.h5"))
    optimizers["optimizer"].load_states(str(folder / "solver.h5"))

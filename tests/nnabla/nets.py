"""A small network with a place for each change."""

from functools import partial
from pathlib import Path

import nnabla as nn
import nnabla.functions as F
import nnabla.parametric_functions as PF
import nnabla.solvers as S
import numpy as np

import twinrun

EXAMPLES = Path(__file__).parents[2] / "examples" / "nnabla"

# One step shows all but an optimizer's state, and takes a third of the time.
compare, assert_same, assert_diverges = (
    partial(check, steps=1)
    for check in (twinrun.compare, twinrun.assert_same, twinrun.assert_diverges)
)

PARTS = {
    "norm": lambda h: PF.batch_normalization(h, name="norm"),
    "act": lambda h: F.leaky_relu(h, 0.1),
    "pool": lambda h: F.average_pooling(h, (3, 3), (2, 2), pad=(1, 1)),
    "hidden": lambda h: PF.affine(h, 16, name="hidden"),
    "gate": lambda h: F.swish(PF.layer_normalization(h, name="ln") * 0.5),
    "join": lambda a, b: a + b,
    "drop": lambda h: F.dropout(h, 0.25),
}


def case(parts=(), **more):
    own = PARTS | dict(parts)

    def network(x):
        with nn.parameter_scope("stem"):
            h = own["pool"](own["act"](own["norm"](PF.convolution(x, 4, (3, 3), pad=(1, 1)))))
        h = own["hidden"](h)
        h = own["join"](F.tanh(h), own["gate"](h))
        return PF.affine(own["drop"](h), 5, name="head")

    given = {
        "model": lambda: network,
        "batch": lambda step: (np.random.randn(8, 3, 8, 8), np.random.randint(5, size=(8, 1))),
        "loss": lambda output, target: F.mean(F.softmax_cross_entropy(output, target)),
        "optimizer": lambda params: S.Adam(1e-2),
    }
    return twinrun.Case(**given | more)


def places(report):
    return [(finding.phase, finding.where) for finding in report.findings]

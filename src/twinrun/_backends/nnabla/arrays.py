"""Between NNabla's variables and NumPy's arrays."""

import os
from typing import Any

import nnabla as nn
import numpy as np

from twinrun._backends.shared.trees import Trees
from twinrun._side import Array

NNABLA_FOLDER = os.path.dirname(nn.__file__) + os.sep


def read(held: Any) -> Array:
    """A copy of an `NdArray`. NNabla keeps what it is given, and computes with it in float32."""
    values = np.array(held.get_data("r"))
    return values.astype(np.float32) if values.dtype == np.float64 else values


def write(held: Any, values: Array) -> None:
    held.get_data("w", values.dtype)[...] = values


def variable(values: Array, need_grad: bool = False) -> Any:
    made = nn.Variable(values.shape, need_grad=need_grad)
    write(made.data, values)
    return made


def gradient(weight: Any) -> Array | None:
    """A solver leaves a weight alone if nothing has touched its gradient since `zero_grad`."""
    return None if weight.grad.zeroing else read(weight.grad)


def set_gradient(weight: Any, values: Array | None) -> None:
    if values is None:
        weight.grad.zero()
    else:
        write(weight.grad, values.astype(np.float32))


def typed(value: Any) -> Any:
    """The shortest number that is the same in float32, which is how it was most likely typed."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


TREES = Trees(nn.Variable, nn.Module, lambda _: True, lambda variable: read(variable.data))

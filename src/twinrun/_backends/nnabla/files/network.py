"""One of a file's networks, as a model: its parameters, and a function that builds its graph."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import nnabla as nn
import numpy as np
from nnabla.utils import nnabla_pb2

from twinrun._backends.nnabla import arrays, private
from twinrun._backends.nnabla.files.loops import Step
from twinrun._backends.nnabla.files.reading import Flaw, Saved
from twinrun._backends.nnabla.job import Extras
from twinrun._backends.shared.inputs import LARGEST_DRAWN
from twinrun._report import some
from twinrun._side import Array

_MOST_ELEMENTS = 1 << 30  # of all a graph's variables, each of which is kept for backward


@dataclass(frozen=True)
class Network:
    file: str
    steps: Sequence[Step]
    parameters: Mapping[str, Any]  # their entries, in the order of their first use
    results: Sequence[str]
    saved: Mapping[str, Saved]
    extras: Extras

    def make(self, generator: np.random.RandomState) -> "Network":
        """Put the parameters in the current scope."""
        statistics, seed = self._statistics(), generator.randint(2**31)
        for name, entry in self.parameters.items():
            if saved := self.saved.get(name):
                values = saved.values
            else:
                values = _drawn(name, entry, statistics.get(name), seed)
                self.extras.drawn[name] = f"{entry.initializer}{statistics.get(name)}"
            learns = name not in statistics and (saved is None or saved.learns)
            nn.parameter.set_parameter(name, arrays.variable(values, learns))
        return self

    def check(self) -> None:
        sizes = {name: tuple(entry.shape.dim) for name, entry in self.parameters.items()}
        for name, shape in sizes.items():
            if name in self.saved and self.saved[name].values.shape != shape:
                found = list(self.saved[name].values.shape)
                raise Flaw(
                    f"{name} is declared as {list(shape)} and saved as {found}. Save it again."
                )
            if min(shape, default=1) < 1:
                raise Flaw(f"the parameter {name} has shape {list(shape)}. Give it its sizes.")
        lacking = [name for name in sizes if name not in self.saved]
        if (total := sum(math.prod(sizes[name]) for name in lacking)) > LARGEST_DRAWN:
            raise Flaw(
                f"it has no values for {some(lacking)}: {total:,} numbers, and twinrun draws at "
                f"most {LARGEST_DRAWN:,}. Check their shapes, or save it with its parameters."
            )

    def _statistics(self) -> dict[str, float]:
        """The parameters that a function keeps up itself, with their usual starting values."""
        found: dict[str, float] = {}
        for _, entry, inputs, _ in self.steps:
            if entry and "BatchNormalization" in entry.type:
                param = entry.batch_normalization_param
                first = 3 - param.no_scale - param.no_bias
                found |= dict(zip(inputs[first : first + 2], (0.0, 1.0), strict=False))
            elif entry and entry.type == "MeanSubtraction":
                found |= dict.fromkeys(inputs[1:], 0.0)
        return found

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        values = {name: nn.parameter.get_parameter(name) for name in self.parameters} | inputs
        size, total = (
            next((variable.shape[0] for variable in inputs.values() if variable.shape), 1),
            0,
        )
        for name, entry, needs, makes in self.steps:
            made = [values[variable] for variable in needs]
            if entry is not None:
                made = _connect(name, entry, made, len(makes), size)
                self.extras.labels[made[0].parent] = name, f"{name} in {self.file}"
            values.update(zip(makes, made, strict=True))
            total += sum(math.prod(variable.shape) for variable in made)
        if total > _MOST_ELEMENTS:
            raise Flaw(
                f"its variables hold {total:,} numbers, and twinrun runs at most "
                f"{_MOST_ELEMENTS:,}. Pass a smaller batch with --inputs."
            )
        return {name: values[name] for name in self.results}


def _connect(name: str, entry: Any, inputs: list[Any], outputs: int, size: int) -> list[Any]:
    own = nnabla_pb2.Function()
    own.CopyFrom(entry)
    for field, settings in own.ListFields():
        if field.name.endswith("_param") and getattr(settings, "shape", None):
            # A first axis of -1 is the batch, as in NNabla's loader.
            settings.shape.dim[:1] = [size if n == -1 else n for n in settings.shape.dim[:1]]
    if not hasattr(nn.function, entry.type):
        raise Flaw(f"{name} is of type {entry.type!r}, which NNabla does not have. Mend that name.")
    try:
        function = private.function_of(own)
        made = function(*inputs, n_outputs=outputs, auto_forward=False)
    except (RuntimeError, ValueError, TypeError, OverflowError) as error:
        shapes = ", ".join(str(list(variable.shape)) for variable in inputs)
        why = " ".join(str(error).strip().splitlines()[-1:])
        raise Flaw(
            f"{name} ({entry.type}) does not take {shapes}: {why.rstrip('.')}. Mend its entry."
        ) from None
    return [*made] if isinstance(made, tuple) else [made]


def _drawn(name: str, entry: Any, statistic: float | None, seed: int) -> Array:
    shape = tuple(entry.shape.dim)
    generator = np.random.RandomState([seed, zlib.crc32(name.encode())])
    if initializer := private.initializer_of(entry, generator):
        values = np.array(initializer(shape=shape), np.float32)
        # NNabla saves a weight's own initializer as zeros, which would leave nothing to compare.
        if values.any() or entry.initializer.type == "Constant":
            return values
    if statistic is not None:
        return np.full(shape, statistic, np.float32)
    terms = math.prod(shape[1:]) if len(shape) > 2 else max(shape, default=1)
    return np.array(generator.standard_normal(shape) / math.sqrt(terms), np.float32)

"""The inputs of a network: the user's arrays, or drawn from its signature."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nnabla as nn
import numpy as np

from twinrun._backends.nnabla import arrays, private
from twinrun._backends.nnabla.files.reading import Flaw
from twinrun._backends.nnabla.graph import nodes_of
from twinrun._backends.shared.inputs import LARGEST_DRAWN, Slot, fit, read
from twinrun._errors import UsageError
from twinrun._side import Array, Shape

# Values pass through these unchanged.
_MOVES = {"Reshape", "Transpose", "Identity", "Slice", "Split", "Stack", "Concatenate", "Flip"}
_PROBABILITIES = {"BinaryCrossEntropy", "KLMultinomial", "Log", "CategoricalCrossEntropy"}
_BY_CLASS = {"SoftmaxCrossEntropy", "CategoricalCrossEntropy", "TopNError", "ConfusionMatrix"}


@dataclass(frozen=True)
class Use:
    """What the functions that read an input make of it."""

    choices: int | None = None  # it is an index below this
    positive: bool = False


def shapes_at(entries: Mapping[str, Any], size: int) -> dict[str, Shape]:
    shapes = {name: tuple(n if n > 0 else size for n in e.shape.dim) for name, e in entries.items()}
    if (total := sum(map(math.prod, shapes.values()))) > LARGEST_DRAWN:
        raise Flaw(
            f"its inputs hold {total:,} numbers, and twinrun draws at most {LARGEST_DRAWN:,}. "
            "Check their shapes, or pass them with --inputs."
        )
    return shapes


def uses_of(network: Any, shapes: Mapping[str, Shape]) -> dict[str, Use]:
    inputs = {name: nn.Variable(shape) for name, shape in shapes.items()}
    carried = {variable: {name} for name, variable in inputs.items()}
    uses = dict.fromkeys(inputs, Use())
    for node in nodes_of([*network(**inputs).values()], {}, {}):
        for position, variable in enumerate(node.inputs):
            names = carried.get(variable, set())
            for output in node.outputs if node.kind in _MOVES else ():
                carried.setdefault(output, set()).update(names)
            for name in names:
                known = [n for n in (uses[name].choices, _choices(node, position)) if n]
                positive = uses[name].positive or node.kind in _PROBABILITIES
                uses[name] = Use(min(known, default=None), positive)
    return uses


def _choices(node: Any, position: int) -> int | None:
    if (node.kind in _BY_CLASS or node.kind == "Gather") and position == 1:
        return int(node.inputs[0].shape[node.settings.get("axis", -1)])
    if node.kind == "Embed" and position == 0:
        return int(node.inputs[1].shape[0])
    if node.kind == "OneHot":
        return int(min(node.settings["shape"]))
    return 2 if node.kind == "SigmoidCrossEntropy" and position == 1 else None


def given_inputs(
    given: Path | Mapping[str, Any], entries: Mapping[str, Any], optional: Sequence[str]
) -> Mapping[str, Array]:
    source = str(given) if isinstance(given, Path) else "inputs"
    found = read(given) if isinstance(given, Path) else given
    slots = [
        Slot(name, np.dtype(np.float32), tuple(n if n > 0 else "" for n in entry.shape.dim))
        for name, entry in entries.items()
        if name in found or name not in optional
    ]
    return fit(found, slots, source)


def check_indices(values: Mapping[str, Array], uses: Mapping[str, Use]) -> None:
    """NNabla does not, and would read outside its arrays. It takes -1 for no label."""
    for name, array in values.items():
        most = uses[name].choices
        if most and not ((array >= -1) & (array < most)).all():
            raise UsageError(
                f"The input {name!r} has values from {array.min():g} to {array.max():g}, and picks "
                f"among {most:,} classes or rows. Give whole numbers from 0 to {most - 1}."
            )


@dataclass(frozen=True)
class Feed:
    """A case's `batch`. twinrun has seeded NumPy and NNabla for the step."""

    shapes: Mapping[str, Shape]
    uses: Mapping[str, Use]
    given: Mapping[str, Array]
    generators: Mapping[str, Any]  # entries, of the inputs that the file says how to make
    tracked: bool  # the inputs get gradients, so that a network without weights has a backward pass

    def __call__(self, step: int) -> tuple[dict[str, Any], None]:
        inputs = {}
        for name, use in self.uses.items():
            values = self.given[name] if name in self.given else self._drawn(name, use)
            tracked = self.tracked and not (use.choices or name in self.generators)
            inputs[name] = arrays.variable(np.asarray(values, np.float32), tracked)
        return inputs, None

    def _drawn(self, name: str, use: Use) -> Any:
        shape = self.shapes[name]
        if name in self.generators:
            return private.generator_of(self.generators[name])(shape)
        if use.choices:
            return np.random.randint(use.choices, size=shape)
        return (
            np.random.uniform(0.05, 0.95, shape)
            if use.positive
            else np.random.standard_normal(shape)
        )

"""Run a step with a spike in its gradients, and measure what reaches the optimizer."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from twinrun._compare.lockstep.hooks import Listener
from twinrun._compare.lockstep.runner import Runner
from twinrun._side import Array, Draw, Plan, Reading, Role, Seen, Site

_NO_UPDATE = Plan(update=False, tries_clipping=True)


class Applied(NamedTuple):
    """The gradients as the optimizers get them, in measures that no fusing or renaming moves."""

    norm: float
    total: float  # of the magnitudes
    largest: float
    elements: int
    readings: tuple[Reading, ...]

    @property
    def sizes(self) -> tuple[float, float, float]:
        return self.norm, self.total, self.largest

    @property
    def typical(self) -> float:
        return self.norm / math.sqrt(self.elements)


class Spike(Listener):
    """Changes the gradients of a step by one number."""

    def __init__(self, number: float, draws: dict[int, Draw] | None) -> None:
        super().__init__(draws, recalls=False)
        self._number = number
        self._parts: list[tuple[float, float, float, int]] = []

    def applied(self, runner: Runner, step: int) -> Applied | None:
        """Run the step. None if no finite gradient reaches an optimizer."""
        with np.errstate(all="ignore"):
            run = runner.side.run(step, runner.state, runner.batch, _NO_UPDATE, self)
        squares, total, _, count = np.sum([(0, 0, 0, 0), *self._parts], axis=0)
        if run.failure or not 0 < squares < math.inf:
            return None
        largest = max(part[2] for part in self._parts)
        return Applied(math.sqrt(squares), total, largest, int(count), run.readings)

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        arrays = {slot: np.asarray(a) for slot, a in seen.arrays.items() if a is not None}
        for array in arrays.values() if site.role is Role.APPLIED_GRADIENT else ():
            sizes = np.abs(array).astype(np.float64).ravel()
            self._parts.append((sizes @ sizes, sizes.sum(), sizes.max(initial=0), sizes.size))
        return self._changed(site, arrays)

    def _changed(self, site: Site, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        raise NotImplementedError


class AtOutputs(Spike):
    """Scales the gradient of the model's output, so the weights' keep their signs and shares."""

    def _changed(self, site: Site, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        enters = site.role is Role.OUTPUT_GRADIENT and self.trace.callers.get(site.call) is None
        scaled = arrays if enters else {}
        return {slot: (a * self._number).astype(a.dtype) for slot, a in scaled.items()}


class AtWeights(Spike):
    """Fills the weights' gradients, which needs no backward pass that can be run again."""

    def _changed(self, site: Site, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        filled = arrays if site.role is Role.GRADIENT else {}
        return {slot: np.full_like(array, self._number) for slot, array in filled.items()}

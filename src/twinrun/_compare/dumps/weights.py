"""An engine's weights. Under quantization, a wrong one may act too faintly to show."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from twinrun._compare import paths
from twinrun._compare.dumps import words
from twinrun._compare.dumps.boundaries import tensor_name
from twinrun._compare.dumps.counterparts import Counterparts, Pair, is_matrix
from twinrun._compare.dumps.judging import Judge
from twinrun._compare.dumps.unread import Probe, idle_weights, short_tables, unread_weights
from twinrun._dump import Dump, Grid, Quantization
from twinrun._judge import limits
from twinrun._judge.distance import distance, size
from twinrun._judge.quantized import factors, grids_of, is_unlike_noise, keeps_order, quantizations
from twinrun._judge.verdict import Unseen
from twinrun._report import Finding
from twinrun._side import Array, Role

_HIDDEN = "and quantization's noise may hide the effect"


@dataclass(frozen=True)
class _Fault:
    name: str
    error: float
    factor: float | None  # if it is the reference's times this, and rounded


def other_weights(
    judge: Judge, dump: Dump, is_ignored: Callable[[str], bool]
) -> Iterator[Finding | Unseen]:
    """Name those that are not the reference's, rounded.

    A wrong scale is a finding. Any other change may be meant, as under GPTQ.
    """
    if judge.reference.step or dump.weights is None:
        return
    if dump.quantization is None:
        yield from unread_weights(judge.reference, dump.weights())
        return
    weights = _Weights(judge, dump.quantization)
    faults = {f.name: f for alias, held in dump.weights() for f in weights.judge(alias, held)}
    for name, fault in faults.items():
        if fault.factor:
            yield _finding(fault, judge)
        else:
            far = f"{fault.error:.1e} away, and " * math.isfinite(fault.error)
            why = f"the candidate's is {far}not this one rounded"
            yield Unseen(name, f"{why}, {_HIDDEN}")
    probe, lacking = Probe(judge.reference), [*weights.lacking(is_ignored)]
    yield from short_tables(probe, weights.counterparts)
    for name in (name for name in lacking if name not in faults):
        yield Unseen(name, f"none of the candidate's weights has its values, {_HIDDEN}")
    yield from idle_weights(probe, weights.counterparts, {*faults, *lacking})


def _finding(fault: _Fault, judge: Judge) -> Finding:
    details = (
        f"the candidate's {fault.name} is {fault.factor:.3f} times the reference's",
        "rounding does not change a weight's size: check its scale",
    )
    where = paths.parent(fault.name)
    return words.placed(judge.reference, where, fault.name, details, error=fault.error)


class _Weights:
    def __init__(self, judge: Judge, quantization: Quantization) -> None:
        self._judge, self.counterparts = judge, Counterparts(judge.reference)
        shapes = {name: form.shape for name, form in self.counterparts.own.items()}
        self._grids = grids_of(shapes, quantization)
        self._default = Grid(8) if quantization.is_static else None
        self._outputs = {
            key.site.path: stored
            for key, stored in reversed(judge.reference.boundaries.stored.items())
            if key.site.role is Role.OUTPUT
        }

    def judge(self, alias: str, held: Array) -> list[_Fault]:
        return self.counterparts.explain(alias, np.asarray(held, np.float32), self._fault)[0]

    def _sound(self, pair: Pair, whole: Array, held: Array) -> list[Array]:
        """Quantize the reference's weight, among those with which it may share a scale."""
        if not (grid := self._grids.get(pair.form.names[0], self._default)):
            return [pair.reference.of(whole)]
        if held.size <= whole.size:
            return [*map(pair.reference.of, quantizations(whole, grid))]
        pair.candidate.of(fused := held.copy())[:] = pair.reference.of(whole)
        return [*map(pair.candidate.of, quantizations(fused, grid))]

    def _fault(self, pair: Pair, held: Array) -> _Fault | None:
        name, whole = pair.form.names[0], np.asarray(pair.form.load(), np.float32)
        exact, given = pair.reference.of(whole), pair.candidate.of(held)
        found, least = distance(given, exact), limits.ENGINE_FLOORS * self._judge.unit
        if found.relative <= least or self._is_negligible(name, found.error.rms):
            return None
        sound = self._sound(pair, whole, held)
        line = max(least, *(limits.ENGINE_FLOORS * distance(s, exact).relative for s in sound))

        def is_rounded(values: Array) -> bool:
            return distance(values, exact).relative <= line and any(
                not is_unlike_noise(exact, values, each)
                and not any(factors(exact, values, each, axis).size for axis in (None, 0, 1))
                for each in sound
            )

        if is_rounded(given):
            grid = self._grids.get(name)
            is_stale = grid and is_matrix(exact.shape) and not keeps_order(exact, given, grid)
            return _Fault(name, found.relative, None) if is_stale else None
        factor = float(np.vdot(given, exact) / (np.vdot(exact, exact) or math.inf))
        is_near = abs(factor - 1) < limits.WRONG_SCALE and is_matrix(exact.shape)
        is_scaled = is_near and all(factors(exact, given, each, None).size for each in sound)
        is_scaled = is_scaled and is_rounded(given / np.float32(factor))
        return _Fault(name, found.relative, factor if is_scaled else None)

    def _is_negligible(self, name: str, error: float) -> bool:
        """Whether a bias is off by less than its layer's output is rounded, as one in int32 is."""
        output = self._outputs.get(paths.parent(name))
        if not output or is_matrix(self.counterparts.own[name].shape):
            return False
        is_added = bool(self.counterparts.matrices_beside(name))
        return is_added and error <= self._judge.unit * size(output.load()).rms

    def lacking(self, is_ignored: Callable[[str], bool]) -> Iterator[str]:
        """List the layers' weights that none of the candidate's stands for.

        A converter may fold a table that is only looked up, or a weight outside the layers.
        A layer that runs after every result that counts, as an ignored pooler does, may be absent.
        """
        reference = self._judge.reference
        tensors, boundaries = reference.runner.side.structure.tensors, reference.boundaries
        callers = {call.path for call in boundaries.trace.callers.values() if call}
        wanted = (key for key in boundaries.results if not is_ignored(tensor_name(key)))
        end = max(
            (boundaries.order(boundaries.first.get(key, key)) for key in wanted), default=math.inf
        )
        inputs = (key for key in boundaries.stored if key.site.role is Role.INPUT)
        layers = {key.site.path for key in inputs if boundaries.order(key) <= end} - callers
        for name, form in self.counterparts.own.items():
            if (
                name in self.counterparts.found
                or paths.parent(name) not in layers
                or not tensors[name].is_weight
            ):
                continue
            values = form.load()
            is_setting = boundaries.is_graph and values.size < limits.TELLING_ELEMENTS
            acts = (values != 1).any() and values.any() and not is_setting
            if acts and not self._is_negligible(name, size(values).rms):
                yield name

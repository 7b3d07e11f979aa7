"""One batch through two graphs in lockstep: every shared tensor is made from the reference's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from twinrun._compare.constants import changed_constants
from twinrun._compare.graphs.matching import Ran, changed_meaning, match
from twinrun._compare.slots import same_kind
from twinrun._dtypes import rounded
from twinrun._graph import Arrays, Node, Wide
from twinrun._judge import limits
from twinrun._judge.distance import Norms, is_float, is_near, size, unit
from twinrun._judge.rounded import is_rounded, is_same_number
from twinrun._judge.ruling import GUILTY, Context, Outcome, Ruling, Sample, judge
from twinrun._judge.update import changed_settings
from twinrun._side import Array
from twinrun._trace.store import digest

# Activations and comparisons whose constants act only on values that a batch may lack.
_PIECEWISE = (
    *("Celu", "Clip", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "Shrink", "ThresholdedRelu"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
)


@dataclass(frozen=True)
class Twin:
    """A tensor that both graphs make, and the nodes with which each makes it."""

    name: str  # the reference's
    own_name: str
    nodes: list[Node]
    own_nodes: list[Node]
    sample: Sample
    ruling: Ruling = Ruling(Outcome.ROUNDING)  # noqa: RUF009
    settings: tuple[str, ...] = ()
    reset: Node | None = None  # one whose other constants make another function, whatever the error

    @property
    def is_guilty(self) -> bool:
        return self.ruling.outcome in GUILTY

    @property
    def is_quantized(self) -> bool:
        """On one side only, and with an error that this may have made."""
        reference, candidate = (
            any(n.quantizes for n in nodes) for nodes in (self.nodes, self.own_nodes)
        )
        return (
            reference != candidate and self.reset is None and 0 < (self.ruling.error or 0) < np.inf
        )

    @property
    def culprit(self) -> Node:
        return self.reset or self.nodes[-1]

    @cached_property
    def identical(self) -> bool:
        return digest(self.sample.reference) == digest(self.sample.candidate)


def precision(*arrays: Array) -> float:
    return max((unit(a.dtype) for a in arrays if is_float(a.dtype)), default=limits.FLOAT32)


def in_lockstep(
    reference: Ran, candidate: Ran, ends: Mapping[str, str]
) -> tuple["GraphTrial", list[Twin]]:
    """A trial of two graphs, and its rulings. `ends` pairs their inputs and outputs."""
    trial = GraphTrial(reference, candidate, ends)
    judged = trial.judge()
    if trial.healed and any(twin.is_guilty for twin in judged):
        # An error that only thins out on its way to the outputs was not made up for.
        closer = GraphTrial(reference, candidate, ends, limits.ACCURATE_SHARE)
        again = closer.judge() if closer.healed < trial.healed else []
        if any(twin.is_guilty for twin in again):
            return closer, again
    return trial, judged


class GraphTrial:
    def __init__(
        self,
        reference: Ran,
        candidate: Ran,
        ends: Mapping[str, str],
        share: float = limits.SAME_MEANING,
    ) -> None:
        self.reference, self.candidate = reference, candidate
        paired = match(reference, candidate, ends)
        self.healed = changed_meaning(reference, candidate, paired, share)
        self.edge = {
            cand: ref
            for cand, ref in paired.items()
            if cand not in self.healed and cand in candidate.tensors and ref in reference.tensors
        }
        self._given = {
            cand: reference.tensors[ref]
            for cand, ref in self.edge.items()
            if reference.tensors[ref].shape == candidate.tensors[cand].shape
            and same_kind(reference.tensors[ref], candidate.tensors[cand])
        }
        self._ref_edge = {self.edge[array] for array in self._given}
        self._made = candidate.graph.run(
            {n: a.astype(candidate.tensors[n].dtype, copy=False) for n, a in self._given.items()}
        )
        self.steered = {**self._made, **self._given}  # what the candidate's nodes read
        self._types = reference.listing.types | candidate.listing.types
        self._changes = changed_constants(reference.listing, candidate.listing)
        ranks = {name: rank for rank, name in enumerate(reference.makers)}
        made = (
            candidate
            for candidate, reference in self.edge.items()
            if reference in ranks and candidate in self._made
        )
        self.twins = [self._twin(name) for name in sorted(made, key=lambda n: ranks[self.edge[n]])]

    def _twin(self, candidate_name: str) -> Twin:
        name = self.edge[candidate_name]
        nodes = self.reference.segment(name, self._ref_edge)
        own_nodes = self.candidate.segment(candidate_name, self._given)
        sample = Sample(self.reference.tensors[name], self._made[candidate_name])
        settings = self._settings(nodes, own_nodes)
        reset = nodes[0] if settings and len(nodes) == 1 and nodes[0].kind in _PIECEWISE else None
        for change in self._changes:
            if found := next((n for n in nodes if n.name == change.reference.place), None):
                reset, settings = found, settings or (str(change),)
        return Twin(name, candidate_name, nodes, own_nodes, sample, settings=settings, reset=reset)

    def _settings(self, nodes: list[Node], own_nodes: list[Node]) -> tuple[str, ...]:
        """Attributes and constants that differ, where the two sides have the same operators."""
        if [node.kind for node in nodes] != [node.kind for node in own_nodes]:
            return ()
        found: list[str] = []
        for reference, candidate in zip(nodes, own_nodes, strict=True):
            absent = dict.fromkeys([*reference.settings, *candidate.settings])
            same = {
                name: old
                for name, old in reference.settings.items()
                if isinstance(old, float)
                and isinstance(new := candidate.settings.get(name), float)
                and is_same_number(old, new, self._types)
            }
            found += changed_settings(
                {**absent, **reference.settings}, {**absent, **candidate.settings, **same}
            )
            for names in zip(reference.inputs, candidate.inputs, strict=False):
                a = self.reference.graph.constants.get(names[0])
                b = self.candidate.graph.constants.get(names[1])
                if a is None or b is None or a.size != b.size:
                    continue
                if not (is_near(b.reshape(a.shape), a, limits.START_UNITS) or is_rounded(a, b)):
                    values = (
                        f"{a.item():.7g} -> {b.item():.7g}" if a.size == 1 else "has other values"
                    )
                    found.append(f"{names[0]} {values}")
        return tuple(found)

    def judge(self) -> list[Twin]:
        """Rule on each tensor whose bits or settings differ."""
        twins = [twin for twin in self.twins if twin.settings or not twin.identical]
        if not twins:
            return []
        reference, candidate = self.reference, self.candidate
        given = {name: reference.tensors[name] for name in self._ref_edge}
        nodes = [node for twin in twins for node in twin.nodes]
        exact = reference.graph.run_wide(given, nodes, reference.tensors)
        nodes = [node for twin in twins for node in twin.own_nodes]
        restored = {name: array for twin in twins for name, array in self._unrounded(twin)}
        wide = candidate.graph.run_wide({**restored, **self._given}, nodes, self._made)
        modelled = self._modelled(twins, given)
        twins = [replace(t, sample=replace(t.sample, modelled=modelled.get(t.name))) for t in twins]
        return [self._rule(twin, exact, wide, restored) for twin in twins]

    def _narrow_type(self, twin: Twin) -> np.dtype[Any] | None:
        """The type in which the candidate makes a tensor, if it is coarser than the reference's."""
        held = (array for node in twin.own_nodes for array in node.held)
        types = [a.dtype for a in (*_touched(self.candidate, twin.own_nodes), *held)]
        types += [a.dtype for a in _named_constants(self.candidate, twin.own_nodes).values()]
        types += [dtype for dtype in [self.candidate.graph.stored_type] if dtype is not None]
        coarsest = max(filter(is_float, types), key=unit, default=None)
        is_coarser = coarsest is not None and unit(coarsest) > precision(twin.sample.reference)
        return coarsest if is_coarser else None

    def _modelled(self, twins: list[Twin], given: Arrays) -> Arrays:
        """The reference's tensors from inputs that are rounded as a narrower candidate's are.

        A mean that is nearly zero loses far more by that than one rounding unit.
        """
        found: dict[str, Array] = {}
        types = {twin.name: self._narrow_type(twin) for twin in twins}
        for narrow in {dtype for dtype in types.values() if dtype is not None}:
            chosen = [twin for twin in twins if types[twin.name] is narrow]
            nodes = [node for twin in chosen for node in twin.nodes]
            read = {name: given[name] for node in nodes for name in node.inputs if name in given}
            read |= _named_constants(self.reference, nodes)
            given_so = {name: rounded(array, narrow) for name, array in read.items()}
            made = self.reference.graph.run_wide(given_so, nodes, self.reference.tensors).tensors
            for twin in (twin for twin in chosen if is_float(twin.sample.reference.dtype)):
                if twin.name in made and made[twin.name].shape == twin.sample.reference.shape:
                    found[twin.name] = made[twin.name]
        return found

    def _unrounded(self, twin: Twin) -> Iterator[tuple[str, Array]]:
        """The reference's values for the constants that the candidate holds in another type.

        With them, float64 is as sharp for a float16 file as for any other.
        """
        reference = _named_constants(self.reference, twin.nodes).values()
        for name, candidate in _named_constants(self.candidate, twin.own_nodes).items():
            stored = self.candidate.graph.stored_type
            if (
                stored is not None
                and is_float(candidate.dtype)
                and np.array_equal(candidate, rounded(candidate, stored))
            ):
                candidate = rounded(candidate, stored)
            others = (
                a for a in reference if a.dtype != candidate.dtype and is_rounded(a, candidate)
            )
            if (found := next(others, None)) is not None:
                yield name, found.reshape(candidate.shape)

    def _starts_apart(self, twin: Twin) -> bool:
        """Whether one side is given a float that the other computes, and so only one rounds."""
        reference = {n for node in twin.nodes for n in node.inputs if n in self._ref_edge}
        candidate = {
            self.edge[n] for node in twin.own_nodes for n in node.inputs if n in self._given
        }
        return any(
            name in self.reference.makers and is_float(self.reference.tensors[name].dtype)
            for name in reference ^ candidate
        )

    def _rule(self, twin: Twin, exact: Wide, wide: Wide, restored: Arrays) -> Twin:
        reference, candidate = twin.sample.reference, twin.sample.candidate
        if reference.shape != candidate.shape or not same_kind(reference, candidate):
            return replace(twin, ruling=Ruling(Outcome.PLAIN))
        sample = replace(
            twin.sample,
            wide_reference=exact.tensors.get(twin.name),
            wide_candidate=wide.tensors.get(twin.own_name),
        )
        sides = (self.reference, twin.nodes, exact), (self.candidate, twin.own_nodes, wide)
        stuck = any(node.name in run.not_upcasted for _, nodes, run in sides for node in nodes)
        if stuck:
            # An operator of the runtime's own has no float64, so only the real run can be judged.
            sample = sample.without_float64()
        ref_tensors, cand_tensors = (_touched(ran, nodes) for ran, nodes, _ in sides)
        ref_constants = _constants(self.reference, twin.nodes, {})
        cand_constants = _constants(self.candidate, twin.own_nodes, restored)
        narrow = self._narrow_type(twin)
        has_bodies = any(self.reference.graph.bodies(n, self.reference.tensors) for n in twin.nodes)
        # Over several nodes, other constants may be one factor that has moved.
        is_alone = len(twin.nodes) == 1 and not has_bodies
        is_reset = bool(twin.settings) and is_alone
        context = Context(
            precision=max(
                precision(*ref_tensors, *cand_tensors), 0 if narrow is None else unit(narrow)
            ),
            narrowed=narrow is not None,
            terms=max(
                (ran.graph.terms(node, ran.tensors) for ran, nodes, _ in sides for node in nodes),
                default=1,
            ),
            floors=limits.KERNEL_FLOORS if is_alone else limits.OPAQUE_FLOORS,
            rounded_constants=(ref_constants != cand_constants or self._starts_apart(twin))
            and not is_reset,
            scale=lambda: _scale(ref_tensors),
        )
        ruling = judge(sample, context)
        trips = [_round_trip(ran, nodes) for ran, nodes, _ in sides]
        if trips[0] != trips[1] and (ruling.error or 0) > limits.UNHOOKED_FLOORS * limits.FLOAT32:
            change = f"a round trip through {trips[0] or 'none'} -> {trips[1] or 'none'}"
            twin = replace(twin, settings=(*twin.settings, change))
            if ruling.outcome not in GUILTY:
                ruling = Ruling(Outcome.PLAIN, ruling.error)
        if twin.reset and ruling.outcome not in GUILTY:
            ruling = replace(ruling, outcome=Outcome.PLAIN)
        return replace(twin, sample=sample, ruling=ruling)


def _touched(ran: Ran, nodes: list[Node]) -> list[Array]:
    names = (name for node in nodes for name in (*node.inputs, *node.outputs))
    return [ran.tensors[name] for name in names if name in ran.tensors]


def _round_trip(ran: Ran, nodes: list[Node]) -> str | None:
    """A 16-bit type that these nodes cast to, and in which their graph computes nothing."""
    casts = [node for node in nodes if node.kind == "Cast"]
    types = {a.dtype for a in _touched(ran, casts) if is_float(a.dtype) and a.dtype.itemsize == 2}
    if types:
        others = _touched(ran, [node for node in ran.graph.nodes if node.kind != "Cast"])
        ends = (ran.tensors[n] for n in (*ran.graph.inputs, *ran.graph.outputs) if n in ran.tensors)
        types -= {a.dtype for a in (*others, *ends, *ran.graph.constants.values())}
    return next((dtype.name for dtype in types), None)


def _named_constants(ran: Ran, nodes: list[Node]) -> Arrays:
    constants = ran.graph.constants
    return {name: constants[name] for node in nodes for name in node.inputs if name in constants}


def _constants(ran: Ran, nodes: list[Node], restored: Arrays) -> set[bytes]:
    """The values of a segment's float constants, in whatever order or shape they are held."""
    arrays = [restored.get(name, value) for name, value in _named_constants(ran, nodes).items()]
    arrays += [array for node in nodes for array in node.held]
    arrays += [
        np.array(v, np.float32) for n in nodes for v in n.settings.values() if isinstance(v, float)
    ]
    floats = (a for a in arrays if is_float(a.dtype) and not (a.size == 1 and a.item() in (0, 1)))
    return {digest(np.sort(array, axis=None)) for array in floats}


def _scale(arrays: list[Array]) -> Norms:
    scale = Norms()
    for array in arrays:
        scale = scale.at_least(size(array)) if is_float(array.dtype) else scale
    return scale

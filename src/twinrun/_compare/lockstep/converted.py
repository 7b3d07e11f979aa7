"""Weights that are meant to differ, as a conversion has permuted, folded or merged them.

A module that holds such weights is unpaired, and keeps them. The module around it then shows
whether the conversion is right. A weight counts as converted only if something near it differs
too, and if its difference shows in this step: a wrong row that no token reads is no conversion.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from twinrun._compare import paths, state
from twinrun._compare.blackbox.outer import OUTER, Means, Outer, settle
from twinrun._compare.blackbox.scores import scores_behind
from twinrun._compare.converted_weights import Link, find_permutation
from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.faults import Fault
from twinrun._compare.lockstep.follower import UNTOUCHED_FORWARD, Comparison, Scope
from twinrun._compare.lockstep.hooks import Recorder
from twinrun._compare.lockstep.stage import Stage, plan_for
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._compare.pairing import Pairing
from twinrun._compare.state import Given, distance_between
from twinrun._graph import Float64
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float
from twinrun._judge.update import changed_settings
from twinrun._judge.verdict import Unseen
from twinrun._messages import Message, Note
from twinrun._report import Phase, some
from twinrun._side import WEIGHT_GRADIENTS, Role, Snapshot
from twinrun._trace.store import Store

_FORWARD = Scope(backward=False, steered=False)
_DEEPEST_BLOCK = 4


@dataclass(frozen=True)
class Conversion:
    """A first step's stage in which the candidate keeps its converted weights."""

    stage: Stage
    weights: frozenset[str]  # the reference's names for them


def find(
    first: Result, own: Snapshot, wrong: Sequence[Given], lone: Collection[str]
) -> Conversion | None:
    """Choose the weights that may be converted.

    Args:
        first: The first step, in which the candidate was given the reference's weights.
        own: The state with which the candidate came.
        wrong: The tensors that differed in it.
        lone: The weights that only one side has, in the reference's modules.
    """
    restructured = {*map(paths.parent, lone), *_called_on_one_side(first.trial)}
    around = {outer for path in restructured for outer in paths.outwards(path)}
    stage, by_holder = first.trial.stage, _differing(first.trial.stage, own, wrong, around)
    blamed = {f.owner for f in first.faults if f.phase is Phase.FORWARD and f.owner is not None}
    suspects = [holder for holder in by_holder if {*by_holder, *blamed} - {holder} or restructured]
    permuted = {holder: _permutations(stage.pairing, by_holder[holder]) for holder in suspects}
    beside = {h for h in suspects if paths.parent(h) in around}
    stage = replace(stage, candidate=replace(stage.candidate, state=own))
    is_plain = all(holder in beside or permuted[holder] for holder in suspects)
    if not (is_plain or _outputs_agree(stage) or _some_block_agrees(stage, suspects)):
        suspects = [holder for holder in suspects if holder in beside or permuted[holder]]
    if not suspects or (trial := Trial(stage, _FORWARD, stage.record(_FORWARD))).run.failure:
        return None
    gross = max(limits.REFACTOR_SHARE, limits.KERNEL_FLOORS * trial.precision)
    holders = {h for h in suspects if h and _effect(trial, h) > (0 if h in beside else gross)}
    if not holders:
        return None
    weights = frozenset(given.name for holder in holders for given in by_holder[holder])
    links = {name: link for holder in holders for name, link in permuted[holder].items()}
    units = {*map(paths.parent, holders)}
    holders |= {path for path in map(paths.parent, lone) if path and paths.parent(path) in units}
    pairing = _unpaired(stage.pairing, holders, weights, links)
    aligned = state.align_state(stage.reference.state, own, pairing, first.trial.structure)
    stage = replace(stage, candidate=replace(stage.candidate, state=aligned), pairing=pairing)
    return Conversion(replace(stage, draws={}), weights)


def _differing(
    stage: Stage, own: Snapshot, wrong: Sequence[Given], around: Collection[str]
) -> dict[str, list[Given]]:
    """Group the differing weights by module. The modules in `around` have another structure."""
    names, by_holder = {given.name for given in wrong}, defaultdict(list)
    for given in state.paired_state(stage.reference.state, own, stage.pairing):
        # Merging a small adapter moves a 16-bit weight by hardly more than its rounding.
        is_merged = paths.parent(paths.parent(given.name)) in around and _differs_in_one_type(given)
        if given.fits and (given.name in names or is_merged):
            by_holder[paths.parent(given.name)].append(given)
    return by_holder


def _differs_in_one_type(given: Given) -> bool:
    types = {stored.dtype for stored in (given.reference, given.candidate) if stored}
    return not given.identical and len(types) == 1


def _called_on_one_side(trial: Trial) -> set[str]:
    pairing = trial.stage.pairing
    called = {pairing.modules.get(call.path) for call in trial.follower.trace.callers}
    holders = {paths.parent(name) for name in trial.structure.tensors}
    return holders.intersection(call.path for call in trial.recording.trace.callers) - called


def _apart(pair: Comparison) -> float:
    found = None if pair.identical else distance_between(pair.reference, pair.candidate)
    return 0.0 if pair.identical else found.relative if found and not found.misplaced else np.inf


def _effect(trial: Trial, holder: str) -> float:
    """Measure how far a module's own weights move its results, on the reference's inputs."""
    owner = trial.owners.of_module(holder)
    made = (t for t in trial.tensors if t.owner == owner and t.phase is Phase.FORWARD)
    return max((_apart(tensor.comparison) for tensor in made), default=0.0)


def _outputs_agree(stage: Stage) -> bool:
    trial = Trial(stage, UNTOUCHED_FORWARD, stage.record(UNTOUCHED_FORWARD))
    return not trial.follower.misfits and _agrees(trial, None)


def _agrees(trial: Trial, path: str | None) -> bool:
    """Whether one module, or with None each that was hooked, gives the reference's floats."""
    made = (t for t in trial.tensors if t.key.site.role is Role.OUTPUT)
    outputs = [t.comparison for t in made if path in (None, t.key.site.path)]
    has_floats = any(c.reference and is_float(c.reference.dtype) for c in outputs)
    allowed = max(limits.ACCURATE_SHARE, limits.KERNEL_FLOORS * trial.precision)
    return has_floats and not trial.run.failure and all(_apart(c) <= allowed for c in outputs)


def _some_block_agrees(stage: Stage, holders: Collection[str]) -> bool:
    """Whether other weights cancel in some module. Then a wrong one elsewhere is a conversion's."""
    counts = Counter(outer for holder in holders for outer in paths.outwards(holder)[1:-1])
    blocks = {path for path, number in counts.items() if number > 1}
    for depth in range(1, _DEEPEST_BLOCK + 1) if blocks else ():
        trial = Trial(stage, scope := replace(_FORWARD, depth=depth), stage.record(scope))
        if trial.precision > limits.FLOAT32:
            return False  # a residual stream would hide other weights altogether
        callers = trial.recording.trace.callers
        whole = {call.path for call in callers} - {by.path for by in callers.values() if by}
        if any(_agrees(trial, path) for path in blocks & whole):
            return True
    return False


def _permutations(pairing: Pairing, wrong: Sequence[Given]) -> dict[str, Link]:
    """Link one module's tensors anew if all that differ are permuted. A bias follows its weight."""
    names = {link.names[0]: name for name, link in pairing.tensors.items() if not link.arrange}
    links: dict[str, Link] = {}
    for given in sorted(wrong, key=lambda g: -len(g.reference.shape if g.reference else ())):
        assert given.reference and given.candidate
        if (link := links.get(names.get(given.name, ""))) and link.arrange:
            if np.array_equal(link.arrange([given.reference.load()]), given.candidate.load()):
                continue
            return {}
        found = find_permutation(given.candidate.load(), {given.name: given.reference})
        if not (found and given.name in names):
            return {}
        links[names[given.name]], bias = found[0], paths.join(paths.parent(given.name), "bias")
        if found[1] and bias in names and bias != given.name:
            links[names[bias]] = replace(found[1], names=(bias,))
    return links


def _unpaired(
    pairing: Pairing, holders: Collection[str], weights: Collection[str], links: dict[str, Link]
) -> Pairing:
    tensors = {name: link for name, link in pairing.tensors.items() if link.names[0] not in weights}
    modules, taken = {}, {*pairing.modules.values()}
    for path, twin in pairing.modules.items():
        # A layer that an adapter was merged into stands for the adapter's wrapper.
        wrapper = paths.parent(twin)
        if twin not in holders:
            modules[path] = twin
        elif wrapper not in taken and paths.last(wrapper) == paths.last(path):
            modules[path] = wrapper
    return replace(pairing, modules=modules, tensors=tensors | links)


def judge_scores(stage: Stage) -> list[Tensor] | None:
    """Judge the floats behind the model's integers, where a converted layer makes them."""
    scores = scores_behind(Outer(stage, stage.record(OUTER)).trial)
    if scores.unseen or not scores.stage:
        return None
    outer = Outer(scores.stage, scores.stage.record(OUTER))
    return settle(outer, Means(Float64.ROUNDED, has_own_weights=True), ())


def note(result: Result, weights: Collection[str]) -> Message:
    """Name the converted weights. Their own rounding may hide an error, most of all in 16 bits."""
    owners = {result.trial.owners.of_module(paths.parent(name)) for name in weights}
    judged = (t for t in (*result.judged, *result.rejudged) if t.phase is Phase.FORWARD)
    lines = (t.ruling.formula_line or 0 for t in judged if t.owner in owners)
    text = f"taken as converted, and judged by the modules around them: {some(sorted(weights))}"
    if (line := max(lines, default=0)) > limits.REFACTOR_SHARE:
        text += f"; rounding them may hide a scattered error of up to {line:.0e} of those outputs"
    return Note.WEIGHTS_NOT_COPIED(text)


def hidden_by_rounding(result: Result) -> Iterator[Unseen]:
    """Name what is known to differ, and may act too faintly to show beside 16-bit weights."""
    trial, advice = result.trial, "which rounding may hide; convert and check in float32"
    if trial.precision <= limits.FLOAT32:
        return
    others = trial.stage.candidate.side.structure.modules
    for path, info in trial.structure.modules.items():
        numbers = {name: value for name, value in info.settings.items() if isinstance(value, float)}
        if path in others and (changed := changed_settings(numbers, others[path].settings)):
            yield Unseen(path, f"its settings differ ({', '.join(changed)}), {advice}")
    errors = _free_input_errors(trial.stage)
    usual = statistics.median([0.0, *(error for _, error in errors)])
    for path, error in errors:
        if error > max(limits.NARROW_FLOORS * trial.precision, limits.INHERITED_GROWTH * usual):
            why = f"its weights are the reference's, and its input is off by {error:.1e}"
            yield Unseen(path, f"{why}, {advice}")
        else:
            usual = max(usual, error)


def _free_input_errors(stage: Stage) -> list[tuple[str, float]]:
    """Compare the inputs of the layers whose weights are not converted, with nothing replaced."""
    runner, hook, reference = stage.candidate, Recorder(Store()), stage.record(_FORWARD).trace
    runner.side.run(stage.step, runner.state, runner.batch, plan_for(_FORWARD), hook)
    tensors, twins = runner.side.structure.tensors, stage.pairing.modules
    holders = {paths.parent(name) for name, info in tensors.items() if info.is_weight}
    found = []
    for site in (site for site in hook.trace.sites if site.role is Role.INPUT):
        if site.path in holders and site.path in twins:
            twin = site._replace(path=twins[site.path])
            pairs = zip(
                reference.inputs(twin.call).values(),
                hook.trace.inputs(site.call).values(),
                strict=False,
            )
            gaps = filter(None, (distance_between(*pair) for pair in pairs))
            found += [(twin.path, gap.relative) for gap in gaps]
    return found


def with_weights_named(fault: Fault, weights: Collection[str]) -> Fault:
    """Name the converted weights that a wrong forward pass has used."""
    owners = fault.trial.owners
    rearranged = (
        n for k in fault.trial.stage.pairing.tensors.values() if k.permutes for n in k.names
    )
    used = [
        name
        for name in dict.fromkeys([*sorted(weights), *rearranged])
        if owners.of_module(paths.parent(name)) == fault.owner
    ]
    if fault.phase is not Phase.FORWARD or not used:
        return fault
    biases = [name for name in used if paths.last(name) == "bias"]
    if biases and _is_an_offset(fault):
        return fault.remark(
            f"each channel is off by a constant, so check how {some(biases)} was converted"
        )
    return fault.remark(f"the candidate kept its own {some(used)}: check how that was converted")


def _is_an_offset(fault: Fault) -> bool:
    exact, twin = fault.tensors[0].wide
    if not (exact and twin and exact.shape == twin.shape and len(exact.shape) > 1):
        return False
    error = np.asarray(twin.load()) - np.asarray(exact.load())
    rows = (np.moveaxis(error, axis, -1).reshape(-1, error.shape[axis]) for axis in (1, -1))
    return any(len(r) > 1 and r.std(0).max() < limits.REFACTOR_SHARE * abs(r).max() for r in rows)


def permuted_gradients(faults: Sequence[Fault]) -> Iterator[str]:
    """Name the weights whose gradients differ only in order, as a norm's in a permuted path."""
    for tensor in (t for f in faults for t in f.tensors if t.key.site.role in WEIGHT_GRADIENTS):
        pair = tensor.comparison.reference, tensor.comparison.candidate
        if pair[0] and pair[1] and pair[0].shape == pair[1].shape:
            a, b = (np.sort(stored.load(), None) for stored in pair if stored)
            if distance(b, a).relative < limits.REFACTOR_SHARE * _apart(tensor.comparison):
                yield tensor.key.site.path

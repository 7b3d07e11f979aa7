"""Weights of a float model file that differ where the batch does not read them.

A converter may change a weight and make up for that elsewhere. It cannot make up for what has no
effect, such as the rows of tokens that the batch lacks. So the reference is given each difference
by itself, and one that leaves its results as they were is a fault.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from twinrun._compare import paths
from twinrun._compare.dumps import words
from twinrun._compare.dumps.counterparts import Counterparts, Pair
from twinrun._compare.dumps.following import FORWARD, Reference, run_freely
from twinrun._compare.lockstep.hooks import Recorder
from twinrun._compare.lockstep.runner import Runner
from twinrun._compare.sides import Options, Stop
from twinrun._dtypes import named_type, rounded
from twinrun._dump import PRECISIONS
from twinrun._graph import Weights
from twinrun._judge import limits
from twinrun._judge.distance import is_float, size
from twinrun._judge.rounded import rounds_to
from twinrun._judge.verdict import (
    DIFFERENCES_IGNORED,
    OTHERS_AGREE,
    Unseen,
    with_findings,
    with_unseen,
)
from twinrun._report import Finding, Phase, Report, add_notes, count
from twinrun._side import Array, Entry, Side, is_recurrent
from twinrun._trace.store import Store, glance

_FURTHEST = 16  # times a weight's size, up to which a stray constant is tried in its place


@dataclass(frozen=True)
class _Change:
    pair: Pair
    held: Array

    @property
    def name(self) -> str:
        return self.pair.form.names[0]

    def difference(self) -> Array:
        """Give the file's values less the reference's, or zero where rounding explains that."""
        whole = np.asarray(self.pair.form.load(), np.float32)
        exact, given = self.pair.reference.of(whole), self.pair.candidate.of(self.held)
        folding = limits.UNHOOKED_FLOORS * limits.FLOAT32
        with np.errstate(all="ignore"):
            is_near = np.isclose(given, exact, folding, folding * size(exact).rms, equal_nan=True)
            is_near |= rounds_to(given, exact, _stored_type(given))
            is_near |= np.maximum(given, exact) <= -limits.MASK_VALUE
            found = np.zeros(whole.shape, np.float32)
            self.pair.reference.of(found)[:] = np.where(is_near, 0, given - exact)
        return found


def _stored_type(values: Array) -> np.dtype[np.generic]:
    """Tell the type from the values, since an engine may show its weights upcast."""
    types = map(named_type, reversed(PRECISIONS))
    return next(t for t in types if np.array_equal(values.astype(t), values, equal_nan=True))


def _change(pair: Pair, held: Array) -> _Change | None:
    change = _Change(pair, held)
    is_plain = pair.apart > limits.NOTABLE_LOSS and np.isfinite(held).all()
    is_plain = is_plain and held.min() > -limits.MASK_VALUE
    return change if is_plain or change.difference().any() else None


def _changes(reference: Reference, weights: Iterable[tuple[str, Array]]) -> list[_Change]:
    counterparts, changes, strays = Counterparts(reference), [], []
    for alias, stored in weights:
        held = np.asarray(rounded(stored, np.dtype(np.float32)), np.float32)
        found, is_known = counterparts.explain(alias, held, _change)
        changes += found
        strays += [held] * (not is_known and held.size >= limits.TELLING_ELEMENTS)
    for held in strays:
        pairs = counterparts.pairs("", held, _FURTHEST)
        whole = (p for p in pairs if np.prod(p.form.shape) == held.size)
        lacking = (p for p in whole if p.form.names[0] not in counterparts.found)
        changes += [_Change(pair, held) for pair in lacking][:1]
    return [change for change in changes if change.name not in counterparts.found]


def _is_partly_equal(change: _Change, difference: Array) -> bool:
    """Whether more of its elements are the reference's than chance or a conversion leaves so."""
    equal = np.count_nonzero((difference == 0) & (change.pair.form.load() != 0))
    by_chance = max(limits.TELLING_ELEMENTS, difference.size / limits.TELLING_ELEMENTS)
    return bool(equal > (0 if change.pair.is_telling else by_chance))


def _is_reordered(reference: Reference, change: _Change) -> bool:
    """Each format has its own order of a recurrent layer's gates, which one step may not show."""
    info = reference.runner.side.structure.modules.get(paths.parent(change.name))
    if not (info and is_recurrent(info)):
        return False
    own, held = (np.sort(a, axis=None) for a in (change.pair.form.load(), change.held))
    return own.size == held.size and bool(rounds_to(held, own, _stored_type(held)).all())


def _has_effect(reference: Reference, name: str, difference: Array) -> bool:
    runner, hook = reference.runner, Recorder(Store())
    tensors, own = runner.side.structure.tensors, runner.state.arrays[Entry(name)].load()
    # In a graph, each node that reads a constant has it as a weight of its own.
    readers = (n for n, info in tensors.items() if {*info.names} & {*tensors[name].names})
    changed = dict.fromkeys(map(Entry, readers), glance((own + difference).astype(own.dtype)))
    state = replace(runner.state, arrays={**runner.state.arrays, **changed})
    runner.side.run(reference.step, state, runner.batch, FORWARD, hook)
    results = ((hook.trace.get(key), s) for key, s in reference.boundaries.results.items())
    return any(new is None or new.digest != old.digest for new, old in results)


def unread_weights(
    reference: Reference, weights: Iterable[tuple[str, Array]], later: Sequence[Runner] = ()
) -> Iterator[Finding | Unseen]:
    """Name the weights of a file that differ, though its results agree at this step and `later`."""
    runs = cache(lambda: [run_freely(n, runner, Store()) for n, runner in enumerate(later, 1)])
    has_floats = any(is_float(each.dtype) for each in reference.boundaries.results.values())
    for change in _changes(reference, weights):
        name, difference = change.name, change.difference()
        is_converted = not difference.any() or _is_reordered(reference, change)
        if is_converted or _has_effect(reference, name, difference):
            continue
        if any(_has_effect(run, name, difference) for run in runs()):
            continue
        if not (has_floats and _is_partly_equal(change, difference)):
            yield Unseen(name, "the file seems to hold other values, which no batch shows")
            continue
        label = reference.runner.side.structure.tensors[name].names[-reference.boundaries.is_graph]
        details = (
            f"the file's {label} differs {_extent(difference)}",
            "those have no effect on the batches that ran, so the results agree: check which "
            "checkpoint the file was made from",
        )
        yield words.placed(reference, paths.parent(name), name, details, Phase.STATE)


def with_unread(report: Report, side: Side, weights: Weights, options: Options) -> Report:
    """Revise the report on two graphs whose tensors agree. `side` runs the reference's."""
    store = Store()
    state, steps = side.start(store.keep), range(report.coverage.steps)
    first, *later = (Runner(side, state, side.batch(step, store.keep)) for step in steps)
    try:
        found = [*unread_weights(run_freely(0, first, store), weights(), later)]
    except Stop:
        why = "some differ, and the reference does not run node by node to tell if that counts"
        found = [Unseen("weights", why)]
    for each in found:
        name = each.name if isinstance(each, Unseen) else each.tensor or ""
        if paths.matches(name, options.ignore):
            report = add_notes(report, DIFFERENCES_IGNORED.naming(name))
        elif isinstance(each, Unseen):
            report = with_unseen(report, each)
        else:
            report = with_findings(report, [*report.findings, each], OTHERS_AGREE)
    return report


def _extent(difference: Array) -> str:
    text = f"in {np.count_nonzero(difference):,} of {count(difference.size, 'element')}"
    if difference.ndim < 2:
        return text
    first, *_, last = [*np.flatnonzero(difference.reshape(len(difference), -1).any(1))] * 2
    return f"{text}, in row {first}" if first == last else f"{text}, in rows {first} to {last}"

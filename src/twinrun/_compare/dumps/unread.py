"""Weights of a float model file that differ where the batch does not read them.

A converter may change a weight and make up for that elsewhere. It cannot make up for what has no
effect, such as the rows of tokens that the batch lacks. So the reference is given each difference
by itself, and one that leaves its results as they were is a fault.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from twinrun._compare import paths
from twinrun._compare.dumps import words
from twinrun._compare.dumps.changes import Change, changes_of
from twinrun._compare.dumps.counterparts import Block, Counterparts, is_matrix, table
from twinrun._compare.dumps.following import FORWARD, Reference, run_freely
from twinrun._compare.lockstep.hooks import Listener, Recorder
from twinrun._compare.lockstep.runner import Runner
from twinrun._compare.sides import Options, Stop
from twinrun._graph import Weights
from twinrun._judge.distance import is_float
from twinrun._judge.verdict import (
    DIFFERENCES_IGNORED,
    OTHERS_AGREE,
    UNSEEN_IGNORED,
    Unseen,
    with_findings,
    with_unseen,
)
from twinrun._report import Finding, Phase, Report, add_notes, count, some
from twinrun._side import Array, Entry, Key, Run, Side, is_recurrent
from twinrun._trace.store import Store, glance
from twinrun._trace.trace import Trace

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_ROUTES = frozenset({"topk", "argmax", "sort", "nonzero", "one_hot"})


class Probe:
    """Tells whether a change of one of the reference's weights has any effect on its batches."""

    def __init__(self, reference: Reference, later: Sequence[Runner] = ()) -> None:
        self.reference, self._later = reference, later

    @cached_property
    def _others(self) -> list[Reference]:
        return [run_freely(step, runner, Store()) for step, runner in enumerate(self._later, 1)]

    def has_effect(self, name: str, difference: Array, inside: bool = False) -> bool:
        """`inside` also counts the tensors within the model."""

        def changes(reference: Reference) -> bool:
            trace, boundaries = self._run(reference, name, difference), reference.boundaries
            watched = boundaries.stored if inside else boundaries.results
            both = ((trace.get(key), old) for key, old in watched.items())
            return any(new is None or new.digest != old.digest for new, old in both)

        return changes(self.reference) or any(map(changes, self._others))

    @cached_property
    def _followed(self) -> Run:
        return self.reference.run(replace(FORWARD, keep=Store().keep), Listener()).run

    @cached_property
    def _operands(self) -> set[bytes]:
        """The digests of what the results are computed from, where the backend can tell."""
        segments = self._followed.segments
        made = segments and segments.signature(self.reference.boundaries.results, ())
        return {s.digest for s in made.inputs if not isinstance(s, Key)} if made else set()

    def _is_passed_over(self, path: str) -> bool:
        """Whether a model that routes has left out this layer, and run its like in one list."""
        called = {call.path for call in self.reference.boundaries.trace.callers}
        has_likes = _INDEX.sub("", path) in {_INDEX.sub("", other) for other in called}
        return path not in called and has_likes and bool(_ROUTES & self._followed.observed)

    def leads_to_results(self, name: str) -> bool:
        """Whether the results are computed from a weight, if only to pass it over in a `where`."""
        boundaries, stored = self.reference.boundaries, self.reference.runner.state.arrays
        calls = (call for call in boundaries.trace.callers if call.path == paths.parent(name))
        inputs = (each for call in calls for each in boundaries.trace.inputs(call).values())
        if boundaries.is_graph or any(0 in each.shape for each in inputs):
            return True
        is_operand = stored[Entry(name)].digest in self._operands
        return (
            is_operand
            or self._is_passed_over(paths.parent(name))
            or self.has_effect(name, np.array(np.nan))
        )

    @staticmethod
    def _run(reference: Reference, name: str, difference: Array) -> Trace:
        runner = reference.runner
        tensors, own = runner.side.structure.tensors, runner.state.arrays[Entry(name)].load()
        # In a graph, each node that reads a constant has it as a weight of its own.
        readers = (n for n, info in tensors.items() if {*info.names} & {*tensors[name].names})
        changed = dict.fromkeys(map(Entry, readers), glance((own + difference).astype(own.dtype)))
        state = replace(runner.state, arrays={**runner.state.arrays, **changed})
        return reference.run(FORWARD, Recorder(Store()), state).trace


def unread_weights(
    reference: Reference, weights: Iterable[tuple[str, Array]], later: Sequence[Runner] = ()
) -> Iterator[Finding | Unseen]:
    """Name the weights of a file that differ, though its results agree at this step and `later`."""
    probe, counterparts = Probe(reference, later), Counterparts(reference)
    changes = changes_of(counterparts, weights)
    for change in changes:
        yield from _changed(probe, change, is_copy=change.name in counterparts.found)
    yield from short_tables(probe, counterparts)
    yield from idle_weights(probe, counterparts, {change.name for change in changes})


def idle_weights(probe: Probe, counterparts: Counterparts, named: set[str]) -> Iterator[Unseen]:
    """Name the weights that the file lacks and no batch uses, other than those `named` already."""
    known = {*counterparts.found, *counterparts.in_part(), *named}
    for name in (name for name in counterparts.own if name not in known):
        if _is_idle(probe, name, counterparts.own[name].load()):
            why = "none of the file's weights has its values, and no batch brings it into play"
            yield Unseen(name, why)


def _changed(probe: Probe, change: Change, is_copy: bool) -> Iterator[Finding | Unseen]:
    """`is_copy` says that the file has the weight whole too, as where the reference ties it."""
    reference, name = probe.reference, change.name
    structure, difference = reference.runner.side.structure, change.difference()
    owner = structure.modules.get(paths.parent(name))
    # Each format has its own order of a recurrent layer's gates, which one step may not show.
    if not difference.any() or (owner and is_recurrent(owner) and change.is_rearranged()):
        return
    if not is_copy and probe.has_effect(name, difference):
        rest = change.difference(rescaled=True)
        if not rest.any() or np.array_equal(rest, difference) or probe.has_effect(name, rest):
            return
        difference = rest
    equal = change.equal_share(difference)
    if is_copy and not (2 * equal > 1 and is_matrix(difference.shape)):
        return
    if not (equal and any(is_float(s.dtype) for s in reference.boundaries.results.values())):
        yield Unseen(name, "the file seems to hold other values, which no batch shows")
        return
    label = structure.tensors[name].names[-1] if reference.boundaries.is_graph else name
    details = (
        f"{'one copy of ' * is_copy}the file's {label} differs {_extent(difference)}",
        "those have no effect on the batches that ran, so the results agree: check which "
        "checkpoint the file was made from",
    )
    yield words.placed(reference, paths.parent(name), name, details, Phase.STATE)


def short_tables(probe: Probe, counterparts: Counterparts) -> Iterator[Unseen]:
    """Name the tables that a file has cut short. Folding a lookup keeps only rows that are read."""
    called = {call.path for call in probe.reference.boundaries.trace.callers}
    for name, rows in counterparts.in_part().items():
        if paths.parent(name) not in called:
            continue
        own = counterparts.own[name].load()
        last, rest = np.zeros((2, *own.shape), np.float32)
        whole = Block(False, range(table(own.shape)[0]))
        whole.of(last)[max(rows)] = whole.of(rest)[:] = 1
        whole.of(rest)[[*rows]] = 0
        if not any(probe.has_effect(name, part, inside=True) for part in (last, rest)):
            yield Unseen(name, f"the file holds only {len(rows):,} of its {len(whole.rows):,} rows")


def _is_idle(probe: Probe, name: str, values: Array) -> bool:
    """Whether a weight lies on the way to the results, and changes nothing, as an unchosen expert.

    One that lies elsewhere is rightly left out of a file.
    """
    is_weight = probe.reference.runner.side.structure.tensors[name].is_weight
    is_telling = is_weight and is_matrix(values.shape) and values.any()
    return bool(is_telling) and not probe.has_effect(name, values) and probe.leads_to_results(name)


class Sifted(NamedTuple):
    findings: list[Finding]
    excused: list[str]  # weights that differ, and are ignored on request
    unseen: list[Unseen]


def sift(found: Iterable[Finding | Unseen], ignore: Sequence[str]) -> Sifted:
    """Sort what was found of a file's weights."""
    sifted = Sifted([], [], [])
    for each in found:
        if isinstance(each, Unseen):
            sifted.unseen.append(each)
        elif paths.matches(name := each.tensor or "", ignore):
            sifted.excused.append(name)
        else:
            sifted.findings.append(each)
    return sifted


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
    findings, excused, unseen = sift(found, options.ignore)
    accepted = [each.name for each in unseen if paths.matches(each.name, options.ignore)]
    for note, names in ((DIFFERENCES_IGNORED, excused), (UNSEEN_IGNORED, accepted)):
        report = add_notes(report, note.naming(some(names))) if names else report
    if findings:
        return with_findings(report, findings, OTHERS_AGREE)
    unseen = [each for each in unseen if each.name not in accepted]
    return with_unseen(report, *unseen) if unseen else report


def _extent(difference: Array) -> str:
    text = f"in {np.count_nonzero(difference):,} of {count(difference.size, 'element')}"
    if difference.ndim < 2:
        return text
    first, *_, last = [*np.flatnonzero(difference.reshape(len(difference), -1).any(1))] * 2
    return f"{text}, in row {first}" if first == last else f"{text}, in rows {first} to {last}"

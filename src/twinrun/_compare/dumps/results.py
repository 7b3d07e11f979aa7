"""The model's results, beside those that an engine gives."""

from collections.abc import Collection, Iterator, Mapping

from twinrun._compare import paths
from twinrun._compare.dumps.boundaries import Boundaries, tensor_name
from twinrun._compare.graphs.names import pair_outputs
from twinrun._dump import Dump
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float
from twinrun._judge.ruling import GUILTY, Context, Outcome, Ruling, Sample, judge
from twinrun._judge.verdict import Unseen
from twinrun._judge.wording import how_far
from twinrun._report import Finding, Phase
from twinrun._side import Key, Stored
from twinrun._trace.trace import Trace


class Results:
    """Pairs a dump's tensors with the model's results.

    Attributes:
        paired: The result that each tensor stands for, where that is known without its floats.
    """

    def __init__(self, boundaries: Boundaries, dump: Dump) -> None:
        self._boundaries, self._dump, self._own = boundaries, dump, boundaries.results
        keys = {key.slot: key for key in self._own}
        given = {name: dump.tensors[name] for name in dump.outputs or ()}
        own = {key.slot: stored for key, stored in self._own.items()}
        slots = pair_outputs(given, own, lambda slot: [paths.last(slot)])
        self.paired = {name: keys[slot] for name, slot in slots.items()}
        for key, stored in self._integers.items():
            alike = (n for n, t in dump.tensors.items() if t.digest == stored.digest)
            named = (name for name in boundaries.names(key) if name in dump.tensors)
            if key not in self.paired.values() and (name := next(iter([*named, *alike]), None)):
                self.paired[name] = key

    @property
    def _integers(self) -> Mapping[Key, Stored]:
        return {key: stored for key, stored in self._own.items() if not is_float(stored.dtype)}

    def floats(self) -> dict[str, Key]:
        """Give the paired floats, each at the boundary where it is first seen."""
        first = self._boundaries.first
        return {name: first[key] for name, key in self.paired.items() if key in first}

    def uncovered(self, matched: Collection[Key]) -> list[Key]:
        """List the floats among the results for which none of these tensors stands."""
        first = self._boundaries.first
        covered = {first[key] for key in matched}
        return [key for key in self._own if key in first and first[key] not in covered]

    def unseen(self, matched: Collection[Key]) -> Iterator[Unseen]:
        lone = (key for key in self._integers if key not in self.paired.values())
        for key in (*self.uncovered(matched), *lone):
            why = "the model returns it, and none of the candidate's tensors stands for it"
            yield Unseen(tensor_name(key), why)
        for key in (key for key in self._own if key not in self._integers):
            for name in filter(self._dump.tensors.__contains__, self._boundaries.names(key)):
                if not is_float(self._dump.tensors[name].dtype):
                    yield Unseen(name, "it holds whole numbers, and the model's result floats")

    def findings(self, followed: Trace, unit: float) -> Iterator[Finding]:
        """Judge the integers, and the results of a run that has shown nothing else."""
        for name, key in self.paired.items():
            shown = self._dump.tensors[name]
            if key in self._integers:
                yield from self._of_integers(key, followed.get(key) or self._own[key], shown, unit)
            elif untouched := self._dump.untouched.get(name):
                yield from self._of_untouched(key, shown, untouched)

    def _of_integers(self, key: Key, own: Stored, given: Stored, unit: float) -> Iterator[Finding]:
        reference, candidate = own.load().squeeze(), given.load().squeeze()
        sample = Sample(reference, candidate, reference, candidate_upcasts=False)
        if (ruling := judge(sample, Context(unit))).outcome in GUILTY:
            yield _finding(key, how_far(f"its {tensor_name(key)}", candidate, reference, ruling))

    def _of_untouched(self, key: Key, shown: Stored, untouched: Stored) -> Iterator[Finding]:
        """Showing tensors stops an engine's fusions, so it must be as near without."""
        if not self._own[key].shape == shown.shape == untouched.shape:
            return
        real = self._boundaries.less_padding
        reference, judged, free = (real(each.load()) for each in (self._own[key], shown, untouched))
        found, least = distance(free, reference), limits.UNHOOKED_FLOORS * limits.FLOAT32
        line = max(limits.INHERITED_GROWTH * distance(judged, reference).relative, least)
        if found.misplaced or found.relative > line:
            ruling = Ruling(Outcome.KERNEL, found.relative)
            yield _finding(
                key,
                how_far(f"its {tensor_name(key)}", free, reference, ruling),
                "that shows only while the engine hides its tensors: look for a fused kernel",
                *self._dump.suspects,
            )


def _finding(key: Key, *details: str) -> Finding:
    return Finding(step=0, phase=Phase.FORWARD, where="", tensor=tensor_name(key), details=details)

"""Keep what a comparison of weights finds, and make its report."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

from twinrun._compare import paths
from twinrun._compare.results_table import Entry, Name, ResultsTable
from twinrun._compare.weights.values import Difference
from twinrun._detail import Module
from twinrun._judge import limits, patterns
from twinrun._judge.closeup import close_up
from twinrun._judge.distance import distance, is_float, unit
from twinrun._judge.ruling import Outcome, Ruling
from twinrun._judge.verdict import Evidence, Unseen, conclude
from twinrun._messages import Message, Note
from twinrun._report import Coverage, Finding, Phase, Report, some

# Looking for a pattern costs many passes over a tensor, so only the first findings get one.
_EXPLAINED, _ELEMENTS_EXPLAINED = 8, 1 << 22
_DRIFT = Note.BITS_ONLY(
    "training amplifies rounding, so only `twinrun replay` can tell drift from a bug"
)


class Tally:
    """Adds up a diff. Each name comes with its place, which is the module that holds it.

    Args:
        looks: Whether the report keeps tensors' elements, for its page.

    Attributes:
        has_ignored_values: Then equal settings alone are no agreement.
    """

    def __init__(self, looks: bool) -> None:
        self._looks, self._table = looks, ResultsTable()
        self._findings: dict[str, Finding] = {}
        self._lone: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._unmatched: list[str] = []
        self._unseen: list[Unseen] = []
        self._notes: dict[Message, list[str]] = defaultdict(list)
        self._places: dict[str, None] = {}
        self._units: list[float] = []
        self._tensors = self._identical = self._others = self._skipped = self._explained = 0
        self._bits_differ = self.has_ignored_values = False

    def mention(self, note: Message, names: list[str], skipped: bool = False) -> None:
        """Add a note, which ends with the names of all that it is said of."""
        if names:
            self._notes[note] += names
        self._skipped += len(names) * skipped

    def say(self, note: Message) -> None:
        self._notes.setdefault(note, [])

    def miss(self, name: str, why: str) -> None:
        self._unseen.append(Unseen(name, why))

    def lone(self, name: str, place: str, side: int, label: str) -> None:
        self._lone[place].append((name, f"only {label} has {name}"))
        self._unmatched.append(f"{('reference', 'candidate')[side]}: {name}")

    def same_setting(self) -> None:
        """Count a setting, or a whole file, that is the same on both sides."""
        self._others += 1

    def same(self, name: str, place: str) -> None:
        self._count(place)
        self._identical += 1
        if self._looks:
            self._table.add(0, [Name(Phase.STATE, place, name)])

    def differ(self, name: str, place: str, found: Difference) -> None:
        self._count(place)
        self._bits_differ = True
        is_early = place not in self._findings and len(self._findings) < _EXPLAINED
        if found.fault and place not in self._findings:
            explain = is_early and self._explained < _ELEMENTS_EXPLAINED
            self._findings[place] = Finding(
                step=0,
                phase=Phase.STATE,
                where=place,
                tensor=name,
                error=found.error,
                pattern=patterns.describe(*found.arrays) if found.arrays and explain else None,
                details=(f"{name} {found.fault}",),
            )
            self._explained += found.arrays[0].size if found.arrays and is_early else 0
        self._units += [unit(array.dtype) for array in found.arrays or () if is_float(array.dtype)]
        if self._looks:
            self._table.add(0, (), [_row(Name(Phase.STATE, place, name), found, is_early)])

    def _count(self, place: str) -> None:
        self._tensors += 1
        self._places[place] = None

    def report(self, candidate: str) -> Report:
        findings = dict(self._findings)
        for place, lone in self._lone.items():
            known = findings.get(place) or Finding(
                step=0, phase=Phase.STATE, where=place, tensor=lone[0][0]
            )
            findings[place] = replace(known, details=(*known.details, *(text for _, text in lone)))
        empty = "no tensor is left" if self.has_ignored_values else "no tensor could be read"
        is_empty = not self._tensors and (self.has_ignored_values or not self._others)
        evidence = Evidence(
            findings=[*findings.values()],
            others=f"{self._identical:,} have the same bits",
            unseen=self._unseen,
            empty=empty if is_empty else None,
            bits_differ=self._bits_differ,
        )
        coverage = Coverage(
            phases=(Phase.STATE,),
            modules=len(self._places),
            tensors=self._tensors or self._others,
            identical_tensors=self._identical if self._tensors else self._others,
            skipped_tensors=self._skipped + len(self._unseen),
            unmatched=tuple(self._unmatched),
            kernel_sensitivity=limits.STORED_UNITS * max(self._units) if self._units else None,
        )
        notes = [n.reworded(f"{n} {some(names)}".rstrip()) for n, names in self._notes.items()]
        notes += [_DRIFT] * any(finding.error for finding in evidence.findings)
        outer = (path for place in self._places for path in reversed(paths.outwards(place)))
        modules = map(Module, dict.fromkeys(outer))
        detail = self._table.detail(modules, evidence.findings) if self._looks else None
        return conclude(candidate, evidence, coverage, notes, detail)


def _row(name: Name, found: Difference, is_early: bool) -> Entry:
    if not found.arrays:
        return Entry(name, Ruling(Outcome.PLAIN, None), named=is_early)
    candidate, reference = found.arrays
    error = found.error
    if not found.fault and is_float(reference.dtype):
        error = distance(candidate, reference).relative
    ruling = Ruling(Outcome.PLAIN if found.fault else Outcome.ROUNDING, error)
    look = partial(close_up, candidate, reference)
    return Entry(name, ruling, None, candidate.size, look, named=bool(found.fault) and is_early)

"""Judge the tensors that an engine has written for a case's batch, and report."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from twinrun._compare import paths
from twinrun._compare.dumps import words
from twinrun._compare.dumps.boundaries import Boundaries
from twinrun._compare.dumps.following import FORWARD, Following, Reference
from twinrun._compare.dumps.judging import Judge, Judged
from twinrun._compare.dumps.matching import Match, Matcher
from twinrun._compare.lockstep.hooks import Recorder
from twinrun._compare.lockstep.runner import Recording, Runner
from twinrun._compare.results_table import Entry, Name, ResultsTable
from twinrun._compare.sides import Options, Stop, reference_fails, require_sound
from twinrun._detail import IGNORED, UNDECIDED, Module
from twinrun._dtypes import named_type
from twinrun._errors import UsageError, suggest
from twinrun._judge import limits
from twinrun._judge.closeup import close_up
from twinrun._judge.distance import is_float, unit
from twinrun._judge.ruling import Outcome
from twinrun._judge.verdict import (
    DIFFERENCES_IGNORED,
    OTHERS_AGREE,
    UNSEEN_IGNORED,
    Evidence,
    Unseen,
    conclude,
    inconclusive,
)
from twinrun._messages import Note
from twinrun._report import Coverage, Finding, Phase, Report, some
from twinrun._side import Failed, Key, Side, Stored
from twinrun._trace.spill import recycling
from twinrun._trace.store import Store

_ROUNDS = 8  # of matching; each follows the tensors that the one before has matched


@dataclass(frozen=True)
class Dump:
    """What an engine wrote for a case's first batch.

    Attributes:
        label: What messages call it.
        tensors: By name, in the order in which they were written.
        precision: The type in which the engine ran, if it is narrower than the stored one.
    """

    label: str
    tensors: Mapping[str, Stored]
    precision: str | None = None


class Dumped:
    """Compares a dump with the reference. `report` raises `UsageError` if nothing matches."""

    def __init__(self, reference: Side, dump: Dump, options: Options) -> None:
        self._side, self._dump, self._options = reference, dump, options
        self._floats = {n: t for n, t in dump.tensors.items() if is_float(t.dtype) and all(t.shape)}

    def report(self, name: str) -> Report:
        try:
            with recycling():
                return self._report(name)
        except Stop as stop:
            return inconclusive(stop.reason, name)

    def _report(self, name: str) -> Report:
        reference, precision = self._run_freely()
        self._boundaries = reference.boundaries
        if finding := words.other_inputs(reference.boundaries.trace, self._dump.tensors):
            return conclude(name, Evidence(findings=[finding]))
        matcher = Matcher(self._boundaries, self._floats, self._names(), self._unit_of(precision))
        following, matches = self._match(reference, matcher)
        if not matches:
            raise UsageError(words.nothing_matches(self._dump.label, matcher, self._floats))
        require_sound(0, following.plain.run.failure, None)
        self._progress("judging")
        types = [precision, *(self._floats[match.name].dtype for match in matches)]
        judge = Judge(reference, self._floats, max(types, key=unit))
        judged = judge.without_impostors(judge.rule(following, matches))
        return self._conclude(name, judged, matcher, judge.precision)

    def _unit_of(self, precision: np.dtype[Any]) -> float:
        return max(map(unit, [precision, *(tensor.dtype for tensor in self._floats.values())]))

    def _progress(self, doing: str) -> None:
        if self._options.progress:
            self._options.progress(0, doing)

    def _run_freely(self) -> tuple[Reference, np.dtype[Any]]:
        """Run the reference, and give the coarsest type that it or the user has named."""
        self._progress("the reference")
        side, store, hook = self._side, Store(), Recorder(Store())
        try:
            runner = Runner(side, side.start(store.keep), side.batch(0, store.keep))
        except Failed as error:
            raise Stop(reference_fails(0, error.failure)) from None
        run = side.run(0, runner.state, runner.batch, FORWARD, hook)
        require_sound(0, run.failure, Recording(hook.trace, run))
        names = {"float32", run.precision, self._dump.precision or "float32"}
        coarsest = max(map(named_type, names), key=unit)
        return Reference(0, runner, Boundaries(hook.trace), store), coarsest

    def _names(self) -> dict[str, str]:
        """Give the reference's name for each tensor that `--map` speaks of."""
        found, modules = dict[str, str](), self._side.structure.modules
        for old, new in self._options.mapping.items():
            meant = [name for name in self._floats if name == new or name.startswith(f"{new}.")]
            if old not in modules and paths.outwards(old)[-2] != "output":
                raise UsageError(
                    f"--map {old}={new}: the model has no module {old!r}.{suggest(old, modules)}"
                )
            if not meant:
                raise UsageError(
                    f"--map {old}={new}: {self._dump.label} has no tensor {new!r}."
                    f"{suggest(new, self._floats)}"
                )
            found |= {name: old + name.removeprefix(new) for name in meant}
        return found

    def _uncovered(self, matches: list[Match]) -> list[Key]:
        first = self._boundaries.first
        covered = {first[match.key] for match in matches}
        return [key for key in self._boundaries.results() if first[key] not in covered]

    def _match(self, reference: Reference, matcher: Matcher) -> tuple[Following, list[Match]]:
        """Match and follow in turn. Past a fault, only a run that follows it has like values."""
        follow = partial(Following, reference, self._floats, wanted=matcher.keys)
        matches, guesses = matcher.match(self._boundaries.trace), list[Match]()
        following = follow(matches)
        for _ in range(_ROUNDS):
            self._progress("matching the tensors")
            found = matcher.match(following.plain.trace, matches, guesses)
            if found == matches:
                guess = self._guess(reference, matcher, following, found)
                if guess is None:
                    break
                guesses.append(guess)
                found = matcher.match(following.plain.trace, matches, guesses)
            following = follow(matches := found)
        return following, matches

    def _guess(
        self, reference: Reference, matcher: Matcher, following: Following, matches: list[Match]
    ) -> Match | None:
        """Place a tensor that resembles none by its order, if the next ones then agree."""
        uncovered, left = self._uncovered(matches), matcher.left_over(matches)
        doubtful = {*left, *(match.name for match in matches if not matcher.is_sure(match))}
        if not (left and (uncovered or len(doubtful) > len(left))):
            return None
        trace = following.plain.trace
        for guess in matcher.guesses(trace, matches):
            tried = Following(reference, self._floats, [*matches, guess], matcher.keys).plain
            found = filter(matcher.is_sure, matcher.match(tried.trace, matches, [guess]))
            if any(match.name in doubtful - {guess.name} for match in found):
                return guess
        is_of_this_model = matches or len(self._floats) == 1
        lasts = (matcher.last_as_result(trace, matches, key) for key in uncovered)
        return next(filter(None, lasts), None) if is_of_this_model else None

    def _owner(self, item: Judged) -> str | None:
        is_own = item.match.is_named and item.match.key.site.path == item.match.name
        return item.match.name if is_own else self._boundaries.owner(item.earlier, item.match.key)

    def _is_ignored(self, item: Judged) -> bool:
        names = item.match.name, self._owner(item) or "", words.tensor_name(item.match.key)
        return any(paths.matches(name, self._options.ignore) for name in filter(None, names))

    def _unseen(self, matches: list[Match], matcher: Matcher) -> Iterator[Unseen]:
        for name in matcher.named.keys() - {match.name for match in matches}:
            shape = self._boundaries.stored[matcher.named[name][0]].shape
            yield Unseen(name, words.misfit(self._floats[name].shape, shape))
        for key in self._uncovered(matches):
            why = "the model returns it, and no tensor of the dump was found to stand for it"
            yield Unseen(words.tensor_name(key), why)

    def _findings(self, judged: list[Judged], precision: np.dtype[Any]) -> list[Finding]:
        found: dict[str | None, Finding] = {}
        guilty = [item for item in judged if item.is_guilty and not self._is_ignored(item)]
        is_wide = unit(precision) <= limits.FLOAT32
        for item in guilty:
            if (owner := self._owner(item)) not in found:
                clues = [] if found else words.clues(item, guilty, judged, is_wide)
                found[owner] = words.finding(
                    item, owner, self._boundaries, self._side, precision, clues
                )
        return [*found.values()]

    def _conclude(
        self, name: str, judged: list[Judged], matcher: Matcher, precision: np.dtype[Any]
    ) -> Report:
        matches, ignore = [item.match for item in judged], self._options.ignore
        findings, unseen = self._findings(judged, precision), [*self._unseen(matches, matcher)]
        heeded = [item for item in judged if not self._is_ignored(item)]
        left = matcher.left_over(matches)
        listed = (
            (Note.UNMATCHED("these tensors of the dump match none of the reference's: {}"), left),
            (UNSEEN_IGNORED, [u.name for u in unseen if paths.matches(u.name, ignore)]),
            (
                DIFFERENCES_IGNORED,
                [i.match.name for i in judged if i.is_guilty and i not in heeded],
            ),
        )
        notes = [*self._side.notes, *(note.naming(some(names)) for note, names in listed if names)]
        evidence = Evidence(
            findings=findings,
            others=OTHERS_AGREE,
            doubts=[words.doubt(i) for i in heeded if i.ruling.outcome is Outcome.UNDECIDED],
            unseen=[part for part in unseen if not paths.matches(part.name, ignore)],
            empty=None if any(map(self._owner_is_known, heeded)) else "only inputs were matched",
            bits_differ=not all(item.identical for item in judged),
        )
        lines = [item.ruling.kernel_line for item in heeded if item.ruling.kernel_line]
        coverage = Coverage(
            steps=1,
            phases=(Phase.FORWARD,),
            modules=len({*map(self._owner, judged)} - {None}),
            tensors=len(judged),
            identical_tensors=sum(item.identical for item in judged),
            skipped_tensors=len(left),
            unmatched=tuple(left),
            evidence=(words.how_matched(matches, precision.name),),
            kernel_sensitivity=statistics.median(lines) if lines else None,
        )
        structure = self._side.structure.modules
        modules = (Module(path, info.kind, info.source) for path, info in structure.items())
        detail = self._table(judged, findings).detail(modules, findings)
        return conclude(name, evidence, coverage, notes, detail)

    def _owner_is_known(self, item: Judged) -> bool:
        return self._owner(item) is not None

    def _table(self, judged: list[Judged], findings: list[Finding]) -> ResultsTable:
        table, equal, entries = ResultsTable(), [], []
        for item in judged:
            name = Name(Phase.FORWARD, self._owner(item), words.tensor_name(item.match.key))
            if item.identical:
                equal.append(name)
            elif item.reference:
                mark = UNDECIDED if item.ruling.outcome is Outcome.UNDECIDED else None
                mark = IGNORED if item.is_guilty and self._is_ignored(item) else mark
                size = int(np.prod(item.reference.shape))
                named = any(finding.tensor == name.tensor for finding in findings)
                entries.append(Entry(name, item.ruling, mark, size, partial(_look, item), named))
        table.add(0, equal, entries)
        return table


def _look(item: Judged) -> Any:
    assert item.reference
    return close_up(item.candidate.load(), item.reference.load())

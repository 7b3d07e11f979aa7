"""Judge the tensors that an engine makes of a case's batches. The reference follows them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from twinrun._compare import paths
from twinrun._compare.dumps import words
from twinrun._compare.dumps.following import Following, Reference, run_freely
from twinrun._compare.dumps.judging import Judge
from twinrun._compare.dumps.matching import Match, Matcher
from twinrun._compare.dumps.reporting import Reporting
from twinrun._compare.dumps.results import Results
from twinrun._compare.lockstep.runner import Runner
from twinrun._compare.sides import Options, Stop, failure_finding, reference_fails, require_sound
from twinrun._dtypes import named_type
from twinrun._dump import Dump, Dumper
from twinrun._errors import UsageError, suggest
from twinrun._judge import limits
from twinrun._judge.distance import is_float, unit
from twinrun._judge.verdict import diverged, inconclusive
from twinrun._report import Report
from twinrun._side import Failed, Side
from twinrun._trace.spill import recycling
from twinrun._trace.store import Store

_ROUNDS = 8  # of matching; each follows the tensors that the one before has matched


def compare(side: Side, dumper: Dumper, options: Options) -> Iterator[Report]:
    """Report on each step, for as long as the caller asks.

    Raises `UsageError` if nothing in a dump matches.
    """
    with recycling():
        store = Store()
        state = side.start(store.keep)
        for step in range(options.steps):
            try:
                runner = Runner(side, state, side.batch(step, store.keep))
                report = _compare_step(run_freely(step, runner, store), dumper, options)
            except Failed as error:
                report = inconclusive(reference_fails(step, error.failure))
            except Stop as stop:
                report = inconclusive(stop.reason)
            findings = tuple(replace(finding, step=step) for finding in report.findings)
            evidence = () if step else report.coverage.evidence
            coverage = replace(report.coverage, steps=step + 1, evidence=evidence)
            yield replace(report, findings=findings, coverage=coverage)


def _compare_step(reference: Reference, dumper: Dumper, options: Options) -> Report:
    progress = partial(options.progress or (lambda step, doing: None), reference.step)
    progress("the candidate")
    inputs = reference.boundaries.inputs()
    try:
        dump = dumper(reference.step, inputs)
    except Failed as error:
        return diverged(failure_finding(reference.step, error.failure))
    if finding := words.other_inputs(inputs, dump):
        return diverged(finding)
    progress("matching the tensors")
    step = _Step(reference, dump, options)
    following, matches = step.match()
    if not matches and dump.outputs is None:
        raise UsageError(words.nothing_matches(dump.label, step.matcher, step.floats))
    require_sound(reference.step, following.plain.run.failure, None)
    progress("judging")
    types = [step.least_type, *(step.floats[match.name].dtype for match in matches)]
    judge = Judge(reference, step.floats, max(types, key=unit), dump.quantization)
    judged = judge.without_impostors(judge.rule(following, matches))
    runner_up = partial(step.matcher.runner_up, trace=following.plain.trace)
    judged = judge.with_runners_up(judged, runner_up)
    reporting = Reporting(judge, dump, judged, options.ignore)
    return reporting.report(step.matcher, step.results, following.plain.trace)


class _Step:
    """Matches one dump with the reference's tensors."""

    def __init__(self, reference: Reference, dump: Dump, options: Options) -> None:
        self._reference, self._dump, boundaries = reference, dump, reference.boundaries
        self.floats = {n: t for n, t in dump.tensors.items() if is_float(t.dtype) and all(t.shape)}
        self.results = Results(boundaries, dump)
        names = "float32", reference.precision, dump.precision or "float32"
        self.least_type = max(map(named_type, names), key=unit)
        units = [unit(self.least_type), *(unit(tensor.dtype) for tensor in self.floats.values())]
        units += [limits.UNITS["bfloat16"]] if dump.quantization else []
        # An engine's own names are no modules' paths, though a graph may share them with another.
        has_names = boundaries.is_graph or not dump.is_complete
        mapped = {name: name for name in self.floats if has_names} | self._mapped(options)
        self.matcher = Matcher(boundaries, self.floats, mapped, self.results.floats(), max(units))

    def _mapped(self, options: Options) -> dict[str, str]:
        """Give the reference's name for each tensor that `--map` speaks of."""
        found, modules = dict[str, str](), self._reference.runner.side.structure.modules
        for old, new in options.mapping.items():
            meant = [name for name in self.floats if name == new or name.startswith(f"{new}.")]
            if old not in modules and "output" not in paths.outwards(old):
                raise UsageError(
                    f"--map {old}={new}: the model has no module {old!r}.{suggest(old, modules)}"
                )
            if not meant:
                raise UsageError(
                    f"--map {old}={new}: {self._dump.label} has no tensor {new!r}."
                    f"{suggest(new, self.floats)}"
                )
            found |= {name: old + name.removeprefix(new) for name in meant}
        return found

    def _follow(self, matches: list[Match]) -> Following:
        wanted = {*self.matcher.needs(matches), *self._reference.boundaries.results}
        return Following(self._reference, self.floats, matches, wanted)

    def match(self) -> tuple[Following, list[Match]]:
        """Match and follow in turn. Past a fault, only a run that follows it has like values."""
        matcher, guesses = self.matcher, list[Match]()
        following = self._follow(matches := matcher.match(self._reference.boundaries.trace))
        for number in range(_ROUNDS):
            # At first a tensor may still move on, as from a norm's input to its output.
            found = matcher.match(following.plain.trace, matches if number else (), guesses)
            if found == matches:
                if (guess := self._guess(following, found)) is None:
                    break
                guesses.append(guess)
                found = matcher.match(following.plain.trace, matches, guesses)
            following = self._follow(matches := found)
        return following, matches

    def _guess(self, following: Following, matches: list[Match]) -> Match | None:
        """Place a tensor that resembles none by its order, if the next ones then agree."""
        matcher, trace = self.matcher, following.plain.trace
        uncovered = self.results.uncovered([match.key for match in matches])
        left = matcher.left_over(matches)
        doubtful = {*left, *(match.name for match in matches if not matcher.is_sure(match))}
        if not (left and (uncovered or len(doubtful) > len(left))):
            return None
        for guess in matcher.guesses(trace, matches):
            tried = self._follow([*matches, guess]).plain.trace
            found = filter(matcher.is_sure, matcher.match(tried, matches, [guess]))
            if any(match.name in doubtful - {guess.name} for match in found):
                return guess
        may_be_result = (matches or len(self.floats) == 1) and not self._dump.outputs
        lasts = (matcher.last_as_result(trace, matches, key) for key in uncovered)
        return next(filter(None, lasts), None) if may_be_result else None

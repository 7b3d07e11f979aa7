"""What a report says besides its findings: coverage, lost accuracy, and what was left out."""

import math
import statistics
from collections.abc import Container, Iterable

from twinrun._compare import paths
from twinrun._compare.lockstep.entries import write_given, write_result
from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.faults import ignorable_names, is_ignored, tensor_name
from twinrun._compare.lockstep.lossy import LostUpdates
from twinrun._compare.lockstep.trial import Tensor, Trial
from twinrun._compare.results_table import ResultsTable
from twinrun._compare.state import Given
from twinrun._compare.tokens.words import LogProbabilities
from twinrun._judge import limits
from twinrun._judge.distance import is_float, unit
from twinrun._judge.ruling import GUILTY, Outcome
from twinrun._judge.verdict import DIFFERENCES_IGNORED
from twinrun._messages import Message, Note
from twinrun._report import Coverage, Phase, count, module_name, some
from twinrun._side import AFTERWARDS, Role


class Tally:
    """Adds up the steps of one comparison."""

    def __init__(self, ignore: tuple[str, ...], modules: Container[str]) -> None:
        self._ignore, self._modules, self.table = ignore, modules, ResultsTable()
        self._unused_globs = set(ignore)
        self.steps = self.tensors = self.identical = self.skipped = 0
        self.computed = 0  # tensors that a model made, and that were not ignored
        self.bits_differ = False
        self.rulings = 0
        self.in_float64 = True  # or known by its operators, on every float tensor that differs
        self.phases: set[Phase] = set()
        self.modules: set[str] = set()
        self._lines: tuple[list[float], list[float]] = [], []
        self._long_sums: dict[str, float] = {}
        self._lists: dict[Message, list[str]] = {}
        self._notes: list[Message] = []
        self._upcasts = True
        self.sees_weights = True  # those of a file are not the ones that the candidate's side shows
        self._other_batch: int | None = None  # the latest step whose batch was replaced
        self._rates: tuple[set[object], set[object]] = set(), set()  # each side's, by step
        self._blamed: set[str | None] = set()
        self.lost_updates, self._logits = LostUpdates(), LogProbabilities()
        self._bluntest = 0.0, ""  # without float64: the largest error that could have passed

    def has_one_rate(self, side: int) -> bool:
        """Whether the reference (0) or the candidate (1) had the same learning rates throughout."""
        return len(self._rates[side]) == 1

    def add_given(self, step: int, phase: Phase, given: list[Given]) -> list[Given]:
        """Count the tensors, and give back those that are not ignored."""
        self.use_globs(g.name for g in given)
        given = [g for g in given if not paths.matches(g.name, self._ignore)]
        if phase is Phase.STATE and not self.sees_weights:
            return given
        write_given(self.table, step, phase, given, self._modules)
        self.tensors += len(given)
        self.identical += sum(g.identical for g in given)
        self.bits_differ |= not all(g.identical for g in given)
        self.phases |= {phase} if given else set()
        if phase is Phase.DATA and not all(g.agrees() for g in given if g.fits):
            self._other_batch = step
        return given

    def add_counts(self, coverage: Coverage, bits_differ: bool) -> None:
        """Count what another process has compared."""
        self.tensors += coverage.tensors
        self.identical += coverage.identical_tensors
        self.bits_differ |= bits_differ
        self.phases.update(coverage.phases)

    def use_globs(self, names: Iterable[str]) -> None:
        for name in names if self._unused_globs else ():
            self._unused_globs -= {g for g in self._unused_globs if paths.matches(name, [g])}

    def add_step(self, result: Result) -> None:
        ignored = [t for t in result.trial.tensors if is_ignored(t, self._ignore)]
        has_own_batch = self._other_batch != result.trial.stage.step
        write_result(self.table, result, ignored, self._phases_of(result.trial), has_own_batch)
        self.count_step(result)

    def _phases_of(self, trial: Trial) -> set[Phase]:
        phases = {
            t.phase for t in trial.tensors if t.comparison.reference or t.comparison.candidate
        }
        # Without a backward pass, the weights at the end are only state that should not change.
        phases -= set() if Phase.BACKWARD in phases else {Phase.UPDATE}
        return phases if self.sees_weights else phases - {Phase.STATE}

    def count_step(self, result: Result) -> None:
        trial = result.trial
        self.use_globs(name for t in trial.tensors for name in ignorable_names(t))
        tensors = [t for t in trial.tensors if t.comparison.reference or t.comparison.candidate]
        tensors = [t for t in tensors if not is_ignored(t, self._ignore)]
        tensors = [t for t in tensors if self.sees_weights or t.key.site.role is not Role.FINAL]
        self.lost_updates.add(trial, tensors)
        if result.untouched:
            self._logits.add(result.untouched)
        self.steps += 1
        for rates, trace in zip(
            self._rates, (trial.recording.trace, trial.follower.trace), strict=True
        ):
            found = frozenset(one.settings.get("lr") for one in trace.optimizers.values())
            rates |= {found} if found - {None} else set()
        self.tensors += len(tensors)
        made = (t for t in tensors if not t.key.slot.endswith(AFTERWARDS))
        self.computed += sum(t.phase in (Phase.FORWARD, Phase.LOSS) for t in made)
        self.identical += sum(t.comparison.identical for t in tensors)
        self.skipped += 0 if trial.stage.repacked else trial.follower.skipped
        self.bits_differ |= result.bits_differ
        phases = {t.phase for t in tensors} & self._phases_of(trial)
        self.phases |= phases
        self.modules |= {call.path for call in trial.follower.shared} | (
            {""} if trial.stage.repacked else set()
        )
        self._notes += result.notes
        self._upcasts &= trial.stage.upcasts
        for tensor in (*result.judged, *(result.rejudged if result.cleared else ())):
            line, error = tensor.ruling.kernel_line or 0, tensor.ruling.error or 0
            # A tensor that is zero but for rounding has no size to speak of.
            if tensor.ruling.shaken and line < limits.LARGEST_EXCUSE and 0 < error <= line:
                self._bluntest = max(self._bluntest, (line, tensor_name(tensor)))
        for tensor in result.without_tf32 or result.judged:
            drawn = tensor.ruling.formula_line, tensor.ruling.kernel_line
            for lines, each in zip(self._lines, drawn, strict=True):
                lines += [each] if each and math.isfinite(each) else []
        self._blamed |= {fault.owner for fault in result.faults}
        for tensor in result.judged:
            self._add_ruling(tensor)
            if (
                trial.narrowed
                and tensor.phase is Phase.FORWARD
                and tensor.owner not in self._blamed
            ):
                self._add_large_loss(tensor, trial.run.precision)

        self.mention(DIFFERENCES_IGNORED, map(tensor_name, result.ignored))
        self.mention(
            Note.BY_DESIGN("differ between training and evaluation by design: {}"),
            map(module_name, result.by_design),
        )
        same = "outputs and gradients" if Phase.BACKWARD in phases else "outputs"
        self.mention(
            Note.REFACTORED(f"computed another way inside, with the same {same}: {{}}"),
            ("the training step" if path is None else module_name(path) for path in result.cleared),
        )
        if (
            any(seed != draw.seed for seed, draw in trial.stage.draws.items())
            and not trial.follower.calls.split
        ):
            self._notes.append(
                Note.RANDOM_ORDER(
                    "the candidate draws random numbers in another order or from another state, "
                    "and was given the reference's"
                )
            )
        if not trial.narrowed:
            self._add_narrower_types(result)
        elif not trial.stage.candidate.side.variants:
            precision = trial.run.precision
            partly = any(stats.precision for stats in trial.run.stats.values())
            who = "a model beside the candidate's" if partly else "the candidate"
            self._notes.append(
                Note.NARROW_TYPE(f"{who} runs in {precision}, and was judged by its rounding")
            )

    def _add_ruling(self, tensor: Tensor) -> None:
        ruling = tensor.ruling
        self.rulings += 1
        self.in_float64 &= (
            ruling.by_operators or not ruling.error or ruling.formula_error is not None
        )
        if ruling.outcome is Outcome.LONG_SUM:
            name = "the loss" if tensor.owner is None else module_name(tensor.owner)
            self._long_sums[name] = max(self._long_sums.get(name, 0), ruling.floors or 0)

    def _add_large_loss(self, tensor: Tensor, precision: str) -> None:
        """The model of a narrow type excuses whatever that type does, such as miscounting."""
        if tensor.ruling.outcome in GUILTY or (tensor.ruling.error or 0) <= limits.NOTABLE_LOSS:
            return
        text = Note.ACCURACY_LOST(
            f"{precision} is too coarse for {{}}: off by over {limits.NOTABLE_LOSS:.0%}"
        )
        self.mention(text, [module_name(tensor.owner or "")])

    def _add_narrower_types(self, result: Result) -> None:
        """Float64 erases a dropped cast, so the types of the real run are compared."""
        reference, candidate = result.trial.stats
        for owner, stats in list(candidate.items()):
            kinds = [[k for k in w.types if k in limits.UNITS] for w in (stats, reference[owner])]
            if all(kinds):
                mine, other = (min(found, key=limits.UNITS.__getitem__) for found in kinds)
                if limits.UNITS[mine] > limits.UNITS[other]:
                    name = "the loss" if owner is None else module_name(owner)
                    self.mention(
                        Note.ACCURACY_LOST(
                            f"accuracy lost: {mine} in place of {other} inside {{}}"
                        ),
                        [name],
                    )
        for tensor in result.judged:
            a, b = tensor.comparison.candidate, tensor.comparison.reference
            floats = a and b and is_float(a.dtype) and is_float(b.dtype)
            if (
                a
                and b
                and floats
                and tensor.phase is Phase.FORWARD
                and unit(a.dtype) > unit(b.dtype)
            ):
                text = Note.ACCURACY_LOST(
                    f"accuracy lost: {{}} in {a.dtype.name}, the reference's in {b.dtype.name}"
                )
                self.mention(text, [tensor_name(tensor)])

    def mention(self, template: Message, names: Iterable[str]) -> None:
        self._lists.setdefault(template, []).extend(names)

    def notes(self) -> list[Message]:
        notes = [text.naming(some(names)) for text, names in self._lists.items() if names]
        notes += [*self._logits.notes(), *self.lost_updates.notes()]
        notes += [] if self._upcasts else [Note.NO_FLOAT64(self._without_float64())]
        if self._long_sums:
            worst = sorted(self._long_sums, key=lambda name: -self._long_sums[name])
            notes.append(
                Note.ACCURACY_LOST(
                    f"accuracy lost in long sums, up to {self._long_sums[worst[0]]:,.0f} times the "
                    f"reference's own rounding: {some(worst)}"
                )
            )
        if self.skipped:
            notes.append(
                Note.JUDGED_WHOLE(
                    f"{count(self.skipped, 'tensor')} at module boundaries had no twin of the same "
                    "kind and shape; the modules around them were judged whole"
                )
            )
        notes += [
            Note.UNUSED_IGNORE(f"nothing matches the ignored pattern {g!r}")
            for g in sorted(self._unused_globs)
        ]
        return list(dict.fromkeys([*self._notes, *notes]))

    def _without_float64(self) -> str:
        text = "there is no float64 here, so formulas were not tested apart from their rounding; "
        if not self.bits_differ:
            return text + "bits and settings were compared"
        text += "settings were compared, and errors held to a floor from shaking the reference"
        line, name = self._bluntest
        return text + (f" (at worst, {line:.0e} of {name} would pass)" if line else "")

    def coverage(self, unmatched: Iterable[str], evidence: Iterable[str]) -> Coverage:
        formula, kernel = (statistics.median(lines) if lines else None for lines in self._lines)
        return Coverage(
            steps=self.steps,
            phases=tuple(phase for phase in Phase if phase in self.phases),
            modules=len(self.modules),
            tensors=self.tensors,
            identical_tensors=self.identical,
            skipped_tensors=self.skipped,
            unmatched=tuple(unmatched),
            evidence=tuple(evidence),
            formula_sensitivity=formula,
            kernel_sensitivity=kernel,
        )

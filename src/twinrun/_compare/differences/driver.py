"""Check one side's gradients against finite differences for some steps, and report."""

import math
import re
from dataclasses import replace

from twinrun._compare import paths
from twinrun._compare.differences import explain
from twinrun._compare.differences.accounts import Account, Accounts, passes_in
from twinrun._compare.differences.blame import Search, culprits
from twinrun._compare.differences.ledger import Ledger, Setting, Spot
from twinrun._compare.differences.moves import Runs
from twinrun._compare.differences.survey import Survey
from twinrun._compare.lockstep import tf32
from twinrun._compare.lockstep.accuracy import Accuracy
from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.explain import subject
from twinrun._compare.lockstep.faults import is_ignored
from twinrun._compare.lockstep.follower import Scope
from twinrun._compare.lockstep.hooks import Recorder
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Trial
from twinrun._compare.results_table import Entry, Name
from twinrun._compare.sides import Options, Stop, TwoSides, reference_fails
from twinrun._detail import IGNORED
from twinrun._errors import CannotRun, NoEffect
from twinrun._judge import limits
from twinrun._judge.distance import is_near, ratio
from twinrun._judge.ruling import Outcome, Ruling
from twinrun._judge.slopes import Slope
from twinrun._judge.verdict import DIFFERENCES_IGNORED, not_repeatable, undecidable
from twinrun._messages import Note, Reason
from twinrun._report import Finding, Phase, Report, Verdict, count, some
from twinrun._side import GRADIENT_OF, Failure, Key, Learner, Plan, Role
from twinrun._trace.store import Store

_AGREE = "the gradients are the derivatives of the forward pass"
_NOT_WRITTEN = re.compile(r"is not implemented|no autograd formula|must implement either")
# Finding an element takes some forty evaluations, and only the first findings are shown in full.
_ELEMENTS_SOUGHT = 3


class Differences(TwoSides):
    def __init__(self, side: Learner, options: Options) -> None:
        if not side.traits.backward:
            why = "\n".join(["the case has no backward pass", *map(str, side.notes)])
            raise NoEffect(f"{why}")
        # A function's inputs are the same at every step.
        steps = 1 if side.traits.function else options.steps
        super().__init__(side, side, replace(options, steps=steps, mapping={}))
        self._side = side
        self._points = self._elements = 0
        self._sensitivity = limits.SLOPE_UNITS * limits.FLOAT32

    def _step(self, step: int) -> None:
        trial = real = self._real_run(self._stage(step))
        if real.uses_tf32:
            trial = self._real_run(tf32.switched_off(real.stage))
            self._notes.append(
                Note.RUN_CHANGED("TF32 was switched off, since its rounding would hide a fault")
            )
        precision, ignore = trial.recording.run.precision, self._options.ignore
        accuracy = Accuracy(trial, trial.tensors)
        unsound = [] if accuracy.failed else accuracy.unsound()
        # If float64 is another function, only the real run can speak for the real gradient.
        if accuracy.failed or any(tensor.phase is not Phase.BACKWARD for tensor in unsound):
            self._differentiate(trial, frozenset())
            why = "fails" if accuracy.failed else "is another function"
            self._notes.append(
                Note.NO_FLOAT64(f"the slopes are from {precision}, since the run in float64 {why}")
            )
        else:
            self._differentiate(trial, trial.types_to_upcast)
            wrong = [tensor for tensor in unsound if not is_ignored(tensor, ignore)]
            remark = f"in float64 it is right, so a {precision} kernel is wrong or inaccurate"
            for finding in accuracy.findings(wrong, remark):
                self._add(finding)
        self._tally.count_step(Result(trial, bits_differ=True))
        self._advance(real)

    def _real_run(self, stage: Stage) -> Trial:
        """Hooks hide from autograd that a saved tensor was overwritten, so first run without."""
        keep, scope = Store(), Scope()
        failure, recording = stage.record(Scope(depth=0)).run.failure, stage.record(scope, keep)
        if failure:
            self._fail(stage.step, recording.run.failure or failure)
        if recording.run.failure:
            scope = Scope(depth=0)
            recording = stage.record(scope, keep)
            self._notes.append(
                Note.JUDGED_WHOLE("the model fails with hooks, so it was checked as a whole")
            )
        sites = recording.trace.sites.items()
        forward = {site: slots for site, slots in sites if site.role in (*GRADIENT_OF, Role.LOSS)}
        only_forward = replace(recording, trace=replace(recording.trace, sites=forward))
        self._require_sound(stage.step, recording.run.failure, only_forward)
        trial = Trial(stage, scope, recording, keep)
        self._require_sound(stage.step, trial.run.failure, only_forward)
        trial.tensors = [t for t in trial.tensors if t.phase not in (Phase.UPDATE, Phase.STATE)]
        for tensor in (t for t in trial.tensors if t.phase is not Phase.BACKWARD):
            first, second = tensor.comparison.reference, tensor.comparison.candidate
            if tensor.comparison.identical or not (first and second):
                continue
            if not is_near(second.load(), first.load(), limits.SAME_TENSOR_UNITS):
                raise Stop(
                    not_repeatable(
                        f"{subject(replace(tensor, owner=None))} "
                        "differs between two runs\nLook for an unseeded generator, or a clock."
                    )
                )
        return trial

    def _fail(self, step: int, failure: Failure) -> None:
        if failure.unsupported:
            raise CannotRun(f"{failure.text}")
        if failure.phase is not Phase.BACKWARD or _NOT_WRITTEN.search(failure.text):
            raise Stop(reference_fails(step, failure))
        details = (f"it fails, though the forward pass runs: {failure.text}",)
        self._add(Finding(step=step, phase=Phase.BACKWARD, where=failure.path, details=details))
        raise Stop

    def _differentiate(self, trial: Trial, upcast: frozenset[str]) -> None:
        stage, runner = trial.stage, trial.stage.reference
        plan = Plan(depth=trial.scope.depth, update=False, shows_weights=True)
        self._side.run(stage.step, runner.state, runner.batch, plan, hook := Recorder(stage.store))
        ran = any(site.role is Role.CARRIED_GRADIENT for site in hook.trace.sites)
        if self._side.traits.own_step and not ran:
            raise NoEffect("the case's step() never calls backward()")
        runs = Runs(stage, replace(plan, upcast=upcast))
        learning = {n: rows for n, rows in self._side.learning.items() if not self._ignores(n)}
        unit, elements = limits.UNITS[trial.recording.run.precision], 0
        for passes in passes_in(hook.trace, learning):
            accounts = Accounts(hook.trace, trial.owners, passes)
            first = Ledger(Setting(runs, accounts, hook.trace, learning, unit), Spot())
            if first.run.failure:
                raise Stop(undecidable(Reason.FLOAT64_FAILS, first.run.failure.text))
            if moving := first.count_elements():
                elements = max(elements, moving)
                survey = Survey(*self._bridged(self._with_symmetry(first)))
                self._require_finite(stage.step, survey.first)
                survey.run()
                if self._side.traits.function:
                    survey.look_closer()
                self._blame(trial, survey)
                self._sum_up(stage.step, survey)
        if not elements:
            raise NoEffect("no weight or input has an element with a gradient")
        self._points, self._elements = self._points + runs.count, max(self._elements, elements)

    def _ignores(self, path: Account) -> bool:
        return path is not None and paths.matches(path, self._options.ignore)

    def _with_symmetry(self, first: Ledger) -> Ledger:
        variables = first.accounts.variables() if self._side.traits.function else ()
        if not (symmetric := [*filter(first.is_symmetric, variables)]):
            return first
        self._notes.append(
            Note.RUN_CHANGED("a symmetric matrix with a symmetric gradient was kept symmetric")
        )
        return Ledger(replace(first.setting, symmetric=symmetric), Spot())

    def _bridged(self, first: Ledger) -> tuple[Ledger, set[Key]]:
        """Carry the gradient to tensors that move and have none, to see who cut it off."""
        accounts, constants = first.accounts, self._side.constants
        loose = {key for key in accounts.boundaries if key not in first.setting.trace.tracked}
        meant = {k for k in loose if accounts.sides_of(k)[1] is None and k.slot in constants}
        text = Note.LEFT_OUT(
            "outputs that their operator declares to have no gradient were left out: {}"
        )
        self._tally.mention(text, sorted(key.slot for key in meant))
        if loose - meant and (moving := first.moving(loose - meant, limits.COARSE_STEPS[0])):
            if not (failure := (bridged := Ledger(first.setting, Spot(), moving)).run.failure):
                return bridged, moving
            if not accounts.has_loss:
                raise Stop(undecidable(Reason.REFERENCE_FAILS, failure.text))
        return first, set()

    def _require_finite(self, step: int, ledger: Ledger) -> None:
        """A gradient that is not finite is a fault, unless the function itself ends here."""
        accounts = ledger.accounts
        if all(map(ledger.is_finite, accounts.variables())):
            return
        takers = {v: account for account, sources in accounts.sources.items() for v in sources}
        variable = next(v for v in accounts.in_backward_order() if not ledger.is_finite(v))
        account, gradient = takers.get(variable), ledger.gradient_of(variable)
        assert gradient is not None
        finding = explain.not_finite(step, account, variable, gradient)
        nearby = ledger.measure([ledger.direction(0)], limits.FINE_STEPS[0])
        if not math.isfinite(nearby.slope([*accounts.terms]).gap + nearby.slope([account]).gap):
            raise Stop(
                Reason.REFERENCE_NOT_FINITE(
                    f"the reference is not finite: at step {step}, {finding.tensor} is NaN or "
                    "infinite, at the edge of the function's domain"
                )
            )
        self._add(finding)
        self._stopped_because = "the check stops at a gradient that is not finite"
        raise Stop

    def _blame(self, trial: Trial, survey: Survey) -> None:
        for culprit in culprits(survey.guilty, survey.first.accounts):
            account = culprit.account
            if self._ignores(account):
                self._tally.mention(DIFFERENCES_IGNORED, [explain.named(account)])
            elif (Phase.BACKWARD, account) not in self._findings:
                place = Search(culprit).place(len(self._findings) < _ELEMENTS_SOUGHT)
                self._add(explain.explain(trial.stage.step, culprit, place, trial.structure))

    def _entry(self, account: Account, slope: Slope, guilty: bool) -> Entry:
        name = Name(Phase.BACKWARD, account, paths.join(account or "", "gradients"))
        noise = slope.allowed / limits.SLOPE_NOISES
        ruling = Ruling(
            Outcome.PLAIN if guilty else Outcome.ROUNDING,
            ratio(slope.gap, slope.size),
            ratio(slope.gap, noise),
            allowed=limits.SLOPE_NOISES,
        )
        return Entry(name, ruling, IGNORED if self._ignores(account) else None)

    def _sum_up(self, step: int, survey: Survey) -> None:
        judged = (survey.cleared | survey.guilty).items()
        entries = [
            self._entry(one, evidence.slope, one in survey.guilty) for one, evidence in judged
        ]
        self._tally.table.add(step, (), entries)
        for account, evidence in survey.cleared.items():
            if not evidence.slope.is_flat:
                self._sensitivity = max(self._sensitivity, evidence.slope.sensitivity)
            spot, names = evidence.ledger.spot, [explain.named(account, self._side.structure)]
            if survey.first.gets_only_zeros(account):
                self._tally.mention(
                    Note.LEFT_OUT("only zero gradients reach {}, which tests nothing"), names
                )
            elif not spot.zeros_move:
                self._tally.mention(
                    Note.LEFT_OUT("exact zeros were left out, since {} ends there"), names
                )
            elif spot.away:
                self._tally.mention(
                    Note.RUN_CHANGED("kinks or ties lie at these values, so {} ran nearby"), names
                )
        if survey.muted:
            self._notes.append(
                Note.LEFT_OUT(
                    "outputs that cross a kink were left out, other ones at each of two points: "
                    f"up to {count(survey.muted, 'element')}"
                )
            )
        unsure = (account for account in survey.pending if not self._ignores(account))
        if names := [explain.named(account, self._side.structure) for account in unsure]:
            fix = ", or give requires_grad to only some" * self._side.traits.function
            self._doubts.append(
                undecidable(
                    Reason.NO_STEADY_SLOPE,
                    f"at step {step}, no step size gives steady slopes for {some(names)}\nIts "
                    "forward pass is too rough here, too coarsely rounded, or at the edge of its "
                    f"domain. Try other inputs{fix}.",
                )
            )

    def conclusion(self, name: str) -> Report:
        report = super().conclusion(name)
        moved, points = count(self._elements, "element"), count(self._points, "point")
        coverage = replace(
            report.coverage,
            identical_tensors=0,
            evidence=(f"{moved} moved along random directions, to {points}",),
            formula_sensitivity=self._sensitivity,
            kernel_sensitivity=max(self._sensitivity, limits.ACCURATE_SHARE),
        )
        reason = _AGREE if report.verdict is Verdict.ROUNDING else report.reason
        return replace(report, reason=reason, coverage=coverage)

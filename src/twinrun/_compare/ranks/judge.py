"""The judgement of all ranks together, from the trace and from what each wrote beside it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NoReturn

from twinrun._compare import paths
from twinrun._compare.converted_weights import Link
from twinrun._compare.lockstep import operators
from twinrun._compare.lockstep.driver import Lockstep
from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.explain import explain
from twinrun._compare.lockstep.faults import Fault
from twinrun._compare.lockstep.follower import Scope
from twinrun._compare.lockstep.runner import Recording, Runner
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.lockstep.trial import Trial
from twinrun._compare.pairing import Model, Pairing
from twinrun._compare.ranks.batch import Batch, batch_of, wrong_batch
from twinrun._compare.ranks.calls import NoCalls, RankCalls
from twinrun._compare.ranks.causes import Causes
from twinrun._compare.ranks.copies import ReplicaMismatch, drifting, replica_mismatch
from twinrun._compare.ranks.joined import Joined
from twinrun._compare.ranks.players import MultiRankPlayer, RecordedValues
from twinrun._compare.ranks.stages import Held, names_in
from twinrun._compare.ranks.view import held_by_ranks, in_outline, joined_step, stages_of
from twinrun._compare.recorded.examine import TapedExamination
from twinrun._compare.recorded.played import Played, Tape
from twinrun._compare.recorded.unseeded import Unseeded
from twinrun._compare.sides import Options, Stop
from twinrun._detail import Holding
from twinrun._judge import limits
from twinrun._judge.verdict import Unseen
from twinrun._messages import Note, Reason
from twinrun._report import (
    Finding,
    Phase,
    Report,
    Verdict,
    notes_of,
    on_ranks,
    rank_names,
    reason_of,
    some,
    with_detail,
)
from twinrun._script import FINAL_STATE, LATER_STEPS, PlayTogether
from twinrun._side import GENERATOR, PARTIAL, Key, Plan, Role, Side, Site, Snapshot, Stored
from twinrun._trace.folder import Reader
from twinrun._trace.store import Store
from twinrun._trace.trace import Source

_NO_BATCH = Snapshot({})
_LATE = (Phase.BACKWARD, Phase.UPDATE)
_TOTAL = Key(Site(Role.TOTAL_LOSS))


class Together(Lockstep):
    """`own` has the candidate's steps, of which there is one at least."""

    def __init__(
        self, trace: Reader, candidate: Reader, play: PlayTogether, options: Options
    ) -> None:
        self._traces, self._play = (trace, candidate), play
        first = candidate.numbers[0]
        reference = joined_step(trace, first, names=stages_of(trace))
        whole, parts = Held(reference.structure, reference.state), held_by_ranks(candidate, first)
        found = [names for part in parts if len(parts) > 1 and (names := names_in(whole, part))]
        are_stages = len(found) == len(parts) and len({(*n.tensors.values(),) for n in found}) > 1
        mine = joined_step(candidate, first, names=found if are_stages else None)
        self._stages = reference.names, mine.names
        # A rank has paired its shards without their values, and the two must pair alike.
        start = mine.state if mine.names else in_outline(mine.state, candidate.header.structure)
        self._sides = (
            Played(
                reference.structure,
                reference.state,
                MultiRankPlayer(reference, play),
                elsewhere=True,
            ),
            Played(mine.structure, start, MultiRankPlayer(mine, play), exact=options.exact),
        )
        super().__init__(*self._sides, options)
        self._ranks = len(candidate.parts)
        self._causes: Causes | None = None

    def _pair(self, reference: Model, candidate: Model) -> Pairing:
        if not self._stages[1]:
            return super()._pair(reference, candidate)
        stages, whole = candidate.structure, reference.structure
        modules = (path for path in stages.modules if not path.startswith(PARTIAL))
        return Pairing(
            {path: path for path in modules if path in whole.modules},
            {name: Link((name,)) for name in stages.tensors if name in whole.tensors},
        )

    def _call_order(self, side: Side, start: Snapshot) -> list[str]:
        return []  # the ranks paired their modules before any call

    def answer(self, name: str, of_ranks: Mapping[int, Report], ending: Finding | None) -> Report:
        """Make the report. `ending` is what cut the run short."""
        given = merged(of_ranks, self._ranks)
        try:
            for number in self._traces[1].numbers:
                self._take([f for f in given if f.step < number + _is_at_start(f)])
                self._step(number)
            self._take([*given, *filter(None, [ending])])
            self._stopped = ending is not None
        except Stop as stop:
            self._halt(stop)
        tally = self._tally
        tally.use_globs([GENERATOR, FINAL_STATE, LATER_STEPS, *self._reference.structure.tensors])
        for report in of_ranks.values():
            self._doubts += [reason_of(report)] if report.verdict is Verdict.INCONCLUSIVE else []
            self._notes += notes_of(report)
            tally.add_counts(report.coverage, report.verdict is not Verdict.IDENTICAL)
        told = (report.detail.replayed_with for report in of_ranks.values() if report.detail)
        facts = {"holdings": tuple(self._holdings()), "replayed_with": next(told, {})}
        return with_detail(self.conclusion(name), ranks=self._ranks, **facts)

    def _holdings(self) -> Iterator[Holding]:
        for rank, part in enumerate(self._traces[1].parts):
            names = self._stages[1][rank].tensors if self._stages[1] else {}
            weights = {n: t for n, t in part.header.structure.tensors.items() if t.is_weight}
            layers = [paths.parent(names.get(name, name)) for name in weights] or [""]
            shards = [
                t.shard for t in weights.values() if t.shard and t.shard.shape != t.shard.whole
            ]
            axes = {a for s in shards for a, n in enumerate(s.shape) if n != s.whole[a]}
            counts = len(weights) - len(shards), len(shards)
            yield Holding(rank, layers[0], layers[-1], *counts, tuple(sorted(axes)))

    def _take(self, findings: Sequence[Finding]) -> None:
        """The ranks have named the modules already."""
        for finding in findings:
            # An update that went wrong on a weight's owner is still there as the next step begins.
            inherited = _is_at_start(finding) and any(p is Phase.UPDATE for p, _ in self._findings)
            if not inherited:
                self._findings.setdefault((finding.phase, finding.where), finding)

    def _step(self, step: int) -> None:
        reference = joined_step(self._traces[0], step, names=self._stages[0])
        expected = partial(self._expected, reference)
        candidate = joined_step(self._traces[1], step, expected=expected, names=self._stages[1])
        _match_losses(reference, candidate)
        if any(self._stages) and _TOTAL.site not in reference.parties:
            self._miss(
                Unseen("output", "no stage has the whole model, and no loss shows its result")
            )
        stage = self._stage_of(step, reference, candidate)
        assert stage.recorded
        self._require_sound(step, None, stage.recorded)
        stage.progress("judging")
        found = replica_mismatch(reference)
        if found and found.phase is Phase.STATE:
            self._stop_at(found, step, candidate)
        trial = _recorded_trial(stage, candidate)
        calls = trial.follower.calls
        assert isinstance(calls, RankCalls)
        batch = self._check_batch(step, calls, reference)
        self._causes = Causes(candidate, batch, is_split=not calls.in_step and _splits(calls))
        result = self._examine(trial)
        if batch and (batch.shapeless or batch.ambiguous):
            result = self._without_rows(result, candidate)
        result = self._without_unread_inputs(result) if any(self._stages) else result
        if found:  # no one copy can stand for the reference's
            result.faults = [fault for fault in result.faults if fault.phase not in _LATE]
            result.undecided = []
        self._weigh(result)
        if found:
            self._stop_at(found, step, candidate)
        self._note_copies(reference, candidate)
        self._compare_taped_clipping(stage, reference.steps, [s.program for s in candidate.steps])

    def _examine(self, trial: Trial) -> Result:
        return TapedExamination(trial, self._options.ignore, set(self._findings)).run()

    def _without_rows(self, result: Result, candidate: Joined) -> Result:
        """Rows that were not replaced, or were taken for others, leave rounding in float64."""
        phases = {fault.phase for fault in result.faults} | {t.phase for t, _ in result.undecided}
        if phases & {Phase.DATA, Phase.FORWARD} or not phases & {Phase.LOSS, Phase.BACKWARD}:
            return result
        drew = any(stats.drew for stats in candidate.run.stats.values())
        candidate.run.stats[None].drew_unshared |= drew
        stage = replace(result.trial.stage, calls=partial(NoCalls, sizes=(0, 0)))
        return self._examine(_recorded_trial(stage, candidate))

    def _without_unread_inputs(self, result: Result) -> Result:
        """A stage may hand a layer another tensor, of which that reads only the type or shape."""
        outside = (f for f in result.faults if f.place == (Phase.FORWARD, None))
        given = {tensor.key.site.path for fault in outside for tensor in fault.tensors}
        weights = (name for name, info in result.trial.structure.tensors.items() if info.is_weight)
        given -= {path for name in weights for path in paths.outwards(name)}
        if not given:
            return result
        stage = replace(result.trial.stage, pairing=operators.without(self._pairing, given))
        trial = Trial(stage, Scope(), result.trial.recording)
        again = None if trial.run.failure else self._examine(trial)
        if (
            not again
            or again.undecided
            or any(f.place == (Phase.FORWARD, None) for f in again.faults)
        ):
            return result
        return again

    def _stop_at(self, found: ReplicaMismatch, step: int, candidate: Joined) -> NoReturn:
        if found.is_shared_by(candidate):
            raise Stop(
                Reason.REFERENCE_RANKS_DIFFER(
                    f"at step {step} {found}, and the candidate's do alike\n"
                    "If that is not meant, record one process and replay the ranks against it."
                )
            )
        self._add(found.finding(step))
        raise Stop

    def _stage_of(self, step: int, reference: Joined, candidate: Joined) -> Stage:
        runners = []
        for side, joined in zip(self._sides, (reference, candidate), strict=True):
            tape = Tape(joined.trace, joined.run, joined.steps[0].program)
            side = replace(side, script=MultiRankPlayer(joined, self._play), tape=tape)
            runners.append(Runner(side, joined.state, _NO_BATCH))
        return Stage(
            step,
            runners[0],
            runners[1],
            self._pairing,
            partial(self._options.progress or (lambda step, doing: None), step),
            Store(),
            taped=True,
            recorded=Recording(reference.trace, reference.run),
            calls=partial(RankCalls, sizes=(len(reference.steps), len(candidate.steps))),
        )

    def _expected(self, reference: Joined, key: Key) -> Stored | None:
        link = self._pairing.link(key.site.path, self._reference.structure)
        if link is None:
            return None
        keys = tuple(Key(key.site._replace(path=name), key.slot) for name in link.names)
        return Source(keys, link.arrange).read(reference.trace)

    def _check_batch(self, step: int, calls: RankCalls, reference: Joined) -> Batch | None:
        if not calls.parts:
            return None
        path = calls.parts[0].call.path
        parts = [part for part in calls.parts if part.call.path == path]
        batch = batch_of(parts, reference.trace, self._pairing.modules[path])
        if wrong := wrong_batch(step, batch, self._options.has_sampler):
            if batch.strangers and (
                doubt := Unseeded(self._traces[0].parts[0]).of_batch(step, None)
            ):
                raise Stop(doubt)
            self._add(wrong if self._ranks > 1 else on_ranks(wrong, ()))
            raise Stop
        if batch.shapeless:
            self._notes.append(
                Note.JUDGED_WHOLE(
                    "the two sides' batches differ in more than their count of rows, as when each "
                    "is padded to its own length, so not every part was compared layer by layer"
                )
            )
        elif batch.times > 1 and not (self._stages[1] or calls.has_shards):
            self._notes.append(
                Note.ROWS_REPEATED(f"each row of the batch is computed {batch.times:g} times")
            )
        return batch

    def _explain(self, fault: Fault) -> Finding:
        assert self._causes
        finding = explain(fault)
        finding = replace(finding, details=(*finding.details, *self._causes.clues(fault)))
        return on_ranks(finding, self._causes.ranks(fault)) if self._ranks > 1 else finding

    def _note_copies(self, reference: Joined, candidate: Joined) -> None:
        if not self._findings and (names := drifting(candidate) or drifting(reference)):
            self._notes.append(
                Note.RANK_COPIES_DIFFER(
                    f"the ranks' copies of {some(names)} differ by rounding, so they will drift "
                    "apart"
                )
            )
        seeds: dict[int, list[int]] = {}
        for rank, step in enumerate(candidate.steps):
            for _, draw in step.trace.draws[:1]:
                seeds.setdefault(draw.seed, []).append(rank)
        for ranks in [ranks for ranks in seeds.values() if len(ranks) > 1][:1]:
            self._notes.append(
                Note.RANKS_SHARE_SEED(
                    f"{rank_names(ranks)} draw the same random numbers, so outside a replay their "
                    "dropout masks are alike; seed each with its rank once the model is built"
                )
            )


def _recorded_trial(stage: Stage, candidate: Joined) -> Trial:
    """The main trial, from what the ranks really computed."""
    side, recording = stage.candidate.side, stage.recorded
    assert isinstance(side, Played) and recording
    follower = stage.follower(Scope(), recording)
    recorded = replace(side, script=RecordedValues(candidate, stage.store))
    recorded.run(stage.step, candidate.state, _NO_BATCH, Plan(), follower)
    return Trial(stage, Scope(), recording, made=(follower, candidate.run))


def _splits(calls: RankCalls) -> bool:
    return any(part.pool or not part.twins for part in calls.parts)


def _is_at_start(finding: Finding) -> bool:
    return finding.phase is Phase.STATE


def merged(of_ranks: Mapping[int, Report], ranks: int) -> list[Finding]:
    """One finding for each phase and place, with the ranks that have it at its first step."""
    found: dict[tuple[Phase, str | None], Finding] = {}
    each = ((rank, f) for rank, report in sorted(of_ranks.items()) for f in report.findings)
    for rank, finding in sorted(each, key=lambda item: item[1].step):
        first = found.setdefault((finding.phase, finding.where), finding)
        if first.step == finding.step and ranks > 1:
            found[finding.phase, finding.where] = on_ranks(first, (*first.ranks, rank))
    return [_with_start_clue(finding, ranks) for finding in found.values()]


def _with_start_clue(finding: Finding, ranks: int) -> Finding:
    if not (_is_at_start(finding) and 0 < len(finding.ranks) < ranks):
        return finding
    text = "the other ranks are right"
    if not finding.step:
        text += ": seed all alike before the model is built, or broadcast it from rank 0"
    return replace(finding, details=(*finding.details, text))


def _match_losses(reference: Joined, candidate: Joined) -> None:
    """Ranks that add up their gradients have losses that add up, and others take the mean."""
    if not all(_TOTAL.site in joined.parties for joined in (reference, candidate)):
        return
    a, b = (
        sum(float(s.load()) for s in j.by_rank(_TOTAL).values() if s)
        for j in (reference, candidate)
    )
    for shares in product(reference.loss_shares, candidate.loss_shares):
        if math.isclose(a * shares[0], b * shares[1], rel_tol=limits.SAME_ROWS):
            reference.loss_share, candidate.loss_share = shares
            return

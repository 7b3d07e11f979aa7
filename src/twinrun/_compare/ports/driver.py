"""Lockstep between a model and its port, which is given the model's weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, permutations

import numpy as np

from twinrun._compare import paths, state
from twinrun._compare.blackbox.listed import Constants
from twinrun._compare.constants import Change
from twinrun._compare.converted_weights import is_distinctive
from twinrun._compare.lockstep import given
from twinrun._compare.lockstep.calls import Calls
from twinrun._compare.lockstep.clipping import is_clippings_eps
from twinrun._compare.lockstep.driver import Lockstep
from twinrun._compare.lockstep.examine import Result
from twinrun._compare.lockstep.faults import Fault
from twinrun._compare.lockstep.stage import Stage
from twinrun._compare.pairing import Model, Pairing
from twinrun._compare.ports import schedules
from twinrun._compare.ports.layouts import PortCalls, WithBatchLayout
from twinrun._compare.ports.matching import pair_across
from twinrun._compare.sides import Options, Stop
from twinrun._judge import limits
from twinrun._judge.distance import is_near
from twinrun._judge.verdict import Unseen, undecidable
from twinrun._messages import Note, Reason
from twinrun._opening import Portable
from twinrun._report import Finding, Phase, Report, count, module_name, notes_of, some, with_notes
from twinrun._side import Entry, Shape, Snapshot, is_recurrent

# The starting state of the reference and of the port, when they are built from another seed.
Reseeded = Callable[[], tuple[Snapshot, Snapshot]]

_CLIPPING_EPS = Note.BY_DESIGN(
    f"the clipped gradients differ by no more than the {limits.CLIPPING_EPS:g} that PyTorch adds "
    "to their norm"
)


class Ported(Lockstep):
    _listed: tuple[Stage | None, Sequence[Change]] = None, ()

    def __init__(
        self, reference: Portable, candidate: Portable, options: Options, reseeded: Reseeded
    ) -> None:
        self._conventions, self._reseeded = (reference.conventions, candidate.conventions), reseeded
        self._port = WithBatchLayout(candidate)
        super().__init__(reference, self._port, options)

    def _laid_out_like(self, reference: Snapshot, candidate: Snapshot) -> Snapshot:
        return self._port.like(reference, candidate)

    def _stage(self, step: int) -> Stage:
        stage = super()._stage(step)
        return replace(stage, calls=PortCalls) if stage.calls is Calls else stage

    def _may_clip(self) -> bool:
        return True  # other frameworks clip inside their optimizers

    def _explain(self, fault: Fault) -> Finding:
        """A function such as GELU is no layer in every framework, but its constants show."""
        finding = super()._explain(fault)
        if fault.phase is not Phase.FORWARD or finding.settings or fault.owner is None:
            return finding
        if (stage := fault.trial.stage) is not self._listed[0]:
            self._listed = stage, Constants(stage, ()).changes() or []
        owner = fault.trial.owners.of_module
        own = (c for c in self._listed[1] if owner(c.reference.place or "") == fault.owner)
        return replace(finding, settings=tuple(dict.fromkeys(map(str, own))))

    def _pair(self, reference: Model, candidate: Model) -> Pairing:
        return pair_across((reference, candidate), self._conventions, self._options.mapping)

    def _is_learnt(self, name: str) -> bool:
        convention = self._conventions[0].get(name)
        is_statistic = bool(convention and convention.statistic)
        return is_statistic or self._reference.structure.tensors[name].is_weight

    def conclusion(self, name: str) -> Report:
        """Each framework has its own generator, so the order of the draws is no news."""
        report = super().conclusion(name)
        return with_notes(report, (n for n in notes_of(report) if n.code != Note.RANDOM_ORDER))

    def _weigh(self, result: Result) -> None:
        """`rand < p` and `floor(rand + 1 - p)` drop other elements, given the same numbers."""
        owners = [fault.owner for fault in result.faults if _is_another_mask(fault)]
        result.faults = [fault for fault in result.faults if fault.owner not in owners]
        self._doubts += [
            undecidable(
                Reason.RANDOM_NUMBERS_NOT_SHARED,
                f"{module_name(owner or '')} makes another mask of "
                "the same random numbers\nCompare the two with that noise switched off.",
            )
            for owner in owners
        ]
        if clipped := [fault for fault in result.faults if is_clippings_eps(fault)]:
            result.faults = [fault for fault in result.faults if fault not in clipped]
            self._notes.append(_CLIPPING_EPS)
        super()._weigh(result)

    def _compare_start(self) -> None:
        """Copying would hide a mistake in the user's own conversion, so that is compared."""
        paired = list(state.paired_state(*self._states, self._pairing))
        learnt = [tensor for tensor in paired if self._is_learnt(tensor.name)]
        alike = [_has_same_values(tensor) for tensor in learnt]
        if alike.count(True) > alike.count(False):
            self._notes.append(
                Note.WEIGHTS_NOT_COPIED(
                    "the port brings the reference's weights itself; none was copied"
                )
            )
        elif learnt := self._without_tables(learnt):
            self._require_paired_cells()
            copied = {id(tensor) for tensor in learnt}
            paired = [tensor for tensor in paired if id(tensor) not in copied]
            self._notes.append(
                Note.WEIGHTS_COPIED(
                    f"{count(len(learnt), 'weight or statistic', 'weights and statistics')} copied "
                    "to the port, so how it starts them was not compared"
                )
            )
        wrong = [g for g in self._tally.add_given(0, Phase.STATE, paired) if not self._agrees(g)]
        for finding in given.state_findings(wrong):
            self._add(finding)
        self._compare_tying(0)

    def _require_paired_cells(self) -> None:
        """Each framework packs the gates of a recurrent cell in its own way."""
        sides = zip((self._reference, self._candidate), self._unpaired.weights(), strict=True)
        modules = ((name, side.structure.modules) for side, names in sides for name in names)
        of_cells = [
            name
            for name, known in modules
            if any(is_recurrent(known[path]) for path in paths.outwards(name) if path in known)
        ]
        if of_cells:
            raise Stop(
                Reason.UNPAIRED_WEIGHTS(
                    f"a recurrent layer's weights could not be copied to the port: {some(of_cells)}"
                    "\nConvert all the weights in the port's model()."
                )
            )

    def _not_run(self) -> Iterator[Unseen]:
        yield from super()._not_run()
        sides = (getattr(side, "rates", None) for side in (self._reference, self._candidate))
        is_open = all(self._schedules()) and not self._findings
        rates = [each(limits.SCHEDULE_STEPS) if each and is_open else () for each in sides]
        if parting := schedules.parting(*rates):
            why = "the rates part at step {:,}: {:.6g} in the reference, {:.6g} in the candidate"
            yield Unseen("scheduler", why.format(*parting))

    def _without_tables(self, learnt: list[state.Given]) -> list[state.Given]:
        """A frozen weight that each side fills without drawing is part of its formula."""
        tensors = self._reference.structure.tensors
        frozen = [
            tensor for tensor in learnt if tensors[tensor.name].frozen and not tensor.agrees()
        ]
        if not frozen:
            return learnt
        again = {
            tensor.name: tensor for tensor in state.paired_state(*self._reseeded(), self._pairing)
        }
        tables = [tensor for tensor in frozen if _is_table(tensor, again[tensor.name])]
        if copied := [tensor.name for tensor in frozen if tensor not in tables]:
            self._notes.append(
                Note.WEIGHTS_COPIED(
                    f"these never learn, and the port starts them at other values: {some(copied)}. "
                    "They were copied too, so make sure that the port loads them"
                )
            )
        return [tensor for tensor in learnt if tensor not in tables]

    def swaps(self) -> Iterator[dict[str, str]]:
        """Other maps that are as likely as the guess, for layers alike whose names say nothing."""
        structure, groups = self._candidate.structure, dict[object, dict[str, str]]()
        shapes: dict[str, list[Shape]] = {}
        for name in structure.tensors:
            shape = self._states[1].arrays[Entry(name)].shape
            shapes.setdefault(paths.parent(name), []).append(shape)
        blamed = {where for _, where in self._findings if where is not None}
        for candidate, reference in self._pairing.modules.items():
            guessed = (
                paths.last(candidate) != paths.last(reference)
                and reference not in self._options.mapping
            )
            if (
                guessed
                and candidate in shapes
                and blamed.intersection(paths.outwards(reference)[1:])
            ):
                kind = (
                    paths.parent(candidate),
                    structure.modules[candidate].kind,
                    *shapes[candidate],
                )
                groups.setdefault(kind, {})[reference] = candidate
        for group in groups.values():
            for order in islice(permutations(group.values()), 1, None):
                yield dict(zip(group, order, strict=True))


def _is_table(first: state.Given, again: state.Given) -> bool:
    """All zeros or ones is how a layer starts that waits for a checkpoint."""
    pairs = (first.reference, again.reference), (first.candidate, again.candidate)
    if not (first.candidate and all(a and b and a.digest == b.digest for a, b in pairs)):
        return False
    array = first.candidate.load()
    return not ((array == 0).all() or (array == 1).all())


def _has_same_values(tensor: state.Given) -> bool | None:
    """In whatever order. None if all the reference's are one number, which says nothing."""
    if not (tensor.reference and tensor.candidate):
        return None
    reference, candidate = tensor.reference.load(), tensor.candidate.load()
    if not is_distinctive(reference):
        return None
    return np.array_equal(np.sort(reference, axis=None), np.sort(candidate, axis=None))


def _is_another_mask(fault: Fault) -> bool:
    """Whether both sides drew, and the outputs differ only where one of them is zero."""
    trial, comparison = fault.trial, fault.tensors[0].comparison
    reference, candidate = comparison.reference, comparison.candidate
    drew = fault.phase is Phase.FORWARD and all(stats[fault.owner].drew for stats in trial.stats)
    if not (drew and reference and candidate and reference.shape == candidate.shape):
        return False
    a, b = reference.load(), candidate.load()
    kept = (a != 0) & (b != 0)
    agree = is_near(b[kept], a[kept], limits.KERNEL_FLOORS)
    return agree and ((a == 0) != (b == 0)).any() and not trial.module_settings(fault.owner)

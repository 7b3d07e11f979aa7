"""Lockstep between a model and its port, which is given the model's weights."""

from dataclasses import replace

import numpy as np

from twinrun._drivers import state
from twinrun._drivers.layouts import is_distinctive
from twinrun._drivers.pairing import Model, Pairing
from twinrun._drivers.ports.matching import pair_across
from twinrun._drivers.sides import Options
from twinrun._drivers.tapped import given
from twinrun._drivers.tapped.driver import Lockstep
from twinrun._opening import Portable
from twinrun._report import Phase, Report, count


class Ported(Lockstep):
    def __init__(self, reference: Portable, candidate: Portable, options: Options) -> None:
        self._conventions = reference.conventions, candidate.conventions
        super().__init__(reference, candidate, options)

    def _pair(self, theirs: Model, own: Model) -> Pairing:
        return pair_across((theirs, own), self._conventions, self._options.mapping)

    def _is_learnt(self, name: str) -> bool:
        convention = self._conventions[0].get(name)
        is_statistic = bool(convention and convention.statistic)
        return is_statistic or self._reference.layout.tensors[name].is_weight

    def conclusion(self, name: str) -> Report:
        """Each framework has its own generator, so the order of the draws is no news."""
        report = super().conclusion(name)
        notes = (note for note in report.notes if "random numbers in another order" not in note)
        return replace(report, notes=tuple(notes))

    def _compare_start(self) -> None:
        """Copying would hide a mistake in the user's own conversion, so that is compared."""
        paired = list(state.paired_state(*self._states, self._pairing))
        learnt = [tensor for tensor in paired if self._is_learnt(tensor.name)]
        alike = [_has_same_values(tensor) for tensor in learnt]
        if alike.count(True) > alike.count(False):
            self._notes.append("the port brings the reference's weights itself; none was copied")
        elif learnt:
            paired = [tensor for tensor in paired if not self._is_learnt(tensor.name)]
            self._notes.append(
                f"{count(len(learnt), 'weight or statistic', 'weights and statistics')} copied to "
                "the port, so how it starts them was not compared"
            )
        wrong = [g for g in self._tally.add_given(0, Phase.STATE, paired) if not self._agrees(g)]
        for finding in given.state_findings(wrong):
            self._add(finding)
        self._compare_tying(0)


def _has_same_values(tensor: state.Given) -> bool | None:
    """In whatever order. None if all the reference's are one number, which says nothing."""
    if not (tensor.reference and tensor.candidate):
        return None
    theirs, own = tensor.reference.load(), tensor.candidate.load()
    if not is_distinctive(theirs):
        return None
    return np.array_equal(np.sort(theirs, axis=None), np.sort(own, axis=None))

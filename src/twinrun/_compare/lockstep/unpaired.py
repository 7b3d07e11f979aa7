"""Modules and tensors that only one side has. A weight without a twin matters if it is used."""

from dataclasses import dataclass, field

from twinrun._compare import paths
from twinrun._compare.lockstep.examine import Result
from twinrun._compare.pairing import Pairing
from twinrun._judge.distance import is_float
from twinrun._messages import Message, Note, Reason
from twinrun._report import Finding, Phase, count, some
from twinrun._side import BESIDE, Entry, ModelStructure, Role

_SIDES = ("reference", "candidate")


@dataclass(frozen=True)
class Lone:
    findings: list[Finding] = field(default_factory=list)
    owners: set[str | None] = field(default_factory=set)  # whose differences these explain
    doubt: Message | None = None


def _trained(structure: ModelStructure) -> list[str]:
    return [path for path in structure.modules if not path.startswith(BESIDE)]


class Unpaired:
    def __init__(
        self,
        reference: ModelStructure,
        candidate: ModelStructure,
        pairing: Pairing,
        ignore: tuple[str, ...],
    ) -> None:
        self._pairing, self._ignore = pairing, ignore
        used = {name for link in pairing.tensors.values() for name in link.names} | {
            *pairing.retied
        }
        taken = set(pairing.modules.values())
        self._modules = (
            [path for path in _trained(reference) if path not in taken],
            [path for path in _trained(candidate) if path not in pairing.modules],
        )
        self._tensors = (
            {n: info for n, info in reference.tensors.items() if n not in used},
            {n: info for n, info in candidate.tensors.items() if n not in pairing.tensors},
        )

    def _all(self, side: int) -> list[str]:
        return [*self._modules[side], *self._tensors[side]]

    def weights(self) -> tuple[list[str], list[str]]:
        """Those of the reference and of the candidate that have no twin."""
        theirs, own = ([n for n, info in side.items() if info.is_weight] for side in self._tensors)
        return theirs, own

    def names(self) -> list[str]:
        return [f"{who}: {name}" for side, who in enumerate(_SIDES) for name in self._all(side)]

    def notes(self) -> list[Message]:
        guessed = self._pairing.guessed
        notes = (
            [Note.PAIRED_BY_GUESS(f"{count(guessed, 'module')} matched by values, order and shape")]
            if guessed
            else []
        )
        return notes + [
            Note.UNMATCHED(f"unmatched in the {who}: {some(self._all(side))}")
            for side, who in enumerate(_SIDES)
            if self._all(side)
        ]

    def judge(self, result: Result) -> Lone:
        trial = result.trial
        theirs, own = (
            [name for name in side if not paths.matches(name, self._ignore)]
            for side in self.weights()
        )
        wrong = {fault.owner for fault in result.faults if fault.phase is Phase.FORWARD}
        learning = {
            site.path
            for site, slots in trial.recording.trace.sites.items()
            if site.role in (Role.GRADIENT, Role.APPLIED_GRADIENT) and slots[""]
        }
        their_owners = {name: trial.owners.of_weight(name) for name in theirs}
        own_owners = {name: self._pairing.nearest(paths.parent(name)) for name in own}
        theirs = [n for n in theirs if n in learning or their_owners[n] in wrong]
        own = [n for n in own if n in trial.follower.learning or own_owners[n] in wrong]
        owners = {their_owners[n] for n in theirs} | {own_owners[n] for n in own}
        if theirs and own and not owners & wrong and trial.stage.step == 0:
            doubt = Reason.UNPAIRED_WEIGHTS(
                "some weights could not be paired, so their training was not compared: "
                f"{some(theirs)} in the reference, {some(own)} in the candidate\n"
                "Pair their modules with --map."
            )
            return Lone(owners=owners, doubt=doubt)
        theirs += [
            name
            for name in trial.changed_buffers
            if name in self._tensors[0] and not paths.matches(name, self._ignore)
            # A count of batches shows its effect later, if it has one.
            if is_float(trial.stage.reference.state.arrays[Entry(name)].dtype)
        ]
        if not theirs and not own:
            return Lone()
        details = [
            f"only the {who} has {some(names)}"
            for who, names in zip(_SIDES, (theirs, own), strict=True)
            if names
        ]
        if theirs and own:
            details.append(
                "if they are the same, give them the same values and pair them with --map"
            )
        finding = Finding(
            step=trial.stage.step,
            phase=Phase.STATE,
            where=paths.parent(theirs[0]) if theirs else own_owners[own[0]],
            tensor=(theirs or own)[0],
            details=tuple(details),
        )
        return Lone([finding], owners)

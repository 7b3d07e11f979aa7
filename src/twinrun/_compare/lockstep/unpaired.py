"""Modules and tensors that only one side has. A weight without a twin matters if it is used."""

from collections.abc import Collection
from dataclasses import dataclass, field

from twinrun._compare import paths
from twinrun._compare.lockstep.examine import Result
from twinrun._compare.pairing import Pairing
from twinrun._judge.distance import is_float
from twinrun._messages import Message, Note, Reason
from twinrun._report import Finding, Phase, count, some
from twinrun._side import BESIDE, PARTIAL, Entry, ModelStructure, Role

_SIDES = ("reference", "candidate")


@dataclass(frozen=True)
class Lone:
    findings: list[Finding] = field(default_factory=list)
    owners: set[str | None] = field(default_factory=set)  # whose differences these explain
    doubt: Message | None = None


def _trained(structure: ModelStructure) -> list[str]:
    return [path for path in structure.modules if not path.startswith((BESIDE, PARTIAL))]


class Unpaired:
    def __init__(
        self,
        reference: ModelStructure,
        candidate: ModelStructure,
        pairing: Pairing,
        ignore: tuple[str, ...],
        converted: Collection[str] = (),
    ) -> None:
        """A wrong forward pass around a `converted` weight is the conversion's fault."""
        self._pairing, self._ignore, self._converted = pairing, ignore, converted
        used = {name for link in pairing.tensors.values() for name in link.names} | {
            *pairing.retied
        }
        staged = (
            path for path in reference.modules if paths.join(PARTIAL, path) in candidate.modules
        )
        taken = {*pairing.modules.values(), *staged}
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
        """The reference's and the candidate's weights that have no twin."""
        reference, candidate = (
            [n for n, info in side.items() if info.is_weight] for side in self._tensors
        )
        return reference, candidate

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
        reference, candidate = (
            [name for name in side if not paths.matches(name, self._ignore)]
            for side in self.weights()
        )
        wrong = {fault.owner for fault in result.faults if fault.phase is Phase.FORWARD}
        converted = {trial.owners.of_module(paths.parent(name)) for name in self._converted}
        if wrong & converted:
            return Lone()
        learning = {
            site.path
            for site, slots in trial.recording.trace.sites.items()
            if site.role in (Role.GRADIENT, Role.APPLIED_GRADIENT) and slots[""]
        }
        ref_owners = {name: trial.owners.of_weight(name) for name in reference}
        cand_owners = {name: self._pairing.nearest(paths.parent(name)) for name in candidate}
        reference = [n for n in reference if n in learning or ref_owners[n] in wrong]
        candidate = [
            n for n in candidate if n in trial.follower.learning or cand_owners[n] in wrong
        ]
        owners = {ref_owners[n] for n in reference} | {cand_owners[n] for n in candidate}
        if reference and candidate and not owners & wrong and trial.stage.step == 0:
            doubt = Reason.UNPAIRED_WEIGHTS(
                "some weights could not be paired, so their training was not compared: "
                f"{some(reference)} in the reference, {some(candidate)} in the candidate\n"
                "Pair their modules with --map."
            )
            if names := some(name for name in reference if name in self._converted):
                doubt = Reason.CONVERTED_WEIGHTS(
                    f"the outputs agree, as after a right conversion, but {names} and the "
                    "candidate's are other quantities, whose training cannot be matched\nFreeze "
                    "them, or compare the two as cases with no loss."
                )
            return Lone(owners=owners, doubt=doubt)
        reference += [
            name
            for name in trial.changed_buffers
            if name in self._tensors[0] and not paths.matches(name, self._ignore)
            # A count of batches shows its effect later, if it has one.
            if is_float(trial.stage.reference.state.arrays[Entry(name)].dtype)
        ]
        if not reference and not candidate:
            return Lone()
        details = [
            f"only the {who} has {some(names)}"
            for who, names in zip(_SIDES, (reference, candidate), strict=True)
            if names
        ]
        if reference and candidate:
            details.append(
                "if they are the same, give them the same values and pair them with --map"
            )
        finding = Finding(
            step=trial.stage.step,
            phase=Phase.STATE,
            where=paths.parent(reference[0]) if reference else cand_owners[candidate[0]],
            tensor=(reference or candidate)[0],
            details=tuple(details),
        )
        return Lone([finding], owners)

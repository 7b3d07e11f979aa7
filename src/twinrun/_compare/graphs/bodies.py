"""Branches and loop bodies, compared as graphs of their own.

A branch that no batch takes is run all the same, on the tensors around it. Its condition may rule
out just the values on which it then differs, so that counts only if no real batch is found for it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from twinrun._compare.graphs.matching import Ran
from twinrun._compare.graphs.outputs import is_bad
from twinrun._compare.graphs.trial import GraphTrial, Twin, in_lockstep
from twinrun._graph import Arrays, Body, Graph, Node
from twinrun._judge.verdict import Unseen
from twinrun._side import Failed

_ALONE = "no batch runs it, and the other graph has nothing like it"
_UNFIT = "no batch runs it, it cannot run on the tensors of those that were tried, and it differs"


class _Branch(NamedTuple):
    of_candidate: bool
    name: str


@dataclass
class Branches:
    """What all the batches so far have shown of the bodies."""

    _left: dict[_Branch, str] = field(default_factory=dict)  # by some batch, with the reason
    _taken: set[_Branch] = field(default_factory=set)
    _compared: set[_Branch] = field(default_factory=set)
    _equal: set[_Branch] = field(default_factory=set)  # node for node, with all inside them
    _forced: dict[_Branch, list[Twin]] = field(default_factory=dict)

    def unseen(self) -> list[Unseen]:
        def is_equal(branch: _Branch) -> bool:
            alike = (b for b in self._equal if b.of_candidate == branch.of_candidate)
            return any(f"{branch.name}/".startswith(f"{b.name}/") for b in alike)

        left = (b for b in self._left if b not in self._taken | self._compared and not is_equal(b))
        return [Unseen(branch.name, self._left[branch]) for branch in left]

    def forced(self) -> list[Twin]:
        """The tensors that differ in the bodies that no batch has run."""
        return [t for b, twins in self._forced.items() if b not in self._taken for t in twins]

    def is_news(self, reference: Ran) -> bool:
        """Whether a batch may run a body that none has yet."""
        taken = (name for name, is_taken in reference.listing.branches.items() if is_taken)
        waits = any(b.of_candidate for b in self._left.keys() - self._taken - self._compared)
        return waits or any(_Branch(False, name) not in self._taken for name in taken)

    def anew(self) -> "Branches":
        """Start another comparison. Bodies that a real batch has run are still not forced."""
        return Branches(_taken=set(self._taken))

    def judge(
        self, trial: GraphTrial, judged: list[Twin], within: _Branch | None = None
    ) -> list[Twin]:
        """Look into a trial's bodies, whose tensors then stand in `judged` for their node's.

        `within` is the branch that was forced to run, if the trial is of one.
        """
        self._note(trial, within)
        for pair in _pairs(trial):
            reference, candidate = (
                _Branch(False, pair.reference.name),
                _Branch(True, pair.candidate.name),
            )
            is_known = reference in self._taken or reference in self._compared
            if not pair.reference.taken and (is_known or not pair.reference.reachable):
                continue
            graphs = pair.opened(trial)
            if graphs[0].outline({}) == graphs[1].outline(trial.edge):
                self._equal |= {reference, candidate}
                continue
            self._compared.add(candidate)  # the reference's answers for both
            if (found := pair.run(trial, graphs)) is None:
                self._left |= {} if pair.reference.taken else {reference: _UNFIT}
            elif not pair.reference.taken:
                self._compared.add(reference)
                self._forced.setdefault(within or reference, []).extend(
                    self.judge(*found, reference)
                )
            else:
                judged = pair.placed(judged, self.judge(*found, within))
        return judged

    def _note(self, trial: GraphTrial, within: _Branch | None) -> None:
        sides = trial.reference, trial.candidate
        if not any(ran.listing.branches for ran in sides):
            return
        is_same = sides[0].graph.outline({}) == sides[1].graph.outline(trial.edge)
        for of_candidate, ran in zip((False, True), sides, strict=True):
            for name, is_taken in ran.listing.branches.items():
                branch = _Branch(of_candidate, name)
                if not (is_taken or is_same):
                    self._left.setdefault(branch, _ALONE)
                elif is_taken and within is None:
                    self._taken.add(branch)


@dataclass(frozen=True)
class _Pair:
    """A body of each graph, and the shared tensors in which their nodes have a part."""

    reference: Body
    candidate: Body
    twins: list[Twin]

    @property
    def _is_branch(self) -> bool:
        return self.reference.node.kind == "If"

    def opened(self, trial: GraphTrial) -> tuple[Graph, Graph]:
        """A branch is followed to the shared tensors, and a loop's body to its own outputs."""

        def side(ran: Ran, body: Body, parts: Mapping[str, list[Node]]) -> Graph:
            nodes = {node.name: node for part in parts.values() for node in part}
            if self._is_branch:
                return ran.graph.opened(body, nodes.values(), ran.tensors, list(parts))
            edge = ran.tensors.keys() - {n for node in nodes.values() for n in node.outputs}
            return ran.graph.opened(body, ran.segment(body.node.outputs[0], edge), ran.tensors)

        return (
            side(trial.reference, self.reference, {t.name: t.nodes for t in self.twins}),
            side(trial.candidate, self.candidate, {t.own_name: t.own_nodes for t in self.twins}),
        )

    def run(
        self, trial: GraphTrial, graphs: tuple[Graph, Graph]
    ) -> tuple[GraphTrial, list[Twin]] | None:
        """Run the bodies, or give None if they cannot run on these tensors."""

        def ran(graph: Graph, given: Arrays) -> Ran:
            return Ran(graph, {**given, **graph.run(given)})

        ends = {name: trial.edge[name] for name in graphs[1].inputs if name in trial.edge}
        given = {
            name: trial.reference.tensors[name] for name in (*graphs[0].inputs, *ends.values())
        }
        shared = {name: given[reference] for name, reference in ends.items()}
        inputs = {n: shared.get(n, trial.candidate.tensors[n]) for n in graphs[1].inputs}
        ends |= dict(zip(graphs[1].outputs, graphs[0].outputs, strict=False))
        try:
            reference = ran(graphs[0], given)
            results = (reference.tensors.get(name) for name in graphs[0].outputs)
            if not self.reference.taken and any(a is not None and is_bad(a) for a in results):
                return None
            return in_lockstep(reference, ran(graphs[1], graphs[1].cast(inputs)), ends)
        except Failed:
            return None

    def placed(self, judged: list[Twin], inside: list[Twin]) -> list[Twin]:
        """A loop is judged over all its rounds, so its first can only say where a fault is."""
        names = {twin.name for twin in self.twins}
        if not self._is_branch:
            inside = [twin for twin in inside if twin.is_guilty]
            if not (inside and any(twin.is_guilty and twin.name in names for twin in judged)):
                return judged
        at = next((n for n, twin in enumerate(judged) if twin.name in names), len(judged))
        return [*judged[:at], *inside, *(twin for twin in judged[at:] if twin.name not in names)]


def _pairs(trial: GraphTrial) -> Iterator[_Pair]:
    """The branch that ran goes with the one that ran, since a condition may have been negated."""
    found: dict[tuple[str, str], _Pair] = {}
    for twin in trial.twins:
        reference, candidate = (
            [b for n in nodes for b in sorted(ran.graph.bodies(n, tensors), key=lambda b: b.taken)]
            for ran, nodes, tensors in (
                (trial.reference, twin.nodes, trial.reference.tensors),
                (trial.candidate, twin.own_nodes, trial.steered),
            )
        )
        if [(b.node.kind, b.taken) for b in reference] == [
            (b.node.kind, b.taken) for b in candidate
        ]:
            for a, b in zip(reference, candidate, strict=True):
                pair = found.get((a.name, b.name), _Pair(a, b, []))
                found[a.name, b.name] = replace(pair, twins=[*pair.twins, twin])
    yield from found.values()

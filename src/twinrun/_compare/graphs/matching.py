"""Which of the candidate graph's tensors are which of the reference's."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from twinrun._compare.slots import same_kind
from twinrun._graph import Arrays, Graph, Node, makers, segment
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float, is_near
from twinrun._listing import Listing, Term, picks_behind
from twinrun._side import Array

# A tensor with no twin by structure or by name is sought by value among this many of its kind.
_LOOKAHEAD = 8


@dataclass(frozen=True)
class Ran:
    """A graph, with its inputs and all that it made of them."""

    graph: Graph
    tensors: Arrays

    @cached_property
    def makers(self) -> dict[str, Node]:
        return makers(self.graph.nodes)

    @cached_property
    def listing(self) -> Listing:
        return self.graph.listing(self.tensors)

    @cached_property
    def terms(self) -> dict[str, Term]:
        return {term.name: term for term in self.listing.terms if term.name}

    def scores(self, name: str) -> list[str]:
        """The floats from which one operator has picked this integer tensor, the nearest first."""
        picks = picks_behind([self.terms[name]] if name in self.terms else [])
        scores = [score for pick in picks for score in pick.scores]
        origins = scores[0].origins() if len(scores) == 1 else ()
        return [t.name for t in origins if t.name in self.makers and t.name in self.tensors]

    def segment(self, name: str, edge: Collection[str]) -> list[Node]:
        return segment(self.makers, name, edge)


def _fit(a: Array | None, b: Array | None) -> bool:
    return a is not None and b is not None and a.shape == b.shape and same_kind(a, b)


def is_close(candidate: Array, reference: Array, share: float = limits.SAME_MEANING) -> bool:
    if candidate.shape != reference.shape:
        return False
    if not is_float(reference.dtype):
        return bool((candidate == reference).all())
    found = distance(candidate, reference)
    return not found.misplaced and found.relative <= share


def match(reference: Ran, candidate: Ran, ends: Mapping[str, str]) -> dict[str, str]:
    """Map the candidate's names to the reference's. `ends` pairs their inputs and outputs."""
    common = (name for name in candidate.makers if name in candidate.tensors)
    named = {n: n for n in common if _fit(candidate.tensors[n], reference.tensors.get(n))}
    # Two exports both number their tensors, and then a name means nothing.
    borne_out = [
        (name in reference.makers and reference.makers[name].kind == candidate.makers[name].kind)
        or is_close(candidate.tensors[name], reference.tensors[name])
        for name in named
    ]
    trusted = 2 * sum(borne_out) >= len(named) > len(named.keys() & ends.keys())
    paired = dict(ends)
    taken = set(paired.values())
    alike: dict[tuple[str, int], list[str]] = defaultdict(list)
    for node in reference.graph.nodes:
        for place, name in enumerate(node.outputs):
            alike[node.kind, place].append(name)

    for node in candidate.graph.nodes:
        for place, name in enumerate(node.outputs):
            if name in paired or (value := candidate.tensors.get(name)) is None:
                continue
            options = [name] if name in named and name not in taken else []
            if not (options and (trusted or is_close(value, reference.tensors[name]))):
                rivals = [n for n in alike[node.kind, place] if n not in taken]
                rivals = [n for n in rivals if _fit(value, reference.tensors.get(n))]
                # A namesake of the same kind has the better claim, unless the values say otherwise.
                rivals = [
                    n
                    for n in rivals
                    if n == name
                    or n not in named
                    or candidate.makers[n].kind != node.kind
                    or is_close(value, reference.tensors[n])
                ]
                options = _by_structure(node, rivals, reference, candidate, paired) or [
                    n
                    for n in rivals[:_LOOKAHEAD]
                    if not trusted and is_near(value, reference.tensors[n], limits.PLAUSIBLE_UNITS)
                ]
                options = options or [name] * (name in rivals)
            if options:
                paired[name] = options[0]
                taken.add(options[0])
    return _with_scores(reference, candidate, paired, ends)


def _with_scores(
    reference: Ran, candidate: Ran, paired: dict[str, str], ends: Mapping[str, str]
) -> dict[str, str]:
    """Equal integers clear nothing, so the floats that they were picked from are paired too."""

    def values(cand: str, ref: str) -> tuple[Array, Array]:
        return candidate.tensors[cand], reference.tensors[ref]

    for name, twin in list(paired.items()):
        mine, others = candidate.scores(name), reference.scores(twin)
        pairs = ((name, paired[name]) for name in mine if paired.get(name) in others)
        if any(is_close(*values(*pair)) for pair in pairs):
            continue
        apart = {
            (candidate, reference): distance(*values(candidate, reference)).relative
            for candidate in mine
            for reference in others
            if _fit(*values(candidate, reference))
            and candidate not in ends
            and reference not in ends.values()
        }
        if apart:
            cand, ref = min(apart, key=apart.__getitem__)
            paired = {**{a: b for a, b in paired.items() if b != ref}, cand: ref}
    return paired


def _by_structure(
    node: Node, rivals: list[str], reference: Ran, candidate: Ran, paired: Mapping[str, str]
) -> list[str]:
    """Tensors that the same operator makes from the same tensors, the nearest first."""

    def sources(node: Node, ran: Ran, names: Mapping[str, str] | None) -> list[object]:
        constants = ran.graph.constants
        return [
            constants[i].shape if i in constants else i if names is None else names.get(i)
            for i in node.inputs
        ]

    wanted = sources(node, candidate, paired)
    found = [name for name in rivals if sources(reference.makers[name], reference, None) == wanted]
    if len(found) < 2:
        return found
    value = next(candidate.tensors[name] for name in node.outputs if name in candidate.tensors)
    found = [name for name in found if reference.tensors[name].shape == value.shape]
    return sorted(found, key=lambda name: distance(value, reference.tensors[name]).relative)


def _dropped(ran: Ran) -> Iterator[str]:
    """List what is masked whole, as an unchosen expert's output is. That makes up for nothing."""
    for node in ran.graph.nodes:
        if node.kind == "Where":
            condition = ran.tensors.get(node.inputs[0])
            drops = condition is not None and condition.any() == condition.all()
        else:
            product = ran.tensors.get(node.outputs[0]) if node.kind == "Mul" else None
            drops = product is not None and not product.any()
        for name in filter(ran.tensors.__contains__, node.inputs if drops else ()):
            values = ran.tensors[name]
            if is_float(values.dtype) and (values > -limits.MASK_VALUE).all():
                yield name


def changed_meaning(
    reference: Ran, candidate: Ran, paired: Mapping[str, str], share: float
) -> set[str]:
    """Tensors that are over `share` apart, with that made up for before any output (rule 6).

    Only a later float can show that. An index or a comparison comes out the same by chance.
    """
    made = [n for n in paired if n in candidate.makers and n in candidate.tensors]
    far = {
        name
        for name in made
        if not _fit(cand := candidate.tensors[name], ref := reference.tensors.get(paired[name]))
        or (ref is not None and not is_close(cand, ref, share))
    }

    def leading_to(names: Iterable[str]) -> set[str]:
        """Give these tensors, and all that feed them with no agreeing tensor between."""
        found = set(names)
        for node in reversed(candidate.graph.nodes):
            if found.intersection(node.outputs):
                found.update(name for name in node.inputs if name in far or name not in paired)
        return found

    ends = (*candidate.graph.outputs, *_dropped(candidate))
    tainted = leading_to(n for n in ends if n in far or n not in paired)
    scores = {score.name for term in candidate.listing.terms for score in term.scores}
    picked = leading_to(n for n in scores if n and (n in far or n not in paired))
    floats = {name for name, term in candidate.terms.items() if term.is_float}
    made_up = (floats & paired.keys()) - far
    for node in reversed(candidate.graph.nodes):
        if made_up.intersection(node.outputs):
            made_up.update(floats.intersection(node.inputs))
    return far - tainted - (picked - made_up)

"""Compare a case's sketches with those of its golden trace."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from twinrun._compare import paths
from twinrun._judge import limits
from twinrun._judge.distance import ratio
from twinrun._judge.verdict import Evidence, conclude, undecidable
from twinrun._messages import Message, Note, Reason
from twinrun._report import Coverage, Finding, Phase, Report, count
from twinrun._side import ModelStructure
from twinrun._trace.golden import Golden, Row

_GIVEN = (Phase.STATE, Phase.DATA)
_ROUNDED = (
    "the weights, the batch or a constant start from other bits than the golden trace's, as on "
    "another kind of processor or with a literal of 7 to 11 digits"
)
_WHAT = {Phase.STATE: "{}", Phase.DATA: "the batch's {}", Phase.UPDATE: "{} after the step"}


@dataclass(frozen=True)
class _Pair:
    old: Row | None
    new: Row | None
    error: float  # as a share of its size, or of a typical size in its phase

    @property
    def row(self) -> Row:
        row = self.new or self.old
        assert row
        return row

    @property
    def fits(self) -> bool:
        return bool(self.old and self.new and self.old.shape == self.new.shape)


def _pairs(old: Golden, new: Golden, ignore: Sequence[str]) -> Iterator[_Pair]:
    sizes: dict[object, list[float]] = defaultdict(list)
    for row in old.rows:
        sizes[row.step, row.phase] += [row.sketch.size] if row.sketch.size else []
    typical = {key: statistics.median(found or [0]) for key, found in sizes.items()}
    olds, news = ({(r.step, r.phase, r.name): r for r in golden.rows} for golden in (old, new))
    for key in sorted({**olds, **news}, key=lambda key: key[0]):
        pair = _Pair(olds.get(key), news.get(key), 1.0)
        if any(paths.matches(name, ignore) for name in (pair.row.name, pair.row.where) if name):
            continue
        if pair.old and pair.new and pair.fits:
            # Against its own size, a tensor that is all cancellation would be all error.
            size = max(
                pair.old.sketch.size, typical[key[:2]] * (key[1] not in _GIVEN or key[0] > 0)
            )
            yield replace(pair, error=ratio(pair.old.sketch.distance(pair.new.sketch), size))
        elif pair.row.decides:
            yield pair


def compare(
    old: Golden,
    new: Golden,
    unsound: Mapping[str, Finding],
    structure: ModelStructure,
    ignore: Sequence[str],
) -> Report:
    pairs = list(_pairs(old, new, ignore))
    same = [p for p in pairs if p.old and p.new and p.old.bits == p.new.bits]
    coverage = Coverage(
        steps=len(new.givens),
        phases=tuple(phase for phase in Phase if any(p.row.phase is phase for p in pairs)),
        modules=len(structure.modules),
        tensors=len(pairs),
        identical_tensors=len(same),
    )

    def report(evidence: Evidence, *notes: Message) -> Report:
        return conclude("", evidence, coverage, notes)

    if (old.seed, len(old.givens)) != (new.seed, len(new.givens)):
        made = f"{count(len(old.givens), 'step')} from seed {old.seed}"
        return report(Evidence(empty=f"the golden trace has {made}"))
    if not any(pair.row.decides and pair.row.phase not in _GIVEN for pair in pairs):
        return report(Evidence(empty="every output is ignored"))

    exact = old.givens == new.givens
    line = limits.GOLDEN_SHARE if exact else limits.UNHOOKED_FLOORS * limits.FLOAT32
    wrong = [pair for pair in pairs if pair.error > line]
    found = [f for key, f in unsound.items() if key not in old.rough] + _narrowed(old, new)
    found = [f for f in found if not paths.matches(f.where or "", ignore)]
    if end := next((pair for pair in wrong if pair.row.decides), None):
        first = _first_cause(end, wrong)
        if not (exact or _is_gross(first)):
            reason = undecidable(Reason.OTHER_START, f"{_text(first)}, but {_ROUNDED}")
            return report(Evidence(doubts=[reason]))
        found = [_finding(first, wrong)]
    if found:
        described = tuple(_described(finding, structure) for finding in found[:1])
        return report(Evidence(findings=described, others="the check stops at its first fault"))
    if len(same) == len(pairs):
        return report(Evidence())
    coverage = replace(coverage, formula_sensitivity=line, kernel_sensitivity=limits.ACCURATE_SHARE)
    notes = () if exact else (Note.ROUNDED_START(_ROUNDED),)
    return report(Evidence(bits_differ=True, in_float64=True), *notes)


def _narrowed(old: Golden, new: Golden) -> list[Finding]:
    """Float64 erases a cast, and a narrower type excuses its own rounding."""
    text = "it now computes in {}, and in the golden trace it did not"
    moved = set(old.narrow.items()) - set(new.narrow.items())
    return [
        Finding(step=0, phase=Phase.FORWARD, where=path, details=(text.format(name),))
        for path, name in new.narrow.items()
        if old.narrow.get(path) != name and name not in dict(moved).values()
    ]


def _first_cause(end: _Pair, wrong: Sequence[_Pair]) -> _Pair:
    """The first tensor inside the model that differs in the same pass."""
    phases = {Phase.FORWARD, Phase.LOSS} if end.row.phase is Phase.LOSS else {end.row.phase}
    return next(p for p in wrong if p.row.step == end.row.step and p.row.phase in phases)


def _is_gross(pair: _Pair) -> bool:
    """Other starting bits flip ReLUs, and training then drifts. The first forward pass does not."""
    early = not pair.row.step and pair.row.phase in (*_GIVEN, Phase.FORWARD, Phase.LOSS)
    gross = limits.GROSS_UNITS * limits.FLOAT32 if early else limits.GROSS_SHARE
    return pair.error > gross or (early and pair.row.phase in _GIVEN)


def _text(pair: _Pair) -> str:
    what = _WHAT.get(pair.row.phase, "{}").format(pair.row.name)
    if pair.old is None or pair.new is None:
        return f"only the {'case' if pair.new else 'golden trace'} has {what}"
    if not pair.fits:
        return f"{what} has shape {[*pair.new.shape]}, and the golden trace's {[*pair.old.shape]}"
    error = ratio(pair.old.sketch.distance(pair.new.sketch), pair.old.sketch.size)
    if not pair.old.sketch.size:
        return f"{what} is zero in the golden trace, and is not now"
    return f"{what} is off by about {error:.0e} of its size"


def _finding(pair: _Pair, wrong: Sequence[_Pair]) -> Finding:
    row, details = pair.row, [_text(pair)]
    where = row.where
    if row.phase is Phase.UPDATE or (row.phase is Phase.BACKWARD and row.decides):
        alike = (p.row for p in wrong if (p.row.step, p.row.phase) == (row.step, row.phase))
        owners = {other.where for other in alike}
        where = where if len(owners) == 1 else None
    if row.phase not in _GIVEN and pair.fits:
        details.append("the difference is in float64, so the mathematics differs")
    error = pair.error if pair.fits and pair.error < float("inf") else None
    return Finding(
        step=row.step,
        phase=row.phase,
        where=where,
        tensor=row.name,
        error=error,
        details=(*details,),
    )


def _described(finding: Finding, structure: ModelStructure) -> Finding:
    info = None if finding.where is None else structure.modules.get(finding.where)
    return replace(finding, module_class=info.kind, source=info.source) if info else finding

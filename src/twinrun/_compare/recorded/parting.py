"""Where two light traces part sharply, though their bits have differed since an earlier step."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from twinrun._judge import limits
from twinrun._report import Phase
from twinrun._trace.prints import Prints

_OUTER = (f"{Phase.DATA}|", f"{Phase.FORWARD}|", f"{Phase.LOSS}|")


class Parting(NamedTuple):
    step: int
    name: str  # of the first fingerprint that jumps
    gap: float  # between the two norms, as a share of the larger
    before: float  # the largest gap in any earlier step


def _gap(reference: float, candidate: float) -> float:
    if reference == candidate or not (math.isfinite(reference) or math.isfinite(candidate)):
        return 0.0
    share = abs(reference - candidate) / max(abs(reference), abs(candidate))
    return share if math.isfinite(share) else math.inf


def _gaps(reference: Prints, candidate: Prints) -> dict[str, float]:
    """Measure a step. Weights and gradients count as one tensor each, since some are all noise."""
    gaps: dict[str, float] = {}
    groups: dict[str, list[str]] = defaultdict(list)
    for name in (name for name in reference if name in candidate):
        if name.startswith(_OUTER):
            gaps[name] = _gap(reference[name].norm, candidate[name].norm)
        else:
            groups[name.partition("|")[0]].append(name)
    for names in groups.values():
        norms = [[side[name].norm for name in names] for side in (reference, candidate)]
        apart = [abs(a - b) if _gap(a, b) else 0.0 for a, b in zip(*norms, strict=True)]
        worst = max(range(len(names)), key=lambda n: math.inf if apart[n] != apart[n] else apart[n])
        size = math.hypot(*filter(math.isfinite, norms[0]))
        gaps[names[worst]] = _gap(size, size + math.hypot(*apart))
    return gaps


def sharpest(steps: Iterable[tuple[int, Prints, Prints]], after: int) -> Parting | None:
    """Find the step past `after` in which the gap outgrows all earlier ones by the most."""
    found, before, sharpness = None, limits.FLOAT32, 0.0
    for number, reference, candidate in steps:
        gaps = _gaps(reference, candidate)
        line = max(limits.SHARP_SHARE, limits.SHARP_GROWTH * before)
        largest = max(gaps.values(), default=0.0)
        if number > after and largest > line and min(largest, 1) / before > sharpness:
            name = next(name for name, gap in gaps.items() if gap > line)
            found, sharpness = Parting(number, name, gaps[name], before), min(largest, 1) / before
        before = max(before, min(largest, 1.0))
    return found


def first_apart(steps: Iterable[tuple[int, Prints, Prints]]) -> int | None:
    """Find the step from which the norms lie visibly apart, however slowly they got there."""
    gaps = ((number, _gaps(reference, candidate)) for number, reference, candidate in steps)
    return next((n for n, gap in gaps if max(gap.values(), default=0) > limits.SHARP_SHARE), None)

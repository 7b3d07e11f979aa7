"""Compare how two sides clip their gradients, also where that has not acted in these steps."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from twinrun._compare.lockstep.faults import Fault
from twinrun._compare.lockstep.spikes import Applied, AtOutputs, AtWeights, Spike
from twinrun._compare.lockstep.stage import Stage
from twinrun._judge import limits
from twinrun._judge.distance import size
from twinrun._judge.verdict import Unseen
from twinrun._side import Reading, Role
from twinrun._trace.trace import Trace

_FAINT = 2.0**-20  # a gradient's elements, which nobody clips
_DAMPED = 2.0**-10  # a share of a step's own gradients, likewise
_SIDES = ("reference", "candidate")


class _Tried(NamedTuple):
    """One side, with gradients too faint to be clipped and with a spike."""

    faint: Applied
    spike: Applied
    growth: float  # from the one to the other, if nothing is clipped

    @property
    def is_clipped(self) -> bool:
        return self.spike.norm < self.faint.norm * self.growth * (1 - limits.SAME_CLIPPING)

    @property
    def readings(self) -> list[Reading]:
        """What it reads of the gradients in Python, if it may clip by that."""
        both = zip(self.faint.readings, self.spike.readings, strict=False)
        moved = (new for old, new in both if abs(new.value - old.value) > 0)
        return [] if self.is_clipped else [new for new in moved if 0 < new.value < math.inf]


class Difference(NamedTuple):
    unseen: Unseen
    is_in_python: bool  # so only a step in which it acts can tell


def _gap(reference: Iterable[float], candidate: Iterable[float]) -> float:
    pairs = zip(reference, candidate, strict=True)
    return max(abs(a - b) / max(a, b) for a, b in pairs)


def _run(stage: Stage, kind: type[Spike], numbers: Sequence[float]) -> list[Applied]:
    """Give both sides' gradients, or nothing."""
    reference = kind(numbers[0], None).applied(stage.reference, stage.step)
    candidate = reference and kind(numbers[1], stage.draws).applied(stage.candidate, stage.step)
    return [reference, candidate] if reference and candidate else []


def _tried(
    stage: Stage, kind: type[Spike], faint: list[Applied], start: float, growths: Sequence[float]
) -> list[_Tried]:
    spikes = _run(stage, kind, [start * growth for growth in growths])
    tried = [*map(_Tried, faint, spikes, growths)]
    return [] if any(side.spike.norm == side.faint.norm for side in tried) else tried


def _by_scaling(stage: Stage) -> tuple[list[_Tried], bool] | None:
    """Say if the sides agree on their own gradients, scaled up. They must agree scaled down."""
    faint = _run(stage, AtOutputs, [_DAMPED] * 2)
    if not faint or (gap := _gap(*(side.sizes for side in faint))) > limits.SAME_CLIPPING / 4:
        return None
    growth = 2.0 ** round(math.log2(limits.SPIKE / faint[0].typical))
    if not (tried := _tried(stage, AtOutputs, faint, _DAMPED, [growth] * 2)):
        return None
    line = limits.EXACT_CLIPPING if gap < limits.EXACT_GRADIENTS else limits.SAME_CLIPPING
    return tried, _gap(*(side.spike.sizes for side in tried)) <= line


def _by_filling(stage: Stage) -> tuple[list[_Tried], bool] | None:
    """Likewise with all elements alike. One side may have more, so the norm or they must agree."""
    faint = _run(stage, AtWeights, [_FAINT] * 2)
    # A GradScaler, or a sum over ranks, multiplies both of a side's runs alike.
    growths = [limits.SPIKE / side.typical for side in faint]
    if not (faint and (tried := _tried(stage, AtWeights, faint, _FAINT, growths))):
        return None
    a, b = (side.spike for side in tried)
    pairs = (a.norm, b.norm), (a.typical, b.typical)
    return tried, any(math.isclose(*pair, rel_tol=limits.SAME_CLIPPING) for pair in pairs)


def _reader(tried: Sequence[_Tried], agree: bool) -> str | None:
    """Name a side that may clip in Python, unless the two read the gradients alike."""
    reference, candidate = (side.readings for side in tried)
    tests = [max((r.value for r in own if r.decides), default=0) for own in (reference, candidate)]
    if agree and all(tests):
        agree = math.isclose(tests[0], tests[1], rel_tol=limits.SAME_CLIPPING)
    elif agree:  # a norm that only the candidate reads, with no sequel, is for a log
        agree = not any(tests) and bool(candidate or not reference)
    if agree or not (reference or candidate):
        return None
    return _SIDES[bool(tests[1] or not reference)]


def other_clipping(stage: Stage) -> Difference | None:
    """Give both sides a spike in their gradients, and compare what reaches the optimizers."""
    if (found := _by_scaling(stage) or _by_filling(stage)) is None:
        return None
    tried, agree = found
    if reader := _reader(tried, agree):
        why = (
            f"the {reader} takes the gradients' size into Python before its update, and may clip "
            "otherwise there. Only a recorded step in which clipping acts can tell"
        )
        return Difference(Unseen("clipping", why), is_in_python=True)
    if agree:
        return None
    a, b = (f"{side.spike.norm:.4g} (elements up to {side.spike.largest:.4g})" for side in tried)
    why = (
        "it has not acted in these steps, and the sides do not clip alike: a spike in the "
        f"gradients reaches the reference's optimizer with a norm of {a}, and the candidate's "
        f"with {b}. Check each side's limit, and what it clips and when"
    )
    return Difference(Unseen("clipping", why), is_in_python=False)


def has_clipped(trace: Trace) -> bool:
    """Whether a recorded step's gradients were clipped by their norm."""
    norms: dict[Role, dict[str, float]] = {Role.GRADIENT: {}, Role.APPLIED_GRADIENT: {}}
    for site, slots in trace.sites.items():
        if site.role in norms and (stored := slots.get("")):
            norms[site.role][site.path] = size(stored.load()).rms
    made, applied = norms.values()
    factors = [rms / applied[name] for name, rms in made.items() if rms and applied.get(name)]
    # A division by the count of ranks, microbatches or tokens is no clipping.
    odd = [f for f in factors if not math.isclose(f, round(f), rel_tol=limits.EXACT_GRADIENTS)]
    return bool(odd) and 1 < min(odd) <= max(odd) <= min(odd) * (1 + limits.SAME_CLIPPING)


def is_clippings_eps(fault: Fault) -> bool:
    """Whether clipped gradients differ only by what PyTorch adds to the norm that it clips by."""
    if any(tensor.key.site.role is not Role.APPLIED_GRADIENT for tensor in fault.tensors):
        return False
    made = (t for t in fault.trial.tensors if t.key.site.role is Role.GRADIENT)
    gradients = (stored.load() for t in made if (stored := t.comparison.reference))
    norm = math.sqrt(sum(size(array).rms ** 2 * array.size for array in gradients))
    line = limits.CLIPPING_EPS / (norm or math.inf) + limits.UPDATE_UNITS * limits.FLOAT32
    rulings = (tensor.ruling for tensor in fault.tensors)
    return all(
        (ruling.formula_error or math.inf) <= line
        and (ruling.error or 0)
        <= line + (ruling.kernel_line or limits.KERNEL_FLOORS * limits.FLOAT32)
        for ruling in rulings
    )

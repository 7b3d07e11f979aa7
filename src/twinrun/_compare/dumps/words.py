"""What a report on a dump says."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinrun._compare import paths
from twinrun._compare.dumps.boundaries import Boundaries
from twinrun._compare.dumps.judging import Judged
from twinrun._compare.dumps.matching import Match, Matcher
from twinrun._dtypes import rounded
from twinrun._judge import limits, patterns
from twinrun._judge.distance import is_float
from twinrun._judge.verdict import undecidable
from twinrun._judge.wording import how_far
from twinrun._messages import Message, Reason
from twinrun._report import Finding, Phase, count, module_name, some
from twinrun._side import Key, Role, Shape, Side, Stored
from twinrun._trace.trace import Trace

_SAME_INPUTS = "give the engine the case's own inputs, which `twinrun inputs` writes"


def tensor_name(key: Key) -> str:
    side = "input" if key.site.role is Role.INPUT else "output"
    return paths.join(paths.join(key.site.path, side), key.slot)


def _subject(key: Key) -> str:
    side = paths.last(tensor_name(key._replace(slot="")))
    return f"the {side}{f' {key.slot}' * key.slot.isidentifier()} of {module_name(key.site.path)}"


def other_inputs(trace: Trace, tensors: Mapping[str, Stored]) -> Finding | None:
    """Find whole numbers that bear the name of one of the model's inputs, and are not those."""
    calls = (call for call, by in trace.callers.items() if by is None)
    for slot, own in (item for call in calls for item in trace.inputs(call).items()):
        given = tensors.get(slot) if slot.isidentifier() and not is_float(own.dtype) else None
        if given and not np.array_equal(np.ravel(given.load()), np.ravel(own.load())):
            details = f"the dump's {slot} is not that of the case's batch(0)", _SAME_INPUTS
            return Finding(step=0, phase=Phase.DATA, where=None, tensor=slot, details=details)
    return None


def misfit(given: Shape, wanted: Shape) -> str:
    return f"its shape is {[*given]}, and the reference's {[*wanted]}"


def nothing_matches(label: str, matcher: Matcher, floats: Mapping[str, Stored]) -> str:
    if not floats:
        return f"{label} holds no floats. Dump the model's output, and those of some modules."
    name = next(iter(matcher.named), None)
    why = (
        f"{name} has the shape {[*floats[name].shape]}, which that module's output has not"
        if name
        else f"none of {some(floats)} has a module's path for its name, or a module's values"
    )
    return (
        f"Nothing in {label} matches the reference: {why}. Check that the engine has the same "
        f"model and weights, and {_SAME_INPUTS}. --map MODULE=NAME pairs a tensor by hand."
    )


def how_matched(matches: Sequence[Match], precision: str) -> str:
    named = sum(match.is_named for match in matches)
    turned = sum(match.axes != tuple(sorted(match.axes)) for match in matches)
    parts = [
        f"{number:,} {how}"
        for number, how in (
            (named, "by name"),
            (len(matches) - named, "by value"),
            (turned, "with their axes in another order"),
        )
        if number
    ]
    return f"{count(len(matches), 'tensor')} matched ({', '.join(parts)}), judged as {precision}"


def doubt(item: Judged) -> Message:
    name = item.match.name
    if item.drew:
        why = f"the reference draws random numbers for {name}, and the engine has not shared them"
        return undecidable(Reason.RANDOM_NUMBERS_NOT_SHARED, f"{why}\nSwitch the noise off.")
    why = f"{name} has no noise floor, as where rounding sends some tokens to other experts"
    return undecidable(Reason.NO_NOISE_FLOOR, f"{why}\nDump a run in float32.")


def clues(
    item: Judged, guilty: Sequence[Judged], judged: Sequence[Judged], is_wide: bool
) -> list[str]:
    """Point to the mistakes that lie in how the dump was made."""
    errors = [other.ruling.error or math.inf for other in guilty]
    if item is judged[0] and errors[0] > limits.LARGEST_EXCUSE:
        return [f"it is the dump's first tensor: check the weights, and {_SAME_INPUTS}"]
    if is_wide and 2 * len(guilty) > len(judged) and max(errors) < limits.NOTABLE_LOSS:
        return ["if the engine ran in 16 bits, say so, as in dump:PATH,precision=bfloat16"]
    return []


def finding(
    item: Judged,
    owner: str | None,
    boundaries: Boundaries,
    side: Side,
    precision: np.dtype[Any],
    more: Sequence[str],
) -> Finding:
    assert item.reference
    match, ruling, earlier = item.match, item.ruling, item.earlier
    candidate, reference = (
        boundaries.less_padding(s.load()) for s in (item.candidate, item.reference)
    )
    what = _subject(match.key) + f" (the dump's {match.name})" * (match.name != owner)
    details = [how_far(what, candidate, reference, ruling)]
    calls = boundaries.calls_between(earlier, match.key)
    outside = (
        c.path for c in calls if c.path != owner and not paths.is_inside(c.path, owner or "")
    )
    others = [path for path in outside if not paths.is_inside(owner or "", path)]
    if others:
        details.append(
            f"the dump shows nothing of {some(paths.outermost(others))}, where it may also start"
        )
    elif any(call.path != owner for call in calls):
        details.append("to place it more closely, dump the tensors inside and around it too")
    info = side.structure.modules.get(owner) if owner is not None else None
    error, floors = (x if x and math.isfinite(x) else None for x in (ruling.error, ruling.floors))
    return Finding(
        step=0,
        phase=Phase.DATA if owner is None else Phase.FORWARD,
        where=owner,
        tensor=tensor_name(match.key),
        module_class=info.kind if info else None,
        source=info.source if info else None,
        error=error,
        floors=floors,
        pattern=patterns.describe(*(rounded(array, precision) for array in (candidate, reference))),
        details=(*details, *more),
    )

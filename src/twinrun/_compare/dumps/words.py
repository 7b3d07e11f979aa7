"""What a report on a dump says."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from twinrun._compare import paths
from twinrun._compare.dumps.boundaries import tensor_name
from twinrun._compare.dumps.following import Reference
from twinrun._compare.dumps.judging import Judge, Judged
from twinrun._compare.dumps.matching import Match, Matcher
from twinrun._dtypes import rounded
from twinrun._dump import Dump
from twinrun._judge import limits, patterns
from twinrun._judge.distance import is_float
from twinrun._judge.verdict import undecidable
from twinrun._judge.wording import how_far
from twinrun._messages import Message, Note, Reason
from twinrun._report import Finding, Phase, count, module_name, some
from twinrun._side import Array, Key, Role, Stored

_SAME_INPUTS = "give the engine the case's own inputs, which `twinrun inputs` writes"
_USUAL_IN_QUANTIZATION = (
    "no sound quantization loses that: check the checkpoint, calibration, bias, axis, scale, "
    "zero point and packing, and whether a mask is quantized too"
)
_RANKED = 5


def _subject(key: Key) -> str:
    side = "input" if key.site.role is Role.INPUT else "output"
    is_telling = key.slot.isidentifier() and key.slot != side
    return f"the {side}{f' {key.slot}' * is_telling} of {module_name(key.site.path)}"


def other_inputs(inputs: Mapping[str, Array], dump: Dump) -> Finding | None:
    """Find whole numbers that bear the name of one of the model's inputs, and are not those."""
    for slot, own in inputs.items():
        given = dump.tensors.get(slot) if slot.isidentifier() and not is_float(own.dtype) else None
        if given and not (dump.outputs or np.array_equal(np.ravel(given.load()), np.ravel(own))):
            details = f"the dump's {slot} is not that of the case's batch(0)", _SAME_INPUTS
            return Finding(step=0, phase=Phase.DATA, where=None, tensor=slot, details=details)
    return None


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


def how_matched(matches: Sequence[Match], judge: Judge) -> str:
    named = sum(match.is_named for match in matches)
    turned = sum(match.axes != tuple(sorted(match.axes)) for match in matches)
    parts = (
        (named, "by name"),
        (len(matches) - named, "by value"),
        (turned, "with their axes in another order"),
    )
    ways = ", ".join(f"{number:,} {how}" for number, how in parts if number)
    kind = judge.precision.name
    if quantization := judge.quantization:
        widths = sorted({grid.bits for _, grid in quantization.weights})
        held = [f"{' and '.join(map(str, widths))}-bit weights"] if widths else []
        held += ["quantized activations"] if quantization.activations else []
        kind += f" with {' and '.join(held)}"
    return f"{count(len(matches), 'tensor')} matched ({ways}), judged as {kind}"


def losses(judged: Sequence[Judged]) -> Iterator[Message]:
    """Rank the layers by what quantization costs each, given its own input."""
    lost = {module_name(i.owner): i.ruling.error for i in judged if i.owner is not None}
    ranked = sorted(((error, name) for name, error in lost.items() if error), reverse=True)
    if listed := ", ".join(f"{name} {error:.1e}" for error, name in ranked[:_RANKED]):
        yield Note.QUANTIZATION_LOSS(f"these layers lose the most of their outputs: {listed}")


def doubt(item: Judged, judge: Judge) -> Message:
    name = tensor_name(item.match.key)
    if item.drew:
        why = f"the reference draws random numbers for {name}, and the engine has not shared them"
        return undecidable(Reason.RANDOM_NUMBERS_NOT_SHARED, f"{why}\nSwitch the noise off.")
    if judge.is_recurrent(item):
        why = f"what a recurrent layer must lose by quantization is not known, as in {name}"
        return undecidable(
            Reason.NO_NOISE_FLOOR, f"{why}\nIgnore that layer, or leave it in float."
        )
    if judge.quantization and (item.ruling.error or 0) > limits.LARGEST_EXCUSE:
        why = f"even a sound quantization loses over half of {name}, so a fault could hide there"
        how = "Use more bits or finer groups, as a scale for each token, or leave that layer out."
        return undecidable(Reason.NO_NOISE_FLOOR, f"{why}\n{how}")
    why = f"rounding alone moves {name} too far to tell, as where it sends tokens to other experts"
    return undecidable(Reason.NO_NOISE_FLOOR, f"{why}\nCheck a run in float32.")


def clues(guilty: list[Judged], judged: Sequence[Judged], judge: Judge, dump: Dump) -> list[str]:
    """Point to the usual mistakes behind the first fault."""
    errors = [item.ruling.error or math.inf for item in guilty]
    if dump.quantization:
        return [*dump.suspects, _USUAL_IN_QUANTIZATION]
    if guilty[0] is judged[0] and errors[0] > limits.LARGEST_EXCUSE and not dump.outputs:
        return [f"it is the dump's first tensor: check the weights, and {_SAME_INPUTS}"]
    is_everywhere = 2 * len(guilty) > len(judged) and max(errors) < limits.NOTABLE_LOSS
    if is_everywhere and judge.unit <= limits.FLOAT32 and not dump.is_complete:
        how = 'precision = "bfloat16"' if dump.outputs else "dump:PATH,precision=bfloat16"
        return [f"if the candidate runs in 16 bits, say so, as with {how}"]
    return []


def finding(item: Judged, judge: Judge, more: Sequence[str]) -> Finding:
    assert item.reference
    match, ruling, owner = item.match, item.ruling, item.owner
    boundaries = judge.reference.boundaries
    arrays = [boundaries.less_padding(each.load()) for each in (item.candidate, item.reference)]
    what = _subject(match.key) + f" (the candidate's {match.name})" * (match.name != owner)
    details = [how_far(what, arrays[0], arrays[1], ruling)]
    apart = [
        call.path
        for call in boundaries.calls_between(item.earlier, match.key)
        if paths.common([call.path, owner or ""]) not in (call.path, owner)
    ]
    if apart:
        hidden = some(paths.outermost(apart))
        details.append(f"it may also start in {hidden}, of which no tensor was matched")
    error, floors = (x if x and math.isfinite(x) else None for x in (ruling.error, ruling.floors))
    return placed(
        judge.reference,
        owner,
        tensor_name(match.key),
        (*details, *more),
        Phase.DATA if owner is None else Phase.FORWARD,
        error=error,
        floors=floors,
        pattern=patterns.describe(*(rounded(array, judge.precision) for array in arrays)),
    )


def placed(
    reference: Reference,
    where: str | None,
    tensor: str,
    details: tuple[str, ...],
    phase: Phase = Phase.FORWARD,
    **measures: Any,
) -> Finding:
    """Make a finding at one of the reference's modules."""
    info = None if where is None else reference.runner.side.structure.modules.get(where)
    return Finding(
        step=0,
        phase=phase,
        where=where,
        tensor=tensor,
        module_class=info.kind if info else None,
        source=info.source if info else None,
        details=details,
        **measures,
    )

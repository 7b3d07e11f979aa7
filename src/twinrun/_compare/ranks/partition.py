"""Ranks that each hold another part of the model, as the stages of a pipeline do."""

import math

from twinrun._compare.recorded.lineup import weights_digest
from twinrun._errors import Unavailable
from twinrun._judge.verdict import nothing_compared
from twinrun._script import Script
from twinrun._side import Entry, ModelStructure, Snapshot
from twinrun._trace.folder import Reader
from twinrun._trace.store import glance


def _elements(structure: ModelStructure, state: Snapshot) -> int:
    weights = ((name, info) for name, info in structure.tensors.items() if info.is_weight)
    shapes = (
        info.shard.whole if info.shard else state.arrays[Entry(n)].shape for n, info in weights
    )
    return sum(map(math.prod, shapes))


def _is_sharded(structure: ModelStructure) -> bool:
    """A shard says where it lies in the whole, so it can be matched."""
    return any(info.shard for info in structure.tensors.values())


def require_whole_models(trace: Reader, script: Script) -> None:
    """Raise `Unavailable` if either side's model is cut up in a way that cannot be followed."""
    parts, team = trace.parts, script.team
    if len(parts) == team.size == 1:
        return
    state = script.state(glance)
    candidate = _elements(script.structure, state)
    reference = [
        _elements(part.header.structure, part.step(part.numbers[0]).state) for part in parts
    ]
    digest = weights_digest(state, script.structure)
    cand_differ = team.first_offer("weights", digest) != digest and not _is_sharded(
        script.structure
    )
    ref_differ = len({part.header.origin for part in parts}) > 1
    ref_differ &= not any(_is_sharded(part.header.structure) for part in parts)
    if cand_differ and (candidate < max(reference) or ref_differ):
        who = "script"
    elif ref_differ and min(reference) < candidate:
        who = "trace"
    else:
        return
    raise Unavailable(
        nothing_compared(
            f"each rank of the {who} holds other weights, as in pipeline or "
            "expert parallelism, and twinrun cannot match those\n"
            "Compare the two in one process, or under DDP, ZeRO or FSDP2."
        )
    )

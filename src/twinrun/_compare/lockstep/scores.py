"""The floats behind a module's integers. Equal tokens can hide wrong logits, and clear nothing."""

from collections.abc import Collection

from twinrun._judge.distance import is_float
from twinrun._side import AFTERWARDS, Call, Role, Site, Stored
from twinrun._trace.trace import Trace


def _tensors(trace: Trace, site: Site) -> list[Stored]:
    slots = trace.sites.get(site, {}).items()
    return [stored for slot, stored in slots if stored and not slot.endswith(AFTERWARDS)]


def _floats(trace: Trace, site: Site) -> set[tuple[int, ...]]:
    return {stored.shape for stored in _tensors(trace, site) if is_float(stored.dtype)}


def behind(trace: Trace, call: Call, among: Collection[Call] | None = None) -> list[Call]:
    """The calls whose outputs a call turns into integers, and does not give out itself.

    They are those of the last module inside it, or `among` those, that gives floats.
    """
    site = Site(Role.OUTPUT, *call)
    given = {stored.digest for stored in _tensors(trace, Site(Role.INPUT, *call))}
    made = (stored for stored in _tensors(trace, site) if stored.digest not in given)
    if all(is_float(stored.dtype) for stored in made):
        return []
    inside = [
        other
        for other in trace.sites
        if other.role is Role.OUTPUT and (among is None or other.call in among)
        if call in trace.lineage(other.call)[1:] and _floats(trace, other)
    ]
    if not inside:
        return []
    widths = {shape[-1:] for shape in _floats(trace, site)}
    if widths & {shape[-1:] for shape in _floats(trace, inside[-1])}:
        return []
    return [other.call for other in inside if other.path == inside[-1].path]

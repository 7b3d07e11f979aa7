"""Whether the reference is fit to be one: its results must be numbers."""

import numpy as np

from twinrun._judge.distance import is_float
from twinrun._on_device import OnDevice
from twinrun._report import module_name
from twinrun._side import AFTERWARDS, GRADIENT_OF, VALUE_OF, Array, Role, Site
from twinrun._trace.trace import Trace

_DECIDING = (Role.LOSS, Role.APPLIED_GRADIENT, Role.AFTER_UPDATE)


def first_not_finite(trace: Trace) -> str | None:
    """Find where NaN or infinity starts, if it reaches the outputs, the loss or the weights."""
    has_loss = any(site.role is Role.LOSS for site in trace.sites)

    def decides(site: Site) -> bool:
        if site.role is Role.OUTPUT:
            return not has_loss and trace.callers[site.call] is None
        return site.role in _DECIDING

    if not any(_has_bad(trace, site) for site in trace.sites if decides(site)):
        return None
    site = next(site for site in trace.sites if _has_bad(trace, site))
    if site.role in (*GRADIENT_OF, *VALUE_OF):
        return f"the {site.role.name.lower().replace('_', ' ')} of {module_name(site.path)}"
    if site.role in (Role.GRADIENT, Role.APPLIED_GRADIENT):
        return f"the gradient of {site.path}"
    return site.path or "the loss"


def matters(trace: Trace, site: Site, slot: str) -> bool:
    """Whether it may have to be finite. It is not yet known whether there is a loss."""
    is_result = site.role is Role.OUTPUT and trace.callers[site.call] is None
    return (is_result or site.role in _DECIDING) and not _is_beside(site, slot)


def _is_beside(site: Site, slot: str) -> bool:
    return slot.endswith(AFTERWARDS) or bool(slot and site.role is Role.AFTER_UPDATE)


def _has_bad(trace: Trace, site: Site) -> bool:
    slots = trace.sites[site].items()
    return any(
        is_bad(site, stored.load())
        for slot, stored in slots
        if stored and not _is_beside(site, slot)
    )


def is_bad(site: Site, values: Array) -> bool:
    if not is_float(values.dtype) or not values.size:
        return False
    if isinstance(values, OnDevice) and values.is_finite():
        return False
    with np.errstate(all="ignore"):
        if np.isfinite(values.max()) and np.isfinite(values.min()):
            return False
    # -inf among other values is how a mask is written.
    finite = np.isfinite(values)
    return not (site.role in GRADIENT_OF and (finite | (values == -np.inf)).all() and finite.any())

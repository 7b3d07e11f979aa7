"""Whether the reference is fit to be one: its results must be numbers."""

import numpy as np

from twinrun._judge.distance import is_float
from twinrun._report import module_name
from twinrun._side import AFTERWARDS, GRADIENT_OF, VALUE_OF, Role, Site
from twinrun._trace.trace import Trace


def first_not_finite(trace: Trace) -> str | None:
    """Where NaN or infinity starts, if it reaches the outputs, the loss or the weights."""
    has_loss = any(site.role is Role.LOSS for site in trace.sites)

    def matters(site: Site) -> bool:
        if site.role is Role.OUTPUT:
            return not has_loss and trace.callers[site.call] is None
        return site.role in (Role.LOSS, Role.APPLIED_GRADIENT, Role.AFTER_UPDATE)

    if not any(_is_bad(trace, site) for site in trace.sites if matters(site)):
        return None
    site = next(site for site in trace.sites if _is_bad(trace, site))
    if site.role in (*GRADIENT_OF, *VALUE_OF):
        return f"the {site.role.name.lower().replace('_', ' ')} of {module_name(site.path)}"
    if site.role in (Role.GRADIENT, Role.APPLIED_GRADIENT):
        return f"the gradient of {site.path}"
    return site.path or "the loss"


def _is_bad(trace: Trace, site: Site) -> bool:
    for slot, stored in trace.sites[site].items():
        beside = slot.endswith(AFTERWARDS) or (slot and site.role is Role.AFTER_UPDATE)
        if stored and is_float(stored.dtype) and not beside:
            values = stored.load()
            finite = np.isfinite(values)
            if finite.all():
                continue
            # -inf among other values is how a mask is written.
            masks = (
                site.role in GRADIENT_OF and (finite | (values == -np.inf)).all() and finite.any()
            )
            if not masks:
                return True
    return False

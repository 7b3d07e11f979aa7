"""Which engine the variants ask for."""

from collections.abc import Sequence

from twinrun._backends.paddle import variants
from twinrun._backends.paddle.engines.base import PaddleEngine
from twinrun._backends.paddle.engines.inference import Predicting
from twinrun._backends.paddle.engines.program import Form, Programmed
from twinrun._backends.paddle.engines.static import AsWritten, Translated
from twinrun._backends.settings import Settings
from twinrun._errors import UsageError


def engine_for(made: Sequence[Settings]) -> PaddleEngine:
    """Choose the engine. If no variant runs a graph, it is the case's own use of `to_static`."""
    asked = [variant for variant in made if variant.opaque and not variant.hooked]
    if len(asked) > 1:
        raise UsageError(f"{asked[0].text} and {asked[1].text} cannot be joined. Check each.")
    chosen, kinds = next(iter(asked), None), {type(variant) for variant in made}
    if isinstance(chosen, variants.ToStatic):
        return Translated(chosen.full_graph)
    if isinstance(chosen, variants.Inference):
        return Predicting(chosen.off, chosen.onednn)
    form = Form.PRUNED if variants.ForwardOnly in kinds else Form.WHOLE
    form = Form.TEST if variants.Eval in kinds else form
    if chosen is None and form is Form.WHOLE:
        return AsWritten()
    return Programmed(form, chosen.off if chosen else None)

"""What the variants change in a job before it runs."""

import os
from collections.abc import Sequence

from paddle import nn

from twinrun._backends.paddle import private, variants
from twinrun._backends.paddle.building import set_mode
from twinrun._backends.paddle.job import STATISTICS, Job, layers_of
from twinrun._backends.settings import Settings
from twinrun._case import has_backward
from twinrun._errors import NoEffect
from twinrun._messages import Note
from twinrun._report import some
from twinrun._spec import Spec

_SEVERAL = 8
_BIASED = Note.BY_DESIGN(
    "Paddle's BatchNorm averages the biased variance and PyTorch's the unbiased, which was allowed "
    "for; its momentum is shown as PyTorch's, one minus its own"
)


def prepare(job: Job, own: Sequence[Settings], beside: Sequence[Spec]) -> None:
    """Change a job as its variants ask. `beside` are those that only the other side has."""
    assert job.case
    layers, kinds = layers_of(job.model), {type(variant) for variant in own}
    norms = [p for p, layer in layers.items() if layer.training and _keeps_statistics(layer)]
    if job.ported and norms:
        job.notes.append(_BIASED)
    if variants.ForwardOnly in kinds and not has_backward(job.case):
        raise NoEffect("the case has no backward pass")
    if variants.Eval in kinds and not any(layer.training for layer in layers.values()):
        raise NoEffect('the case is in eval mode already; set mode = "train"')
    if variants.Inference in kinds and any(layer.training for layer in layers.values()):
        job.notes.append(
            Note.FORWARD_ONLY(
                "Paddle Inference cannot train, so both sides ran forward, in eval mode"
            )
        )
    job.trained = {path: layer.training for path, layer in layers.items()}
    job.infers = variants.Inference in kinds
    job.pruned = job.infers or bool(kinds & {variants.Eval, variants.ForwardOnly})
    if kinds & {variants.Eval, variants.Inference}:
        set_mode(job.model, False)
    job.threads = _threads(own, beside)
    if any(spec.name == variants.Eval.name() for spec in beside):
        noisy = [p for p, layer in layers.items() if layer.training and _drops(layer)]
        for path in (*norms, *noisy):
            layers[path].training = False
        job.keeps_all = True
        if frozen := some(path for path in layers if path in (*norms, *noisy)):
            job.notes.append(
                Note.BY_DESIGN(f"differ by design, and ran in eval mode on both sides: {frozen}")
            )


def _threads(own: Sequence[Settings], beside: Sequence[Spec]) -> int | None:
    """Paddle takes one thread by default, so `threads:1` needs a reference with more."""
    asked = [variant.threads for variant in own if isinstance(variant, variants.Threads)]
    others = [spec.argument for spec in beside if spec.name == variants.Threads.name()]
    if not asked and others == [str(private.threads())]:
        return min(max(os.cpu_count() or 2, 2), _SEVERAL) if others == ["1"] else 1
    return next(iter(asked), None)


def _keeps_statistics(layer: nn.Layer) -> bool:
    return all(hasattr(layer, name) for name in STATISTICS)


def _drops(layer: nn.Layer) -> bool:
    kind = type(layer)
    return kind.__module__.startswith("paddle.") and "Dropout" in kind.__name__ and bool(layer.p)

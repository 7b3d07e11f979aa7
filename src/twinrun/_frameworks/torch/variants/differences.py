"""The variant that checks gradients. A driver of its own runs it, so this is only its name."""

from twinrun._frameworks.torch.variants.base import Variant


class FiniteDifferences(Variant):
    tapped = False
    usage = "finite-differences"
    summary = "every gradient against the slopes of the forward pass"

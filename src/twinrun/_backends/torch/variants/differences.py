"""The variant that checks gradients. A driver of its own runs it, so this is only its name."""

from twinrun._backends.torch.variants.base import Variant


class FiniteDifferences(Variant):
    hooked = False
    usage = "finite-differences"
    summary = "every gradient against the slopes of the forward pass"

"""What the parts of one PyTorch run share."""

from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from twinrun._backends.shared.context import Escape, StepContext
from twinrun._backends.torch import arrays, private
from twinrun._backends.torch.dataflow import Dataflow
from twinrun._report import Phase
from twinrun._side import Array, Failure, Keep, Key, Site, Stored


@dataclass
class RunContext(StepContext):
    loss_scale: float = 1.0  # a GradScaler's, which is divided out of what the hook sees
    autocast: torch.dtype | None = None  # around an outermost call
    casts: Counter[torch.dtype | None] = field(default_factory=Counter)  # around the inner calls
    bridges: list[Tensor] = field(default_factory=list)
    results: set[object] = field(default_factory=set)  # the places of a function's outputs
    spared: list[tuple[str, Tensor, int]] = field(default_factory=list)  # its inputs, and versions
    dataflow: Dataflow | None = None
    asides: int = 0  # of those that have begun and not ended

    @property
    def in_backward(self) -> bool:
        return private.in_backward()

    @property
    def cast(self) -> torch.dtype | None:
        """The type of an autocast around the model, or around most of its layers."""
        return self.autocast or max(self.casts, key=self.casts.__getitem__, default=None)

    def aside(self) -> AbstractContextManager[None]:
        """Surround twinrun's own work in the middle of the user's step."""
        return _Aside(self)

    def following(self, keep: Keep) -> AbstractContextManager[Dataflow]:
        """Note the run's dataflow, and keep its constants."""

        def constant(tensor: Tensor) -> Stored:
            with self.aside():
                return keep(arrays.to_array(tensor))

        self.dataflow = Dataflow()
        return self.dataflow.watching(constant, lambda: not self.asides)

    def mark(self, site: Site, tensors: Mapping[str, object], again: bool = False) -> None:
        """Note in the dataflow that the hook is about to be shown these."""
        if flow := self.dataflow:
            found = [(s, t, flow.origin(t)) for s, t in tensors.items() if isinstance(t, Tensor)]
            for slot, tensor, origin in found:
                flow.mark(Key(site, slot), tensor, origin, again)

    def hand_on(self, tensor: Tensor, successor: Tensor) -> None:
        if self.dataflow:
            self.dataflow.hand_on(tensor, successor)

    def spare_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.spared.append(("the gradient of its output", gradient, private.version(gradient)))

    def spoiled(self) -> list[Failure]:
        """What a function was given, and wrote to after its forward pass."""
        return [
            Failure(Phase.BACKWARD, "", f"it overwrites {what}, which its caller may need")
            for what, tensor, version in self.spared
            if private.version(tensor) != version
        ]

    def read(self, tensor: Tensor | None, scale: float = 1.0) -> Array | None:
        if (plain := None if tensor is None else arrays.dense(tensor)) is None:
            return None
        return arrays.to_array(plain if scale == 1 else plain / scale)


class _Aside:
    """A class, since it is entered too often for a generator."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._unobserved = context, private.unobserved()

    def __enter__(self) -> None:
        self._unobserved.__enter__()
        self._gradients = torch.set_grad_enabled(False)
        self._context.asides += 1

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._context.asides -= 1
        self._gradients.__exit__(None, None, None)
        self._unobserved.__exit__(None, None, None)
        if isinstance(error, Exception):
            raise Escape from error

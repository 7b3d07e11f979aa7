"""A case, built: its model and optimizers, and how the variants want them run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from twinrun._backends.paddle import arrays, optimizers
from twinrun._backends.paddle.arrays import Tensor
from twinrun._case import Case
from twinrun._messages import Message
from twinrun._side import OUTSIDE

Layer = Any

# Paddle lists them among the parameters.
STATISTICS = {"_mean": "running_mean", "_variance": "running_var"}


def layers_of(model: Layer) -> dict[str, Layer]:
    return dict(model.named_sublayers(include_self=True))


def named_tensors(model: Layer) -> list[tuple[str, Tensor, bool]]:
    """List a model's tensors under every name, each with whether it is a weight."""
    found = []
    for path, layer in layers_of(model).items():
        options = {"prefix": path, "include_sublayers": False, "remove_duplicate": False}
        for name, tensor in layer.named_parameters(**options):
            found.append((name, tensor, name.rpartition(".")[2] not in STATISTICS))
        found += [(name, tensor, False) for name, tensor in layer.named_buffers(**options)]
    return [entry for entry in found if arrays.is_plain(entry[1])]


@dataclass
class Job:
    model: Layer
    optimizers: dict[str, Any] = field(default_factory=dict)
    case: Case | None = None  # a script has none
    name: str = ""  # for messages: the case's file, or which case it is
    names: Any = None  # from which Paddle names what the job makes
    schedulers: list[Any] = field(default_factory=list)
    ported: bool = False  # names and statistics are as PyTorch has them
    pruned: bool = False  # backward and update are left out
    infers: bool = False  # both sides are pruned so, and their buffers can still be compared
    threads: int | None = None
    keeps_all: bool = False  # no dropout drops anything
    trained: dict[str, bool] = field(default_factory=dict)  # each layer's mode in the case itself
    wrapper: Layer | None = None  # is called in the model's place
    after_backward: Callable[[], None] | None = None
    notes: list[Message] = field(default_factory=list)

    @property
    def own_step(self) -> bool:
        return self.case is None or self.case.step is not None

    def _tensors(self, weights: bool) -> dict[str, Tensor]:
        found = (entry for entry in reversed(named_tensors(self.model)) if entry[2] == weights)
        return dict(reversed({id(tensor): (name, tensor) for name, tensor, _ in found}.values()))

    def buffers(self) -> dict[str, Tensor]:
        return self._tensors(weights=False)

    def weights(self) -> dict[str, Tensor]:
        """The model's, and any others that an optimizer holds."""
        found = self._tensors(weights=True)
        known = {id(tensor) for tensor in (*found.values(), *self.buffers().values())}
        for weight in (
            w for optimizer in self.optimizers.values() for w in optimizers.weights_of(optimizer)
        ):
            if id(weight) not in known:
                known.add(id(weight))
                found[f"{OUTSIDE}[{len(found) + 1}]"] = weight
        return found

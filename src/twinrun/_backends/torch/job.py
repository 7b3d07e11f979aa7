"""A case, built: its model and optimizers, and how the variants want them run."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from twinrun._backends.shared.describing import by_class
from twinrun._backends.shared.parts import Parts
from twinrun._case import Case
from twinrun._messages import Message
from twinrun._side import BESIDE, OUTSIDE

if TYPE_CHECKING:
    from twinrun._backends.torch.copied import Copied
    from twinrun._backends.torch.engines.base import TorchEngine
    from twinrun._backends.torch.functions.calling import Calling


def held_by(optimizers: Iterable[torch.optim.Optimizer]) -> dict[int, Tensor]:
    """Give the optimizers' weights, by identity."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(weight): weight for group in groups for weight in group["params"]}


def tensors_of(roots: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """The weights and buffers of named models."""
    return {
        name: tensor
        for prefix, root in roots.items()
        for name, tensor in (*root.named_parameters(prefix), *root.named_buffers(prefix))
        if not nn.parameter.is_lazy(tensor)
    }


@dataclass
class Job:
    case: Case
    name: str  # for messages: the case's file, or which case it is
    model: nn.Module
    own_type: torch.dtype  # the float type of the case as it was written
    optimizers: dict[str, torch.optim.Optimizer] = field(default_factory=dict)
    schedulers: list[Any] = field(default_factory=list)
    scaler: dict[str, object] = field(default_factory=dict)  # the state of the step's GradScaler
    conversions: list[Callable[[Tensor], Tensor]] = field(default_factory=list)  # of the batch
    call: Callable[[nn.Module, Any], Any] | None = None  # gives the model its inputs another way
    parts: Parts = field(default_factory=Parts)
    stage: list[nn.Module] = field(default_factory=list)  # this rank's blocks of a pipeline
    schedule: Callable[[Any], list[Tensor]] | None = None  # its passes over a batch, and the losses
    # Around each backward pass but the last, so that the ranks reduce their gradients once.
    unsynchronised: list[Callable[[], AbstractContextManager[Any]]] = field(default_factory=list)
    upcasted: bool = False  # every run upcasts the model's requests for float32
    pruned: bool = False  # backward and update are left out
    infers: bool = False  # both sides are pruned so, and their buffers can still be compared
    shows_attributes: bool = False  # what the model keeps in plain attributes counts as output
    autocast: torch.dtype | None = None
    asks_for_tf32: bool = False
    batch_device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str | None = None  # where the weights' type does not tell
    engine: "TorchEngine | None" = None
    function: "Calling | None" = None  # if the case is one operator, whose loss is only a device
    copied: "Copied | None" = None  # if the model is a copy of one that the case still holds
    # Models that no optimizer holds and that are hooked too, such as a teacher, by their paths.
    beside: dict[str, nn.Module] = field(default_factory=dict)
    observed: set[str] = field(default_factory=set)  # of the run in progress
    notes: list[Message] = field(default_factory=list)

    @property
    def device(self) -> torch.device:
        first = next(chain(self.model.parameters(), self.model.buffers()), None)
        return self.batch_device if first is None else first.device

    def named_modules(self) -> dict[str, nn.Module]:
        """Name the modules of the model, and of the models beside it."""
        found, seen = dict[str, nn.Module](), set[nn.Module]()
        for prefix, root in {"": self.model, **self.beside}.items():
            found.update(root.named_modules(seen, prefix))
        return found

    def apart_from_model(self, modules: Iterable[nn.Module]) -> dict[str, nn.Module]:
        """Choose the modules that have weights, of which none is the model's or an optimizer's."""
        taken, found = {id(weight) for weight in self.weights().values()}, []
        for module in modules:
            weights = {id(weight) for weight in module.parameters()}
            if weights and taken.isdisjoint(weights):
                taken |= weights
                found.append(module)
        return by_class(found, BESIDE)

    def weights(self) -> dict[str, Tensor]:
        """The model's parameters, and any others that an optimizer holds."""
        found: dict[str, Tensor] = dict(self.model.named_parameters())
        known = {id(weight) for weight in found.values()}
        for key, weight in held_by(self.optimizers.values()).items():
            if key not in known:
                known.add(key)
                found[f"{OUTSIDE}[{len(known)}]"] = weight
        return found

    def converted(self, tensor: Tensor) -> Tensor:
        """A tensor of the batch, as the variants want it."""
        for convert in self.conversions:
            tensor = convert(tensor)
        return tensor

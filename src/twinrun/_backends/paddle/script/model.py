"""A script's model and optimizers, found among all that it has made."""

import os
import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import paddle
from paddle import nn

from twinrun._backends.paddle import arrays, describe, optimizers, private
from twinrun._backends.paddle.arrays import Tensor
from twinrun._backends.paddle.job import Job, Layer, layers_of, named_tensors
from twinrun._backends.paddle.script import player
from twinrun._backends.shared import watching
from twinrun._backends.shared.copies import containers, like_the_weights
from twinrun._backends.shared.describing import by_class
from twinrun._errors import UsageError
from twinrun._script import Program, Settings
from twinrun._side import BESIDE, Entry, Hook, Keep, ModelStructure, Plan, Run, Snapshot, Stored

_LIBRARIES = ("paddle", "numpy", "paddlenlp")


class ObjectRegistry:
    """Every layer and optimizer that is made, oldest first."""

    def __init__(self) -> None:
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.births = describe.Births()
        self._noting = describe.noting_births(self.births)
        self._noting.__enter__()

        # Some optimizers never call their base class, and a copy is never initialised.
        def new(kind: type, *args: Any, **kwargs: Any) -> Any:
            made: Any = object.__new__(kind)
            self._made[id(made)] = made
            return made

        for kind in (nn.Layer, paddle.optimizer.Optimizer):
            kind.__new__ = staticmethod(new)

    def optimizers(self) -> list[Any]:
        every = (made for made in [*self._made.values()] if not isinstance(made, nn.Layer))
        return [made for made in every if getattr(made, "_param_groups", None)]

    def roots(self) -> list[Layer]:
        """The layers with weights that lie in no other, less a wrapper that only runs one."""
        layers = [made for made in [*self._made.values()] if "_sub_layers" in vars(made)]
        layers = [
            layer for layer in layers if not isinstance(layer, paddle.DataParallel | _Several)
        ]
        inner = {id(child) for layer in layers for child in layer.children()}
        roots = [layer for layer in layers if id(layer) not in inner and layer.parameters()]
        # A slice of a Sequential holds only parts of a model.
        parts = [{*map(id, root.parameters())} for root in roots]
        return [
            root
            for n, root in enumerate(roots)
            if not any(parts[n] < other or other == parts[n] for other in parts[:n])
            and not any(parts[n] < other for other in parts[n:])
        ]


class _Several(nn.Layer):  # type: ignore[misc]
    """Holds a script's models by the names of their classes."""

    def __init__(self, roots: list[Layer]) -> None:
        super().__init__()
        for name, root in by_class(roots).items():
            self.add_sublayer(name, root)
        self.training = any(root.training for root in roots)


class Alone:
    """The team of a script that runs in one process."""

    rank, has_group = 0, False

    @property
    def size(self) -> int:
        if os.environ.get("PADDLE_TRAINERS_NUM", "1") != "1":
            raise UsageError(
                "a Paddle script is followed on one rank only. Record it so, or write a case and "
                "check it against ddp:N"
            )
        return 1

    def first_offer(self, name: str, offer: str) -> str:
        return offer

    def of_rank_zero(self, name: str, offer: str) -> str:
        return offer


def find(objects: ObjectRegistry, gradients_on: bool) -> "Found | None":
    """Find the model: in training what an optimizer works on, else all layers with weights."""
    roots = objects.roots()
    held = {id(w): one for one in objects.optimizers() for w in optimizers.weights_of(one)}
    trained = [root for root in roots if not held.keys().isdisjoint(map(id, root.parameters()))]
    chosen = (trained if gradients_on else []) or roots
    others = [root for root in roots if not any(root is optimizer for optimizer in chosen)]
    weights = (
        {id(weight) for root in trained for weight in root.parameters()} if gradients_on else ()
    )
    workers = [
        o for o in objects.optimizers() if any(id(w) in weights for w in optimizers.weights_of(o))
    ]
    return Found(objects, chosen, workers, others) if chosen else None


def _address(tensor: Any) -> int | None:
    return tensor.data_ptr() if arrays.is_float(tensor) else None


class Found:
    team = Alone()

    def __init__(
        self, objects: ObjectRegistry, roots: list[Layer], workers: list[Any], others: list[Layer]
    ) -> None:
        with private.naming(private.new_names()):
            model = roots[0] if len(roots) == 1 else _Several(roots)
        self._objects, self.trains = objects, bool(workers)
        self.job = Job(model, {str(number): one for number, one in enumerate(workers)})
        self.layers = {id(layer) for layer in layers_of(model).values()}
        self._others, self.notes = by_class(others, BESIDE), ()

    @cached_property
    def structure(self) -> ModelStructure:
        return describe.structure(self.job, self._objects.births)

    def environment(self) -> Mapping[str, str]:
        found = watching.versions_of(_LIBRARIES)
        return found | {"device": paddle.get_device(), "threads": str(private.threads())}

    def tensors(self) -> dict[Entry, Tensor]:
        weights = self.job.weights()
        found = {Entry(name): tensor for name, tensor in (weights | self.job.buffers()).items()}
        for optimizer in self.job.optimizers.values():
            for name, weight in weights.items():
                state = optimizers.state_of(optimizer, weight, ported=False)
                found |= {Entry(name, slot): tensor for slot, tensor in state.items()}
        return found

    def _with_others(self) -> dict[Entry, Tensor]:
        """Give the tensors, with those of untrained models and of lists like the weights."""
        found = self.tensors()
        shapes = [tuple(tensor.shape) for entry, tensor in found.items() if not entry.slot]
        for prefix, root in self._others.items():
            found |= {Entry(f"{prefix}.{name}"): tensor for name, tensor, _ in named_tensors(root)}
        if self.trains:
            gradients = map(private.dense_gradient, self.job.weights().values())
            known = [*found.values(), *gradients]
            found |= like_the_weights(
                containers(paddle.Tensor, shapes, -1), shapes, known, _address
            )
        return found

    def state(self, keep: Keep) -> Snapshot:
        return Snapshot({e: keep(arrays.to_array(t)) for e, t in self._with_others().items()})

    def helpers(self) -> Mapping[str, Settings]:
        return optimizers.helpers([*self.job.optimizers.values()])

    def adopt(self, values: Mapping[Entry, Stored]) -> None:
        tensors, weights = self._with_others(), self.job.weights()
        workers = self.job.optimizers.values()
        holders = {id(w): one for one in workers for w in optimizers.weights_of(one)}
        for entry, stored in values.items():
            if (tensor := tensors.get(entry)) is not None:
                arrays.write(stored.load(), tensor)
            elif (weight := weights.get(entry.name)) is not None and id(weight) in holders:
                made = arrays.made(stored.load(), stored.dtype.name)
                optimizers.add_state(holders[id(weight)], weight, entry.slot, made)

    def stepped(self) -> tuple[set[str], set[str]]:
        held = {id(w) for one in self.job.optimizers.values() for w in optimizers.weights_of(one)}
        names = {name for name, weight in self.job.weights().items() if id(weight) in held}
        return names, names

    def play(
        self, program: Program, state: Snapshot, plan: Plan, hook: Hook, ideal: bool = False
    ) -> Run:
        return player.play(program, state, plan, hook, ideal)

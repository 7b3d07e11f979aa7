"""Every module, optimizer, scheduler and gradient scaler that a script has made, oldest first."""

import functools
import gc
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from twinrun._backends.torch import describe, private, sharding
from twinrun._backends.torch.job import held_by

T = TypeVar("T")
SCHEDULERS = torch.optim.lr_scheduler.LRScheduler, torch.optim.lr_scheduler.ReduceLROnPlateau
_KINDS = (nn.Module, torch.optim.Optimizer, *SCHEDULERS, torch.amp.GradScaler)
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class ObjectRegistry:
    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._others: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._count = itertools.count()
        self.version = 0  # changes when something is made
        self._trains, self._collected = (0, False), 0
        self.births: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._noting = describe.noting_births(self.births)
        self._noting.__enter__()
        for kind in _KINDS:
            # A copy or an unpickled object is never initialised.
            for method in {"__init__", "__setstate__"} & vars(kind).keys():
                setattr(kind, method, self._counting(vars(kind)[method]))

    def _counting(self, plain: Any) -> Any:
        @functools.wraps(plain)
        def counted(made: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                (self._modules if isinstance(made, nn.Module) else self._others)[id(made)] = made
                self.version = next(self._count) + 1
            return plain(made, *args, **kwargs)

        return counted

    def every(self, kind: type[T] | tuple[type[T], ...]) -> list[T]:
        return [thing for thing in [*self._others.values()] if isinstance(thing, kind)]

    def optimizers(self) -> list[torch.optim.Optimizer]:
        every = self.every(torch.optim.Optimizer)
        inner = {id(worker) for o in every if (worker := sharding.worker_of(o)) is not o}
        return [o for o in every if getattr(o, "param_groups", ()) and id(o) not in inner]

    def held(self) -> set[int]:
        return set(held_by(self.optimizers()))

    def trains(self) -> bool:
        """Whether an optimizer holds a module's weight."""
        if self._trains[0] != self.version:
            held, modules = self.held(), [*self._modules.values()]
            own = (vars(module).get("_parameters", {}).values() for module in modules)
            self._trains = self.version, any(id(w) in held for weights in own for w in weights)
        return self._trains[1]

    def roots(self) -> list[nn.Module]:
        """The modules with weights that lie in no other, less wrappers that only run them."""
        if self._collected != self.version and _share_weights(self._roots()):
            # A layer that was swapped for another, as in quantization, lingers as garbage.
            gc.collect()
        self._collected = self.version
        return self._roots()

    def _roots(self) -> list[nn.Module]:
        modules = [m for m in [*self._modules.values()] if "_modules" in vars(m)]
        inner = {id(child) for module in modules for child in module.children()}
        bare = {id(m): m for top in modules if id(top) not in inner for m in _bare(top)}
        bare = {key: root for key, root in bare.items() if any(True for _ in root.parameters())}
        age = {id(module): rank for rank, module in enumerate(modules)}
        # A slice of a Sequential, or a list made for a moment, holds only parts of a model.
        parts = {key: {id(m) for m in root.modules()} - {key} for key, root in bare.items()}
        whole = [
            root
            for key, root in bare.items()
            if not any(_is_part(key, other, parts, age) for other in bare if other != key)
        ]
        return sorted(whole, key=lambda root: age.get(id(root), 0))


def _share_weights(roots: list[nn.Module]) -> bool:
    weights = [id(weight) for root in roots for weight in root.parameters()]
    return len({*weights}) < len(weights)


def _is_part(key: int, other: int, parts: dict[int, set[int]], age: dict[int, int]) -> bool:
    if parts[key] and parts[key] == parts[other]:
        return age.get(key, 0) > age.get(other, 0)
    return key in parts[other] or (bool(parts[key]) and parts[key] < parts[other])


def _bare(module: nn.Module) -> Iterator[nn.Module]:
    inner = module.module if isinstance(module, _WRAPPERS) else private.unwrapped(module)
    yield from [module] if inner is module else _bare(inner)

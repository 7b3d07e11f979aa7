"""A checkpoint of everything that a step can change, so that the step can be run again.

That is more than a state_dict: buffers that it omits, plain attributes, gradients left over, and
what the case's own functions keep in globals and closures, such as a GradScaler or a counter.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import getattr_static
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from twinrun._backends.shared.saved import Contents, State
from twinrun._backends.shared.undo import LARGEST_LOOSE, Undoer
from twinrun._backends.torch import arrays
from twinrun._backends.torch.job import Job, tensors_of
from twinrun._backends.torch.upcast import Upcast
from twinrun._side import Array, Entry, Keep, Snapshot, Stored
from twinrun._trace.store import digest

_GRADIENT = "grad"
_PLUMBING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers"}
_HOOKS = tuple(name for name, value in vars(nn.Module()).items() if "hooks" in name and value == {})


@dataclass(frozen=True)
class _Held:
    entry: Entry
    tensor: Tensor
    home: Tensor  # its own memory, which the float64 run swaps out
    gradient: Tensor | None

    @property
    def is_loose(self) -> bool:
        return not (self.entry.slot or isinstance(self.tensor, nn.Parameter))


class SavedState(Undoer):
    stateful = torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._copied = job.copied
        self._held: dict[int, _Held] = {}
        self._entries: set[Entry] = set()
        self._waiting: list[Callable[[], None]] = []

        self.modules: list[nn.Module] = []  # that the case's variables and attributes hold
        for name, tensor in (*job.weights().items(), *job.model.named_buffers()):
            self._hold(tensor, Entry(name))
        for name, tensor in tensors_of(job.beside).items():
            self._hold(tensor, Entry(name))
        names = {id(weight): name for name, weight in job.weights().items()}
        for optimizer in job.optimizers.values():
            for weight, state in optimizer.state.items():
                for slot, value in state.items() if isinstance(state, dict) else ():
                    self._visit(value, Entry(names.get(id(weight), "<optimizer>"), str(slot)))
                self._visit(state, Entry("<optimizer>"))
        self._visit_module(job.model, "")
        self._visit((job.optimizers, job.schedulers), Entry("<optimizer>"))
        self._into = self._undo_variables
        forwards = dict.fromkeys(
            getattr_static(type(module), "forward") for module in job.model.modules()
        )
        wrapped = job.function.function if job.function else None
        wrapped = None if isinstance(wrapped, nn.Module) else wrapped  # the model is its copy
        for function in (job.case.step, job.case.loss, wrapped, *forwards):
            self._visit(function, Entry("<case>"))

    def snapshot(self, keep: Keep) -> Snapshot:
        found = {}
        for held in self._held.values():
            found[held.entry] = keep(arrays.to_array(held.home))
            if arrays.is_plain(held.gradient):
                found[_gradient_of(held)] = keep(arrays.to_array(held.gradient))
        return Snapshot(found, self)

    def restore(self, values: Mapping[Entry, Stored], variables: bool = True) -> None:
        self._restore_objects(variables)
        with torch.inference_mode():
            for held in self._held.values():
                _load(values[held.entry], held.home)
                if arrays.is_plain(held.gradient):
                    _load(values[_gradient_of(held)], held.gradient)

    def tensors(self) -> Iterator[tuple[Entry, Tensor]]:
        return ((held.entry, held.home) for held in self._held.values())

    def _loose(self) -> Iterator[tuple[Entry, Array]]:
        loose = (held for held in self._held.values() if held.is_loose)
        return ((held.entry, arrays.to_array(held.tensor)) for held in loose)

    def _restore_loose(self, values: Mapping[Entry, Stored]) -> None:
        self._restore_objects()
        with torch.inference_mode():
            for held in (held for held in self._held.values() if held.is_loose):
                _load(values[held.entry], held.home)

    def _restore_objects(self, variables: bool = True) -> None:
        self._undo_all(variables)
        for held in self._held.values():
            tensor = held.tensor
            if tensor.is_leaf:
                tensor.grad = None
            if tensor.dtype != held.home.dtype or not tensor.is_set_to(held.home):
                tensor.data = held.home
            if held.gradient is not None:
                tensor.grad = held.gradient

    @contextmanager
    def upcasted(self, values: Mapping[Entry, Stored], upcast: Upcast) -> Iterator[None]:
        """Hold `values` in float64. They may be finer than this side's own types could."""
        made: dict[object, Tensor] = {}

        def swap(held: _Held, dtype: torch.dtype) -> None:
            tensor = held.tensor
            if held.gradient is not None:
                tensor.grad = None
            if (place := arrays.place(held.home)) not in made:
                made[place] = arrays.made_like(values[held.entry].load(), held.home, dtype)
            tensor.data = made[place]
            if arrays.is_plain(held.gradient):
                tensor.grad = arrays.made_like(
                    values[_gradient_of(held)].load(), held.gradient, dtype
                )
            if held.is_loose:
                upcast.add_table(tensor)

        self.restore(values)
        try:
            for held in self._held.values():
                dtype = upcast.wider(held.home.dtype, always=isinstance(held.tensor, nn.Parameter))
                if dtype != held.home.dtype and not held.tensor.is_inference():
                    # The optimizer's state waits until backward has freed the activations.
                    self._waiting.append(partial(swap, held, dtype))
                    if not held.entry.slot:
                        self._waiting.pop()()
            yield
        finally:
            self._waiting.clear()
            self._restore_objects()

    def before_update(self) -> None:
        while self._waiting:
            self._waiting.pop()()

    def _hold(self, tensor: Tensor, entry: Entry) -> None:
        if id(tensor) in self._held or not arrays.is_plain(tensor):
            return
        while entry in self._entries:
            entry = entry._replace(slot=entry.slot + "'") if entry.slot else Entry(entry.name + "'")
        self._entries.add(entry)
        gradient = tensor.grad if tensor.is_leaf else None
        self._held[id(tensor)] = _Held(entry, tensor, tensor.data, gradient)
        if isinstance(tensor, nn.Parameter):
            self._undo.append(partial(tensor.requires_grad_, tensor.requires_grad))

    def _visit_module(self, root: nn.Module, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            if not self._first_visit(module):
                continue
            self._undo.append(Contents(vars(module)))
            self._undo.append(partial(_restore_hooks, module, _hooks_of(module)))
            into, self._into = self._into, self._undo
            for name, value in vars(module).items():
                if name not in _PLUMBING and not callable(value):
                    self._visit(value, Entry(f"{path}.{name}" if path else name))
            self._into = into

    def _take(self, value: Any, entry: Entry) -> bool:
        if self._copied and self._copied.is_original(value):
            return True
        if type(value) is np.ndarray and value.size <= LARGEST_LOOSE and self._first_visit(value):
            for shared in arrays.sharing(value):
                self._hold(shared, entry)
        elif isinstance(value, Tensor):
            if entry.slot or isinstance(value, nn.Parameter) or value.numel() <= LARGEST_LOOSE:
                self._hold(value, entry)
        elif isinstance(value, nn.Module):
            self.modules += [] if id(value) in self._visited else [value]
            self._visit_module(value, f"<{entry.name}>")
        return isinstance(value, Tensor | nn.Module)

    def _generator_state(self, value: Any) -> State | None:
        if not isinstance(value, torch.Generator):
            return super()._generator_state(value)
        return State(
            value,
            lambda: value.get_state().numpy(),
            lambda state: value.set_state(torch.from_numpy(state)),
        )


def _hooks_of(module: nn.Module) -> dict[str, dict[int, Any]]:
    return {name: dict(hooks) for name in _HOOKS if (hooks := vars(module).get(name))}


def _restore_hooks(module: nn.Module, saved: dict[str, dict[int, Any]]) -> None:
    """A step may add a hook once, or fail before it has removed one."""
    for name in _hooks_of(module).keys() | saved.keys():
        vars(module)[name].clear()
        vars(module)[name].update(saved.get(name, ()))


def _gradient_of(held: _Held) -> Entry:
    return Entry(held.entry.name, f"{held.entry.slot}{_GRADIENT}")


def _load(stored: Stored, into: Tensor) -> None:
    if digest(arrays.to_array(into)) != stored.digest:
        arrays.write(stored.load(), into)

"""A checkpoint of everything that a step can change, so that the step can be run again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from twinrun._backends.paddle import arrays, describe, optimizers, private
from twinrun._backends.paddle.arrays import Tensor
from twinrun._backends.paddle.job import Job, Layer, layers_of
from twinrun._backends.paddle.upcast import Upcast
from twinrun._backends.shared.saved import Contents
from twinrun._backends.shared.undo import LARGEST_LOOSE, Undoer
from twinrun._side import Array, Entry, Keep, Snapshot, Stored

_KEPT_PLUMBING = ("_parameters", "_buffers")


@dataclass(frozen=True)
class _Held:
    entry: Entry
    tensor: Tensor
    dtype: str
    stop_gradient: bool
    gradient: Entry | None
    is_weight: bool

    @property
    def is_loose(self) -> bool:
        return not (self.is_weight or self.entry.slot)


class SavedState(Undoer):
    stateful = paddle.optimizer.Optimizer, LRScheduler, paddle.amp.AmpScaler

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._held: dict[int, _Held] = {}
        self._entries: set[Entry] = set()
        for name, weight in (weights := job.weights()).items():
            self._hold(weight, Entry(name), is_weight=True)
        for name, buffer in job.buffers().items():
            self._hold(buffer, Entry(name))
        self._optimizers = [*job.optimizers.values()]
        for optimizer in self._optimizers:
            optimizers.forget_rate(optimizer)
            for name, weight in weights.items():
                for slot, tensor in optimizers.state_of(optimizer, weight, job.ported).items():
                    self._hold(tensor, Entry(name, slot))
        self._visit_layers(job.model, "")
        self._visit((job.optimizers, job.schedulers, vars(job.names)), Entry("<optimizer>"))
        self._into = self._undo_variables
        forwards = dict.fromkeys(type(layer).forward for layer in layers_of(job.model).values())
        for function in (job.case and job.case.step, job.case and job.case.loss, *forwards):
            self._visit(function, Entry("<case>"))

    def snapshot(self, keep: Keep) -> Snapshot:
        found = {}
        for held in self._held.values():
            found[held.entry] = keep(arrays.to_array(held.tensor))
            if held.gradient:
                found[held.gradient] = keep(arrays.to_array(private.dense_gradient(held.tensor)))
        return Snapshot(found, self)

    def restore(
        self, values: Mapping[Entry, Stored], upcast: Upcast | None = None, variables: bool = True
    ) -> None:
        self._undo_all(variables)
        for optimizer in self._optimizers:
            optimizers.forget_rate(optimizer)
        for held in self._held.values():
            tensor = held.tensor
            dtype = upcast.wider(held.dtype, always=held.is_weight) if upcast else held.dtype
            if tensor.is_leaf:
                tensor.stop_gradient = held.stop_gradient
                set_gradient(tensor, None)
            arrays.write(values[held.entry].load(), tensor, dtype)
            if held.gradient:
                set_gradient(tensor, arrays.made(values[held.gradient].load(), dtype))
            if upcast and held.is_loose and held.entry.name[:1] != "<":
                upcast.add_table(tensor)

    def _loose(self) -> Iterator[tuple[Entry, Array]]:
        loose = (held for held in self._held.values() if held.is_loose)
        return ((held.entry, arrays.to_array(held.tensor)) for held in loose)

    def _restore_loose(self, values: Mapping[Entry, Stored]) -> None:
        for held in (held for held in self._held.values() if held.is_loose):
            arrays.write(values[held.entry].load(), held.tensor, held.dtype)

    def _hold(self, tensor: Tensor, entry: Entry, is_weight: bool = False) -> None:
        if id(tensor) in self._held or not (arrays.is_plain(tensor) and tensor.is_contiguous()):
            return
        while entry in self._entries:
            entry = entry._replace(slot=entry.slot + "'") if entry.slot else Entry(entry.name + "'")
        self._entries.add(entry)
        has_gradient = tensor.is_leaf and private.dense_gradient(tensor) is not None
        gradient = Entry(entry.name, f"{entry.slot}grad") if has_gradient else None
        facts = arrays.type_name(tensor.dtype), tensor.stop_gradient, gradient, is_weight
        self._held[id(tensor)] = _Held(entry, tensor, *facts)

    def _visit_layers(self, root: Layer, prefix: str) -> None:
        for path, layer in root.named_sublayers(prefix=prefix, include_self=True):
            if not self._first_visit(layer):
                continue
            self._undo.append(Contents(vars(layer)))
            into, self._into = self._into, self._undo
            for name, value in vars(layer).items():
                if name in _KEPT_PLUMBING or not (name in describe.plumbing() or callable(value)):
                    self._visit(value, Entry(f"{path}.{name}" if path else name))
            self._into = into

    def _take(self, value: Any, entry: Entry) -> bool:
        if isinstance(value, paddle.nn.Layer):
            self._visit_layers(value, f"<{entry.name}>")
        elif arrays.is_plain(value) and arrays.size(value) <= LARGEST_LOOSE:
            self._hold(value, entry)
        return isinstance(value, paddle.Tensor | paddle.nn.Layer)


def set_gradient(weight: Tensor, gradient: Tensor | None) -> None:
    weight.clear_gradient(False)
    if gradient is not None:
        private.give_gradient(weight, gradient)

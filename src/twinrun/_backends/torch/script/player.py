"""Run a step's tape again, under a plan and a hook.

What the tape cannot give, such as the result of a kernel that bypassed PyTorch's dispatcher, is
unknown, and so is all that is computed from it until a hook supplies a value.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from twinrun._backends.torch import arrays, devices, private, versions
from twinrun._backends.torch.narrow import Narrow
from twinrun._backends.torch.operators import facts
from twinrun._backends.torch.script import stand_ins
from twinrun._backends.torch.script.buffers import Buffers, Room
from twinrun._backends.torch.script.readings import Readings
from twinrun._backends.torch.script.tape import ENUMS, OVERWRITES, View
from twinrun._backends.torch.upcast import Upcast
from twinrun._script import Program
from twinrun._side import Array, Entry, OperatorStats, Plan, Role, Seen, Site, Snapshot

_ALL_TYPES = frozenset({"float32", "float16", "bfloat16"})
# A tape may come from a file, and must not reach files, other processes or the terminal.
_BARRED = ("c10d", "_c10d", "prim", "aten.from_file", "aten.save", "aten._print", "aten.set_")
# These may be how a tensor from empty() gets all its values.
_FILL_BY_INDEX = ("scatter_", "index_put_", "index_copy_")


class Unknown(Exception):
    pass


@cache
def _operator(name: str) -> private.Operator:
    namespace, packet, overload = name.split(".")
    found = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    if name.startswith(_BARRED) or not isinstance(found, private.Operator):
        raise Unknown
    return found


@cache
def device_for(name: str) -> torch.device:
    device = torch.device(name)
    usable = device.type == "cuda" == versions.accelerator()
    usable = usable and (device.index or 0) < torch.accelerator.device_count()
    usable = usable and devices.has_float64(device)
    return device if usable else torch.device("cpu")


def _views_in(value: Any) -> Iterator[int]:
    if isinstance(value, list):
        for item in value:
            yield from _views_in(item)
    elif isinstance(value, dict) and value.get("view") is not None:
        yield value["view"]


class Look(NamedTuple):
    """Asks for the hook's replacements."""

    site: Site
    seen: Seen


class Join(NamedTuple):
    """Asks for the result of a collective. A rank's tensors lie end to end, and None is unknown."""

    kind: str
    group: tuple[int, ...]
    reduction: str
    root: int | None
    read: Callable[[], Tensor | None]  # a copy of its inputs, made only when the others are there
    sizes: list[int]  # of its inputs
    wanted: int  # elements


Playing = Generator[Look | Join, Any, None]


class Player:
    def __init__(
        self,
        program: Program,
        state: Snapshot,
        plan: Plan,
        ideal: bool,
        stats: dict[str | None, OperatorStats],
        room: Room,
    ) -> None:
        self._constants, self._state, self._plan = program.constants, state, plan
        self._buffers, self._views = program.code["buffers"], program.code["views"]
        self._entries, self._ideal = program.code["entries"], ideal
        types = _ALL_TYPES if ideal else plan.upcast
        self._upcast = Upcast(types, torch.float32) if types else None
        self._narrow = Narrow(plan.round_to) if plan.round_to else None
        self._memory = Buffers(room)
        self._mended: dict[int, set[int]] = {}  # of a spoilt buffer, the views that are known again
        self._spoilt: dict[int, set[int]] = defaultdict(set)  # and those that spoilt it
        self._stats = stats
        self._batch: set[int] = set()
        self.readings = Readings()

    def takes_part_of_batch(self) -> "Player":
        """Take the inputs as rows of the reference's, and no table with a rounding of its own."""
        looks = [entry for entry in self._entries if entry[0] == "see" and entry[1][0] == "INPUT"]
        inputs = (slots.values() for _, at, slots, _ in looks if at[1] == looks[0][1][1])
        views = (view for slots in inputs for view, _ in slots if isinstance(view, int))
        self._batch = {self._views[view][0] for view in views}
        return self

    def joins(self, kind: str) -> list[tuple[int, ...]]:
        """List the groups of its collectives of one kind."""
        return [tuple(entry[2]) for entry in self._entries if entry[:2] == ["join", kind]]

    def run(self) -> Playing:
        last = {
            self._views[view][0]: index
            for index, entry in enumerate(self._entries)
            for view in self._used_by(entry)
        }
        ending = defaultdict(list)
        for buffer, index in last.items():
            ending[index].append(buffer)
        steps = {"run": self._run, "fill": self._fill, "load": self._load}
        steps |= {"see": self._see, "join": self._join}
        for index, (kind, *rest) in enumerate(self._entries):
            yield from steps[kind](*rest) or ()  # type: ignore[operator]
            if kind == "run" and self._plan.tries_clipping:
                self._note_readings(rest, ending.get(index, ()))
            for buffer in ending.get(index, ()):
                self._memory.drop(buffer)
            self._memory.room.clear()

    def _note_readings(self, entry: list[Any], ending: Collection[int]) -> None:
        name, _, in_update, arguments, results, written = entry
        if written and not in_update:
            self.readings.note_write(name)
        for view in (view for view in results if view is not None):
            if self._views[view][0] in ending:
                with suppress(Unknown):
                    self.readings.add(name, self._decode([*arguments.values()]), self._read(view))

    def _used_by(self, entry: list[Any]) -> list[int]:
        if entry[0] == "run":
            views = [*_views_in([*entry[4].values()]), *entry[5], *entry[6]]
        elif entry[0] == "join":
            views = [*entry[5], *entry[6]]
        else:
            views = [v for s in entry[2].values() for v in s] if entry[0] == "see" else entry[1:2]
        return [view for view in views if isinstance(view, int)]

    def _place(self, view: int, memory: Tensor) -> Tensor:
        _, start, shape, stride, kind = self._views[view]
        tensor = memory.as_strided(shape, stride, start)
        tensor = torch.view_as_complex(tensor) if kind else tensor
        return tensor.conj() if kind == "conjugate" else tensor

    def _buffer(self, number: int) -> tuple[torch.dtype, torch.device, int]:
        """Give a buffer's type in this run, its device and its length."""
        name, device, span, _ = self._buffers[number]
        dtype = getattr(torch, name)
        return self._upcast.wider(dtype) if self._upcast else dtype, device_for(device), span

    def _allocate(self, number: int) -> Tensor:
        dtype, device, span = self._buffer(number)
        self._memory[number] = memory = torch.zeros(span, dtype=dtype, device=device)
        return memory

    def _memory_of(self, number: int) -> Tensor | None:
        if number not in self._memory and (source := self._buffers[number][3]):
            self._load(source[-1], *source[:-1])
        return self._memory.get(number)

    def _load(self, view: int, kind: str, *name: Any) -> None:
        held = kind != "constant"
        stored = self._state.arrays.get(Entry(*name)) if held else self._constants[name[0]]
        if stored is not None:
            memory = self._memory.get(number := self._views[view][0])
            tensor = self._place(view, self._allocate(number) if memory is None else memory)
            arrays.fill(stored.load(), tensor)
            if self._upcast and kind != "learnt" and number not in self._batch:
                self._upcast.add_table(tensor)
                self._memory.pin(number)

    def _read(self, view: View) -> Tensor:
        if view is None or (memory := self._memory_of(self._views[view][0])) is None:
            raise Unknown
        if view not in self._mended.get(self._views[view][0], [view]):
            raise Unknown
        return self._place(view, memory)

    def _target(self, view: int) -> Tensor:
        memory = self._memory_of(number := self._views[view][0])
        if (mended := self._mended.get(number)) is not None:
            mended.add(view)
            is_whole = math.prod(self._views[view][2]) >= self._buffers[number][2]
            if is_whole or self._spoilt[number] <= mended:
                del self._mended[number], self._spoilt[number]
        return self._place(view, self._allocate(number) if memory is None else memory)

    def _spoil(self, view: View) -> None:
        if view is not None:
            self._memory[number := self._views[view][0]] = None
            self._mended[number] = set()
            self._spoilt[number].add(view)

    def _fill(self, view: int, constant: int | None) -> None:
        if constant is None:
            self._spoil(view)
        else:
            arrays.fill(self._constants[constant].load(), self._target(view))

    def _decode(self, value: Any, written: bool = False) -> Any:
        if isinstance(value, list):
            return [self._decode(item, written) for item in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "view":
            blank = written and content is not None and self._views[content][0] not in self._memory
            return self._target(content) if blank else self._read(content)
        if kind == "torch":
            if not isinstance(found := getattr(torch, content, None), ENUMS):
                raise Unknown
            return found
        if kind == "complex":
            return complex(*self._decode(content))
        return device_for(content) if kind == "device" else float(content)

    def _run(
        self,
        name: str,
        path: str | None,
        in_update: bool,
        arguments: Mapping[str, Any],
        results: list[View],
        written: list[View],
    ) -> None:
        made: list[Tensor | None] = []
        try:
            if in_update and not self._plan.update:
                raise Unknown
            made = _flat(self._compute(name, arguments, self._stats[path]))
        except MemoryError:
            raise
        except Exception:  # whatever the cause, the values are unknown, and the judge is told so
            for view in written:
                self._spoil(view)
        for view in results:
            self._spoil(view)
        for view, tensor in zip(results, made, strict=False):
            if view is not None and tensor is not None and arrays.is_plain(tensor):
                self._take(view, tensor)

    def _take(self, view: int, tensor: Tensor) -> None:
        number, start, shape, stride, kind = self._views[view]
        if (*tensor.shape, *([2] if kind else [])) != tuple(shape):
            return
        dtype, device, span = self._buffer(number)
        self._mended.pop(number, None)
        self._spoilt.pop(number, None)
        same = (tensor.stride(), tensor.storage_offset()) == (tuple(stride), start) and not kind
        if same and (tensor.dtype, tensor.device) == (dtype, device):
            self._memory[number] = tensor.as_strided([span], [1], 0)
        else:
            arrays.fill(tensor, self._target(view))

    def _compute(self, name: str, arguments: Mapping[str, Any], stats: OperatorStats) -> Any:
        if name == stand_ins.MASKED:
            return stand_ins.masked(**{key: self._decode(a) for key, a in arguments.items()})
        known = facts(operator := _operator(name))
        stand_in = stand_ins.find(known) if self._upcast or stand_ins.KEPT in arguments else None
        overwrites = known.name in (*OVERWRITES, *_FILL_BY_INDEX)
        named = {
            key: self._decode(value, key in known.written and (key != "self" or overwrites))
            for key, value in arguments.items()
            if not (stand_in and key in stand_ins.WORKSPACES)
        }
        if stand_in:
            return [
                *(self._narrow(stand_in, known, (), named) if self._narrow else stand_in(**named))
            ]
        args = tuple(named.pop(key) for key in known.names[: known.positional] if key in named)
        # Some kernels keep what backward needs only while gradients are on.
        run = torch.enable_grad()(operator) if "rnn" in known.name else operator
        if self._upcast:
            result = self._upcast(run, operator, known, args, named, stats)
        else:
            result = self._narrow(run, known, args, named) if self._narrow else run(*args, **named)
        return [tensor for tensor in _flat(result) if tensor is not None]

    def _join(
        self,
        kind: str,
        group: list[int],
        reduction: str,
        root: int | None,
        inputs: list[View],
        outputs: list[View],
    ) -> Playing:
        def read() -> Tensor | None:
            self._memory.room.clear()
            try:
                parts = [self._read(view).reshape(-1) for view in inputs]
            except Unknown:
                return None
            return torch.cat(parts) if parts else None

        given, sizes = (
            [self._length(v) for v in views if v is not None] for views in (inputs, outputs)
        )
        result = yield Join(kind, tuple(group), reduction, root, read, given, sum(sizes))
        if result is None or len(sizes) < len(outputs) or len(result) != sum(sizes):
            for view in outputs:
                self._spoil(view)
            return
        for view, part in zip(outputs, result.split(sizes) if sizes else (), strict=True):
            assert view is not None
            into = self._target(view)
            into.copy_(part.view(into.shape))

    def _length(self, view: int) -> int:
        _, _, shape, _, is_complex = self._views[view]
        return int(math.prod(shape)) // (2 if is_complex else 1)

    def _see(
        self, where: list[Any], slots: Mapping[str, list[Any]], how: Mapping[str, Any]
    ) -> Playing:
        site = Site(Role[where[0]], where[1], where[2], tuple(where[3]))
        idle = not self._plan.update and site.role in (Role.AFTER_UPDATE, Role.FINAL)
        if site.role is Role.APPLIED_GRADIENT:
            self.readings.reached_update()
        answer: Mapping[str, Array | None] = {}
        scale, values = how.get("scale", 1.0), {}
        if self._plan.upcast or not idle:
            values = {slot: self._shown(before, scale) for slot, (before, _) in slots.items()}
            if site.role is Role.CARRIED_GRADIENT and values[""] is not None:
                values[""] = values[""] if values[""].any() else None
            answer = (yield Look(site, Seen(values, again=how.get("again", False)))) or {}
        for slot, (before, after) in slots.items():
            given = answer.get(slot, values.get(slot) if self._ideal else None)
            if not isinstance(after, int):
                continue
            if given is not None and given.shape == tuple(self._views[after][2]):
                arrays.fill(given, self._target(after), scale)
            elif slot in answer or before is None:
                self._target(after).zero_()
            elif before != after:
                try:
                    arrays.fill(self._read(before), self._target(after))
                except Unknown:
                    self._spoil(after)

    def _shown(self, view: Any, scale: float) -> Array | None:
        if view is None:
            return None
        if isinstance(view, dict):
            return self._constants[view["constant"]].load()
        try:
            tensor = self._read(view)
        except Unknown:
            if self._plan.upcast or self._plan.round_to:
                return None
            if not self._plan.tries_clipping:
                raise
            return np.zeros(self._views[view][2], np.float32)
        tensor = tensor if scale == 1 else tensor / scale
        if self._ideal and not tensor.is_complex():
            tensor = tensor.to(getattr(torch, self._buffers[self._views[view][0]][0]))
        return arrays.to_array(tensor)


def _flat(result: Any) -> list[Tensor | None]:
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in _flat(item)]
    return [result if isinstance(result, Tensor) else None]

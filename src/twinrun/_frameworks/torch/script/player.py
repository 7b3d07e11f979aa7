"""Run a step's tape again, under a plan and a tap.

What the tape cannot give, such as the result of a kernel that bypassed PyTorch's dispatcher, is
unknown, and so is all that is computed from it until a tap supplies a value.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor

from twinrun._errors import UsageError
from twinrun._frameworks.torch import arrays, flags, private
from twinrun._frameworks.torch.narrow import Narrow
from twinrun._frameworks.torch.operators import facts
from twinrun._frameworks.torch.script import stand_ins
from twinrun._frameworks.torch.script.tape import ENUMS, View
from twinrun._frameworks.torch.widen import Widen
from twinrun._report import Phase
from twinrun._script import Program
from twinrun._side import Array, Entry, Failure, Plan, Role, Run, Seen, Site, Snapshot, Tap, Work

_ALL_TYPES = frozenset({"float32", "float16", "bfloat16"})
# A tape may come from a file, and must not reach files, other processes or the terminal.
_BARRED = ("c10d", "_c10d", "prim", "aten.from_file", "aten.save", "aten._print", "aten.set_")


class _Unknown(Exception):
    pass


@cache
def _operator(name: str) -> private.Operator:
    namespace, packet, overload = name.split(".")
    found = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    if name.startswith(_BARRED) or not isinstance(found, private.Operator):
        raise _Unknown
    return found


@cache
def _device(name: str) -> torch.device:
    device, here = torch.device(name), torch.accelerator.current_accelerator(check_available=True)
    usable = here and here.type == device.type == "cuda"
    usable = usable and (device.index or 0) < torch.accelerator.device_count()
    return device if usable else torch.device("cpu")


def _views_in(value: Any) -> Iterator[int]:
    if isinstance(value, list):
        for item in value:
            yield from _views_in(item)
    elif isinstance(value, dict) and value.get("view") is not None:
        yield value["view"]


def play(program: Program, state: Snapshot, plan: Plan, tap: Tap, ideal: bool) -> Run:
    work: dict[str | None, Work] = defaultdict(Work)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(flags.generators_kept())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in {"cpu", _device("cuda").type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        wide = {"default_dtype": torch.float64} if plan.widen or ideal else {}
        stack.enter_context(flags.using(wide))
        try:
            _Player(program, state, plan, tap, ideal, work).run()
            return Run("", work, frozenset())
        except UsageError:
            raise
        except _Unknown:
            text = "part of the step ran in a compiled or custom kernel, which cannot be run again"
        except Exception as error:  # too little memory, or a tape that this version cannot follow
            text = f"the step's tape cannot be run: {error!r}"
    return Run("", work, frozenset(), Failure(Phase.FORWARD, None, text, unsupported=True))


class _Player:
    def __init__(
        self,
        program: Program,
        state: Snapshot,
        plan: Plan,
        tap: Tap,
        ideal: bool,
        work: dict[str | None, Work],
    ) -> None:
        self._constants, self._state, self._plan, self._tap = program.constants, state, plan, tap
        self._buffers, self._views = program.code["buffers"], program.code["views"]
        self._entries, self._ideal = program.code["entries"], ideal
        types = _ALL_TYPES if ideal else plan.widen
        self._widen = Widen(types, torch.float32) if types else None
        self._narrow = Narrow(plan.round_to) if plan.round_to else None
        self._memory: dict[int, Tensor | None] = {}  # None once it is spoilt
        self._work = work

    def run(self) -> None:
        last = {
            self._views[view][0]: index
            for index, entry in enumerate(self._entries)
            for view in self._used_by(entry)
        }
        ending = defaultdict(list)
        for buffer, index in last.items():
            ending[index].append(buffer)
        steps = {"run": self._run, "fill": self._fill, "see": self._see}
        for index, (kind, *rest) in enumerate(self._entries):
            steps[kind](*rest)  # type: ignore[operator]
            for buffer in ending.get(index, ()):
                self._memory.pop(buffer, None)

    def _used_by(self, entry: list[Any]) -> list[int]:
        if entry[0] == "run":
            views = [*_views_in([*entry[4].values()]), *entry[5], *entry[6]]
        else:
            views = entry[1:2] if entry[0] == "fill" else [v for s in entry[2].values() for v in s]
        return [view for view in views if isinstance(view, int)]

    def _place(self, view: int, memory: Tensor) -> Tensor:
        _, start, shape, stride, kind = self._views[view]
        tensor = memory.as_strided(shape, stride, start)
        tensor = torch.view_as_complex(tensor) if kind else tensor
        return tensor.conj() if kind == "conjugate" else tensor

    def _buffer(self, number: int) -> tuple[torch.dtype, torch.device, int]:
        """Its type in this run, its device and its length."""
        name, device, span, _ = self._buffers[number]
        dtype = getattr(torch, name)
        return self._widen.wider(dtype) if self._widen else dtype, _device(device), span

    def _allocate(self, number: int) -> Tensor:
        dtype, device, span = self._buffer(number)
        self._memory[number] = memory = torch.zeros(span, dtype=dtype, device=device)
        return memory

    def _memory_of(self, number: int) -> Tensor | None:
        if number not in self._memory and (source := self._buffers[number][3]):
            kind, *name, view = source
            held = kind != "constant"
            stored = self._state.arrays.get(Entry(*name)) if held else self._constants[name[0]]
            if stored is not None:
                tensor = self._place(view, self._allocate(number))
                _put(stored.load(), tensor)
                if self._widen and kind != "learnt":
                    self._widen.add_table(tensor)
        return self._memory.get(number)

    def _read(self, view: View) -> Tensor:
        if view is None or (memory := self._memory_of(self._views[view][0])) is None:
            raise _Unknown
        return self._place(view, memory)

    def _target(self, view: int) -> Tensor:
        memory = self._memory_of(number := self._views[view][0])
        return self._place(view, self._allocate(number) if memory is None else memory)

    def _spoil(self, view: View) -> None:
        if view is not None:
            self._memory[self._views[view][0]] = None

    def _fill(self, view: int, constant: int | None) -> None:
        if constant is None:
            self._spoil(view)
        else:
            _put(self._constants[constant].load(), self._target(view))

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
                raise _Unknown
            return found
        if kind == "complex":
            return complex(*self._decode(content))
        return _device(content) if kind == "device" else float(content)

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
                raise _Unknown
            made = _flat(self._compute(name, arguments, self._work[path]))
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
        same = (tensor.stride(), tensor.storage_offset()) == (tuple(stride), start) and not kind
        if same and (tensor.dtype, tensor.device) == (dtype, device):
            self._memory[number] = tensor.as_strided([span], [1], 0)
        else:
            _put(tensor, self._target(view))

    def _compute(self, name: str, arguments: Mapping[str, Any], work: Work) -> Any:
        if name == stand_ins.MASKED:
            return stand_ins.masked(**{key: self._decode(a) for key, a in arguments.items()})
        known = facts(operator := _operator(name))
        stand_in = stand_ins.BY_NAME.get(known.name) if self._widen else None
        overwrites = known.name in ("copy_", "fill_", "zero_")
        named = {
            key: self._decode(value, key in known.written and (key != "self" or overwrites))
            for key, value in arguments.items()
            if not (stand_in and key in stand_ins.WORKSPACES)
        }
        if stand_in:
            return [*stand_in(**named)]
        args = tuple(named.pop(key) for key in known.names[: known.positional] if key in named)
        # Some kernels keep what backward needs only while gradients are on.
        run = torch.enable_grad()(operator) if "rnn" in known.name else operator
        if self._widen:
            result = self._widen(run, operator, known, args, named, work)
        else:
            result = self._narrow(run, known, args, named) if self._narrow else run(*args, **named)
        return [tensor for tensor in _flat(result) if tensor is not None]

    def _see(
        self, where: list[Any], slots: Mapping[str, list[Any]], how: Mapping[str, Any]
    ) -> None:
        site = Site(Role[where[0]], where[1], where[2], tuple(where[3]))
        idle = not self._plan.update and site.role in (Role.AFTER_UPDATE, Role.FINAL)
        scale, answer, values = how.get("scale", 1.0), {}, {}
        if self._plan.widen or not idle:
            values = {slot: self._shown(before, scale) for slot, (before, _) in slots.items()}
            if site.role is Role.CARRIED_GRADIENT and values[""] is not None:
                values[""] = values[""] if values[""].any() else None
            answer = dict(self._tap.see(site, Seen(values, again=how.get("again", False))))
        for slot, (before, after) in slots.items():
            given = answer.get(slot, values.get(slot) if self._ideal else None)
            if not isinstance(after, int):
                continue
            if given is not None and given.shape == tuple(self._views[after][2]):
                _put(given, self._target(after), scale)
            elif slot in answer or before is None:
                self._target(after).zero_()
            elif before != after:
                try:
                    _put(self._read(before), self._target(after))
                except _Unknown:
                    self._spoil(after)

    def _shown(self, view: Any, scale: float) -> Array | None:
        if view is None:
            return None
        if isinstance(view, dict):
            return self._constants[view["constant"]].load()
        try:
            tensor = self._read(view)
        except _Unknown:
            if self._plan.widen or self._plan.round_to:
                return None
            raise
        tensor = tensor if scale == 1 else tensor / scale
        if self._ideal and not tensor.is_complex():
            tensor = tensor.to(getattr(torch, self._buffers[self._views[view][0]][0]))
        return arrays.to_array(tensor)


def _flat(result: Any) -> list[Tensor | None]:
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in _flat(item)]
    return [result if isinstance(result, Tensor) else None]


def _put(values: Array | Tensor, into: Tensor, scale: float = 1.0) -> None:
    """An expanded tensor holds one row of memory, and takes the first."""
    first = tuple(slice(1 if stride == 0 else None) for stride in into.stride())
    if 0 in into.stride():
        values, into = values[first], into[first]
    into = into.copy_(values) if isinstance(values, Tensor) else arrays.write(values, into)
    if scale != 1:
        into.mul_(scale)

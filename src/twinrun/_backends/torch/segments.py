"""Cut a run's dataflow at the boundaries that were replaced, and describe or run the pieces."""

import re
from collections.abc import Collection, Container, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import torch
from torch import Tensor

from twinrun._backends.torch import arrays, flags
from twinrun._backends.torch.dataflow import (
    Boundary,
    Dataflow,
    Given,
    Operation,
    Origin,
    Result,
    written,
)
from twinrun._backends.torch.narrow import Narrow
from twinrun._backends.torch.operators import facts, tensors_in
from twinrun._backends.torch.upcast import Upcast
from twinrun._side import Entry, Hook, Key, OperatorStats, Plan, Seen, Signature, Stored
from twinrun._trace.store import digest_of_bytes

_MULTILINEAR = re.compile(
    r"((add|b|baddb)?mm|(add)?mv|dot|convolution|add|sub|mul|neg|sum|mean|cat|stack|slice|select"
    r"|flip|repeat|embedding(_dense)?|index_select|constant_pad_nd)(_backward)?_?"
)
_ELEMENTWISE = re.compile(r"(add|sub|mul)_?")
_PLACEMENT = ("device", "layout", "memory_format", "pin_memory", "non_blocking")
_SYNONYMS = {"aten._unsafe_view.default": "aten.view.default"}


class _Unknown(Exception):
    """The segment has a part that cannot be described, or run again."""


class _Segment:
    """The operations behind some tensors, back to what was given or fed."""

    def __init__(self, flow: Dataflow, keys: Collection[Key], fed: Container[Key]) -> None:
        if not all(key in flow.shown for key in keys):
            raise _Unknown
        self._fed, self.ends = fed, [flow.shown[key] for key in keys]
        found: set[Operation] = set()
        waiting = [end.before for end in self.ends]
        while waiting:
            origin = self.source(waiting.pop())
            if isinstance(origin, Result) and origin.operation not in found:
                found.add(origin.operation)
                waiting += origin.operation.inputs
        self.operations = sorted(found, key=lambda operation: operation.order)

    def source(self, origin: Origin | None) -> Origin:
        """Look through the boundaries at which nothing was fed."""
        while isinstance(origin, Boundary) and origin.key not in self._fed:
            origin = origin.before
        if origin is None:
            raise _Unknown
        return origin


def _substituted(operation: Operation, change: Any) -> tuple[list[Any], dict[str, Any]]:
    def each(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(each, value)]
        return change(value) if isinstance(value, Origin) else value

    return [*map(each, operation.args)], {k: each(v) for k, v in operation.kwargs.items()}


def _only_moves(operation: Operation) -> bool:
    name = facts(operation.operator).name
    return name == "clone" or (name == "_to_copy" and operation.kwargs.keys() <= {*_PLACEMENT})


def _is_multilinear(operation: Operation) -> bool:
    known = facts(operation.operator)
    numbers = [
        value for value in (*operation.args, *operation.kwargs.values()) if isinstance(value, float)
    ]
    if not {*numbers} <= {0, 1, -1} or (
        _ELEMENTWISE.fullmatch(known.name) and len(operation.inputs) < 2
    ):
        return False
    return not known.computes or bool(_MULTILINEAR.fullmatch(known.name))


class TorchSegments:
    def __init__(self, flow: Dataflow, loses_identity: bool) -> None:
        self._flow = flow
        self.outline = hash(tuple(flow.operators))
        self.hooks_may_matter = flow.loses_a_write or loses_identity

    def signature(self, keys: Collection[Key], fed: Container[Key]) -> Signature | None:
        try:
            segment = _Segment(self._flow, keys, fed)
        except _Unknown:
            return None
        names: dict[object, str] = {}
        numbers = count()
        inputs: list[Key | Stored] = []
        lines: list[object] = []
        layouts: list[object] = []

        def name(origin: Origin | None) -> str:
            origin = segment.source(origin)
            if isinstance(origin, Result):
                return names[origin.operation] + f".{origin.number}" * bool(origin.number)
            if origin not in names:
                shape, strides, dtype, device = origin.layout
                names[origin] = f"input {next(numbers)} {[*shape]} {dtype}"
                inputs.extend(
                    filter(None, [origin.key if isinstance(origin, Boundary) else origin.stored])
                )
                layouts.append((strides, device) if device.type == "cpu" else object())
            return names[origin]

        for operation in segment.operations:
            args, kwargs = _substituted(operation, name)
            placed = [kwargs.pop(word, None) for word in _PLACEMENT]
            layouts.append((operation.operator, placed))
            if _only_moves(operation):
                names[operation] = args[0]
            else:
                names[operation], operator = f"line {len(lines)}", str(operation.operator)
                lines.append((_SYNONYMS.get(operator, operator), args, kwargs))
        lines.append([name(end.before) for end in segment.ends])
        is_multilinear = all(map(_is_multilinear, segment.operations))
        return Signature(digest_of_bytes(repr(lines).encode()), inputs, layouts, is_multilinear)

    def evaluate(
        self,
        keys: Collection[Key],
        fed: Container[Key],
        moved: Mapping[Entry, Stored],
        plan: Plan,
        hook: Hook,
    ) -> bool:
        default = {"default_dtype": torch.float64 if plan.upcast else torch.float32}
        # Whatever fails here, the whole step is run in its place, and its failure is reported.
        with (
            suppress(_Unknown, RuntimeError, TypeError, IndexError),
            torch.no_grad(),
            flags.using(default),
        ):
            _Evaluation(_Segment(self._flow, keys, fed), moved, plan, hook).run()
            return True
        return False


class _Evaluation:
    """Runs a segment's operations in their order, and frees each tensor after its last use."""

    def __init__(
        self, segment: _Segment, moved: Mapping[Entry, Stored], plan: Plan, hook: Hook
    ) -> None:
        self._segment, self._moved, self._hook = segment, moved, hook
        self._upcast = Upcast(plan.upcast, torch.float32) if plan.upcast else None
        self._narrow = Narrow(plan.round_to) if plan.round_to else None
        self._tensors: dict[object, list[Tensor]] = {}

    def run(self) -> None:
        steps: list[Operation | Boundary] = [*self._segment.operations, *self._segment.ends]
        steps.sort(key=lambda step: step.order)
        last = {maker: step for step in steps for maker in self._makers(step)}
        for step in steps:
            if isinstance(step, Operation):
                self._tensors[step] = self._compute(step)
            else:
                array = arrays.to_array(self._read(step.before))
                self._hook.see(step.key.site, Seen({step.key.slot: array}))
                del array
            for maker in self._makers(step):
                if last[maker] is step:
                    self._tensors.pop(maker, None)

    def _makers(self, step: Operation | Boundary) -> list[object]:
        used = map(
            self._segment.source, step.inputs if isinstance(step, Operation) else [step.before]
        )
        return [origin.operation if isinstance(origin, Result) else origin for origin in used]

    def _read(self, origin: Origin | None) -> Tensor:
        origin = self._segment.source(origin)
        if isinstance(origin, Result):
            return self._tensors[origin.operation][origin.number].detach()
        if origin not in self._tensors:
            self._tensors[origin] = [self._load(origin)]
        return self._tensors[origin][0].detach()

    def _load(self, origin: Given | Boundary) -> Tensor:
        shape, strides, dtype, device = origin.layout
        dtype = self._upcast.wider(dtype) if self._upcast else dtype
        tensor = arrays.empty_strided(shape, strides, dtype, device)
        if isinstance(origin, Boundary):
            site, slot = origin.key
            if (array := self._hook.see(site, Seen({slot: None}, again=True)).get(slot)) is None:
                raise _Unknown
            arrays.fill(array, tensor)
        elif stored := (origin.entry and self._moved.get(origin.entry)) or origin.stored:
            arrays.fill(stored.load(), tensor)
        return tensor

    def _compute(self, operation: Operation) -> list[Tensor]:
        operator, stats = operation.operator, OperatorStats()
        listed, kwargs = _substituted(operation, self._read)
        known, args = facts(operator), tuple(listed)
        if self._upcast:
            result = self._upcast(operator, operator, known, args, kwargs, stats)
        else:
            result = (
                self._narrow(operator, known, args, kwargs)
                if self._narrow
                else operator(*args, **kwargs)
            )
        if stats.not_upcasted:
            raise _Unknown
        return [*tensors_in(result), *written(operator, args, kwargs)]

"""The dispatch mode of a script's step: it runs each operator as ever, and writes it down."""

import os
from typing import Any

import torch
from torch import Tensor

from twinrun._backends.shared.context import Escape
from twinrun._backends.torch import arrays, attention, devices, private, sharding, versions
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.kernels import Notes
from twinrun._backends.torch.operators import Arguments, Facts, Keywords, facts, tensors_in
from twinrun._backends.torch.script import collectives, stand_ins
from twinrun._backends.torch.script.draws import Draws, Result
from twinrun._backends.torch.script.sums import Sums
from twinrun._backends.torch.script.tape import OVERWRITES, Tape
from twinrun._report import Phase

_BLANKS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class Taping(versions.DispatchMode):
    def __init__(
        self, context: RunContext, tape: Tape, draws: Draws, sums: Sums, observed: set[str]
    ) -> None:
        super().__init__()
        self._context, self._tape, self._draws, self._sums = context, tape, draws, sums
        self._notes, self._process = Notes(observed), os.getpid()
        self._collectives = collectives.Collectives(tape, context, observed)
        self.resting = False
        self.every_draw = False  # also of numbers that would otherwise count as the batch

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs, context, tape = kwargs or {}, self._context, self._tape
        # A data loader's workers inherit the mode when they are forked in the middle of a step.
        if self.resting or os.getpid() != self._process or func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        known, inputs = facts(func), [*tensors_in([args, [*kwargs.values()]])]
        if types and any(map(sharding.unwraps, inputs)):
            return NotImplemented
        if (
            sharding.is_faking()
            or devices.is_capturing()
            or self._collectives.delivers(known, args)
        ):
            return func(*args, **kwargs)
        if func.namespace in collectives.NAMESPACES:
            return self._collectives.run(func, known, args, kwargs)
        if func.namespace == "fsdp":
            for tensor in tensors_in(kwargs.get("out")):
                tape.overwritten(tensor, anew=True)
            with self:
                return sharding.expanded(func, args, kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags or known.name == "_unsafe_view":
            result = func(*args, **kwargs)
            for made in tensors_in(result):
                tape.follow(made, inputs)
            return result
        if private.in_compiled_backward():
            return self._sums.run(func, args, kwargs)
        named = known.named(args, kwargs)
        changed = [*tensors_in([named.get(name) for name in known.written])]
        inside = bool(context.calls) or context.phase is not Phase.FORWARD or private.in_backward()
        inside |= self.every_draw and known.seeded
        # All else makes the batch, or keeps the script's own books.
        if not (inside or any(map(tape.is_live, inputs)) or any(map(tape.knows, changed))):
            return func(*args, **kwargs)
        if known.name in _BLANKS:
            tape.made(result := func(*args, **kwargs))
            return result

        with context.aside():
            for tensor in changed if known.name in OVERWRITES or "out" in known.written else ():
                tape.overwritten(tensor)
            tape.for_the_loss = not inside
            arguments = tape.arguments(known, args, kwargs)
            tape.for_the_loss = False
        before = self._draws.state(named) if known.seeded else None
        masks, drawn = self._draws.masks, None
        if known.name in attention.BACKWARDS and attention.drops(known, named):
            result, kept = masks.backward(func, known, named), masks.imposed(named)
            drawn = None if kept is None else Result(result, False, kept)
        else:
            result = self._sums.run(func, args, kwargs)
        try:
            drawn = drawn or (before and self._draws.share(before, func, named, result))
            result = drawn.result if drawn else result
            self._write(func, known, arguments, [*tensors_in(result)], inputs, changed, drawn)
            self._note(known, args, result)
        except Exception as error:
            raise Escape from error
        return result

    def _write(
        self,
        func: Any,
        known: Facts,
        arguments: dict[str, Any],
        results: list[Tensor],
        inputs: list[Tensor],
        changed: list[Tensor],
        drawn: Result | None,
    ) -> None:
        tape, call = self._tape, self._context.call
        written = [tape.written(tensor) for tensor in changed]
        made = [None if tape.follow(tensor, inputs) else tape.made(tensor) for tensor in results]
        place = (call.path if call else None), self._context.phase is Phase.UPDATE
        if drawn and known.name == "native_dropout":
            tape.fill(made[1], tape.constant(results[1]))
            masked = arguments | {"mask": {"view": made[1]}}
            tape.operator(stand_ins.MASKED, place, masked, made[:1], [])
        elif drawn and drawn.kept is not None:
            kept = {stand_ins.KEPT: {"view": tape.view(drawn.kept)}}
            tape.operator(func, place, arguments | kept, made, written)
        elif drawn:
            for view, tensor in zip([*written, *made], [*changed, *results], strict=True):
                known_here = view is not None and not drawn.fused
                tape.fill(view, tape.constant(tensor) if known_here else None)
        elif written or any(view is not None for view in made):
            tape.operator(func, place, arguments, made, written)

    def _note(self, known: Facts, args: Arguments, result: Any) -> None:
        stats = self._context.current_stats()
        if known.computes or known.name == "_to_copy":
            self._notes.add(known, args, result, stats)
        # A number that goes through Python keeps its rounding in every later run of the tape.
        elif isinstance(result, float) and not result.is_integer() and arrays.is_plain(args[0]):
            updating = self._context.phase is Phase.UPDATE
            (stats.readings if updating else stats.constants).add(result)

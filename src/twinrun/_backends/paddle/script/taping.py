"""Run each of a script's operators as ever, and write it down."""

from typing import Any

import numpy as np
import paddle

from twinrun._backends.paddle import arrays, draws
from twinrun._backends.paddle.context import RunContext
from twinrun._backends.paddle.kernels import Kernels
from twinrun._backends.paddle.operators import Operation
from twinrun._backends.paddle.script.tape import Tape
from twinrun._report import Phase
from twinrun._script import Drawn, Steering
from twinrun._side import Array, Draw

_MASK = "mask"


class Taping:
    def __init__(
        self, context: RunContext, tape: Tape, steering: Steering, seeds: set[int]
    ) -> None:
        """`seeds` has those of the script's earlier draws, and gains this step's."""
        self._context, self._tape, self._steering, self._seeds = context, tape, steering, seeds
        self._kernels = Kernels(context, self._draw, None)
        self._drawn: Array | None = None  # by the operator in progress
        self.redrawn: set[int] = set()

    def __call__(self, operation: Operation) -> Any:
        context, tape, given = self._context, self._tape, operation.tensors
        inside = bool(context.calls) or context.phase is not Phase.FORWARD
        with context.aside():
            changes = operation.writes and any(map(tape.knows, given))
            taped = inside or changes or any(map(tape.is_live, given))
            tape.for_the_loss = not (inside or context.passes)
            args = tape.argument([*operation.args]) if taped else None
            kwargs = {k: tape.argument(v) for k, v in operation.kwargs.items()} if taped else None
            tape.for_the_loss = False
        if not taped:
            return operation()  # it makes the batch, or keeps the script's own books
        self._drawn, gradients_on = None, paddle.is_grad_enabled()
        result = self._kernels(operation)
        with context.aside():
            made = [
                tape.made(tensor) if arrays.is_plain(tensor) else None
                for tensor in flattened(result)
            ]
            for tensor in operation.tensors[:1] if operation.writes else ():
                tape.made(tensor)
            drawn = None if self._drawn is None else tape.constant(self._drawn)
            path = context.call and context.call.path
            tape.add("operator", operation.name, args, kwargs, made, path, gradients_on, drawn)
        return result

    def _draw(self, operation: Operation) -> Any:
        """The script draws its own numbers, and in a replay is then handed the recorded ones."""
        context, stats, state = self._context, self._context.current_stats(), paddle.get_rng_state()
        with context.aside():
            seed, mask = int(paddle.randint(0, 2**31 - 1, [])), None
            paddle.set_rng_state(state)
            if operation.name in draws.DROPOUTS:
                mask = arrays.to_array(
                    operation.with_args(_0=paddle.ones_like(operation.args[0]))()
                )
                paddle.set_rng_state(state)
        before = operation.args[0].clone() if mask is not None and operation.writes else None
        result, stats.drew = operation(), True
        if mask is None and (not arrays.is_plain(result) or not result.stop_gradient):
            stats.drew_unshared = True
            self._tape.lacks = f"the random numbers of {operation.name}"
            return result
        with context.aside():
            values = arrays.to_array(result) if mask is None else mask != 0
            handed = self._handed(operation, Draw(seed, values.shape), values)
        self._drawn = values if handed is None else handed
        if handed is None:
            return result
        if mask is None:
            return arrays.write(handed, result)
        return draws.dropped(operation, handed, before)

    def _handed(self, operation: Operation, candidate: Draw, numbers: Array) -> Array | None:
        """The trace's numbers, if they are of this kind and are not the script's own."""
        context, is_mask = self._context, operation.name in draws.DROPOUTS
        given = operation.args[2:3] if is_mask else operation.args[1:]
        parameters = tuple(tensor for tensor in given if type(tensor) in (int, float))
        kind, handed = _MASK if is_mask else operation.name, None
        fresh = candidate.seed not in self._seeds and not context.in_backward
        self._seeds.add(candidate.seed)
        chosen = context.hook.draw(context.call, candidate, fresh)
        reference = self._steering.draws.get(chosen.seed)
        if (
            reference
            and reference.values
            and (reference.kind, reference.parameters) == (kind, parameters)
        ):
            whole = reference.values.load()
            whole = whole if chosen.rows is None else whole.take(chosen.rows, chosen.axis)
            if whole.size == numbers.size and not np.array_equal(whole.ravel(), numbers.ravel()):
                handed = whole.reshape(numbers.shape)
                self.redrawn.add(candidate.seed)
        elif reference and reference.kind != kind:
            context.current_stats().drew_unshared = True
        kept = self._steering.keep(numbers if handed is None else handed)
        self._tape.draws.setdefault(candidate.seed, Drawn(kind, parameters, kept))
        return handed


def flattened(result: Any) -> list[Any]:
    if type(result) in (tuple, list):
        return [tensor for item in result for tensor in flattened(item)]
    return [result]

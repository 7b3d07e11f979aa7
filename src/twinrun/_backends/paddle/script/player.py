"""Run a step's tape again, under any plan."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import paddle

from twinrun._backends.paddle import arrays, draws, operators, private
from twinrun._backends.paddle.arrays import Tensor
from twinrun._backends.paddle.context import RunContext
from twinrun._backends.paddle.gradient_hooks import GradientHooks
from twinrun._backends.paddle.kernels import Kernels
from twinrun._backends.paddle.operators import Operation
from twinrun._backends.paddle.saved_state import set_gradient
from twinrun._backends.paddle.script import values
from twinrun._backends.paddle.script.tape import FRAMEWORK, Entries
from twinrun._backends.paddle.script.taping import flattened
from twinrun._backends.paddle.training import Shower
from twinrun._backends.paddle.upcast import Upcast
from twinrun._backends.shared.context import Escape
from twinrun._backends.shared.trees import Leaf
from twinrun._report import Phase
from twinrun._script import Program
from twinrun._side import (
    Array,
    Call,
    Draw,
    Entry,
    Failure,
    Hook,
    Key,
    Plan,
    Role,
    Run,
    Seen,
    Site,
    Snapshot,
)

# A trace is data, and must not reach files, other processes or Python code.
_REFUSED = ("save", "load", "print", "read_file", "py_", "pylayer", "run_", "send", "recv", "c_")


@cache
def _kernels() -> dict[str, Any]:
    every = {kernel.__name__: kernel for _, _, kernel in private.operators()}
    return {name: kernel for name, kernel in every.items() if not name.startswith(_REFUSED)}


def play(program: Program, state: Snapshot, plan: Plan, hook: Hook, ideal: bool) -> Run:
    code, failure = program.code, None
    context = RunContext(hook, plan)
    try:
        if code["framework"] != FRAMEWORK or code["lacks"] or plan.round_to:
            raise values.Untaped(code["lacks"] or "a way to round to a narrower type")
        context.hook = _Rounding(hook, code["type"]) if ideal else hook
        types = plan.upcast or frozenset({"float32", code["type"]} if ideal else ())
        upcast = Upcast(types, code["type"]) if types else None
        with operators.handled_by(None):
            _Player(program, state, context, upcast).run(code["entries"])
    except Escape as escape:
        raise escape.__cause__ or escape from None
    except Exception as error:
        if context.own_error:
            raise context.own_error from None
        why = f"it lacks {error}" if isinstance(error, values.Untaped) else repr(error)[:300]
        failure = Failure(Phase.FORWARD, None, f"the step's tape cannot be played: {why}")
    return Run("float32", dict(context.stats), frozenset(), failure)


class _Rounding:
    def __init__(self, hook: Hook, dtype: str) -> None:
        self._hook, self._dtype, self.recall = hook, dtype, hook.recall

    def see(self, site: Site, seen: Seen) -> Mapping[str, Array | None]:
        def rounded(array: Array | None) -> Array | None:
            is_wide = array is not None and array.dtype == np.float64
            return array.astype(self._dtype) if array is not None and is_wide else array

        with np.errstate(over="ignore"):
            shown = {slot: rounded(array) for slot, array in seen.arrays.items()}
        return self._hook.see(site, replace(seen, arrays=shown))

    def draw(self, call: Call | None, requested: Draw, fresh: bool) -> Draw:
        return requested


class _GradientHooks(GradientHooks):
    renames = True
    bridged: frozenset[Key] = frozenset()

    def _is_bridged(self, key: Key) -> bool:
        return key in self.bridged


class _Shower(Shower):
    wanted: tuple[Key, ...] = ()

    def bridges(self) -> dict[Key, Tensor]:
        return {key: self._context.bridges[key] for key in self.wanted}


def _site(data: list[Any]) -> Site:
    return Site(Role[data[0]], data[1], data[2])


class _Player:
    def __init__(
        self, program: Program, state: Snapshot, context: RunContext, upcast: Upcast | None
    ) -> None:
        self._program, self._state, self._context, self._upcast = program, state, context, upcast
        self._tensors: dict[int, Tensor] = {}
        self._gradient_hooks, self._shower = _GradientHooks(context), _Shower(context)
        self._kernels = Kernels(context, self._draw, upcast)
        self._drawn: Array | None = None

    def run(self, entries: Entries) -> None:
        for kind, *fields in entries:
            getattr(self, f"_play_{kind.replace(' ', '_')}")(*fields)

    def _read(self, value: Any) -> Any:
        def tensor(described: dict[str, Any]) -> Any:
            if "tensor" in described:
                return self._tensors[described["tensor"]]
            return self._program.constants[described["array"]].load()

        return values.read(value, tensor)

    def _play_state(self, number: int, name: str, slot: str, dtype: str, stopped: bool) -> None:
        dtype = self._upcast.wider(dtype, always=not stopped) if self._upcast else dtype
        tensor = arrays.made(self._state.arrays[Entry(name, slot)].load(), dtype)
        tensor.stop_gradient, self._tensors[number] = stopped, tensor
        if self._upcast and stopped and not slot:
            self._upcast.add_table(tensor)

    def _play_left_over(self, number: int, index: int) -> None:
        weight = self._tensors[number]
        set_gradient(weight, arrays.made_like(self._program.constants[index].load(), weight))

    def _play_constant(self, number: int, index: int, dtype: str, stopped: bool) -> None:
        wide = self._upcast.wider(dtype) if self._upcast else dtype
        self._tensors[number] = tensor = arrays.made(self._program.constants[index].load(), wide)
        tensor.stop_gradient = stopped
        if self._upcast:
            self._upcast.add_table(tensor)

    def _play_blank(self, number: int) -> None:
        self._tensors[number] = private.blank()

    def _play_gradient(self, number: int, weight: int) -> None:
        self._tensors[number] = self._tensors[weight].grad

    def _play_alias(self, number: int, twin: int, stopped: bool, leaf: bool) -> None:
        original = self._tensors[twin]
        self._tensors[number] = original = original.detach() if stopped or leaf else original
        original.stop_gradient = stopped

    def _play_stop(self, number: int, stopped: bool) -> None:
        self._tensors[number].stop_gradient = stopped

    def _play_operator(
        self,
        name: str,
        args: list[Any],
        kwargs: dict[str, Any],
        made: list[int | None],
        path: str | None,
        gradients_on: bool,
        drawn: int | None,
    ) -> None:
        given = {key: self._read(value) for key, value in kwargs.items()}
        operation = Operation(name, _kernels()[name], tuple(self._read(args)), given)
        self._drawn = None if drawn is None else self._program.constants[drawn].load()
        self._context.calls = [] if path is None else [Call(path, 0)]
        with paddle.set_grad_enabled(gradients_on):
            self._tensors.update(_named(made, flattened(self._kernels(operation))))

    def _draw(self, operation: Operation) -> Any:
        assert self._drawn is not None
        if operation.name in draws.DROPOUTS:
            return draws.dropped(operation, self._drawn)
        return arrays.write(self._drawn, operation())

    def _play_boundary(
        self, at: list[Any], slots: dict[str, Any], caller: Any, gradients_on: bool, again: bool
    ) -> None:
        site, gradient_hooks = _site(at), self._gradient_hooks
        self._context.callers[site.call] = caller and Call(*caller)
        gradient_hooks.bridged = frozenset(
            Key(site, slot) for slot, value in slots.items() if value[2]
        )
        leaves = [
            Leaf(slot, self._read(value[0]), value[1] is not None) for slot, value in slots.items()
        ]
        with paddle.set_grad_enabled(gradients_on):
            found = gradient_hooks.hook(site, leaves, arrays.trees.read_all(leaves), again)
        for slot, value, _ in (leaf for leaf in leaves if leaf.replaceable):
            self._tensors[slots[slot][1]] = found[id(value)]

    def _play_show(self, at: list[Any], slots: dict[str, Any]) -> None:
        self._shower.show(_site(at), {slot: self._read(value) for slot, value in slots.items()})

    def _play_show_gradient(self, at: list[Any], weight: Any) -> None:
        self._shower.show_gradient(_site(at), self._read(weight))

    def _play_backward(self, roots: Any, gradients: Any, retains: bool, keys: list[Any]) -> None:
        self._context.passes += not self._context.in_backward
        self._context.calls, given = [], self._read(gradients)
        self._shower.wanted = tuple(Key(_site(key), key[3]) for key in keys)
        self._shower.run_backward(private.RUN_BACKWARD, self._read(roots), given, retains, None)

    def _play_function(self, given: Any, made: list[int], forward: Entries, later: Entries) -> None:
        player = self

        class Function(paddle.autograd.PyLayer):  # type: ignore[misc]
            @staticmethod
            def forward(ctx: Any, *inputs: Tensor) -> Any:
                player.run(forward)
                return tuple(player._tensors[number].clone() for number in made)

            @staticmethod
            def backward(ctx: Any, *gradients: Tensor) -> Any:
                (numbers,), *body, (results,) = later
                player._tensors.update(_named(numbers, [*gradients]))
                player.run(body)
                return tuple(player._read(results))

        with paddle.enable_grad():
            self._tensors.update(_named([*made], flattened(Function.apply(*self._read(given)))))


def _named(numbers: list[int | None], tensors: list[Any]) -> dict[int, Tensor]:
    return {n: tensor for n, tensor in zip(numbers, tensors, strict=False) if n is not None}

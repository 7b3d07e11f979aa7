"""An Optax transformation: its state by weight, its settings, and its update as a jaxpr."""

import inspect
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from twinrun._backends.jax import models, tracing
from twinrun._backends.jax.interpreter import Interpreter, inside
from twinrun._backends.jax.models import Tree
from twinrun._backends.jax.precision import FLOATS, Types
from twinrun._backends.jax.tracing import Program
from twinrun._backends.shared import cases
from twinrun._compare import paths
from twinrun._report import Phase
from twinrun._side import WRITTEN, Entry, Optimizer
from twinrun._trace.store import digest_of_bytes

_SLOTS = {"mu": "exp_avg", "nu": "exp_avg_sq", "trace": "momentum_buffer"}
_CLIPS = ("clip", "clip_by_global_norm")
_SCALES = ("scale", "scale_by_schedule")
_DECAY, _ADAM = "add_decayed_weights", "scale_by_adam"
_CHOICES = {"select_n", "clamp", "max", "min", "cond"}
_DECADES = [0, *(10**power for power in range(1, 7))]  # of steps, over which rates are compared


def _short(value: object) -> str:
    return digest_of_bytes(repr(value).encode()).hex()[:6]


def _held(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def _name(function: Any) -> str:
    """Name the function of Optax's that has made this one."""
    is_optax = getattr(function, "__module__", "").startswith("optax.")
    return function.__qualname__.partition(".")[0] if is_optax else ""


def _chained(update: Any) -> Iterator[Any]:
    """Give the steps of a chain. Optax offers no way to ask, so this reads its closures."""
    if _name(update) == "chain":
        yield from (step for each in _held(update)["update_fns"] for step in _chained(each))
    elif _name(update) == "with_extra_args_support":
        yield from _chained(_held(update)["tx"].update)
    elif _name(update) != "identity":
        yield update


class Optax:
    """Raises `Failed` if the transformation's own code does.

    Attributes:
        state: Before the first step. What belongs to no one weight goes with the first.
    """

    def __init__(self, transformation: Any, weights: Tree, ported: bool) -> None:
        self._transformation, self._weights, self._ported = transformation, weights, ported
        self.tree = cases.users_code(tracing.FOLDER, Phase.STATE, transformation.init, weights)
        self._steps = [*_chained(transformation.update)]
        self._rates = [_held(s)["step_size_fn"] for s in self._steps if _name(s) == _SCALES[1]]
        self._entries = self._place(models.by_name(self.tree), [*models.by_name(weights)])
        self.state = self.by_entry(self.tree)

    def _place(self, leaves: Mapping[str, Any], weights: list[str]) -> dict[str, Entry]:
        found, known = dict[str, Entry](), {*weights}
        for name in leaves if weights else ():
            ends = (name.split(".", cut)[-1] for cut in range(1, name.count(".") + 1))
            weight = next(filter(known.__contains__, ends), None)
            slot = name.removesuffix(f".{weight}") if weight else name
            short = paths.last(slot)
            entry = Entry(weight or weights[0], _SLOTS.get(short, short) if self._ported else short)
            found[name] = entry._replace(slot=slot) if entry in found.values() else entry
        return found

    def by_entry(self, tree: Tree) -> dict[Entry, Any]:
        return {self._entries[name]: leaf for name, leaf in models.by_name(tree).items()}

    def rebuilt(self, state: Mapping[Entry, Any]) -> Tree:
        return models.like(self.tree, {name: state[entry] for name, entry in self._entries.items()})

    def _traced(self, function: Any) -> Program:
        weights = models.by_name(self._weights)
        given = weights, weights, self.state, np.zeros((), np.float32)
        return cases.users_code(tracing.FOLDER, Phase.UPDATE, tracing.trace, function, *given)

    @cached_property
    def _clips(self) -> int:
        """Count the chain's first steps that clip, which PyTorch does before its optimizer."""
        steps = _held(self._transformation.update).get("update_fns", ()) if self._ported else ()
        are_clips = [all(_name(each) in _CLIPS for each in _chained(step)) for step in steps]
        return are_clips.index(False) if False in are_clips else 0

    def _through(self, part: slice, gradients: Tree, state: Any, weights: Tree, loss: Any) -> Any:
        import optax

        if not self._clips:
            update = optax.with_extra_args_support(self._transformation).update
            return update(gradients, state, weights, value=loss)
        state = [*state]
        for number, step in [*enumerate(_held(self._transformation.update)["update_fns"])][part]:
            gradients, state[number] = step(gradients, state[number], weights, value=loss)
        return gradients, tuple(state)

    @cached_property
    def clipping(self) -> Program | None:
        """From the gradients, the weights, the state and the loss to the clipped gradients."""

        def clip(gradients: Any, weights: Any, state: Any, loss: Any) -> Any:
            given = models.like(self._weights, gradients), self.rebuilt(state), None, loss
            return models.by_name(self._through(slice(self._clips), *given)[0])

        return self._traced(clip) if self._clips else None

    @cached_property
    def update(self) -> Program:
        """From the same to the new weights and state."""
        import optax

        def update(gradients: Any, weights: Any, state: Any, loss: Any) -> Any:
            tree, rest = models.like(self._weights, weights), slice(self._clips, None)
            given = models.like(self._weights, gradients), self.rebuilt(state), tree, loss
            changes, after = self._through(rest, *given)
            return models.by_name(optax.apply_updates(tree, changes)), self.by_entry(after)

        return self._traced(update)

    def trace(self) -> object:
        """Trace all that a step needs now, before a run in float64 changes what a trace gives."""
        return self.frozen, self.clipping, self._described

    @cached_property
    def frozen(self) -> frozenset[str]:
        """The weights whose gradients it does not read."""
        names = sorted(models.by_name(self._weights))
        return frozenset(n for n, is_so in zip(names, self.update.unread(), strict=False) if is_so)

    @cached_property
    def _described(self) -> Optimizer:
        names = [*map(_name, self._steps)]
        core = [name for name in names if name not in (*_CLIPS, *_SCALES)]
        kinds = {(): "SGD", ("trace",): "SGD", (_DECAY,): "SGD", (_DECAY, "trace"): "SGD"}
        kinds |= {(_ADAM,): "Adam", (_DECAY, _ADAM): "Adam", (_ADAM, _DECAY): "AdamW"}
        kind = kinds.get(tuple(core)) or " then ".join(name or "its own" for name in core)
        held = [item for s in self._steps if _name(s) for item in _held(s).items()]
        counts = Counter(name for name, _ in held)
        settings = {n: v for n, v in held if counts[n] == 1 and isinstance(v, int | float)}
        # Only in a plain chain is each of these sure to mean what its name does in another.
        settings = settings if tuple(core) in kinds and sum(map(names.count, _SCALES)) == 1 else {}
        renamed = {"decay": "momentum"} | dict.fromkeys(("b1", "b2", "step_size"), "")
        found: dict[str, object] = {renamed.get(n, n): v for n, v in settings.items()}
        found |= {"betas": (settings["b1"], settings["b2"])} if "b1" in settings else {}
        found |= {"lr": -settings["step_size"]} if "step_size" in settings else {}
        found |= {"weight_decay": 0.0} if settings and _DECAY not in core else {}
        found |= {"amsgrad": False} if "b1" in settings else {}
        found.pop("", None)
        return Optimizer(kind, kind, self._code, found)

    @cached_property
    def _equations(self) -> list[Any]:
        outer = self.update.closed.jaxpr.eqns
        return [each for equation in outer for each in (equation, *inside(equation))]

    @cached_property
    def _code(self) -> tuple[str, tuple[float, ...]]:
        """A digest of its update's primitives, and the numbers that are written into them."""
        written = (v.val for e in self._equations for v in e.invars if isinstance(v, Literal))
        numbers = dict.fromkeys(float(value) for value in written if not np.ndim(value))
        return _short([equation.primitive.name for equation in self._equations]), tuple(numbers)

    @property
    def _thresholds(self) -> str:
        """Name an update in which some code may act only later, whatever weights it has."""
        of_arrays = (e.primitive.name for e in self._equations if e.outvars[0].aval.shape)
        if not _CHOICES & {*(names := dict.fromkeys(of_arrays))}:
            return "none"
        return f"of the form {_short([*names, *self._code[1]])}"

    @cached_property
    def schedule(self) -> dict[str, object]:
        """What may set it apart from another only after the steps that are checked."""
        found: dict[str, object] = {}
        if not self._ported:
            found[f"{WRITTEN} {self._code[0]}"] = _short(self._code[1])
            found["clipping or skipping"] = self._thresholds
        if self._rates:
            rates = self.rates_at(np.arange(_DECADES[-1]))
        elif "lr" in self._described.settings and not self._ported:
            rates = np.full(_DECADES[-1], self._described.settings["lr"])
        else:
            return found
        spans = pairwise(_DECADES)
        return found | {f"mean rate to step {b:,}": float(rates[a:b].mean()) for a, b in spans}

    def described(self, state: Mapping[Entry, Any]) -> Optimizer:
        """Describe it as a step from this state finds it."""
        found = self._described
        counts = [value for entry, value in state.items() if paths.last(entry.slot) == "count"]
        if not (found.settings and self._rates and counts):
            return found
        (rate,) = self.rates_at(np.reshape(counts[-1], 1))
        return replace(found, settings={**found.settings, "lr": float(rate)})

    def rates_at(self, counts: Any) -> Any:
        """Give the scheduled rates, in float64: a schedule's own rounding is no other setting."""
        if not self._rates:
            return None
        scales = [_held(step)["step_size"] for step in self._steps if _name(step) == _SCALES[0]]

        def rate(count: Any) -> Any:
            return -math.prod([*(each(count) for each in self._rates), *scales])

        with jax.enable_x64(False):
            program = tracing.trace(jax.vmap(rate), counts := counts.astype(np.int32))
        with (types := Types(FLOATS)).active():
            return np.asarray(Interpreter(types).run(program.closed, [counts])[0])

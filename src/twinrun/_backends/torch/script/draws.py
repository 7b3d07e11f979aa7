"""A script's random numbers. It draws its own, and in a replay is then handed the recorded ones.

A draw's seed is a hash of its generator's state, so a recomputation that restores the generator
gets the numbers of the first time, and one that forgets to does not.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twinrun._backends.torch import arrays, attention, private
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.draws import device_of
from twinrun._backends.torch.operators import Facts, Keywords, facts
from twinrun._backends.torch.script import stand_ins
from twinrun._backends.torch.script.tape import Tape
from twinrun._script import PERMUTATION, Drawn, Steering
from twinrun._side import Array, Draw
from twinrun._trace.store import digest

_MASK = "mask"
# For each operator that fills a tensor: its distribution, and the defaults of its parameters.
_UNIFORM, _NORMAL = ("uniform", {"from": 0, "to": 1}), ("normal", {"mean": 0, "std": 1})
_WHOLE = ("whole", {"low": 0, "high": 0})
_FILLS: dict[str, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys(("uniform_", "rand", "rand_like"), _UNIFORM),
    **dict.fromkeys(("normal_", "normal", "randn", "randn_like"), _NORMAL),
    **dict.fromkeys(("randint", "randint_like"), _WHOLE),
    "bernoulli_": (_MASK, {"p": 0.5}),
    "bernoulli": (_MASK, {"p": None}),
    "exponential_": ("exponential", {"lambd": 1}),
    "randperm": (PERMUTATION, {}),
}
_FUSED = ("attention", "rnn", "rrelu", "dropout")


@dataclass(frozen=True)
class Result:
    result: Any
    fused: bool  # the numbers went into a computation, and cannot be told from its result
    kept: Tensor | None = None  # the dropout mask of fused attention


class Draws:
    def __init__(
        self, context: RunContext, tape: Tape, steering: Steering, earlier: set[int]
    ) -> None:
        """`earlier` has the seeds of the script's earlier draws, and gains this step's."""
        self._context, self._tape, self._steering, self._earlier = context, tape, steering, earlier
        self.redrawn: set[int] = set()
        self.masks = attention.Masks()

    def state(self, named: Keywords) -> tuple[torch.Generator, Tensor] | None:
        generator = named.get("generator") or private.default_generator(device_of(named))
        return None if generator is None else (generator, generator.get_state())

    def share(
        self,
        before: tuple[torch.Generator, Tensor],
        operator: private.Operator,
        named: Keywords,
        result: Any,
    ) -> Result | None:
        """Share an operator's random numbers. None if it drew none, as plain attention."""
        known, seed = facts(operator), _seed(before[1])
        if _seed(before[0].get_state()) == seed:
            return None
        context, stats = self._context, self._context.current_stats()
        stats.drew = True
        kind, parameters, numbers = _describe(known, named, result)
        drawn = None
        if attention.drops(known, named):
            drawn = attention.drawn_mask(operator, named, *before)
            kind, parameters, numbers = _MASK, (1 - named["dropout_p"],), drawn.clone()
        values = None if numbers is None else arrays.to_array(numbers)
        values = values != 0 if values is not None and kind == _MASK else values
        candidate = Draw(seed, () if numbers is None else tuple(numbers.shape))
        fresh = seed not in self._earlier and not private.in_backward()
        self._earlier.add(seed)
        chosen = context.hook.draw(context.call, candidate, fresh)
        reference = self._steering.draws.get(chosen.seed)
        if reference and (reference.kind != kind or reference.values is None or values is None):
            stats.drew_unshared |= chosen != candidate or reference.kind != kind
        elif reference and reference.values and numbers is not None and values is not None:
            handed = _part(reference.values.load(), chosen, values)
            same = np.allclose(reference.parameters, parameters, rtol=1e-12, atol=0)
            if same and handed is not None and not np.array_equal(handed, values):
                self.redrawn.add(seed)
                arrays.write(values := handed, numbers)
                if known.name == "native_dropout":
                    result[0].copy_(stand_ins.masked(**named, mask=numbers))
        if drawn is not None and numbers is not None:
            self.masks.impose(known, named, result, drawn, numbers)
        stored = None if values is None else self._steering.keep(values)
        self._tape.draws.setdefault(seed, Drawn(kind, parameters, stored))
        is_fused = numbers is None and any(word in known.name for word in _FUSED)
        return Result(result, is_fused, None if drawn is None else numbers)


def _seed(state: Tensor) -> int:
    # Six bytes are a whole number that every reader of JSON holds exactly.
    return int.from_bytes(digest(state.numpy())[:6], "little")


def _describe(
    known: Facts, named: Keywords, result: Any
) -> tuple[str, tuple[float, ...], Tensor | None]:
    if known.name == "native_dropout":
        return _MASK, (1 - named["p"],), result[1]
    kind, defaults = _FILLS.get(known.name, (known.name, {"": None}))
    parameters = tuple(named.get(name, default) for name, default in defaults.items())
    if arrays.is_plain(result) and all(isinstance(p, int | float) for p in parameters):
        return kind, parameters, result
    return known.name, (), None


def _part(whole: Array, draw: Draw, like: Array) -> Array | None:
    if draw.rows is not None and math.prod(draw.shape) == whole.size:
        whole = whole.reshape(draw.shape).take(draw.rows, draw.axis)
    return whole.reshape(like.shape) if whole.size == like.size else None

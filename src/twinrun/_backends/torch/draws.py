"""Random numbers that do not depend on the device, the layout, the type or the split of a batch.

Each random operator takes one seed from the generator that it would have used, and draws from that
seed on the CPU, in float32. Code that saves, restores or reseeds a generator so behaves as ever,
and has to restore that of the right device.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twinrun._backends.torch import attention, on_device, private
from twinrun._backends.torch.operators import Arguments, Facts, Keywords, map_arguments, map_results
from twinrun._side import Draw, OperatorStats

_FILLS = {"uniform_", "normal_", "exponential_", "cauchy_", "log_normal_", "geometric_"}
_FACTORIES = {
    "rand": "uniform_",
    "rand_like": "uniform_",
    "randn": "normal_",
    "randn_like": "normal_",
}
# What a compiler makes of the fills, once it has removed in-place changes.
_FACTORIES |= {fill.rstrip("_"): fill for fill in _FILLS - {"normal_"}}
_FACTORIES["normal_functional"] = "normal_"
_MASKS = {"bernoulli", "bernoulli_"}
_WHOLE = {"randint", "randint_like", "randperm", "multinomial", "poisson", "binomial"}
_WHOLE |= {
    "_standard_gamma",
    "_sample_dirichlet",
    "random",
    "random_",
    "rrelu_with_noise_functional",
    "rrelu_with_noise",
    "rrelu_with_noise_",
}
_SHARED = {*_FILLS, *_FACTORIES, *_MASKS, *_WHOLE, "normal", "native_dropout"}


def _next_seed(generator: torch.Generator) -> int:
    return int(torch.randint(1 << 62, (), generator=generator, device=generator.device))


@contextmanager
def _kept(generator: torch.Generator) -> Iterator[Tensor]:
    state = generator.get_state()
    try:
        yield state
    finally:
        generator.set_state(state)


def device_of(named: Keywords) -> torch.device:
    """Find the device on which an operator with these arguments draws."""
    tensors = (value.device for value in named.values() if isinstance(value, Tensor))
    device: torch.device = named.get("device") or next(tensors, torch.device("cpu"))
    return device


class Seeds:
    """Gives each draw the seed that it would get on the CPU, whichever generator it uses."""

    def __init__(self, of_step: int) -> None:
        self.of_step = of_step
        self._on_cpu: dict[int, torch.Generator] = {}  # by the seed that a generator was given
        self._given: dict[tuple[torch.device, int], int] = {}  # by the generator's own number
        self._left: dict[tuple[torch.device, int], Tensor] = {}  # its state, if it is still in step
        self._used: dict[torch.device, torch.Generator] = {}  # with the step's seed

    def take(self, generator: torch.Generator, device: torch.device) -> tuple[int, bool]:
        """The seed, and whether it is the next in the step's stream, with no reseeding."""
        first = generator.initial_seed()
        fresh = first == self.of_step
        follows = fresh or self._follows_its_seed(generator, device)
        name = device, (seed := _next_seed(generator))
        if name in self._given or not follows:
            return self._given.get(name, seed), False
        if first not in self._on_cpu:
            self._on_cpu[first] = torch.Generator().manual_seed(first)
        self._given[name] = _next_seed(self._on_cpu[first])
        if fresh:
            self._used[device] = generator
        else:
            self._left[device, first] = generator.get_state()
        return self._given[name], fresh

    def would_repeat(self) -> bool:
        """Whether a generator that the step drew from has been put back or seeded anew since."""
        for device, generator in self._used.items():
            with _kept(generator):
                is_reseeded = generator.initial_seed() != self.of_step
                if is_reseeded or (device, _next_seed(generator)) in self._given:
                    return True
        return False

    def _follows_its_seed(self, generator: torch.Generator, device: torch.device) -> bool:
        """Whether every draw since the case seeded it has come through here."""
        first = generator.initial_seed()
        with _kept(generator) as state:
            left = self._left.get((device, first))
            return state.equal(generator.manual_seed(first).get_state() if left is None else left)


class Draws:
    """`choose(own, fresh)` gives the numbers to use in place of this side's own."""

    def __init__(self, seed: int, choose: Callable[[Draw, bool], Draw]) -> None:
        self._choose, self.seeds, self._masks = choose, Seeds(seed), attention.Masks()

    def __call__(
        self,
        operator: private.Operator,
        known: Facts,
        args: Arguments,
        kwargs: Keywords,
        stats: OperatorStats,
    ) -> Any:
        named = known.named(args, kwargs)
        drops = attention.drops(known, named)
        if drops and known.name in attention.BACKWARDS:
            stats.drew_unshared |= self._masks.imposed(named) is None
            return self._masks.backward(operator, known, named)
        is_shared = drops or known.name in _SHARED
        if not is_shared or named.get("train", named.get("training")) is False:
            rate = named.get("dropout_p") or (named.get("train") and named.get("dropout"))
            stats.drew_unshared |= bool(rate)
            return operator(*args, **kwargs)
        stats.drew, device = True, device_of(named)
        generator = named.get("generator") or private.default_generator(device)
        seed, fresh = self.seeds.take(generator or torch.default_generator, device)
        fresh &= not private.in_backward()
        if known.name in _WHOLE:
            seed = self._choose(Draw(seed, ()), fresh).seed
            return _on_cpu(operator, known, args, kwargs, seed)
        with _kept(generator or torch.default_generator) as state:
            if not (drops and generator):
                return self._elementwise(operator, known, args, kwargs, seed, fresh)
            results = operator(*args, **kwargs)
            drawn = attention.drawn_mask(operator, named, generator, state)
            wanted = self._numbers(seed, fresh, drawn, "uniform_") < 1 - named["dropout_p"]
            self._masks.impose(known, named, results, drawn, wanted)
            return results

    def _numbers(self, seed: int, fresh: bool, like: Tensor, fill: str, *parameters: Any) -> Tensor:
        requested = Draw(seed, tuple(like.shape))
        how = self._choose(requested, fresh), requested, fill, parameters
        key = *how, like.device
        return on_device.drawn_once(self.seeds.of_step, key, lambda: _fill(*how).to(like.device))

    def _elementwise(
        self,
        operator: private.Operator,
        known: Facts,
        args: Arguments,
        kwargs: Keywords,
        seed: int,
        fresh: bool,
    ) -> Any:
        name, named = known.name, known.named(args, kwargs)
        numbers = partial(self._numbers, seed, fresh)
        if name == "native_dropout":
            keep = 1 - named["p"]
            # Compiled code insists on the kernel's own layout, which is the input's.
            mask = torch.empty_like(args[0], dtype=torch.bool)
            mask.copy_(numbers(args[0], "uniform_") < keep)
            return args[0] * mask * (1 / keep if keep else 0), mask
        # The operator itself checks the arguments, and gives the shape, type and layout.
        source = args[0].clone() if name == "bernoulli" else None
        result = operator(*args, **kwargs)
        if result.is_complex():
            torch.view_as_real(result).copy_(
                numbers(torch.view_as_real(result), "normal_", 0, 0.5**0.5)
            )
            return result
        if name in _MASKS:
            chance = named.get("p", 0.5 if source is None else source)
            return result.copy_(numbers(result, "uniform_") < chance)
        if name == "normal":
            normal = numbers(result, "normal_").to(result.dtype)
            return result.copy_(normal * named.get("std", 1.0) + named["mean"])
        if name in _FACTORIES:
            parameters = () if name.startswith("rand") else args[1:]
            return result.copy_(numbers(result, _FACTORIES[name], *parameters))
        return result.copy_(numbers(result, name, *args[1:]))


def _fill(draw: Draw, requested: Draw, fill: str, parameters: tuple[Any, ...]) -> Tensor:
    size = math.prod(draw.shape)
    size = size if draw.rows is None else size // draw.shape[draw.axis] * len(draw.rows)
    if size != math.prod(requested.shape):
        draw = Draw(draw.seed, requested.shape)
    if fill == "normal_":  # from NumPy, so that a port can be given the same
        mean, spread = parameters[0] if parameters else 0, parameters[1] if parameters[1:] else 1
        normal = np.asarray(np.random.RandomState(draw.seed % 2**32).standard_normal(draw.shape))
        values = torch.from_numpy(np.asarray(normal.astype(np.float32) * spread + mean, np.float32))
    else:
        values = torch.empty(draw.shape, dtype=torch.float32, device="cpu")
        getattr(values, fill)(*parameters, generator=torch.Generator().manual_seed(draw.seed))
    if draw.rows is not None:
        values = values.index_select(draw.axis, torch.tensor(draw.rows, device="cpu"))
    return values.reshape(requested.shape)


def _on_cpu(
    operator: private.Operator, known: Facts, args: Arguments, kwargs: Keywords, seed: int
) -> Any:
    """Run an operator whose numbers cannot be told from its result, with the CPU's generator."""
    like = next((a for a in args if isinstance(a, Tensor)), None)
    device = kwargs.get("device") or (like.device if like is not None else None)
    written: list[tuple[Tensor, Tensor]] = []

    def move(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return {"device": torch.device("cpu"), "generator": None}.get(name, value)
        if not known.written:
            return value.cpu().float() if value.is_floating_point() else value.cpu()
        moved = value.cpu()
        written.extend([(value, moved)] if name in known.written else [])
        return moved

    def move_back(tensor: Tensor) -> Tensor:
        floats = like is not None and like.is_floating_point() and tensor.is_floating_point()
        dtype = like.dtype if like is not None and floats and not kwargs.get("dtype") else None
        return originals[id(tensor)] if id(tensor) in originals else tensor.to(device, dtype)

    args, kwargs = map_arguments(known, args, kwargs, move)
    with _kept(torch.default_generator):
        torch.default_generator.manual_seed(seed)
        result = operator(*args, **kwargs)
    originals = {
        id(moved): original if original is moved else original.copy_(moved)
        for original, moved in written
    }
    return map_results(result, move_back)

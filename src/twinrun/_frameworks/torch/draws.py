"""Random numbers that do not depend on the device, the layout, the type or the split of a batch.

Each random operator takes one seed from the generator that it would have used, and draws from that
seed on the CPU, in float32. Code that saves, restores or reseeds a generator so behaves as ever.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twinrun._frameworks.torch import private
from twinrun._frameworks.torch.operators import (
    Arguments,
    Facts,
    Keywords,
    map_arguments,
    map_results,
)
from twinrun._side import Draw, Work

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


class Draws:
    """`choose(own, fresh)` gives the numbers to use in place of this side's own."""

    def __init__(self, seed: int, choose: Callable[[Draw, bool], Draw]) -> None:
        self._choose = choose
        self._stream = torch.Generator().manual_seed(seed)
        self._expected = _next_seed(self._stream)

    def __call__(
        self,
        operator: private.Operator,
        known: Facts,
        args: Arguments,
        kwargs: Keywords,
        work: Work,
    ) -> Any:
        named = known.named(args, kwargs)
        if known.name not in _SHARED or named.get("train", named.get("training")) is False:
            rate = named.get("dropout_p") or (named.get("train") and named.get("dropout"))
            work.drew_unshared |= bool(rate)
            return operator(*args, **kwargs)
        work.drew = True
        generator = named.get("generator") or torch.default_generator
        seed = _next_seed(generator)
        fresh = seed == self._expected
        if fresh:
            self._expected = _next_seed(self._stream)
        fresh &= not private.in_backward()
        after = generator.get_state()
        try:
            if known.name in _WHOLE:
                generator.manual_seed(self._choose(Draw(seed, ()), fresh).seed)
                return _on_cpu(operator, known, args, kwargs, generator)
            return self._elementwise(operator, known, args, kwargs, seed, fresh)
        finally:
            generator.set_state(after)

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

        def numbers(like: Tensor, fill: str, *parameters: Any) -> Tensor:
            own = Draw(seed, tuple(like.shape))
            return _fill(self._choose(own, fresh), own, fill, parameters).to(like.device)

        if name == "native_dropout":
            keep = 1 - named["p"]
            mask = numbers(args[0], "uniform_") < keep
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


def _fill(draw: Draw, own: Draw, fill: str, parameters: tuple[Any, ...]) -> Tensor:
    size = math.prod(draw.shape)
    size = size if draw.rows is None else size // draw.shape[draw.axis] * len(draw.rows)
    if size != math.prod(own.shape):
        draw = Draw(draw.seed, own.shape)
    if fill == "normal_":  # from NumPy, so that a port can be given the same
        mean, spread = parameters[0] if parameters else 0, parameters[1] if parameters[1:] else 1
        normal = np.asarray(np.random.RandomState(draw.seed % 2**32).standard_normal(draw.shape))
        values = torch.from_numpy(np.asarray(normal.astype(np.float32) * spread + mean, np.float32))
    else:
        values = torch.empty(draw.shape, dtype=torch.float32, device="cpu")
        getattr(values, fill)(*parameters, generator=torch.Generator().manual_seed(draw.seed))
    if draw.rows is not None:
        values = values.index_select(draw.axis, torch.tensor(draw.rows, device="cpu"))
    return values.reshape(own.shape)


def _on_cpu(
    operator: private.Operator,
    known: Facts,
    args: Arguments,
    kwargs: Keywords,
    generator: torch.Generator,
) -> Any:
    if known.written or generator.device.type != "cpu":
        return operator(*args, **kwargs)
    like = next((a for a in args if isinstance(a, Tensor)), None)
    device = kwargs.get("device") or (like.device if like is not None else None)

    def move(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.cpu().float() if value.is_floating_point() else value.cpu()
        return torch.device("cpu") if name == "device" else value

    def move_back(tensor: Tensor) -> Tensor:
        floats = like is not None and like.is_floating_point() and tensor.is_floating_point()
        dtype = like.dtype if like is not None and floats and not kwargs.get("dtype") else None
        return tensor.to(device=device, dtype=dtype)

    args, kwargs = map_arguments(known, args, kwargs, move)
    return map_results(operator(*args, **kwargs), move_back)

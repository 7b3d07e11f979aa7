"""Ways to make a changed copy of a recipe."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from zoo import Recipe

Edit = Callable[[Recipe], Recipe]


def model_edit(change: Callable[[nn.Module], object]) -> Edit:
    """Build the usual model, then change it in place."""

    def edit(recipe: Recipe) -> Recipe:
        def model() -> nn.Module:
            built = recipe.model()
            change(built)
            return built

        return replace(recipe, model=model)

    return edit


def setting(path: str, **values: Any) -> Edit:
    """Set attributes of one submodule."""
    return model_edit(lambda model: vars(model.get_submodule(path)).update(values))


def rewrite(where: str | type[nn.Module], forward: Callable[..., Any], method: str = "forward") -> Edit:
    """Give one submodule, or every submodule of a class, another implementation."""

    def change(model: nn.Module) -> None:
        for path, module in model.named_modules():
            if path == where or type(module) is where:
                kind = type(module)
                module.__class__ = type(kind.__name__, (kind,), {method: forward})

    return model_edit(change)


def original(module: nn.Module) -> Callable[..., Any]:
    """The forward that `rewrite` replaced."""
    return partial(type(module).__mro__[1].forward, module)


def optimizer_edit(**changes: Any) -> Edit:
    return lambda recipe: replace(recipe, optimizer=partial(recipe.optimizer, **changes))


def swap(**fields: Any) -> Edit:
    return lambda recipe: replace(recipe, **fields)


def both(first: Edit, second: Edit) -> Edit:
    return lambda recipe: second(first(recipe))


def on(device: str, recipe: Recipe) -> Recipe:
    """Its weights and batches are made as before, and then moved."""
    moved = model_edit(lambda model: model.to(device))(recipe)
    return replace(moved, batch=lambda step: tuple(own.to(device) for own in recipe.batch(step)))


class BendGradient(torch.autograd.Function):
    """The identity, whose backward applies `bend` to the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bend: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.bend = bend
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.bend(grad), None


def wrong_backward(path: str, bend: Callable[[Tensor], Tensor]) -> Edit:
    return rewrite(path, lambda self, x: original(self)(BendGradient.apply(x, bend)))

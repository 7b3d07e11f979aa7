"""Calling a case's functions: their seeds, their failures, and what they print."""

import io
import math
import random
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any, TypeVar, cast

import numpy as np

from twinrun._case import Case
from twinrun._errors import UsageError, user_traceback
from twinrun._report import Phase
from twinrun._side import Failed, Failure

T = TypeVar("T")

# Streams of random numbers besides the model's, so that data and dropout are not correlated.
BATCH_STREAM, STEP_STREAM = 1, 2


def seed_for(seed: int, stream: int, step: int) -> int:
    return int(np.random.SeedSequence([seed, stream, step]).generate_state(1)[0])


def seed_python(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def python_generators_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def users_code(hidden: str, phase: Phase, function: Callable[..., T], *args: Any) -> T:
    """Call the user's code. A failure leaves out the frames in the framework's folder, `hidden`."""
    try:
        return function(*args)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise Failed(Failure(phase, None, user_traceback(error, (hidden,)))) from None


def describe(value: Any) -> str:
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def check_batch(name: str, step: int, batch: Any, maker: str | None = None) -> None:
    """Check what `batch` gave. With the name of a `maker` of tensors, NumPy inputs are refused."""
    said = f"{name}: batch({step}) returned"
    if not isinstance(batch, tuple | list):
        raise UsageError(
            f"{said} {describe(batch)}, not (inputs, target). "
            "With no target, return (inputs, None)."
        )
    if len(batch) != 2:
        raise UsageError(
            f"{said} {len(batch)} values, not (inputs, target). "
            "Put several inputs in a tuple or a dict: ((a, b), target)."
        )
    if maker and isinstance(batch[0], np.ndarray | None):
        raise UsageError(
            f"{said} {describe(batch[0])} as its inputs. "
            f"Return a tensor from {maker}, a tuple of arguments or a dict of keywords."
        )


def check_loss(name: str, loss: Any, tensor: type) -> None:
    said = f"{name}: loss(output, target) returned"
    if not isinstance(loss, tensor):
        raise UsageError(
            f"{said} {describe(loss)}, not a tensor. Return the loss as a tensor, without .item()."
        )
    if math.prod(shape := [*getattr(loss, "shape", ())]) != 1:
        raise UsageError(
            f"{said} a tensor of shape {shape}, not one number. "
            "Reduce it, with .mean() for example."
        )


def make_optimizers(name: str, case: Case, model: Any, hidden: str) -> dict[str, Any]:
    """Call a case's `optimizer` or `optimizers`, and give what they made by name."""
    if case.optimizer:
        return {"optimizer": users_code(hidden, Phase.STATE, case.optimizer, model.parameters())}
    made = users_code(hidden, Phase.STATE, case.optimizers, model) if case.optimizers else {}
    if case.optimizers and not (isinstance(made, Mapping) and made):
        raise UsageError(
            f"{name}: optimizers(model) returned {describe(made)}, not a dict of optimizers. "
            'Return them by name: {"main": optimizer}.'
        )
    return dict(made)


def check_held(name: str, model: Any, held: Collection[int]) -> None:
    """Check that some weight of the model is among `held`, the identities of the optimizers'."""
    if held and not any(id(weight) in held for weight in model.parameters()):
        raise UsageError(
            f"{name}: the optimizer holds none of the model's weights. "
            "Build it from the function's argument, not from a model made elsewhere."
        )


def advance(name: str, scheduler: Any, loss: Any, on_plateau: type) -> None:
    """Step a scheduler. One of the kind `on_plateau` takes the loss."""
    if not isinstance(scheduler, on_plateau):
        scheduler.step()
    elif loss is None:
        raise UsageError(f"{name}: {on_plateau.__name__} needs a loss. Have step() return it.")
    else:
        cast(Any, scheduler).step(loss.item() if hasattr(loss, "item") else loss)


@contextmanager
def quietly() -> Iterator[None]:
    """A step is run many times, and should print and warn once."""
    with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield

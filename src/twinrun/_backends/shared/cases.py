"""Calling a case's functions: their seeds, their failures, and what they print."""

import io
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TypeVar

import numpy as np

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
    """`hidden` is the framework's folder, whose frames are left out of a failure."""
    try:
        return function(*args)
    except (Exception, SystemExit) as error:
        raise Failed(Failure(phase, None, user_traceback(error, (hidden,)))) from None


def describe(value: Any) -> str:
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def check_batch(name: str, step: int, batch: Any) -> None:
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


@contextmanager
def quietly() -> Iterator[None]:
    """A step is run many times, and should print and warn once."""
    with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield

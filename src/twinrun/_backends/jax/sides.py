"""Open a JAX case as a side."""

from collections.abc import Iterator
from contextlib import contextmanager

from twinrun._backends.jax.side import JaxSide
from twinrun._opening import Opening


@contextmanager
def open_one(opening: Opening) -> Iterator[JaxSide]:
    yield JaxSide(opening)

"""Open a JAX case as a side."""

from collections.abc import Iterator
from contextlib import contextmanager

from twinrun._backends.jax.side import JaxSide
from twinrun._backends.jax.stacks import Unstacked
from twinrun._opening import Opening


@contextmanager
def open_one(opening: Opening) -> Iterator[JaxSide | Unstacked]:
    side = JaxSide(opening)
    yield Unstacked(side) if opening.ported and side.stacks else side

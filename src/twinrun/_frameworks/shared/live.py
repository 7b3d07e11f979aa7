"""The objects of this process, listed in a way that other threads survive."""

import gc
from functools import partial
from itertools import chain, compress, tee
from operator import is_not
from typing import Any


def all_but_tuples() -> list[Any]:
    """What the garbage collector knows of.

    Another thread may be filling a tuple, and fails if that has a second reference when it goes on.
    So no bytecode, at which threads switch, runs before the tuples are dropped.
    """
    objects, again = tee(chain.from_iterable(map(gc.get_objects, [None])))
    return [*compress(objects, map(partial(is_not, tuple), map(type, again)))]


def is_filled(items: list[Any]) -> bool:
    """A list that C code is still filling has holes, and reading one ends the process."""
    return len(gc.get_referents(items)) == len(items)

"""The objects of this process, listed in a way that other threads survive."""

import gc
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, compress
from operator import is_not
from typing import Any


def all_but_tuples() -> Iterator[Any]:
    """What the garbage collector knows of.

    Another thread may be filling a tuple, and fails if that has a second reference when it goes on.
    So one call into C lists the objects and drops the tuples, since threads switch in bytecode.
    """
    everything, kept = list[Any](), list[Any]()
    others = compress(everything, map(partial(is_not, tuple), map(type, everything)))
    listing = map(everything.extend, map(gc.get_objects, [None]))
    deque(chain(listing, map(kept.extend, [others]), map(list.clear, [everything])), 0)
    try:
        yield from kept
    finally:
        kept.clear()  # it holds itself, and would keep every tensor alive


def is_filled(items: list[Any]) -> bool:
    """A list that C code is still filling has holes, and reading one ends the process."""
    return len(gc.get_referents(items)) == len(items)

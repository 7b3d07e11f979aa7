"""Python's and NumPy's generators that nothing has seeded, and whether a script draws from them.

A recorded script imports this as it starts, before it can seed anything.
"""

import functools
import pickle
import random
import sys
from typing import Any

from twinrun._backends.shared import live

PYTHON, NUMPY = "Python's generator", "a NumPy generator"

_SYSTEM_BITS = 100  # NumPy takes 128 from the system, and no one writes so long a seed
_AT_FIRST = random.getstate()
_seeded = [False]
_fresh = [0]  # NumPy generators that have been made with no seed


def _seeding(plain: Any) -> Any:
    @functools.wraps(plain)
    def seed(a: Any = None, *args: Any, **kwargs: Any) -> Any:
        _seeded[0] = a is not None or "state" in kwargs
        return plain(*([kwargs.pop("state")] if "state" in kwargs else [a]), *args, **kwargs)

    return seed


@functools.cache
def watch_python() -> None:
    random.seed, random.setstate = _seeding(random.seed), _seeding(random.setstate)


@functools.cache
def watch_numpy() -> None:
    """A generator that is made and dropped at once is known only by its making."""
    import numpy as np

    plain = np.random.default_rng

    @functools.wraps(plain)
    def default_rng(seed: Any = None) -> Any:
        _fresh[0] += seed is None
        return plain(seed)

    np.random.default_rng = default_rng


class Entropy:
    """Tracks which of the generators that exist now are unseeded."""

    def __init__(self) -> None:
        import numpy as np

        found = [
            value
            for value in live.all_but_tuples()
            if issubclass(type(value), np.random.BitGenerator)
        ]
        seeds = ((value, getattr(value.seed_seq, "entropy", 0)) for value in found)
        self._numpy = [g for g, seed in seeds if isinstance(seed, int) and seed >> _SYSTEM_BITS]

    def marks(self) -> dict[str, object]:
        """Give marks, of which each changes when something draws from an unseeded generator."""
        states = [pickle.dumps(generator.state) for generator in self._numpy]
        return {PYTHON: _seeded[0] or hash(random.getstate()), NUMPY: (_fresh[0], *states)}

    def used(self) -> list[str]:
        """The kinds that have been drawn from so far."""
        # Libraries draw from Python's as they load.
        named = any(value is random for value in vars(sys.modules["__main__"]).values())
        python = named and not _seeded[0] and random.getstate() != _AT_FIRST
        numpy = _fresh[0] or any(
            pickle.dumps(generator.state) != pickle.dumps(type(generator)(generator.seed_seq).state)
            for generator in self._numpy
        )
        return [PYTHON] * python + [NUMPY] * bool(numpy)

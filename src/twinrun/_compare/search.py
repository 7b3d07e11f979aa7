"""Bisection: the few parts or passes that a fault needs, in a logarithmic number of runs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

from twinrun._graph import Passes


def narrowest(length: int, shows: Callable[[range], bool]) -> range:
    """The first short stretch that shows a fault. The whole must show it, and none must not."""
    stop = 1 + bisect_left(range(1, length), True, key=lambda end: shows(range(end)))
    # Most faults lie in a few parts, so the start is sought backwards, in steps that double.
    clear, size = 0, 1
    while size < stop and not shows(range(stop - size, stop)):
        clear, size = size, 2 * size
    sizes = range(clear + 1, min(size, stop))
    size = clear + 1 + bisect_left(sizes, True, key=lambda n: shows(range(stop - n, stop)))
    return range(stop - size, stop)


def minimal(names: Sequence[str], enough: Callable[[frozenset[str]], bool]) -> list[str]:
    """A subset that is enough, with no name to spare. All must be enough, and none must not."""
    needed: list[str] = []
    while True:
        first = bisect_left(
            range(1, len(names)), True, key=lambda n: enough(frozenset([*needed, *names[:n]]))
        )
        needed.insert(0, names[first])
        names = names[:first]
        if not names or enough(frozenset(needed)):
            return needed


def guilty_passes(
    side: Passes, mends: Callable[[frozenset[str]], bool]
) -> tuple[tuple[str, ...], Sequence[str]]:
    """A minimal set of passes whose removal restores agreement, or none, and advice on them."""
    mends = cache(mends)
    enough = next((names for names in side.suspects() if names and mends(frozenset(names))), None)
    if enough is None:
        return (), side.advice(())
    passes = least = minimal(enough, mends)
    rules = {one.name: one.rules for one in side.passes()}
    finer = [rule for name in passes for rule in rules.get(name) or [name]]
    if finer != passes and mends(frozenset(finer)):
        least = minimal(finer, mends)
    return tuple(passes), side.advice(least)

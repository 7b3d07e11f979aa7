"""Differences that a recorded script owes to a generator that nothing had seeded.

A trace cannot be asked to repeat, so it says which generators were left to chance.
"""

from collections.abc import Sequence
from functools import cached_property

from twinrun._compare.state import Given
from twinrun._judge.likeness import resembles
from twinrun._judge.verdict import not_repeatable
from twinrun._messages import Message
from twinrun._script import BETWEEN_STEPS, FOR_WEIGHTS, FRAMEWORKS_GENERATOR, UNSEEDED
from twinrun._trace.folder import Steps


def _is_another_draw(given: Given) -> bool:
    reference, candidate = given.reference, given.candidate
    return bool(
        reference and candidate and given.fits and not resembles(candidate.load(), reference.load())
    )


class Unseeded:
    """Gives doubts to stand in the place of findings that an unseeded generator may explain."""

    def __init__(self, trace: Steps) -> None:
        self._trace = trace

    @cached_property
    def _drawn(self) -> list[tuple[str, object]]:
        steps = map(self._trace.step, self._trace.numbers)
        return [item for step in steps for item in step.helpers.get(UNSEEDED, {}).items()]

    def _doubt(self, what: str, generators: Sequence[str]) -> Message | None:
        if not generators:
            return None
        return not_repeatable(
            f"{what}, and the recorded script drew from "
            f"{generators[0]} with no seed\nSeed it in both scripts, and record again."
        )

    def of_weights(self, wrong: Sequence[Given]) -> Message | None:
        generators = [name for name, when in self._drawn if when == FOR_WEIGHTS]
        drawn_anew = generators and any(map(_is_another_draw, wrong))
        return self._doubt("the starting weights differ", generators if drawn_anew else [])

    def of_batch(self, step: int, wrong: Sequence[Given] | None) -> Message | None:
        """`wrong` is None if no part of the batch has a twin."""
        anew = wrong is None or any(map(_is_another_draw, wrong))
        generators = [name for name, when in self._drawn if anew or when == BETWEEN_STEPS]
        return self._doubt(f"the batch of step {step} differs", generators)

    def of_draws(self) -> Message | None:
        generators = [name for name, _ in self._drawn if name == FRAMEWORKS_GENERATOR]
        return self._doubt("the random numbers differ", generators)

"""Find the numbers that leave a tape for Python, as a norm does in `if norm > limit`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from twinrun._side import Reading

_COMPARISONS = ("aten.gt.", "aten.ge.", "aten.lt.", "aten.le.")


class Readings:
    """They are the single numbers that no later operator uses."""

    def __init__(self) -> None:
        self.before_update: list[Reading] = []
        self._since: list[Reading] = []

    def add(self, name: str, operands: Sequence[Any], result: Tensor) -> None:
        if result.numel() != 1 or result.is_complex():
            return
        if name.startswith(_COMPARISONS):
            low, high = sorted(abs(float(operand)) for operand in operands[:2])
            self._since += [Reading(high / low if low else 0.0, decides=True)]
        else:
            self._since += [Reading(float(result), decides=False)]

    def note_write(self, name: str) -> None:
        if "mul" in name or "div" in name:
            self._since = [reading._replace(decides=True) for reading in self._since]

    def reached_update(self) -> None:
        self.before_update += self._since
        self._since = []

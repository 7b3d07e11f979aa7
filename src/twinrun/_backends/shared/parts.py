"""A batch in parts, whose gradients are added up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from twinrun._backends.settings import Observed, Settings
from twinrun._errors import CannotRun, NoEffect, Unavailable
from twinrun._messages import Reason
from twinrun._side import Shape
from twinrun._spec import Spec

_MOST_PARTS = 4096


def not_splittable(why: str) -> Unavailable:
    return Unavailable(Reason.BATCH_NOT_SPLITTABLE(why))


def batch_size(inputs: Sequence[Shape], axis: int) -> int:
    if not (sizes := [shape[axis] for shape in inputs if len(shape) > axis]):
        raise not_splittable(f"the batch cannot be split: no input is a tensor with an axis {axis}")
    return sizes[0]


@dataclass(frozen=True)
class Parts:
    """How many parts, along which axis, and whether the loss is a sum over the rows."""

    number: int = 1
    axis: int = 0
    summed: bool = False

    def rows(self, size: int) -> Iterator[tuple[range, float]]:
        """Give each part's rows, and the share of the loss that it carries."""
        if size < self.number:
            raise not_splittable(f"a batch of {size} cannot be split into {self.number} parts")
        start = 0
        for index in range(self.number):
            length = size // self.number + (index < size % self.number)
            yield range(start, start := start + length), 1.0 if self.summed else length / size

    def along(self, shape: Shape, size: int) -> int | None:
        """Give the axis along which a tensor is cut. One of another length goes whole to each."""
        axis = min(self.axis, len(shape) - 1)
        return axis if shape and shape[axis] == size else None


class Accumulate(Settings):
    usage = "accumulate:N"
    summary = (
        "the batch in N parts, with their gradients added up; in inference, at a smaller batch size"
    )
    options = ("reduction", "axis")
    sweep = "accumulate:2"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._parts = Parts(
            number=self.number(spec.argument, 1, _MOST_PARTS),
            axis=self.number(spec.options.get("axis", "0"), 0, 8),
            summed=self.choice(spec.options.get("reduction", "mean"), ("mean", "sum")) == "sum",
        )

    def parts_of(self, is_function: bool) -> Parts:
        if self._parts.number == 1:
            raise NoEffect("one part is the whole batch")
        if is_function:
            raise CannotRun("a function has no batch to split")
        return self._parts

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        return f"the model ran on {self._parts.number} parts of each batch"

"""How a side of any framework is asked for, and what more it may do than run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from twinrun._case import Case
from twinrun._side import Array, Failure, Shape, Side, Snapshot
from twinrun._spec import Spec


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    format: str | None  # None is the case's own code if it has any, and else the framework's
    whole: bool = False  # a reload: the network is saved too, where a format holds it


@dataclass(frozen=True)
class Rank:
    number: int
    size: int
    port: int  # on the loopback address, where the ranks find each other


@dataclass(frozen=True)
class Opening:
    source: Case | Path
    role: str  # what messages call a case that is no file
    seed: int
    specs: tuple[Spec, ...] = ()
    beside: tuple[Spec, ...] = ()  # variants that only the other side has
    inputs: Path | Mapping[str, Any] | None = None  # of a model file
    exact: bool = False
    # Where a graph is judged: True on the side that runs it, and False on the one beside that.
    with_engine: bool | None = None
    ported: bool = False  # the other side is another framework's, so PyTorch's terms are used
    checkpoint: Checkpoint | None = None  # to load, once the model is built
    reseeded: bool = False  # the model is built from another seed
    rank: Rank | None = None
    shares_draws: bool = True  # False: a side with explicit keys draws what those give


class Unbuilt(Exception):
    """One side's model or optimizer could not be built."""

    def __init__(self, failure: Failure, is_reference: bool) -> None:
        super().__init__(failure.text)
        self.failure, self.is_reference = failure, is_reference


@dataclass(frozen=True)
class Convention:
    """How one tensor is written in the form that all frameworks share."""

    names: tuple[str, ...]  # from its module on; several if it holds them end to end
    axes: tuple[int, ...] | None = None  # their order there, as (1, 0) for a matrix of [in, out]
    shape: Shape | None = None  # there, if some axes are joined
    flipped: tuple[int, ...] = ()  # its own axes that run the other way there
    statistic: bool = False  # a buffer that training fills, and a checkpoint brings

    def to_common(self, array: Array) -> Array:
        turned = np.flip(array, self.flipped).transpose(self.axes or range(array.ndim))
        return turned.reshape(self.shape or turned.shape)

    def from_common(self, array: Array, shape: Shape) -> Array:
        axes = self.axes or range(len(shape))
        turned = array.reshape([shape[axis] for axis in axes])
        return np.flip(turned.transpose(np.argsort(axes)), self.flipped)


class Portable(Side, Protocol):
    @property
    def conventions(self) -> Mapping[str, Convention]:
        """Give each tensor's convention by name. One that is not listed is in the common form."""


class Resumable(Side, Protocol):
    def save(self, state: Snapshot, checkpoint: Checkpoint) -> str:
        """Save a state, and say how in words. Raises `Failed` if the case's own code does."""

    def helpers(self, state: Snapshot) -> Mapping[str, Mapping[str, object]]:
        """What a resume must restore besides tensors, under the names in `_script`."""

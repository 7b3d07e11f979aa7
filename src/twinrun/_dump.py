"""The seam for engines that cannot be steered, and only show their tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from twinrun._graph import Weights
from twinrun._listing import Listing
from twinrun._side import Array, Stored

ROW = 0  # as a group's size: the last axis, however long it is
FLOAT8_BITS = 5  # integers that lose about as much as three bits of mantissa do
PRECISIONS = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Grid:
    """Integers of so many bits, with one scale for each `group` elements, or for all if None."""

    bits: int
    group: int | None = None


@dataclass(frozen=True)
class Quantization:
    """What a candidate declares of its quantization. Its scales have no part in this.

    Attributes:
        weights: The number of elements and the grid of each quantized matrix or kernel.
        activations: The grid of what those weights are applied to, if that is quantized too.
        is_static: The layers' outputs lie on grids too, whose ranges a calibration has chosen.
    """

    weights: tuple[tuple[int, Grid], ...] = ()
    activations: Grid | None = None
    is_static: bool = False


@dataclass(frozen=True)
class Misreading:
    """Integers that are read with another scale or zero point than they were written with."""

    tensor: str  # the first of the dump's that this reaches
    text: str


@dataclass(frozen=True)
class Dump:
    """The tensors that an engine made of one batch.

    Attributes:
        label: What messages call it.
        tensors: By name, in the order in which they were made.
        precision: The type in which the engine ran, if it is narrower than the stored one.
        outputs: Those of `tensors` that are the model's results, in their order, if that is known.
        untouched: The same results from a run that showed nothing else, if that may differ.
        is_complete: It has every node's tensor, so most of them are no module's.
        weights: Lists the candidate's weights, dequantized. A name need not be the
            reference's, and `*.NAME` stands for that tensor of every module.
        listing: Lists its operators, if its constants can be read.
        evidence: What shows how the engine ran.
        suspects: Known faults of the engine on this machine, for a finding to name.
    """

    label: str
    tensors: Mapping[str, Stored]
    precision: str | None = None
    quantization: Quantization | None = None
    outputs: tuple[str, ...] | None = None
    untouched: Mapping[str, Stored] = field(default_factory=dict)
    is_complete: bool = False
    evidence: tuple[str, ...] = ()
    weights: Weights | None = None
    misreadings: tuple[Misreading, ...] = ()
    listing: Callable[[], Listing] | None = None
    suspects: tuple[str, ...] = ()


# Runs on a step's inputs, which go by the names of the reference's arguments. Raises `Failed`.
Dumper = Callable[[int, Mapping[str, Array]], Dump]

"""What a report's page draws, as plain data. docs/reports.md describes it, as it is saved."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

OUTSIDE = -1  # in place of a module's number

# How a tensor fared, from best to worst. A digit n is rounding, of up to 2**n noise floors.
UNSEEN, EQUAL, DIGITS, IGNORED, CLEARED, UNDECIDED, FAULT = " ", "=", "0123456789", *"-o?x"
MARKS = UNSEEN + EQUAL + DIGITS + IGNORED + CLEARED + UNDECIDED + FAULT


class Module(NamedTuple):
    path: str
    kind: str = ""
    source: str | None = None


class Measure(NamedTuple):
    """A tensor's error at one step. None is unknown, or not finite."""

    step: int
    error: float | None = None  # as a share of the tensor's size
    floors: float | None = None
    line: float | None = None  # the floors that it was allowed
    wide_error: float | None = None  # in float64, as a share of its size
    wide_line: float | None = None


class Row(NamedTuple):
    """One tensor, over all its calls and steps."""

    module: int
    phase: str
    name: str  # if it starts with a dot, it follows its module's path
    marks: str  # one for each column of steps
    worst: Measure | None = None


class Element(NamedTuple):
    place: tuple[int, ...]
    reference: str
    candidate: str
    error: float | None
    exact: str | None = None  # the reference's, in float64


@dataclass(frozen=True, kw_only=True)
class CloseUp:
    """Where one tensor's errors lie. A shade is ".", a digit up to 9 for the largest, or "!"."""

    row: int = 0
    step: int = 0
    wide: bool = False  # it is of the two runs in float64
    shape: tuple[int, ...]
    types: tuple[str, str]
    differing: int
    not_finite: int
    profiles: tuple[tuple[int, str], ...]  # an axis, and the shades along it
    plane: tuple[int, ...]  # the two axes of `grid`
    grid: tuple[str, ...]
    histogram: tuple[tuple[int, int, int], ...]  # so many errors lie from 2**a up to 2**b
    elements: tuple[Element, ...]


@dataclass(frozen=True, kw_only=True)
class TokenMap:
    """Each layer's error at each position. A digit n is a share of about 10**(n - 9)."""

    step: int
    width: int  # positions to a shade, which shows the worst of them
    layers: tuple[tuple[str, str], ...]  # a module's path, and its shades


class Holding(NamedTuple):
    """The weights that one rank holds."""

    rank: int
    first: str  # module
    last: str
    whole: int
    shards: int
    axes: tuple[int, ...] = ()  # along which those are cut


@dataclass(frozen=True, kw_only=True)
class Detail:
    modules: tuple[Module, ...] = ()
    columns: tuple[tuple[int, int], ...] = ()  # the first and the last step of each
    rows: tuple[Row, ...] = ()
    close_ups: tuple[CloseUp, ...] = ()
    losses: tuple[tuple[int, float | None, float | None], ...] = ()  # step, reference, candidate
    unknown_losses: tuple[int, ...] = ()  # steps at which the candidate's own was never made
    missing: tuple[tuple[int, str], ...] = ()  # a row, and the side that lacks its tensor
    tokens: TokenMap | None = None
    holdings: tuple[Holding, ...] = ()
    quantized: bool = False
    lockstep: bool = True
    ranks: int = 1
    recorded_with: dict[str, str] = field(default_factory=dict)
    recorded_by: str | None = None  # the command
    replayed_with: dict[str, str] = field(default_factory=dict)
    call: str | None = None  # of `compare`, if the report came from Python

    def renamed(self, names: Mapping[str, str]) -> "Detail":
        modules = (
            module._replace(path=names.get(module.path, module.path)) for module in self.modules
        )
        return replace(self, modules=tuple(modules))

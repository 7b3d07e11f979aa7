"""Keep how each tensor of a comparison fared, for the report's page, in room that is bounded."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from twinrun import _detail
from twinrun._detail import MARKS, CloseUp, Detail, Measure, Module, Row, TokenMap
from twinrun._judge.ruling import GUILTY, Outcome, Ruling
from twinrun._report import Finding, Phase

# Beyond so many, neighbouring steps share a column, which shows the worst of them.
_COLUMNS = 64
_LOSSES = 1024
_NO_TENSOR = "(see the finding)"
_CLOSE_UPS = 100  # of faults, and as many of other tensors
# A close-up costs a few passes over a tensor. Of those that agree, only so many elements get one.
_ELEMENTS, _SHARE_OF_ELEMENTS = 1 << 20, 0.05

_EQUAL, _CLEARED, _UNDECIDED, _FAULT = map(
    MARKS.index, (_detail.EQUAL, _detail.CLEARED, _detail.UNDECIDED, _detail.FAULT)
)


class Name(NamedTuple):
    phase: Phase
    owner: str | None
    tensor: str


@dataclass(frozen=True)
class Entry:
    """A tensor that differs. Without a `mark`, its ruling gives one."""

    name: Name
    ruling: Ruling
    mark: str | None = None
    size: int = 0
    look: Callable[[], CloseUp | None] | None = None
    named: bool = False  # a finding is about this very tensor
    lacks: str | None = None  # the side that has no such tensor

    @property
    def level(self) -> int:
        floors, line = self.ruling.floors or 0, self.ruling.allowed
        if self.mark:
            return MARKS.index(self.mark)
        if self.ruling.outcome in (*GUILTY, Outcome.UNDECIDED) or not floors <= (line or math.inf):
            return _CLEARED
        return MARKS.index(str(math.ceil(math.log2(min(max(floors, 1), 512)))))

    @property
    def nearness(self) -> float:
        """To the line. Without one, errors still rank among themselves."""
        floors, line = self.ruling.floors, self.ruling.allowed
        return floors / line if floors and line else self.ruling.error or 0


class ResultsTable:
    def __init__(self) -> None:
        self._first: int | None = None
        self._last, self._width = 0, 1
        self._levels: dict[Name, bytearray] = {}
        self._worst: dict[Name, tuple[tuple[int, float], Measure]] = {}
        self._named: dict[Name, CloseUp] = {}
        self._others: dict[tuple[Phase, str | None], tuple[float, Name, CloseUp]] = {}
        self._losses: list[tuple[int, float | None, float | None]] = []
        self._loss_stride, self._unknown_losses = 1, set[int]()
        self._missing: dict[Name, str] = {}
        self.tokens: TokenMap | None = None

    def add(self, step: int, equal: Iterable[Name], entries: Sequence[Entry] = ()) -> None:
        column = self._column(step)
        for name in equal:
            self._mark(name, column, _EQUAL)
        for entry in entries:
            self._mark(entry.name, column, level := entry.level)
            self._missing |= {entry.name: entry.lacks} if entry.lacks else {}
            # A fault keeps the numbers of its first occurrence, as its finding does.
            rank = max(level, _CLEARED - 2), entry.named if level == _FAULT else entry.nearness
            if entry.name not in self._worst or rank > self._worst[entry.name][0]:
                self._worst[entry.name] = rank, _measure(step, entry.ruling)
        self._look(step, [entry for entry in entries if entry.look])

    @property
    def has_faults(self) -> bool:
        return any(_FAULT in levels for levels in self._levels.values())

    def add_loss(self, step: int, reference: float, candidate: float | None) -> None:
        """`candidate` is None where its own code has made no loss of its own batch."""
        if len(self._losses) == _LOSSES:
            self._losses, self._loss_stride = self._losses[::2], 2 * self._loss_stride
        if not self._losses or step - self._losses[-1][0] >= self._loss_stride:
            self._losses.append((step, _short(reference, 9), _short(candidate, 9)))
            self._unknown_losses.update([step] * (candidate is None))

    def _column(self, step: int) -> int:
        self._first = step if self._first is None else self._first
        self._last = max(self._last, step)
        while (step - self._first) // self._width >= _COLUMNS:
            self._width *= 2
            for levels in self._levels.values():
                levels[:] = [max(levels[at : at + 2]) for at in range(0, len(levels), 2)]
        return max(step - self._first, 0) // self._width

    def _mark(self, name: Name, column: int, level: int) -> None:
        levels = self._levels.setdefault(name, bytearray())
        levels += bytes(max(column + 1 - len(levels), 0))
        levels[column] = max(levels[column], level)

    def _look(self, step: int, entries: list[Entry]) -> None:
        """Take close-ups of what findings name, and of each module's worst tensor in a phase."""
        room = max(_ELEMENTS, _SHARE_OF_ELEMENTS * sum(entry.size for entry in entries))
        for entry in sorted(entries, key=lambda entry: (not entry.named, -entry.nearness)):
            name, others = entry.name, self._others
            if name in self._named:
                continue
            if entry.named and len(self._named) < _CLOSE_UPS:
                if entry.look and (found := entry.look()):
                    self._named[name] = replace(found, step=step)
                continue
            rival = name[:2] if name[:2] in others else None
            if rival is None and len(others) == _CLOSE_UPS:
                rival = min(others, key=lambda group: others[group][0])
                if entry.nearness <= 2 * others[rival][0]:
                    break
            if entry.size > room or (rival and entry.nearness <= 2 * others[rival][0]):
                continue
            room -= entry.size
            if entry.look and (found := entry.look()):
                others.pop(rival or name[:2], None)
                others[name[:2]] = entry.nearness, name, replace(found, step=step)

    def detail(self, modules: Iterable[Module], findings: Sequence[Finding]) -> Detail:
        known = {module.path: module for module in modules}
        for path in (*(name.owner for name in self._levels), *(f.where for f in findings)):
            if path is not None and path not in known:
                known[path] = Module(path)
        numbers = {path: number for number, path in enumerate(known)}
        places = {(f.phase, f.where) for f in findings}
        named = {(f.phase, f.tensor): f.step for f in findings}
        first, rows = self._first or 0, []
        tensors = {(name.phase, name.tensor) for name in self._levels}
        every = dict(self._levels)
        # A crash, or a tensor that one side lacks, was never compared.
        for finding in (f for f in findings if self._levels and (f.phase, f.tensor) not in tensors):
            name = Name(finding.phase, finding.where, finding.tensor or _NO_TENSOR)
            column = max(min(finding.step, self._last) - first, 0) // self._width
            every[name] = bytearray(column) + bytes([_FAULT])
        starts = range(first, self._last + 1, self._width) if self._levels else ()
        for name, kept in every.items():
            levels, worst = bytearray(kept.ljust(len(starts), b"\0")), self._worst.get(name)
            if worst and (step := named.get((name.phase, name.tensor))) is not None:
                column = min(max(step - first, 0) // self._width, len(levels) - 1)
                levels[column] = _FAULT if levels[column] > _EQUAL else levels[column]
            marks = "".join(map(MARKS.__getitem__, levels))
            if not findings:
                marks = marks.replace(_detail.FAULT, _detail.UNDECIDED)
            elif _FAULT in levels or name[:2] in places:
                # A place that is known to be wrong is not examined again at later steps.
                marks = marks.replace(_detail.CLEARED, _detail.FAULT)
            phase, owner, tensor = name
            short = tensor[len(owner) :] if owner and tensor.startswith(owner + ".") else tensor
            module = _detail.OUTSIDE if owner is None else numbers[owner]
            rows.append(Row(module, phase.value, short, marks, worst and worst[1]))
        looks = {name: entry for _, name, entry in self._others.values()} | self._named
        return Detail(
            modules=tuple(known.values()),
            columns=tuple((at, min(at + self._width - 1, self._last)) for at in starts),
            rows=tuple(rows),
            close_ups=tuple(
                replace(looks[name], row=row)
                for row, name in enumerate(self._levels)
                if name in looks
            ),
            losses=tuple(self._losses),
            unknown_losses=tuple(s for s, *_ in self._losses if s in self._unknown_losses),
            missing=tuple(
                (row, self._missing[n]) for row, n in enumerate(every) if n in self._missing
            ),
            tokens=self.tokens,
        )


def _measure(step: int, ruling: Ruling) -> Measure:
    if ruling.misplaced:
        return Measure(step, line=_short(ruling.allowed))
    wide = (ruling.formula_error, ruling.formula_line) if ruling.formula_error is not None else ()
    return Measure(step, *map(_short, (ruling.error, ruling.floors, ruling.allowed, *wide)))


def _short(number: float | None, digits: int = 4) -> float | None:
    short = math.nan if number is None else float(f"{number:.{digits}g}")
    return short if math.isfinite(short) else None

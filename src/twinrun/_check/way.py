"""How one side of a check runs, and what a backend must do for the planner."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from twinrun._backends.registry import Backend
from twinrun._backends.settings import Settings
from twinrun._backends.shared.saving import Saving
from twinrun._case import Case
from twinrun._check.request import settings_of
from twinrun._compare.sides import Options
from twinrun._report import Report
from twinrun._side import Learner, Side
from twinrun._spec import Spec


@dataclass(frozen=True)
class Way:
    """A case with its variants."""

    backend: Backend
    source: Case | Path
    specs: tuple[Spec, ...]
    python: Path | None = None
    file: Path | None = None  # an ONNX model that stands for the case's
    compiles: bool = False  # the case calls a compiler itself
    role: str = field(default="the case", compare=False)  # what messages call a case with no file

    @cached_property
    def variants(self) -> tuple[Settings, ...]:
        return tuple(settings_of(self.backend, spec) for spec in self.specs)

    def _where(self, test: Callable[[Settings], object]) -> tuple[Spec, ...]:
        return tuple(
            spec for spec, made in zip(self.specs, self.variants, strict=True) if test(made)
        )

    @property
    def hooked(self) -> tuple[Spec, ...]:
        """The variants under which a side runs in lockstep."""
        return self._where(lambda variant: variant.hooked)

    @property
    def engines(self) -> tuple[Spec, ...]:
        """The variants that run a graph. Some are hooked too, in a comparison before that."""
        return self._where(lambda variant: variant.opaque)

    @property
    def only_engines(self) -> tuple[Spec, ...]:
        return self._where(lambda variant: variant.opaque and not variant.hooked)

    @property
    def ranked(self) -> tuple[Spec, ...]:
        return self._where(lambda variant: variant.ranks)

    @property
    def ranks(self) -> int:
        counts = [variant.ranks for variant in self.variants if variant.ranks]
        return math.prod(counts) if counts else 0

    @property
    def savings(self) -> list[Saving]:
        return [variant for variant in self.variants if isinstance(variant, Saving)]

    @property
    def runs_a_graph(self) -> bool:
        return bool(self.engines or self.file or self.compiles)

    def named(self, *names: str) -> tuple[Spec, ...]:
        return tuple(spec for spec in self.specs if spec.name in names)

    def without(self, specs: Sequence[Spec]) -> "Way":
        return replace(self, specs=tuple(spec for spec in self.specs if spec not in specs))

    def adding(self, *specs: Spec) -> "Way":
        return replace(self, specs=(*self.specs, *specs))


@dataclass(frozen=True)
class Hooked:
    """What a comparison in lockstep tells those that follow it."""

    report: Report
    names: Mapping[str, str]  # the reference's name for each module of the candidate
    compiles: tuple[bool, bool]  # whether the reference and the candidate call a compiler


class Runs(Protocol):
    """The comparisons that a plan is made of. Each raises `Unbuilt` or `Unavailable`."""

    def lockstep(self, reference: Way, candidate: Way, options: Options) -> Hooked: ...

    def on_ranks(self, reference: Way, candidate: Way, options: Options) -> Hooked: ...

    def resumed(self, saver: Way, loader: Way, saving: Saving, options: Options) -> Report: ...

    def open_engine(self, way: Way) -> AbstractContextManager[tuple[Side, Side]]:
        """Open a case twice: plainly, and through its engine."""

    def open_alone(self, way: Way) -> AbstractContextManager[Learner]: ...

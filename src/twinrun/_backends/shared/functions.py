"""A case for a backend whose framework has no global generator of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from twinrun._backends.shared import cases
from twinrun._backends.shared.surroundings import Surroundings
from twinrun._case import import_case
from twinrun._messages import Message
from twinrun._opening import Opening
from twinrun._report import Phase
from twinrun._side import Failed

T = TypeVar("T")


class CaseFunctions:
    """Loads a case and calls its code: seeded, and apart from the other side's imports and patches.

    Args:
        opening: What the backend was asked to open.
        package: The framework's package, which a case may patch.
        classes: The framework's base classes, whose methods a case may patch.
        hidden: The framework's folder, whose frames a traceback leaves out.

    Attributes:
        case: The case.
        notes: What a side should pass on about it.
        variables: What it does with environment variables, for `Traits.variables`.
    """

    def __init__(
        self, opening: Opening, package: str, classes: tuple[type, ...] = (), hidden: str = "<"
    ) -> None:
        source, self._seed, self._hidden = opening.source, opening.seed, hidden
        self._name = str(source) if isinstance(source, Path) else opening.role
        folder = source.parent if isinstance(source, Path) else None
        self._surroundings = Surroundings(folder, package, classes)
        self.variables = self._surroundings.variables
        notes: list[Message] = []
        if isinstance(source, Path):
            with cases.python_generators_kept(), self._surroundings.learning():
                cases.seed_python(self._seed)
                source, notes, _ = import_case(source)
        self.case, self.notes = source, tuple(notes)

    def model(self, finish: Callable[[Any], T]) -> T:
        """Build the case's model and pass it to `finish`, which may draw too. Raises `Failed`."""
        with cases.python_generators_kept(), self._surroundings.learning():
            cases.seed_python(self._seed)
            return self.call(Phase.STATE, None, lambda: finish(self.case.model()))

    def batch(self, step: int) -> Any:
        """Give a step's inputs and target. Raises `Failed`."""
        with cases.python_generators_kept(), self._surroundings.active():
            cases.seed_python(cases.seed_for(self._seed, cases.BATCH_STREAM, step))
            batch = self.call(Phase.DATA, None, self.case.batch, step)
        cases.check_batch(self._name, step, batch)
        return batch

    @contextmanager
    def running(self, step: int) -> Iterator[None]:
        """Surround a run of a step, so that it has the case's patches and the step's seed."""
        with cases.python_generators_kept(), self._surroundings.active():
            cases.seed_python(cases.seed_for(self._seed, cases.STEP_STREAM, step))
            yield

    def call(self, phase: Phase, path: str | None, function: Callable[..., T], *args: Any) -> T:
        """Call the user's code. An error becomes `Failed`, in `phase` of the module at `path`."""
        try:
            return cases.users_code(self._hidden, phase, function, *args)
        except Failed as error:
            raise Failed(replace(error.failure, path=path)) from None

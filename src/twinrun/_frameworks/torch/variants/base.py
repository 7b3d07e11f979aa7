"""What a variant is made of. A new one is a subclass, listed in `__init__.py`."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from twinrun._errors import UsageError, suggest
from twinrun._frameworks.torch.job import Job
from twinrun._spec import Spec

Signs = frozenset[str]


class Variant:
    usage: ClassVar[str]  # `name`, `name:ARGUMENT`, or `name[:ARGUMENT]`
    summary: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()
    sweep: ClassVar[str | None] = None  # how a check of every variant writes it, if not by name
    differs_by_design: ClassVar[bool] = False

    def __init__(self, spec: Spec) -> None:
        self.spec, self.text = spec, spec.text
        self.sweeping = False
        if spec.argument is not None and ":" not in self.usage:
            raise UsageError(f"{spec.text!r}: {spec.name} takes no argument. Write {self.usage}.")
        if spec.argument is None and ":" in self.usage and "[:" not in self.usage:
            raise UsageError(
                f"{spec.text!r} needs an argument. Write {self.usage}, as in {self.sweep}."
            )
        for key in spec.options.keys() - set(self.options):
            known = f" It has {', '.join(self.options)}." if self.options else " It has none."
            raise UsageError(
                f"{spec.text!r}: {spec.name} has no option "
                f"{key!r}.{suggest(key, self.options) or known}"
            )

    @classmethod
    def name(cls) -> str:
        return cls.usage.partition(":")[0].rstrip("[")

    def choice(self, value: str, known: Collection[str]) -> str:
        if value not in known:
            raise UsageError(
                f"{self.text!r}: {value!r} is not known.{suggest(value, known)} "
                f"Choose from {', '.join(known)}."
            )
        return value

    def number(self, value: str | None, least: int, most: int) -> int:
        if not (
            value
            and value.isascii()
            and value.isdigit()
            and len(value) < 10
            and least <= int(value) <= most
        ):
            raise UsageError(
                f"{self.text!r}: {value!r} is not a whole number from {least} to {most}."
            )
        return int(value)

    def check_machine(self) -> None:
        """Raise `Unavailable` if no case could run so here."""

    def helpers(self) -> list["Variant"]:
        """Changes that the other side needs for the comparison to be fair."""
        return []

    def prepare(self, job: Job) -> None:
        """Change the job before its optimizers are built, or raise `Unavailable`."""

    def prepare_optimizers(self, job: Job) -> None:
        """The same, once they are."""

    def running(self, job: Job, wide: bool) -> AbstractContextManager[Any]:
        """Surround each run. `wide` is the run in float64, which special kernels must leave out."""
        return nullcontext()

    def explains(self, error: BaseException) -> bool:
        """Whether a failure only means that the model was not written to run this way."""
        return False

    def evidence(self, own: Signs, other: Signs, bits_differ: bool) -> str:
        raise NotImplementedError

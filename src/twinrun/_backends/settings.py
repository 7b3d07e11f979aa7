"""What every variant has: its name, its checked argument and options, and its evidence."""

from collections.abc import Collection, Mapping
from typing import ClassVar

from twinrun._errors import UsageError, suggest
from twinrun._spec import Spec

Observed = frozenset[str]


class Settings:
    """One way to run a case. A subclass sets `usage` and `summary`, and defines `evidence`."""

    usage: ClassVar[str]  # `name`, `name:ARGUMENT`, or `name[:ARGUMENT]`
    summary: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()
    sweep: ClassVar[str | None] = None  # how a check of every variant writes it, if not by name
    hooked: ClassVar[bool] = True  # a side runs so in lockstep, hooked at every module
    opaque: ClassVar[bool] = False  # it runs a graph, which is judged at its outer tensors
    took_effect: ClassVar[str] = ""  # its evidence, if that needs no look at the run
    mesh_axis: ClassVar[str] = "dp"  # variants with ranks can be joined if these differ
    ranks = 0  # the processes that share each batch

    def __init__(self, spec: Spec) -> None:
        self.spec, self.text = spec, spec.text
        self.off = frozenset(filter(None, spec.options.get("off", "").split(",")))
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

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        """Say what shows that the variant took effect, or raise `NoEffect`.

        Args:
            observed: The signs of the run under this variant.
            other: Those of the other side's run.
            bits_differ: The runs' bits differ, and nothing but this variant sets them apart.
        """
        if not self.took_effect:
            raise NotImplementedError
        return self.took_effect

    def environment(self) -> Mapping[str, str]:
        """Give the variables with which a fresh process must start, if this one will not do."""
        return {}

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

    def flag(self, name: str) -> bool:
        return self.choice(self.spec.options.get(name, "false"), ("true", "false")) == "true"


class Repeat(Settings):
    usage = "repeat"
    summary = "the same again, which must give the same bits"
    took_effect = "the model was built and run a second time"


class FiniteDifferences(Settings):
    usage = "finite-differences"
    summary = "the gradients are the derivatives of the forward pass"
    hooked = False

"""All that one command has to say, which each format then writes."""

import os
import platform
import sys
from dataclasses import dataclass, field

from twinrun._messages import Note
from twinrun._report import Report, Verdict, count
from twinrun._secrets import masked

_LIBRARIES = (
    "torch",
    "paddle",
    "nnabla",
    "jax",
    "flax",
    "equinox",
    "optax",
    "onnx",
    "onnxruntime",
    "transformers",
    "numpy",
)
_WORST_FIRST = (Verdict.DIVERGED, Verdict.INCONCLUSIVE, Verdict.ROUNDING, Verdict.IDENTICAL)
_TITLES = {
    Verdict.IDENTICAL: "The two runs agree, bit for bit",
    Verdict.ROUNDING: "The two runs agree",
    Verdict.DIVERGED: "The two runs do not agree",
    Verdict.INCONCLUSIVE: "There is no answer",
}


@dataclass(frozen=True)
class Skipped:
    candidate: str
    reason: str
    reason_code: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "reason", masked(self.reason))


@dataclass(frozen=True, kw_only=True)
class Document:
    reports: tuple[Report, ...]
    skipped: tuple[Skipped, ...] = ()
    reference: str | None = None
    command: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    cut_short: bool = False  # the command ended before it had tried every candidate

    def __post_init__(self) -> None:
        for name in ("reference", "command"):
            object.__setattr__(self, name, (text := getattr(self, name)) and masked(text))

    @property
    def verdict(self) -> Verdict:
        verdicts = {report.verdict for report in self.reports}
        verdicts |= {Verdict.INCONCLUSIVE} if self.cut_short or not verdicts else set()
        return next(verdict for verdict in _WORST_FIRST if verdict in verdicts)

    @property
    def commands(self) -> str:
        """All that makes it again from nothing: a trace's recording comes first."""
        recordings = (report.detail.recorded_by for report in self.reports if report.detail)
        return masked("\n".join(filter(None, [*dict.fromkeys(recordings), self.command])))

    @property
    def worst_first(self) -> list[Report]:
        return sorted(self.reports, key=lambda report: min(_WORST_FIRST.index(report.verdict), 2))

    @property
    def title(self) -> str:
        codes = {code for report in self.reports for code in report.note_codes}
        ignores = self.verdict in _WORST_FIRST[2:] and Note.IGNORED in codes
        return self._outcome() + ", apart from what was ignored" * ignores

    def _outcome(self) -> str:
        total = len(self.reports)
        if self.cut_short:
            return "The check was cut short" + f" after {count(total, 'candidate')}" * bool(total)
        if not total:
            return "Nothing was checked"
        if total == 1:
            return _TITLES[self.verdict]
        number = sum(report.verdict is self.verdict for report in self.reports)
        if self.verdict is Verdict.DIVERGED:
            return f"{number} of {total} candidates {'does' if number == 1 else 'do'} not agree"
        if self.verdict is Verdict.INCONCLUSIVE:
            return f"There is no answer for {number} of {total} candidates"
        return f"{'Both' if total == 2 else f'All {total}'} candidates agree with the reference"


def environment() -> dict[str, str]:
    """Describe this process, without naming the machine or its user: reports are passed on."""
    from importlib.metadata import PackageNotFoundError, version

    try:
        found = {"twinrun": version("twinrun")}
    except PackageNotFoundError:
        found = {}
    found["python"] = platform.python_version()
    for name in _LIBRARIES:
        if found_version := getattr(sys.modules.get(name), "__version__", None):
            found[name] = str(found_version)
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda and cuda.is_initialized():
        found["gpu"] = cuda.get_device_name()
    system = f"{platform.system()} {platform.machine()}"
    return found | {"system": system, "processors": str(os.cpu_count())}

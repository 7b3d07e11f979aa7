"""Reports on a terminal: the same words as `str(report)`, with colour where there is one."""

from collections.abc import Mapping
from typing import IO, TYPE_CHECKING

from twinrun._report import Report, Verdict
from twinrun._secrets import masked

if TYPE_CHECKING:
    from rich.text import Text

_COLOURS = {
    Verdict.IDENTICAL: "bold green",
    Verdict.ROUNDING: "bold green",
    Verdict.DIVERGED: "bold red",
    Verdict.INCONCLUSIVE: "bold yellow",
}


def harmless(text: str) -> str:
    """Names and messages come from users' code, and must not steer the terminal or leak."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in masked(text))


class Terminal:
    def __init__(self, stream: IO[str]) -> None:
        from rich.console import Console

        self._console = Console(
            file=stream, soft_wrap=True, highlight=False, markup=False, emoji=False
        )

    def _text(self, text: str, style: str = "") -> "Text":
        from rich.text import Text

        encoding = self._console.encoding
        return Text(harmless(text).encode(encoding, "backslashreplace").decode(encoding), style)

    def say(self, text: str = "", style: str = "") -> None:
        self._console.print(self._text(text, style))

    def report(self, report: Report) -> None:
        text = self._text(str(report))
        text.stylize(_COLOURS[report.verdict], 0, len(report.verdict))
        text.highlight_regex(r"(?m)^also", _COLOURS[report.verdict])
        text.highlight_regex(r"(?m)^  (note|took effect|would have found): .*$", "dim")
        self._console.print(text)

    def brief(self, report: Report) -> None:
        """One line, for an agreeing report among many."""
        text = self._text(
            f"{report.verdict.upper():<9}  {report.candidate}: "
            f"{'; '.join(report.coverage.evidence)}"
        )
        text.stylize(_COLOURS[report.verdict], 0, len(report.verdict))
        self._console.print(text)
        for note in report.notes:
            self.say(f"  note: {note}", "dim")

    def skipped(self, reasons: Mapping[str, str]) -> None:
        if reasons:
            self.say("Skipped:")
            self.table(reasons, indent="  ")

    def table(self, rows: Mapping[str, str], indent: str = "") -> None:
        width = max(map(len, rows), default=0)
        for name, text in rows.items():
            first = next(iter(text.splitlines()), "")
            self.say(f"{indent}{name:<{width}}  {first}".rstrip())

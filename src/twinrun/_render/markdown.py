"""Reports as Markdown, for a pull request or a CI summary. Users' text goes only into code."""

import re

from twinrun._render.document import Document
from twinrun._render.terminal import harmless
from twinrun._report import agrees, count, in_one_line

# GitHub takes 65,536 characters in a comment.
_LONGEST, _LONGEST_BLOCK, _LONGEST_CELL = 60_000, 6_000, 160


def to_markdown(document: Document) -> str:
    reports = document.worst_first
    parts = [f"### twinrun: {document.verdict.upper()}\n\n{document.title}.\n\n"]
    if len(reports) > 1:
        parts.append("| candidate | verdict | |\n|---|---|---|\n")
        for report in reports:
            verdict = report.verdict if agrees(report) else f"**{report.verdict}**"
            parts.append(_row(_cell(report.candidate), verdict, _cell(in_one_line(report))))
        parts.append("\n")
    parts += [_block(str(report)) for report in reports if len(reports) == 1 or not agrees(report)]
    if len(reports) > 1 and (fine := [str(report) for report in reports if agrees(report)]):
        parts.append(_folded("What the agreeing checks covered", "\n".join(fine)))
    if skipped := [f"{skipped.candidate}: {skipped.reason}" for skipped in document.skipped]:
        parts.append(_folded(f"{count(len(skipped), 'variant')} skipped", "\n".join(skipped)))
    versions = ", ".join(f"{name} {value}" for name, value in document.environment.items())
    if origin := "\n".join(filter(None, [document.commands, versions and f"# {versions}"])):
        parts.append(_folded("To run it again", origin))
    text = ""
    for part in parts:
        if len(text) + len(part) > _LONGEST:
            return f"{text}\nThe rest would not fit in a comment. The HTML report has it all.\n"
        text += part
    return text.rstrip() + "\n"


def _cut(text: str, most: int) -> str:
    text = harmless(text)
    return text if len(text) <= most else text[: most - 3] + "..."


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _block(text: str) -> str:
    fence = _fence(text := _cut(text, _LONGEST_BLOCK), 3)
    return f"{fence}text\n{text}\n{fence}\n\n"


def _folded(title: str, text: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{_block(text)}</details>\n\n"


def _cell(text: str) -> str:
    # Parsers disagree on a backslash before an escaped bar, so the two are kept apart.
    text = _cut(" ".join(text.split()), _LONGEST_CELL).replace("\\|", "\\ |").replace("|", r"\|")
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if text else ""


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |\n"

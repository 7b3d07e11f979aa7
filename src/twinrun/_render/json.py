"""Reports as strict JSON, and back. docs/cli.md describes the format."""

import json
import textwrap
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, NoReturn

from twinrun._detail import MARKS, OUTSIDE, Detail
from twinrun._errors import UsageError
from twinrun._messages import Note
from twinrun._render.document import Document
from twinrun._report import Phase, Report, Verdict, bytes_text

FORMAT = 1

_LARGEST = 256 << 20
_WRITE_ONE = "Give a file that --json wrote."


def to_json(document: Document) -> str:
    rest = {"format": FORMAT} | asdict(replace(document, reports=()))
    reports = textwrap.indent(",\n".join(map(_report_text, document.reports)), "    ")
    text = json.dumps(rest, indent=2)
    return text.replace('"reports": []', f'"reports": [\n{reports}\n  ]', 1) + "\n"


def _report_text(report: Report) -> str:
    """The detail is for a page, and takes one line."""
    text = json.dumps(asdict(replace(report, detail=None)), indent=2, allow_nan=False)
    return text.removesuffix("null\n}") + compact(report.detail) + "\n}"


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False, default=_fields_of)


def _fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)}


def report_from(data: Mapping[str, Any]) -> Report:
    import msgspec

    return msgspec.convert(data, Report)


def read(path: Path) -> Document:
    import msgspec

    data = _parsed(path)
    if not isinstance(data, dict) or "reports" not in data or type(data.get("format")) is not int:
        raise UsageError(f"{path} is JSON, but no report of twinrun's. {_WRITE_ONE}")
    if data["format"] != FORMAT:
        raise UsageError(
            f"{path} is in format {data['format']}, and this twinrun reads {FORMAT}. Upgrade it."
        )
    try:
        document = msgspec.convert(data, Document)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(
            f"{path} is damaged, or from a newer twinrun: {error}. {_WRITE_ONE}"
        ) from None
    document = replace(document, reports=tuple(map(_with_codes, document.reports)))
    if any(len(report.notes) != len(report.note_codes) for report in document.reports):
        raise UsageError(
            f"{path} is damaged: a report's notes do not fit their codes. {_WRITE_ONE}"
        )
    if any(
        bool(report.findings) != (report.verdict is Verdict.DIVERGED) for report in document.reports
    ):
        raise UsageError(f"{path} is damaged: a verdict does not fit its findings. {_WRITE_ONE}")
    if not all(_holds_together(report.detail) for report in document.reports if report.detail):
        raise UsageError(f"{path} is damaged: a report's detail does not fit. {_WRITE_ONE}")
    return document


def _with_codes(report: Report) -> Report:
    """Migrate a report that was written without codes. The page's title needs one of them."""
    codes = (Note.IGNORED if "ignored on request" in n else Note.UNKNOWN for n in report.notes)
    return replace(report, note_codes=report.note_codes or tuple(code.value for code in codes))


def _parsed(path: Path) -> Any:
    def refuse(word: str) -> NoReturn:
        raise ValueError(f"it holds {word}")

    def finite(text: str) -> float:
        return number if abs(number := float(text)) < float("inf") else refuse(text)

    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST + 1)
        if len(content) > _LARGEST:
            raise UsageError(f"{path} is over the limit of {bytes_text(_LARGEST)}. {_WRITE_ONE}")
        return json.loads(content, parse_constant=refuse, parse_float=finite)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. {_WRITE_ONE}") from None
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:
        why = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise UsageError(f"{path} is not strict JSON: {why}. {_WRITE_ONE}") from None


def _holds_together(detail: Detail) -> bool:
    phases, marks = {*Phase}, {*MARKS}
    return (
        1 <= detail.ranks <= 1 << 16
        and all(OUTSIDE <= row.module < len(detail.modules) for row in detail.rows)
        and all(row.phase in phases and marks.issuperset(row.marks) for row in detail.rows)
        and all(len(row.marks) == len(detail.columns) for row in detail.rows)
        and all(0 <= row < len(detail.rows) for row, _ in detail.missing)
        and all(0 <= close_up.row < len(detail.rows) for close_up in detail.close_ups)
    )

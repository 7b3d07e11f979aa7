"""Reports as one page that needs no network. The words are in its HTML; scripts only draw."""

import base64
import hashlib
from html import escape
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from twinrun import _report
from twinrun._render import matrix
from twinrun._render.document import Document, environment
from twinrun._render.json import compact
from twinrun._render.terminal import harmless
from twinrun._report import Report

_SCRIPTS = (
    "model",
    "drawing",
    "layers",
    "losses",
    "tokens",
    "tree",
    "closeup",
    "inspector",
    "main",
)
_NOTEBOOK_HEIGHT = 640


def to_html(document: Document) -> str:
    style = _file("page.css")
    script = '"use strict";\n' + "\n".join(_file(f"{name}.js") for name in _SCRIPTS)
    reports = document.worst_first
    data = [
        {
            "detail": report.detail,
            "verdict": report.verdict,
            "findings": [(f.phase, f.where, f.tensor) for f in report.findings],
            "crashed": any(f.exception for f in report.findings),
        }
        for report in reports
    ]
    templates = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.from_string(_file("page.html")).render(
        document=document,
        reports=reports,
        words=_report,
        matrix=matrix,
        style=Markup(style),
        script=Markup(script),
        data=Markup(compact(data).replace("<", "\\u003c")),
        # Even a name that escaped could then neither run nor fetch anything.
        policy=f"default-src 'none'; img-src data:; style-src {_hash(style)}; "
        f"script-src {_hash(script)}",
    )


def in_notebook(report: Report) -> str:
    """A frame keeps the page's styles and scripts apart from the notebook's."""
    call = report.detail and report.detail.call
    page = to_html(Document(reports=(report,), command=call or None, environment=environment()))
    return (
        f'<iframe title="twinrun: {report.verdict}" sandbox="allow-scripts" width="100%" '
        f'height="{_NOTEBOOK_HEIGHT}" style="border: 0; resize: vertical" '
        f'srcdoc="{escape(page)}"></iframe>'
    )


def _file(name: str) -> str:
    return files("twinrun._render").joinpath("page").joinpath(name).read_text(encoding="utf-8")


def _shown(value: Any) -> Any:
    return harmless(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

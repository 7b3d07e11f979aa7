"""Reasons and notes have codes, which survive the JSON and are all in the docs."""

import json
import re
import time
from pathlib import Path

import pytest
import torch
from helpers import case, edited, net, setting, wrap

import twinrun
from twinrun._messages import Note, Reason
from twinrun._render.json import read

ROOT = Path(__file__).parent.parent


def test_the_docs_list_each_code_and_the_source_gives_each():
    listed = re.findall(r"(?m)^\| `([\w-]+)` \|", (ROOT / "docs/codes.md").read_text())
    assert listed == [code.value for code in (*Reason, *Note)]
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    names = (f"{type(code).__name__}.{code.name}" for code in (*Reason, *Note))
    assert [name for name in names if not re.search(rf"\b{name}\b", source)] == []


def changed(function):
    return edited(case(), wrap("a.act", function))


@pytest.mark.parametrize(
    ("reference", "candidate", "code"),
    [
        (case(), "accumulate:1", "no-effect"),
        (case(), "channels-last", "no-effect"),
        (case(), "accumulate:7", "batch-not-splittable"),
        (case(), "cuda:99", "cannot-run"),
        (case(), case(loss=None, optimizer=None), "nothing-compared"),
        (changed(lambda forward, x: x @ x), "repeat", "reference-fails"),
        (changed(lambda forward, x: x * torch.nan), "repeat", "reference-not-finite"),
        (
            changed(lambda forward, x: x * (time.time_ns() % 999_983)),
            "repeat",
            "reference-not-repeatable",
        ),
    ],
)
def test_each_cause_has_its_code(reference, candidate, code):
    report = twinrun.compare(reference, candidate, steps=1)
    assert (report.verdict, report.reason_code) == ("inconclusive", code), str(report)
    assert type(report.reason) is type(report.reason_code) is str


def test_notes_and_their_codes_keep_step():
    wrong = edited(case(), setting("a.norm", eps=1e-2))
    report = twinrun.compare(case(), wrong, ignore=["a.norm", "nowhere"], steps=1)
    notes = dict(zip(report.note_codes, report.notes, strict=True))
    assert report.reason_code is None
    assert "a.norm" in notes["ignored"] and "nowhere" in notes["unused-ignore"]


def test_only_a_crash_has_an_exception():
    crash = twinrun.compare(case(), changed(lambda forward, x: x @ x), steps=1)
    assert crash.findings[0].exception.startswith("RuntimeError")
    wrong = twinrun.compare(case(), changed(lambda forward, x: x), steps=1)
    assert wrong.findings[0].exception is None


def test_a_secret_in_an_exception_is_masked():
    def model():
        raise OSError("no answer from https://me:hunter2secret@example.com/weights")

    report = twinrun.compare(case(model=net), case(model=model), steps=1)
    assert "OSError" in report.findings[0].exception and "hunter2secret" not in repr(report)


def test_the_json_has_the_codes(cli, write):
    against = "--against", "accumulate:1", "--against", "repeat", "--ignore", "nowhere"
    cli("check", write("case.py"), *against, "--json", "r.json")
    first, second = json.loads(Path("r.json").read_text())["reports"]
    assert first["reason_code"] == "no-effect" and second["note_codes"] == ["unused-ignore"]
    assert read(Path("r.json")).reports[1].note_codes == ("unused-ignore",)


def test_a_report_without_codes_keeps_its_notes_and_its_title(tmp_path):
    saved = json.loads((ROOT / "tests/samples/report_format_1.json").read_text())
    notes = ["differences ignored on request: a.norm", "ran uncompiled: b"]
    saved["reports"] = [
        saved["reports"][0] | {"verdict": "rounding", "findings": [], "notes": notes}
    ]
    assert "note_codes" not in saved["reports"][0]
    (path := tmp_path / "old.json").write_text(json.dumps(saved))
    (report,) = (document := read(path)).reports
    assert (report.notes, report.note_codes) == (tuple(notes), ("ignored", "unknown"))
    assert document.title.endswith("apart from what was ignored")

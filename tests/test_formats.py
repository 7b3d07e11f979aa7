"""Saved reports, JUnit XML and Markdown."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from junitparser import Error, Failure, JUnitXml, Skipped
from markdown_it import MarkdownIt
from test_cli import WRONG_EPS

from twinrun import Finding, Phase, Report, Verdict
from twinrun._check import running
from twinrun._render import document
from twinrun._render.document import Document
from twinrun._render.html import to_html
from twinrun._render.json import read, to_json
from twinrun._render.junit import to_junit
from twinrun._render.markdown import to_markdown

SAMPLE = Path(__file__).with_name("samples") / "detailed_report_format_1.json"
FORMATS = "--html", "r.html", "--markdown", "r.md", "--junit", "r.xml"
BITS = [
    "`",
    "```",
    "|",
    "\\",
    "\n",
    "\r",
    "<b>",
    "</details>",
    "[a](b)",
    "@me",
    "]]>",
    "\0",
    "\ud800",
]
texts = st.lists(st.sampled_from([*BITS, "a", " ", '"reports": []'])).map("".join)


@pytest.fixture
def checked(cli, write):
    against = [f"--against={own}" for own in (write("b.py", WRONG_EPS), "repeat", "channels-last")]
    return cli("check", write("a.py"), *against, "--json", "r.json", *FORMATS)


def test_a_saved_report_gives_the_same_words_and_files(cli, checked):
    first = {name: Path(name).read_bytes() for name in FORMATS[1::2]}
    for name in first:
        Path(name).unlink()
    done = cli("report", "r.json", *FORMATS)
    assert (checked.returncode, done.returncode) == (1, 0)
    assert done.stdout.startswith(checked.stdout)
    assert {name: Path(name).read_bytes() for name in first} == first


def test_junit_has_a_test_for_each_candidate_and_no_answer_is_no_pass(checked):
    (suite,) = JUnitXml.fromfile("r.xml")
    results = {case.name: [*map(type, case.result)] for case in suite}
    assert results == {"b.py": [Failure], "repeat": [], "channels-last": [Error]}
    assert (suite.tests, suite.failures, suite.errors) == (3, 1, 1)
    assert "eps 1e-05 -> 1e-06" in next(iter(suite)).result[0].text


def test_skips_alone_are_no_pass():
    only = Document(reports=(), skipped=(document.Skipped("cuda", "no device"),))
    (suite,) = JUnitXml.fromstring(to_junit(only).encode())
    assert [type(case.result[0]) for case in suite] == [Skipped, Error]
    assert all("Nothing was checked" in write(only) for write in (to_html, to_markdown))


def test_markdown_has_a_table_and_the_findings(checked):
    page = MarkdownIt("commonmark").enable("table").render(Path("r.md").read_text())
    assert page.count("<tr>") == 4 and "eps 1e-05 -&gt; 1e-06" in page
    assert "twinrun check a.py --against=b.py" in page


def test_a_check_that_is_cut_short_does_not_read_as_agreement(cli, write, monkeypatch):
    def report_on(request, candidate, progress, plain=running.report_on):
        if candidate.name != "repeat":
            raise KeyboardInterrupt
        return plain(request, candidate, progress)

    monkeypatch.setattr(running, "report_on", report_on)
    cli("check", write("a.py"), "--against=repeat", "--against=bfloat16", *FORMATS)
    assert all("cut short" in Path(name).read_text() for name in FORMATS[1::2])
    assert JUnitXml.fromfile("r.xml").errors == 1


def test_an_earlier_report_is_kept_and_is_named(cli, checked, write):
    before = Path("r.md").read_text()
    done = cli("check", "a.py", "--against", write("broken.py", "def ("), "--markdown", "r.md")
    assert done.returncode == 2 and "left from an earlier run: r.md" in done.stderr
    assert Path("r.md").read_text() == before


def test_the_title_says_that_something_was_ignored(cli, write):
    cli("check", write("a.py"), "--against", write("b.py", WRONG_EPS), "--ignore=1", *FORMATS)
    assert "agree, apart from what was ignored" in Path("r.md").read_text()


def saying(text):
    finding = Finding(step=0, phase=Phase.FORWARD, where=text, details=(text,), source=text)
    wrong = Report(candidate=text, verdict=Verdict.DIVERGED, reason=text, findings=(finding,))
    fine = replace(wrong, verdict=Verdict.ROUNDING, findings=(), notes=(text,), note_codes=("a",))
    skipped = (document.Skipped(text, text),)
    return Document(reports=(wrong, fine), skipped=skipped, command=text, environment={text: text})


def outline(markdown):
    """Everything in it but code."""
    tokens = MarkdownIt("commonmark").enable("table").parse(markdown)
    flat = [own for token in tokens for own in token.children or [token]]
    return [(own.type, "" if own.type in ("fence", "code_inline") else own.content) for own in flat]


@given(texts.map("a{}a".format))
def test_any_text_stays_text(tmp_path_factory, text):
    assert outline(to_markdown(saying(text))) == outline(to_markdown(saying("a")))
    assert JUnitXml.fromstring(to_junit(saying(text)).encode()).tests == 3
    assert to_html(saying(text)).encode().count(b"<b>") == to_html(saying("a")).count("<b>")
    (path := tmp_path_factory.mktemp("saved") / "r.json").write_text(to_json(saying(text)))
    assert read(path) == saying(text)


def test_markdown_fits_a_comment():
    many = replace(long := saying("word " * 1500), reports=long.reports * 20)
    assert len(text := to_markdown(many)) < 65_536 and "would not fit" in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_windows_saved_again_reads(tmp_path, encoding):
    data = json.loads(SAMPLE.read_text())
    data["reports"][0]["of a later release"] = data["reports"][0]["findings"][0]["too"] = 1
    (path := tmp_path / "r.json").write_text(json.dumps(data, indent=4), encoding, newline="\r\n")
    assert to_html(read(path)) == to_html(read(SAMPLE))


@pytest.mark.parametrize(
    "edit, words",
    [
        (lambda text: text[:500], "not strict JSON"),
        (lambda text: "", "not strict JSON"),
        (lambda text: "[" * 100_000, "nested too deeply"),
        (lambda text: "[]", "no report of twinrun's"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2"),
        (lambda text: text.replace('"step": 0', '"step": NaN'), "holds NaN"),
        (lambda text: text.replace('"step": 0', '"step": "0"'), "findings[0].step"),
        (lambda text: text.replace('"diverged"', '"fine"'), "reports[0].verdict"),
        (lambda text: text.replace('"diverged"', '"identical"'), "does not fit its findings"),
        (lambda text: text.replace('"rows":[[', '"rows":[[99'), "does not fit"),
    ],
)
def test_a_damaged_report_is_refused(cli, write, edit, words):
    done = cli("report", write("r.json", start=edit(SAMPLE.read_text())), "--html", "r.html")
    assert done.returncode == 2 and words in done.stderr and not Path("r.html").exists()


@pytest.mark.parametrize(
    "words, why",
    [
        (["report", "gone.json"], "cannot be read"),
        (["report", "r.json", "--html", "r.json"], "would overwrite an input"),
        (["check", "a.py", "--html", "r", "--junit", "./r"], "both name"),
        (["diff", "r.json", "a.py", "--markdown", "no/r.md"], "there is no folder"),
    ],
)
def test_files_are_checked_before_the_work(cli, write, words, why):
    write("a.py"), write("r.json", start="{}")
    done = cli(*words)
    assert done.returncode == 2 and why in done.stderr and Path("r.json").read_text() == "{}"

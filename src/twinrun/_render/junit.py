"""Reports as JUnit XML: one test for each candidate."""

from xml.etree import ElementTree as XML

from twinrun._render.document import Document
from twinrun._render.terminal import harmless
from twinrun._report import Verdict, agrees, in_one_line


def to_junit(document: Document) -> str:
    """An inconclusive report is an error, since a skip would pass for agreement."""
    root = XML.Element("testsuites", name="twinrun")
    suite = _add(root, "testsuite", name=document.command or "twinrun")
    properties = _add(suite, "properties")
    for name, value in document.environment.items():
        _add(properties, "property", name=name, value=value)
    for report in document.reports:
        case = _add(suite, "testcase", classname="twinrun", name=report.candidate)
        kind = "failure" if report.verdict is Verdict.DIVERGED else "error"
        about = {} if agrees(report) else {"type": report.verdict, "message": in_one_line(report)}
        _add(case, kind if about else "system-out", **about).text = harmless(str(report))
    for skipped in document.skipped:
        case = _add(suite, "testcase", classname="twinrun", name=skipped.candidate)
        _add(case, "skipped", message=skipped.reason)
    if document.cut_short or not document.reports:
        case = _add(suite, "testcase", classname="twinrun", name="the whole check")
        _add(case, "error", type=Verdict.INCONCLUSIVE, message=document.title)
    counted = {"tests": "testcase", "failures": "*/failure", "errors": "*/error"}
    for name, path in (counted | {"skipped": "*/skipped"}).items():
        suite.set(name, str(len(suite.findall(path))))
        root.set(name, suite.attrib[name])
    XML.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{XML.tostring(root, "unicode")}\n'


def _add(parent: XML.Element, tag: str, **attributes: str) -> XML.Element:
    return XML.SubElement(
        parent, tag, {name: harmless(value) for name, value in attributes.items()}
    )

"""The marker that runs a test under many variants, and the fixture for golden traces."""

import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from twinrun import _testing
from twinrun._errors import Disagreement
from twinrun._pytest.golden import FLAG, WRITTEN, AssertGolden

_MARKER = (
    "twinrun(*variants): run the test once for each variant, which it takes as `variant`, and "
    "skip those that do not apply; with none, for every variant"
)
# What Hypothesis raises when every example was turned down.
_NO_EXAMPLES = ("Unsatisfiable", "FailedHealthCheck")
# PyTorch logs these empty lines for a tool of its own, and pytest would bury the report in them.
_TRACE_LINES = re.compile(r"^.*DEBUG.*torch\.__trace:.*\n?", re.MULTILINE)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("twinrun").addoption(
        FLAG, action="store_true", help="Write the golden traces that are missing or differ."
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if (marker := metafunc.definition.get_closest_marker("twinrun")) is None:
        return
    test = metafunc.definition.name
    if marker.kwargs or not all(isinstance(name, str) for name in marker.args):
        fix = 'Name each one, as in @pytest.mark.twinrun("float64", "channels-last").'
        pytest.fail(f"{test}: the twinrun marker takes only variants. {fix}", pytrace=False)
    if "variant" in metafunc.fixturenames:
        metafunc.parametrize("variant", marker.args or _every_variant(metafunc.definition.path))
    elif marker in metafunc.definition.own_markers:
        fix = "Add the argument `variant`, and pass it to twinrun.assert_same."
        pytest.fail(f"{test} has the twinrun marker and takes no variant. {fix}", pytrace=False)


def _every_variant(test: Path) -> list[str]:
    """List the variants of each framework that a test's file imports, or else PyTorch's."""
    from twinrun._backends.detection import backends_in
    from twinrun._backends.registry import TORCH
    from twinrun._check.request import swept_variants

    return [
        *dict.fromkeys(v for each in backends_in(test) or [TORCH] for v in swept_variants(each))
    ]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    marker = item.get_closest_marker("twinrun")
    _testing.current = _testing.Outcomes(sweeping=bool(marker and not marker.args))
    try:
        return (yield)
    finally:
        _testing.current.sweeping = False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report, outcomes = (yield), _testing.current
    error = call.excinfo.value if call.excinfo and call.when == "call" else None
    if isinstance(error, Disagreement):
        kept = ((title, _TRACE_LINES.sub("", text)) for title, text in report.sections)
        report.sections = [(title, text) for title, text in kept if text]
    if error is None or not outcomes.declined:
        return report
    declined = outcomes.declined[-1]
    reason = f"{declined.candidate}: {declined.reason.splitlines()[0]}"
    starved = type(error).__name__ in _NO_EXAMPLES
    skips = isinstance(error, _testing.Inapplicable) or (starved and not outcomes.judged)
    if skips and item.get_closest_marker("twinrun"):
        path, line, _ = item.reportinfo()
        report.outcome, report.longrepr = "skipped", (str(path), (line or 0) + 1, reason)
    elif starved:
        report.sections.append(("twinrun turned examples down", reason))
    return report


@pytest.fixture
def assert_golden(request: pytest.FixtureRequest) -> AssertGolden:
    """Check a case against the golden trace that is kept beside the test."""
    return AssertGolden(request)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = (r for kind in terminalreporter.stats.values() for r in kind)
    properties = (p for r in reports for p in getattr(r, "user_properties", ()))
    if written := sorted({value for name, value in properties if name == WRITTEN}):
        terminalreporter.section("twinrun wrote golden traces")
        for path in written:
            terminalreporter.line(path)

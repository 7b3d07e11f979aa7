"""Where a test keeps its golden traces, and the function that it gets to check them."""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import pytest

from twinrun._api import CaseLike
from twinrun._errors import Disagreement, UsageError, short_path
from twinrun._report import Report, agrees

__tracebackhide__ = True

FLAG = "--twinrun-update"
WRITTEN = "twinrun wrote"
_LONGEST_NAME = 80


class AssertGolden:
    def __init__(self, request: pytest.FixtureRequest) -> None:
        self._test, self._update = request.node, bool(request.config.getoption(FLAG))
        self._calls = 0

    def __call__(
        self, case: CaseLike, *, steps: int = 3, seed: int = 0, ignore: Iterable[str] = ()
    ) -> Report:
        from twinrun._check import golden
        from twinrun._check.request import make_request
        from twinrun._trace.golden import Unreadable

        self._calls += 1
        path = self._path()
        try:
            request = make_request(case, steps, seed, None, ignore, None)
            report, written = golden.check(request, path, self._update)
        except Unreadable as error:
            raise UsageError(f"{error} Write it with `pytest {FLAG}`, and commit it.") from None
        except UsageError as error:
            raise error.with_traceback(None) from None
        if written:
            self._test.user_properties.append((WRITTEN, short_path(str(path))))
        if not agrees(report):
            advice = f"If the change is meant, run `pytest {FLAG}`." * bool(report.coverage.steps)
            raise Disagreement(report, advice)
        return report

    def _path(self) -> Path:
        name = self._test.nodeid.partition("::")[2].replace("::", ".")
        # pytest-xdist adds the name of a test's group.
        name = re.sub(r"@[^\]]*$", "", name) + (f".{self._calls}" if self._calls > 1 else "")
        plain = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-")[:_LONGEST_NAME]
        if plain != name:
            plain += f"-{zlib.crc32(name.encode()):08x}"
        file: Path = self._test.path
        return file.parent / "golden" / file.stem / f"{plain}.json"

"""Reports as strict JSON. docs/cli.md describes the format."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict

from twinrun._report import Report

FORMAT = 1


def to_json(reports: Iterable[Report], skipped: Mapping[str, str]) -> str:
    document = {
        "format": FORMAT,
        "reports": [asdict(report) for report in reports],
        "skipped": [{"candidate": name, "reason": reason} for name, reason in skipped.items()],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"

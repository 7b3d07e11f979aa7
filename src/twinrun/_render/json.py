"""Reports as strict JSON. docs/cli.md describes the format."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from twinrun._report import Coverage, Finding, Phase, Report, Verdict

FORMAT = 1


def to_json(reports: Iterable[Report], skipped: Mapping[str, str]) -> str:
    document = {
        "format": FORMAT,
        "reports": [asdict(report) for report in reports],
        "skipped": [{"candidate": name, "reason": reason} for name, reason in skipped.items()],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def report_from(data: Mapping[str, Any]) -> Report:
    """One report as this release writes it."""

    def fields(part: Mapping[str, Any], **changed: Any) -> dict[str, Any]:
        return {k: tuple(v) if isinstance(v, list) else v for k, v in part.items()} | changed

    findings = tuple(Finding(**fields(f, phase=Phase(f["phase"]))) for f in data["findings"])
    phases = tuple(map(Phase, data["coverage"]["phases"]))
    coverage = Coverage(**fields(data["coverage"], phases=phases))
    verdict = Verdict(data["verdict"])
    return Report(**fields(data, verdict=verdict, coverage=coverage, findings=findings))

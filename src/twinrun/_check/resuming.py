"""`reload` and `resume`: record the case as it trains and saves, and replay from the checkpoint."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from twinrun._backends.shared.saving import Reload, Saving
from twinrun._backends.torch.case_script import order
from twinrun._check.as_script import Scripts, parallel_of
from twinrun._check.way import Way
from twinrun._compare import paths
from twinrun._compare.resumed import ONE_BATCH_SIZE, with_checkpoint
from twinrun._compare.sides import Options, failure_finding
from twinrun._judge.verdict import OTHERS_AGREE, diverged, with_findings
from twinrun._report import Finding, Phase, Report, add_notes, count
from twinrun._side import Failure


def check(saver: Way, loader: Way, saving: Saving, seed: int, options: Options) -> Report:
    """The two ways differ at most in their number of ranks."""
    span, ranks = saving.span(options.steps), [parallel_of(way) for way in (saver, loader)]
    usual = ranks[0].format if ranks[0] else "torch"
    how = order.Saving(saving.format or None, usual, isinstance(saving, Reload))
    options = replace(options, exact=saver == loader)
    with tempfile.TemporaryDirectory(prefix="twinrun-") as scratch:
        scripts = Scripts(Path(scratch), seed, span, options, (saver, loader), how)
        return _Check(scripts, (saver, loader), span[0], how.reloads).report()


class _Check:
    def __init__(self, scripts: Scripts, ways: tuple[Way, Way], stop: int, reloads: bool) -> None:
        self._scripts, self._ways, self._stop, self._reloads = scripts, ways, stop, reloads

    def _finding(self, text: str, tensor: str | None = None) -> Finding:
        where, step = tensor and paths.parent(tensor), self._stop
        return Finding(step=step, phase=Phase.STATE, where=where, tensor=tensor, details=(text,))

    def report(self) -> Report:
        failed = self._scripts.record(self._ways[0], order.SAVES, "training and saving")
        saved = self._scripts.messages
        if "checkpoint fails" in saved:
            return diverged(self._finding(saved["checkpoint fails"]))
        if failed:
            return failed
        report = self._resumed()
        if "saving changed" in saved:
            name, slot = saved["saving changed"]
            text = f"saving changed {paths.join(name, slot)} in the run that went on"
            others = report.reason if report.findings else OTHERS_AGREE
            report = with_findings(report, (self._finding(text, name), *report.findings), others)
        return self._described(report, saved)

    def _resumed(self) -> Report:
        report = self._scripts.replay(
            self._ways[1], order.LOADS, self._stop, "loading and going on"
        )
        if text := self._scripts.messages.get("checkpoint fails"):
            return diverged(self._finding(text))
        if text := self._scripts.messages.get("fails"):
            finding = failure_finding(self._stop, Failure(Phase.STATE, None, text))
            return report if report.findings else with_findings(report, [finding])
        lost = [f for f in report.findings if (f.step, f.phase) == (self._stop, Phase.STATE)]
        if lost or not report.findings:
            return report
        # One changed bit counts only if the case gives the same bits with no checkpoint between.
        return self._scripts.unsteady(self._ways[0], ", even without a checkpoint") or report

    def _described(self, report: Report, saved: dict[str, Any]) -> Report:
        ranks = [f" on {count(w.ranks, 'rank')}" if w.ranks else "" for w in self._ways]
        how = f"saved before step {self._stop}{ranks[0]} through {saved['format']}, and loaded"
        how += f"{ranks[1]} in fresh processes" if ranks[1] else " in a fresh process"
        if self._reloads and "batch size" in saved:
            how += f"; it also ran at batch size {saved['batch size']}"
        elif self._reloads:
            report = add_notes(report, ONE_BATCH_SIZE)
        return with_checkpoint(report, how)

"""`reload` and `resume`: record the case as it trains and saves, and replay from the checkpoint."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from twinrun._case import Case
from twinrun._check.scripts.launch import InnerFault
from twinrun._check.scripts.record import record
from twinrun._check.scripts.replay import Replay, replay
from twinrun._drivers import paths
from twinrun._drivers.recorded.recording import Wanted
from twinrun._drivers.sides import Options
from twinrun._errors import Unavailable, UsageError
from twinrun._frameworks.torch import variants
from twinrun._frameworks.torch.resuming import order
from twinrun._frameworks.torch.variants.saving import Reload, Saving
from twinrun._report import Finding, Phase, Report, Verdict, agrees
from twinrun._spec import Spec
from twinrun._trace.folder import Reader

NAMES = ("reload", "resume")
_SCRIPT = "twinrun._frameworks.torch.resuming.script"
_UNSEEN = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def check(
    case: Case | Path, specs: Sequence[Spec], saving: Spec, seed: int, options: Options
) -> Report:
    variant = variants.make(saving)
    assert isinstance(variant, Saving)
    with tempfile.TemporaryDirectory(prefix="twinrun-") as scratch:
        span, reloads = variant.span(options.steps), isinstance(variant, Reload)
        todo = order.Order(case, tuple(specs), seed, variant.format, *span, reloads, Path(scratch))
        return _Check(todo, options).report()


class _Check:
    def __init__(self, todo: order.Order, options: Options) -> None:
        self._todo, self._options = todo, options
        self._blank = Report(candidate="", verdict=Verdict.INCONCLUSIVE, reason="")
        self._trace = todo.folder / "trace"

    def _command(self, role: str, doing: str) -> list[str]:
        if self._options.progress:
            self._options.progress(0 if role == "saves" else self._todo.stop, doing)
        order.write(self._todo, path := self._todo.folder / "order")
        return [sys.executable, "-m", _SCRIPT, str(path), role]

    def _messages(self, role: str) -> dict[str, Any]:
        path = self._todo.folder / f"{role}.json"
        found = json.loads(path.read_bytes()) if path.exists() else {"fails": "its process died"}
        if "usage" in found:
            raise UsageError(found["usage"])
        if "unavailable" in found:
            raise Unavailable(found["unavailable"])
        return dict(found)

    def _finding(self, text: str, tensor: str | None = None) -> Finding:
        where = tensor and paths.parent(tensor)
        step = self._todo.stop
        return Finding(step=step, phase=Phase.STATE, where=where, tensor=tensor, details=(text,))

    def report(self) -> Report:
        wanted = Wanted(self._trace, self._todo.stop, self._todo.end, light=False)
        done = record(self._command("saves", "training and saving"), wanted, False, **_UNSEEN)
        if done.interrupted:
            raise KeyboardInterrupt
        if done.fault:
            raise InnerFault(done.fault)
        saved = self._messages("saves")
        if "checkpoint fails" in saved:
            return _diverged(self._blank, self._finding(saved["checkpoint fails"]))
        if "fails" in saved:
            return replace(self._blank, reason=f"the reference fails\n{saved['fails']}")
        if done.refusal:
            raise UsageError(f"The check stopped: {done.refusal}.")
        self._todo = replace(self._todo, end=self._todo.stop + done.steps)
        report = self._resumed()
        if "saving changed" in saved:
            name, slot = saved["saving changed"]
            text = f"saving changed {paths.join(name, slot)} in the run that went on"
            report = _diverged(report, self._finding(text, name), first=True)
        return self._described(report, saved)

    def _replayed(self, role: str, first: int, doing: str) -> Report:
        command = self._command(role, doing)
        spared = (str(self._todo.folder),)
        request = Replay(self._trace, command, first, self._options.ignore, {}, True, spared)
        return replay(request, Reader(self._trace), **_UNSEEN)

    def _resumed(self) -> Report:
        report = self._replayed("loads", self._todo.stop, "loading and going on")
        loaded = self._messages("loads")
        if text := loaded.get("checkpoint fails"):
            return _diverged(self._blank, self._finding(text))
        if text := loaded.get("fails"):
            finding = self._finding(f"the candidate fails where the reference runs: {text}")
            return _diverged(report, replace(finding, step=finding.step + report.coverage.steps))
        lost = [f for f in report.findings if (f.step, f.phase) == (self._todo.stop, Phase.STATE)]
        if lost or not report.findings:
            return report
        # One changed bit counts only if the case gives the same bits with no checkpoint between.
        control = self._replayed("repeats", 0, "seeing whether the case repeats")
        if not control.findings:
            return report
        reason = (
            f"the reference does not repeat, even without a checkpoint: {control.findings[0]}\n"
            "Look for an unseeded generator, a clock, or a kernel that is not deterministic."
        )
        return replace(self._blank, reason=reason)

    def _described(self, report: Report, saved: dict[str, Any]) -> Report:
        how = f"saved before step {self._todo.stop} through {saved['format']}"
        how += ", and loaded in a fresh process"
        notes = [note for note in report.notes if not note.startswith("the script begins")]
        if self._todo.reloads and "batch size" in saved:
            how += f"; it also ran at batch size {saved['batch size']}"
        elif self._todo.reloads:
            notes.append("the case does not run at another batch size, so that was left out")
        notes += [] if agrees(report) else [f"it was {how}"]
        return replace(report, coverage=replace(report.coverage, evidence=(how,)), notes=(*notes,))


def _diverged(report: Report, finding: Finding, first: bool = False) -> Report:
    findings = (finding, *report.findings) if first else (*report.findings, finding)
    reason = "the comparison could go no further"
    if first:
        reason = report.reason if report.findings else "all the others agree"
    return replace(report, verdict=Verdict.DIVERGED, reason=reason, findings=findings)

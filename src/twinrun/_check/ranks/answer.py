"""The answer of a replay on ranks. The host of rank 0 judges, and the others are told."""

import importlib.util
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from twinrun._check.ranks import first_failure
from twinrun._check.ranks.exchange import GRACE, TICK, Exchange
from twinrun._check.ranks.supervising import Supervisor
from twinrun._check.scripts.launch import raise_inner
from twinrun._compare.ranks.judge import Together, merged
from twinrun._compare.sides import Options
from twinrun._errors import UsageError
from twinrun._judge.verdict import diverged, inconclusive
from twinrun._messages import Message
from twinrun._render.json import report_from
from twinrun._report import Finding, Report, Verdict, on_ranks, with_detail
from twinrun._trace.folder import Reader


def _wait(done: Callable[[], object], beat: Callable[[], bytes], seconds: float) -> None:
    """Wait until done, for as long as the beat changes and then for `seconds`."""
    latest, since = beat(), time.monotonic()
    while not done() and time.monotonic() - since < seconds:
        time.sleep(TICK)
        if latest != (latest := beat()):
            since = time.monotonic()


@contextmanager
def _beating(exchange: Exchange) -> Iterator[None]:
    def beat() -> None:
        while not done.wait(1):
            exchange.beat("judge")

    done = threading.Event()
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def leaving(supervisor: Supervisor, host: str) -> Iterator[None]:
    """The exchange goes once every host has read it."""
    try:
        yield
    finally:
        if exchange := supervisor.exchange:
            (exchange.folder / f"host-{host}").unlink(missing_ok=True)
            if 0 in supervisor.ranks:
                _wait(lambda: not any(exchange.folder.glob("host-*")), bytes, 2 * GRACE)
            if 0 in supervisor.ranks or not any(exchange.folder.glob("host-*")):
                shutil.rmtree(exchange.folder, ignore_errors=True)


def standing_of(
    supervisor: Supervisor, trace: Reader, name: str, options: Options, timeout: float
) -> dict[str, Any]:
    """Give all ranks' answer, in the form in which one process gives its own."""
    exchange, ranks = supervisor.exchange, range(supervisor.size)
    assert exchange
    if 0 not in supervisor.ranks:
        _wait(lambda: exchange.has("answer"), lambda: exchange.latest_beat("judge"), timeout)
        if found := exchange.get("answer"):
            return dict(found)

    def is_settled(rank: int) -> bool:
        return bool(exchange.standing(rank)["over"] or exchange.has(f"gone-{rank}"))

    with _beating(exchange):
        patience = 0 if len(supervisor.ranks) == len(ranks) else 3 * GRACE
        _wait(lambda: all(map(is_settled, ranks)), lambda: exchange.latest_beat("hosts"), patience)
        for kind, why in filter(None, (exchange.get(f"broken-{rank}") for rank in ranks)):
            if kind == "limit":
                undecided = inconclusive(Message(**why), name)
                return {"report": asdict(undecided), "step": 0, "over": True}
            raise_inner(kind, why)
        standings = [exchange.standing(rank) for rank in ranks]
        ending = first_failure.ending(exchange, len(ranks), timeout)
        if ending and ending.where not in trace.header.structure.modules:
            ending = replace(ending, where=None)
        ending = on_ranks(ending, ()) if ending and len(ranks) == 1 else ending
        report = _report(exchange, trace, standings, ending, name, options)
        over = bool(ending) or all(standing["over"] for standing in standings)
        step = min(standing["step"] for standing in standings)
        exchange.put(
            "answer", found := {"report": report and asdict(report), "step": step, "over": over}
        )
    return found


def _report(
    exchange: Exchange,
    trace: Reader,
    standings: list[dict[str, Any]],
    ending: Finding | None,
    name: str,
    options: Options,
) -> Report | None:
    of_ranks = {n: report_from(s["report"]) for n, s in enumerate(standings) if s["report"]}
    if len(of_ranks) == len(standings) and all(r.coverage.steps for r in of_ranks.values()):
        if importlib.util.find_spec("torch") is None:
            raise UsageError(
                "Ranks are judged in twinrun's own process, which has no PyTorch. Install twinrun "
                "in the script's environment."
            )
        from twinrun._backends.torch.script.together import play_together

        judge = Together(trace, Reader(exchange.steps), play_together, options)
        return judge.answer(name, of_ranks, ending)
    if findings := (*merged(of_ranks, len(standings)), *filter(None, [ending])):
        return with_detail(diverged(*findings, candidate=name), ranks=len(standings))
    return next((r for r in of_ranks.values() if r.verdict is Verdict.INCONCLUSIVE), None)

"""Which rank ended a run early. The others then fail too, or are killed, and are not to blame."""

import linecache
import re
from typing import NamedTuple

from twinrun._check.ranks.exchange import Exchange
from twinrun._compare.sides import failure_finding
from twinrun._errors import is_own_code, short_path
from twinrun._report import Finding, Phase, on_ranks, rank_names
from twinrun._side import Failure

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by|Broken pipe|Timed out waiting|(Read|Write) error|ncclRemoteError"
    r"|NCCL communicator was aborted|remote process exited|Dist(Network|Store)Error"
)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_TORCH = re.compile(r"[/\\]torch[/\\]")
_WAITS = re.compile(r"[/\\]torch[/\\](distributed|autograd|nn[/\\]parallel)[/\\]")
_PHASES = {"autograd": Phase.BACKWARD, "optim": Phase.UPDATE, "modules": Phase.FORWARD}
_FRAMES_SHOWN = 4


class _Frame(NamedTuple):
    file: str
    line: int
    name: str


def _frames(stack: str) -> list[_Frame]:
    """Parse the main thread's frames, which are listed last. The innermost comes first."""
    main = re.split(r"(?m)^(?:Current thread|Thread) ", stack)[-1]
    return [_Frame(file, int(line), name) for file, line, name in _FRAME.findall(main)]


def _is_users(frame: _Frame) -> bool:
    return not (is_own_code(frame.file) or _TORCH.search(frame.file) or frame.file.startswith("<"))


def _waits(frames: list[_Frame]) -> bool:
    inner = frames[: next((n for n, frame in enumerate(frames) if _is_users(frame)), len(frames))]
    return any(_WAITS.search(frame.file) or frame.name == "wait_to_stop" for frame in inner)


def _phase(frames: list[_Frame]) -> Phase:
    folders = (
        re.split(r"[/\\]", frame.file)[-2:][0] for frame in frames if _TORCH.search(frame.file)
    )
    return next((_PHASES[folder] for folder in folders if folder in _PHASES), Phase.STATE)


def _place(frames: list[_Frame]) -> str:
    lines = []
    for frame in reversed([*filter(_is_users, frames)][:_FRAMES_SHOWN]):
        lines.append(f"  {short_path(frame.file)}:{frame.line}, in {frame.name}")
        lines += [f"    {text}"] if (text := linecache.getline(*frame[:2]).strip()) else []
    return "\n".join(lines)


def ending(exchange: Exchange, size: int, timeout: float) -> Finding | None:
    """Find what cut the run short. None if every rank came to the same end."""
    standings = [exchange.standing(rank) for rank in range(size)]
    ranks = [rank for rank in range(size) if not standings[rank]["over"]]
    failures = {
        rank: Failure(**data | {"phase": Phase(data["phase"])})
        for rank in ranks
        if (data := exchange.get(f"failure-{rank}"))
    }
    stacks = {r: _frames(text) for r in ranks if r not in failures and (text := exchange.stack(r))}

    def finding(blamed: list[int], phase: Phase, *details: str) -> Finding:
        step = standings[blamed[0]]["step"]
        return on_ranks(Finding(step=step, phase=phase, where=None, details=details), blamed)

    if failed := [
        rank for rank, failure in failures.items() if not _LOST_PEER.search(failure.text)
    ]:
        first = failures[rank := min(failed, key=lambda rank: standings[rank]["step"])]
        found = failure_finding(standings[rank]["step"], first, first.path)
        return on_ranks(found, (other for other in failed if failures[other].text == first.text))
    rest = [rank for rank in ranks if rank not in failures and rank not in stacks]
    noticed = [*(f.phase for f in failures.values()), *map(_phase, stacks.values()), Phase.STATE]
    if len(rest) == size and len({standing["step"] for standing in standings}) == 1:
        return None
    if absent := [rank for rank in rest if not (exchange.folder / f"stack-{rank}").exists()]:
        text = f"{rank_names(absent)} never began a step, and the others did"
        return finding(absent, Phase.STATE, text, "see its output; is it under twinrun too?")
    if dead := [rank for rank in rest if not exchange.has(f"ended-{rank}")]:
        text = f"the process of {rank_names(dead)} died, with no Python error"
        return finding(dead, noticed[0], text, "look for a signal, or for too little memory")
    if rest:
        early = [r for r in rest if standings[r]["step"] == min(standings[r]["step"] for r in rest)]
        text = f"{rank_names(early)} ended while the others went on"
        return finding(early, Phase.DATA, text, "the ranks may have uneven numbers of batches")
    if stacks and exchange.has("stuck"):
        still = f"no rank has moved for {timeout:g} seconds; if that is usual, raise the timeout"
        if hung := [rank for rank, frames in stacks.items() if not _waits(frames)]:
            text = f"{rank_names(hung)} hung, at\n{_place(stacks[hung[0]])}".removesuffix(", at\n")
            return finding(hung, _phase(stacks[hung[0]]), text, still)
        places = {_place(frames): rank for rank, frames in reversed(stacks.items())}
        where = [f"rank {r} at\n{text}" for text, r in reversed(places.items()) if text][:2]
        text = "the ranks wait for each other: they do not make the same collective calls"
        return finding([*stacks], noticed[0], text, *where, still)
    if failures:
        rank, failure = min(failures.items())
        return on_ranks(failure_finding(standings[rank]["step"], failure), failures)
    return finding(ranks, noticed[0], "the ranks were told to end, by SIGTERM") if ranks else None

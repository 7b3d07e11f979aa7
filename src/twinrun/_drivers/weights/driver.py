"""Compare two files of weights, one tensor at a time, and report."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from twinrun._detail import Module
from twinrun._drivers import paths
from twinrun._drivers.sheet import Entry, Name, Sheet
from twinrun._drivers.weights.names import Names, pair
from twinrun._judge import limits, patterns
from twinrun._judge.closeup import close_up
from twinrun._judge.distance import distance, is_float, unit
from twinrun._judge.ruling import Outcome, Ruling
from twinrun._judge.stored import how_far_beyond, same_bits
from twinrun._report import Coverage, Finding, Phase, Report, Verdict, count, some
from twinrun._side import Array
from twinrun._weights import Weights

# Looking for a pattern costs many passes over a tensor, so only the first findings get one.
_EXPLAINED, _ELEMENTS_EXPLAINED = 8, 1 << 22
_DRIFT = "training amplifies rounding, so only `twinrun replay` can tell drift from a bug"


def compare_weights(
    files: tuple[Weights, Weights],
    labels: tuple[str, str],
    ignore: tuple[str, ...],
    progress: Callable[[float, str], None],
    looks: bool,
) -> Report:
    """Only if it `looks` does the report keep tensors' elements, for its page."""

    def is_ignored(name: str) -> bool:
        return paths.matches(name.replace("/", "."), ignore) or paths.matches(name, ignore)

    names = pair(files)
    paired = {a: b for a, b in names.paired.items() if not (is_ignored(a) or is_ignored(b))}
    findings: dict[str, Finding] = {}
    identical, explained, units, sheet = 0, 0, [], Sheet()
    for number, (name, twin) in enumerate(paired.items()):
        progress(number / len(paired), name)
        theirs, own = _plain(files[0].tensors[name]()), _plain(files[1].tensors[twin]())
        if same_bits(own, theirs):
            identical += 1
            sheet.add(0, [Name(Phase.STATE, _place(name), name)])
            continue
        is_early = _place(name) not in findings and len(findings) < _EXPLAINED
        if finding := _judge(name, own, theirs, is_early and explained < _ELEMENTS_EXPLAINED):
            findings.setdefault(_place(name), finding)
            explained += own.size * is_early
        if looks:
            sheet.add(0, (), [_entry(name, own, theirs, finding, is_early)])
        units += [unit(array.dtype) for array in (own, theirs) if is_float(array.dtype)]
    notes = _notes(files, labels, names) + [_DRIFT] * any(f.error for f in findings.values())
    lone = [[name for name in side if not is_ignored(name)] for side in names.missing]
    for label, side in zip(labels, lone, strict=True):
        for name in side:
            empty = Finding(step=0, phase=Phase.STATE, where=_place(name), tensor=name)
            known = findings.get(_place(name), empty)
            findings[_place(name)] = replace(
                known, details=(*known.details, f"only {label} has {name}")
            )
    if left := [n for file in files for n in file.tensors if is_ignored(n)]:
        notes.append(f"ignored on request: {some(left)}")

    if findings:
        verdict, reason = Verdict.DIVERGED, f"{identical:,} have the same bits"
    elif not paired:
        verdict, reason = Verdict.INCONCLUSIVE, "nothing was compared: no tensor is left"
    elif identical == len(paired):
        verdict, reason = Verdict.IDENTICAL, "every compared bit is equal"
    else:
        verdict, reason = (
            Verdict.ROUNDING,
            "the rounding of the stored types explains every difference",
        )
    unmatched = (
        f"{who}: {n}"
        for who, side in zip(("reference", "candidate"), lone, strict=True)
        for n in side
    )
    coverage = Coverage(
        phases=(Phase.STATE,),
        modules=len({_place(name) for name in paired}),
        tensors=len(paired),
        identical_tensors=identical,
        skipped_tensors=sum(map(len, (*names.outside, files[0].unread, files[1].unread))),
        unmatched=tuple(unmatched),
        kernel_sensitivity=limits.STORED_UNITS * max(units) if units else None,
    )
    places = (outer for name in paired for outer in reversed(paths.outwards(_place(name))))
    return Report(
        candidate=labels[1],
        verdict=verdict,
        reason=reason,
        coverage=coverage,
        findings=tuple(findings.values()),
        notes=tuple(notes),
        detail=sheet.detail(map(Module, dict.fromkeys(places)), [*findings.values()])
        if looks
        else None,
    )


def _entry(name: str, own: Array, theirs: Array, finding: Finding | None, is_early: bool) -> Entry:
    error = finding.error if finding else None
    if not finding and is_float(theirs.dtype):
        error = distance(own, theirs).relative
    ruling = Ruling(Outcome.PLAIN if finding else Outcome.ROUNDING, error)
    place, look = Name(Phase.STATE, _place(name), name), partial(close_up, own, theirs)
    return Entry(place, ruling, None, own.size, look, named=bool(finding) and is_early)


def _place(name: str) -> str:
    return paths.parent(name.replace("/", "."))


def _plain(array: Array) -> Array:
    """In this machine's byte order, with a complex number as a pair."""
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _is_numbers(array: Array) -> bool:
    return array.dtype.kind in "biu" or is_float(array.dtype)


def _judge(name: str, own: Array, theirs: Array, explain: bool) -> Finding | None:
    numbers, error = _is_numbers(own) and _is_numbers(theirs), None
    if own.shape != theirs.shape:
        text = f"{name} has shape {list(own.shape)}, and the reference's {list(theirs.shape)}"
    elif not numbers:
        if own.dtype.kind == theirs.dtype.kind != "V" and np.array_equal(own, theirs):
            return None
        shown = (
            str(array.tolist() if array.size < 9 else array.dtype)[:60] for array in (own, theirs)
        )
        text = "{} is {}, and the reference's {}".format(name, *shown)
    else:
        wrong, apart = how_far_beyond(own, theirs)
        if not wrong:
            return None
        text = f"{name} differs in {wrong:,} of {count(own.size, 'element')}"
        if apart and 0 < apart.relative < math.inf:
            error, text = apart.relative, f"{text}, by {apart.relative:.1e} of its size"
    return Finding(
        step=0,
        phase=Phase.STATE,
        where=_place(name),
        tensor=name,
        error=error,
        pattern=patterns.describe(own, theirs) if numbers and explain else None,
        details=(text,),
    )


def _notes(files: tuple[Weights, Weights], labels: tuple[str, str], names: Names) -> list[str]:
    notes = []
    for file, label, prefix, outside in zip(
        files, labels, names.prefixes, names.outside, strict=True
    ):
        if prefix:
            rest = f", and not {some(outside)}" if outside else ""
            notes.append(f"of {label}, what lies under {prefix} was compared{rest}")
        if file.unread:
            notes.append(f"{label} holds objects that were not opened: {some(file.unread)}")
    return notes

"""Which of a graph's inputs and outputs are which of the reference's."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from twinrun._messages import Message, Note
from twinrun._report import some


def pair_names(candidate: Iterable[str], reference: Iterable[str]) -> dict[str, str]:
    """Pair two lists by name, and the rest in order."""
    candidate, reference = list(candidate), list(reference)
    paired = {name: name for name in candidate if name in reference}
    rest = zip(
        (n for n in candidate if n not in paired),
        (n for n in reference if n not in paired),
        strict=False,
    )
    return {**paired, **dict(rest)}


def pair_outputs(
    candidate: Mapping[str, Any],
    reference: Mapping[str, Any],
    aliases: Callable[[str], Collection[str]] = lambda name: (),
    is_ignored: Callable[[str], bool] = lambda name: False,
) -> dict[str, str]:
    """Pair outputs by name, and the rest in order. `aliases` are other names for the reference's.

    Where one side has more of the rest, the ignored ones are left over, and then those whose shapes
    find no partner.
    """
    paired = {name: name for name in candidate if name in reference and _spelling(name)}
    for names_of in (lambda name: [name], aliases):
        for name in (name for name in candidate if name not in paired and _spelling(name)):
            loose = (other for other in reference if other not in paired.values())
            found = [other for other in loose if _spelling(name) in map(_spelling, names_of(other))]
            paired |= {name: found[0]} if len(found) == 1 else {}
    mine = [name for name in candidate if name not in paired]
    others = [name for name in reference if name not in paired.values()]
    if len(mine) < len(others):
        others = [name for name in others if not is_ignored(name)]
    if len(mine) != len(others):
        for name in list(mine):
            if fitting := [
                other for other in others if reference[other].shape == candidate[name].shape
            ]:
                paired[name] = fitting[0]
                mine.remove(name)
                others.remove(fitting[0])
    return {**paired, **dict(zip(mine, others, strict=False))}


def lacks_output(name: str) -> str:
    return f"the candidate has no output {name}; if it is not meant to, name it with --ignore"


def output_notes(
    candidate: Sequence[str], reference: Sequence[str], paired: Mapping[str, str]
) -> list[Message]:
    notes = []
    if extra := [name for name in candidate if name not in paired]:
        notes.append(
            Note.UNMATCHED(f"the candidate has outputs that the reference lacks: {some(extra)}")
        )
    if [paired[n] for n in candidate if n in paired] != [
        n for n in reference if n in paired.values()
    ]:
        notes.append(
            Note.OUTPUTS_REORDERED("the outputs are in another order, and were paired by name")
        )
    return notes


def _spelling(name: str) -> tuple[str, ...]:
    """A name without its case and separators. A bare number is only a count, and no name."""
    words = tuple(re.findall(r"[^\W\d_]+|\d+", name.lower()))
    return () if all(word.isdigit() for word in words) else words

"""Which file of one folder is which in the other."""

from collections.abc import Callable
from dataclasses import dataclass

from twinrun._errors import UsageError
from twinrun._weights import Content, File, Saved

_TENSORS = (Content.WEIGHTS, Content.TRAINING)


@dataclass(frozen=True)
class FilePair:
    files: tuple[File, File]
    name: str  # by which the report knows it
    is_main: bool


@dataclass(frozen=True)
class Files:
    """How two folders' files pair up. Each tuple has the reference's and the candidate's.

    Attributes:
        lone: Files with no counterpart.
        beside: Likewise, but the other side is bare weights, which would not have one.
    """

    pairs: list[FilePair]
    lone: tuple[list[File], list[File]]
    beside: tuple[list[File], list[File]]


def pair_files(sides: tuple[Saved, Saved]) -> Files:
    if sides[0].is_folder and sides[1].is_folder:
        pairs = _of_folders(*sides)
    else:
        both = _chosen(sides[0], sides[1]), _chosen(sides[1], sides[0])
        pairs = [FilePair(both, both[0].name, is_main=True)]
    lone: tuple[list[File], list[File]] = [], []
    beside: tuple[list[File], list[File]] = [], []
    for side, (saved, other) in enumerate((sides, sides[::-1])):
        paired = {pair.files[side].name: pair.files[side].purpose for pair in pairs}
        is_bare = all(file.content in _TENSORS for file in other.files)
        for file in (file for file in saved.files if file.name not in paired):
            if other.is_folder:
                is_beside = is_bare and file.content is Content.SETTINGS
            else:  # only a second model is a surprise, and not the first in another format
                is_beside = file.content is not Content.WEIGHTS or file.purpose in paired.values()
            (beside if is_beside else lone)[side].append(file)
    return Files(pairs, lone, beside)


def _chosen(side: Saved, other: Saved) -> File:
    """What stands for a side, where at least one of the two is a single file."""
    weights = [file for file in side.files if file.content in _TENSORS]
    same = [file for file in weights if file.name == other.files[0].name]
    if found := next(iter(same), None) or side.main or (weights[0] if len(weights) == 1 else None):
        return found
    raise UsageError(
        f"{side.label} is a folder with no one file of weights to compare with {other.label}. "
        "Name the file."
    )


def _of_folders(reference: Saved, candidate: Saved) -> list[FilePair]:
    def purpose(file: File) -> str | None:
        return file.purpose if file.content in _TENSORS else None

    keys: list[Callable[[File], object]] = [
        lambda file: file.name,
        purpose,
        lambda file: (file is reference.main or file is candidate.main) or None,
    ]
    pairs: list[FilePair] = []
    left = [{file.name: file for file in side.files} for side in (reference, candidate)]
    for key in keys:
        # Of several with one purpose, the main one comes last, and is kept.
        free = {key(f): f for f in sorted(left[1].values(), key=lambda f: f is candidate.main)}
        free.pop(None, None)
        for file in sorted(left[0].values(), key=lambda file: file is not reference.main):
            if twin := free.pop(key(file), None):
                del left[0][file.name], left[1][twin.name]
                pairs.append(FilePair((file, twin), file.name, file is reference.main))
    # Where one folder holds a model in two formats, each is compared with the other folder's.
    for side in (0, 1):
        others = {purpose(pair.files[1 - side]): pair.files[1 - side] for pair in reversed(pairs)}
        for file in left[side].values():
            if purpose(file) and (twin := others.get(purpose(file))):
                pairs.append(FilePair((twin, file) if side else (file, twin), file.name, False))
    return sorted(
        pairs, key=lambda pair: (not pair.is_main, pair.files[0].content.value, pair.name)
    )

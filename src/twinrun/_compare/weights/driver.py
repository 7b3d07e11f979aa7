"""Compare two files or folders of weights, one tensor at a time."""

import glob
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath

from twinrun._compare import paths
from twinrun._compare.weights.files import FilePair, Files, pair_files
from twinrun._compare.weights.names import pair
from twinrun._compare.weights.tally import Tally
from twinrun._compare.weights.values import compare_entries
from twinrun._judge.stored import same_bits
from twinrun._messages import Note
from twinrun._report import Report
from twinrun._weights import Content, File, Role, Saved, Unsupported, Weights

_IGNORED = Note.IGNORED("ignored on request:")
_CONVERTED = "the two files name and arrange their tensors in different ways"


def compare_weights(
    sides: tuple[Saved, Saved],
    ignore: tuple[str, ...],
    progress: Callable[[float, str], None],
    looks: bool,
    will_read: Callable[[Iterable[Path]], None],
) -> Report:
    """Compare the candidate's weights with the reference's, which come first.

    Args:
        looks: Whether the report keeps tensors' elements, for its page.
        will_read: Is told of every file, among them those that another file names.
    """
    tally = Tally(looks)
    _Folders(sides, ignore, tally, will_read).compare(pair_files(sides), progress)
    return tally.report(sides[1].label)


class _Folders:
    """The comparison of two sides, file by file."""

    def __init__(
        self,
        sides: tuple[Saved, Saved],
        ignore: tuple[str, ...],
        tally: Tally,
        will_read: Callable[[Iterable[Path]], None],
    ) -> None:
        self._sides, self._ignore, self._tally, self._will_read = sides, ignore, tally, will_read
        self._labels = sides[0].label, sides[1].label
        self._companions: tuple[set[Path], set[Path]] = set(), set()

    def compare(self, files: Files, progress: Callable[[float, str], None]) -> None:
        self._will_read(path for side in self._sides for file in side.files for path in file.paths)

        def in_file(number: int, share: float, name: str) -> None:
            progress((number + share) / len(files.pairs), name)

        unopened = []
        for number, both in enumerate(files.pairs):
            try:
                if not self._is_ignored(both.files, both.is_main):
                    self._compare(both, partial(in_file, number))
            except Unsupported as error:
                if not (self._sides[0].is_folder and self._sides[1].is_folder):
                    raise
                unopened.append((both, str(error).rstrip(".")))
        # Only now is it known which files are parts of others, and have been compared with those.
        for both, why in unopened:
            self._compare_bytes(both, why)
        for side, saved in enumerate(self._sides):
            for file in files.lone[side]:
                if not self._is_companion(file, side) and not self._is_ignored([file], False):
                    self._tally.miss(file.name, f"only {saved.label} has this file")
            beside = [
                file.name for file in files.beside[side] if not self._is_companion(file, side)
            ]
            self._tally.mention(
                Note.UNMATCHED(f"only {saved.label} has these beside its weights:"), beside
            )
            self._tally.mention(
                Note.LEFT_OUT("left out, as no part of a model:"), [*saved.left_out]
            )

    def _is_companion(self, file: File, side: int) -> bool:
        return self._companions[side].issuperset(file.paths)

    def _is_ignored(self, files: Iterable[File], is_main: bool) -> bool:
        """Whether a glob names a file or its folder. Only its very name leaves out the main one."""
        for file in files:
            place = PurePosixPath(file.name)
            names = [folder.as_posix() for folder in (place, *place.parents[:-1])]
            if is_main:
                found = glob.escape(file.name) in self._ignore
            else:
                found = any(
                    fnmatchcase(n, pattern.rstrip("/")) for n in names for pattern in self._ignore
                )
            if found:
                self._tally.mention(_IGNORED, [file.name])
                self._tally.has_ignored_values |= file.content is Content.WEIGHTS
                return True
        return False

    def _compare(self, both: FilePair, progress: Callable[[float, str], None]) -> None:
        progress(0, both.name)
        if both.files[0].content is Content.SETTINGS and _same_bytes(*both.files):
            return
        with ExitStack() as stack:
            opened = both.files[0].open(stack), both.files[1].open(stack)
            for known, weights in zip(self._companions, opened, strict=True):
                self._will_read(weights.companions)
                known |= weights.companions
            scope = "" if both.is_main else f"{both.name}:"
            _Contents(opened, scope, self._labels, self._ignore, self._tally).compare(progress)

    def _compare_bytes(self, both: FilePair, why: str) -> None:
        if all(self._is_companion(file, side) for side, file in enumerate(both.files)):
            return
        if not _same_bytes(*both.files):
            self._tally.miss(both.name, f"its bytes differ, and {why}")
        elif both.files[0].content is Content.WEIGHTS:
            self._tally.same_setting()


def _same_bytes(reference: File, candidate: File) -> bool:
    return len(reference.raw) == len(candidate.raw) and all(
        same_bits(cand(), ref()) for cand, ref in zip(candidate.raw, reference.raw, strict=True)
    )


class _Contents:
    """The comparison of two open files. In the report, each of their names begins with `scope`."""

    def __init__(
        self,
        files: tuple[Weights, Weights],
        scope: str,
        labels: tuple[str, str],
        ignore: tuple[str, ...],
        tally: Tally,
    ) -> None:
        self._files, self._scope, self._labels, self._tally = files, scope, labels, tally
        self._ignore, self._names = ignore, pair(files)
        self._layouts_differ = files[0].layout != files[1].layout
        self._missing = [self._kept(side, self._names.missing[side]) for side in (0, 1)]
        # Where names went astray in a conversion, those that remain may have had others folded in.
        self._is_converted = self._layouts_differ and any(
            file.entries[name].role is Role.VALUE
            for file, names in zip(files, self._missing, strict=True)
            for name in names
        )

    def compare(self, progress: Callable[[float, str], None]) -> None:
        paired = self._names.paired
        for number, (name, twin) in enumerate(paired.items()):
            if self._kept(0, [name]) and self._kept(1, [twin]):
                progress(number / len(paired), self._scope + name)
                self._compare(name, twin)
        for side in (0, 1):
            self._lone(side)
            self._outside(side)

    def _kept(self, side: int, names: list[str]) -> list[str]:
        """Keep the names that the user has not asked to ignore."""
        kept = []
        for name in names if self._ignore else ():
            forms = {form for n in (name, name.replace("/", ".")) for form in (n, self._scope + n)}
            if any(paths.matches(form, self._ignore) for form in forms):
                self._tally.mention(_IGNORED, [self._scope + name])
                self._tally.has_ignored_values |= self._files[side].entries[name].role is Role.VALUE
            else:
                kept.append(name)
        return kept if self._ignore else names

    def _place(self, name: str) -> str:
        return (self._scope + paths.parent(name.replace("/", "."))).removesuffix(":")

    def _compare(self, name: str, twin: str) -> None:
        reference, candidate = self._files[0].entries[name], self._files[1].entries[twin]
        roles, shown, tally = {reference.role, candidate.role}, self._scope + name, self._tally
        found = compare_entries(name, candidate, reference)
        if roles == {Role.LABEL}:
            note = Note.METADATA_DIFFERS("these say how a file came about, and differ:")
            tally.mention(note, [shown] * bool(found))
        elif found is None and Role.VALUE in roles:
            tally.same(shown, self._place(name))
        elif found is None:
            tally.same_setting()
        elif found.doubt:
            tally.miss(shown, found.doubt)
        elif found.fault and (
            self._is_converted or (self._layouts_differ and Role.VALUE not in roles)
        ):
            tally.miss(shown, f"{_CONVERTED}, which may be why it {found.fault}")
        else:
            tally.differ(shown, self._place(name), found)

    def _lone(self, side: int) -> None:
        label, entries, other = self._labels[side], self._files[side].entries, self._files[1 - side]
        paired = self._names.paired.values() if side else self._names.paired
        tied = {entries[name].memory: name for name in paired}
        for name in self._missing[side]:
            entry, shown = entries[name], self._scope + name
            if entry.role is Role.SETTING and entry.family not in other.families:
                self._tally.mention(Note.UNMATCHED(f"only the format of {label} keeps"), [shown])
            elif entry.role is Role.SETTING or entry.unread:
                self._tally.miss(shown, f"only {label} has it")
            elif entry.memory and entry.memory in tied:
                why = f"only {label} has it, tied to {tied[entry.memory]}"
                self._tally.miss(shown, f"{why}, and some formats keep a tied weight once")
            elif self._is_converted:
                self._tally.miss(shown, f"only {label} has this name, and {_CONVERTED}")
            else:
                self._tally.lone(shown, self._place(name), side, label)

    def _outside(self, side: int) -> None:
        """Beside bare weights, the other parts of a checkpoint are not in question."""
        names = self._names
        label, prefix = self._labels[side], self._scope + names.prefixes[side]
        outside = [self._scope + name for name in self._kept(side, names.outside[side])]
        note = f"of {label}, what lies under {prefix} was compared"
        if names.has_parts[1 - side]:
            for name in outside:
                self._tally.miss(name, f"only {label} has this name, beside its {prefix}")
        elif outside:
            self._tally.mention(Note.LEFT_OUT(f"{note}, and not"), outside, skipped=True)
            return
        if names.prefixes[side]:
            self._tally.say(Note.LEFT_OUT(note))

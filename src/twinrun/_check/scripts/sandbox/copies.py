"""Python's file functions, with each write that the kernel refuses sent to a copy.

This protects nothing: it only lets a script go on where it has no overlay. Until the first refusal
every function is the plain one. The state lies in a folder, so all processes see the same files.
It is loaded as Python starts, and uses only the standard library.
"""

import builtins
import errno
import glob
import hashlib
import io
import os
import pathlib
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, update_wrapper
from pathlib import Path
from types import SimpleNamespace
from typing import Any

VARIABLE = "TWINRUN_COPIES"  # boot/sitecustomize.py reads it too
# By a read-only mount, by Landlock, and by an overlay that cannot copy another user's folder.
REFUSALS = (errno.EROFS, errno.EACCES, errno.EOVERFLOW)

_plain = SimpleNamespace(**vars(os), file=io.open)
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MOST_LINKS = 40
_NO_FILES = ("/proc/", "/sys/")


def files_in(folder: Path) -> Path:
    """Give the folder in which each copy stands under its original's full path."""
    return folder / "files"


def removed_in(folder: Path) -> list[str]:
    return [os.readlink(mark) for mark in (folder / "removed").glob("*")]


def _mode(path: str) -> int:
    """Give the mode of the entry itself, or 0 if there is none."""
    try:
        return int(_plain.lstat(path).st_mode)
    except (OSError, ValueError):
        return 0


def _make_folders(path: str) -> None:
    if not _mode(path):
        _make_folders(os.path.dirname(path))
        with suppress(FileExistsError):
            _plain.mkdir(path)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class Copies:
    """A view of the file system in which copies hide their originals."""

    def __init__(self, folder: Path) -> None:
        self._files, self._removed = str(files_in(folder)), str(folder / "removed")

    def _mark(self, path: str) -> str:
        return f"{self._removed}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"

    def _is_hidden(self, path: str) -> bool:
        """Whether the original, or a folder round it, has been removed in the view."""
        if path == "/" or not _mode(self._removed):
            return False
        return bool(_mode(self._mark(path))) or self._is_hidden(os.path.dirname(path))

    def _is_copied(self, path: str) -> bool:
        """A folder among the copies may be there only to hold some."""
        mode = _mode(self._files + path)
        return bool(mode and not (stat.S_ISDIR(mode) and _mode(path))) or self._is_hidden(path)

    def _place(self, path: str) -> str:
        return self._files + path if self._is_copied(path) else path

    def _resolved(self, given: Any, folder: int | None = None, follow: bool = True) -> str:
        """The full path, with the view's links followed."""
        name = os.fsdecode(given)
        if not name.startswith("/"):
            start = os.getcwd() if folder is None else _plain.readlink(f"/proc/self/fd/{folder}")
            name = f"{start}/{name}"
        rest, path, links = name.removeprefix(self._files).rstrip("/").split("/")[::-1], "/", 0
        while rest:
            inner = os.path.normpath(os.path.join(path, rest.pop()))
            is_link = not inner.startswith(_NO_FILES) and stat.S_ISLNK(_mode(self._place(inner)))
            if is_link and (rest or follow) and (links := links + 1) < _MOST_LINKS:
                target = _plain.readlink(self._place(inner))
                rest, inner = rest + target.split("/")[::-1], "/" if target[0] == "/" else path
            path = inner
        return path

    def _is_idle(self, given: Any) -> bool:
        return not (given and isinstance(given, str | bytes | os.PathLike) and _mode(self._files))

    def for_reading(self, given: Any, folder: int | None = None, follow: bool = True) -> Any:
        """Find where the view's version of a path lies."""
        if self._is_idle(given):
            return given
        return self._place(self._resolved(given, folder, follow))

    def for_writing(self, given: Any) -> Any:
        """Give a path at which native code can write a whole new version of a file."""
        if isinstance(given, str | os.PathLike):
            with suppress(OSError):  # the writer will say so in its own words
                os.close(self._open(given, os.O_WRONLY | os.O_CREAT, 0o666))
        return self.for_reading(given)

    def _copy(self, path: str, with_content: bool) -> str:
        """Make room for a path among the copies, and bring its file there."""
        copy, folder = self._files + path, os.path.dirname(path)
        if not stat.S_ISDIR(_mode(self._place(folder))):
            raise _error(errno.ENOENT, path)
        _make_folders(self._files + folder)
        if stat.S_ISREG(mode := _mode(path)) and not self._is_copied(path):
            with _plain.file(path, "rb") as original, _plain.file(copy, "wb") as file:
                shutil.copyfileobj(original if with_content else io.BytesIO(), file)
            _plain.chmod(copy, mode)
        return copy

    def _change(
        self,
        given: Any,
        folder: int | None,
        follow: bool,
        change: Callable[[Any], Any],
        instead: Callable[[str], Any],
    ) -> Any:
        """Make a change for real if the kernel allows it, and otherwise `instead`."""
        if not self._is_idle(given):
            given = path = self._resolved(given, folder, follow)
            if self._is_copied(path) or self._is_copied(os.path.dirname(path)):
                return instead(path)
        try:
            return change(given)
        except OSError as error:
            if error.errno not in REFUSALS or isinstance(given, int):
                raise
            if (path := self._resolved(given, folder, follow)).startswith(_NO_FILES):
                raise
        return instead(path)

    def _read(self, plain: Any, follows: bool, path: Any, *args: Any, **options: Any) -> Any:
        follow = options.get("follow_symlinks", follows)
        return plain(self.for_reading(path, options.get("dir_fd"), follow), *args, **options)

    def _open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        opening = partial(_plain.open, flags=flags, mode=mode, dir_fd=dir_fd)
        follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
        if not flags & _WRITES:
            return int(opening(self.for_reading(path, dir_fd, follow)))

        def instead(path: str) -> Any:
            if stat.S_ISDIR(_mode(self._place(path))):
                raise _error(errno.EISDIR, path)
            return opening(self._copy(path, with_content=not flags & os.O_TRUNC))

        return int(self._change(path, dir_fd, follow, opening, instead))

    def _file(self, file: Any, *args: Any, **options: Any) -> Any:
        if len(args) < 7 and not options.get("opener"):
            options["opener"] = partial(self._open, mode=0o666)
        return _plain.file(file, *args, **options)

    def _make(self, make: Callable[[Any], None], given: Any, folder: int | None) -> None:
        def instead(path: str) -> None:
            if _mode(self._place(path)):
                raise _error(errno.EEXIST, path)
            make(self._copy(path, with_content=False))

        self._change(given, folder, False, make, instead)

    def _mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        self._make(partial(_plain.mkdir, mode=mode, dir_fd=dir_fd), path, dir_fd)

    def _symlink(self, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        folder = options.get("dir_fd")
        self._make(lambda path: _plain.symlink(src, path, *args, **options), dst, folder)

    def _link(self, src: Any, dst: Any, **options: Any) -> None:
        source = self.for_reading(src, options.get("src_dir_fd"))

        def link(path: Any) -> None:
            try:
                _plain.link(source, path, **options)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                shutil.copy2(source, path)

        self._make(link, dst, options.get("dst_dir_fd"))

    def _remove(self, plain: Any, path: Any, *, dir_fd: int | None = None) -> None:
        def instead(path: str) -> None:
            if not (mode := _mode(self._place(path))):
                raise _error(errno.ENOENT, path)
            if stat.S_ISDIR(mode) != (plain is _plain.rmdir):
                raise _error(errno.EISDIR if stat.S_ISDIR(mode) else errno.ENOTDIR, path)
            if stat.S_ISDIR(mode) and self._listdir(path):
                raise _error(errno.ENOTEMPTY, path)
            with suppress(FileNotFoundError):
                plain(self._files + path)
            if _mode(path) and not self._is_hidden(path):
                _make_folders(self._files)
                _make_folders(self._removed)
                _plain.symlink(path, self._mark(path))

        self._change(path, dir_fd, False, partial(plain, dir_fd=dir_fd), instead)

    def _alter(self, plain: Any, path: Any, *args: Any, **options: Any) -> None:
        """Landlock lets a file's mode and times be changed, so opening it is the test."""
        folder = options.get("dir_fd")
        if not isinstance(path, int) and options.get("follow_symlinks", True):
            with suppress(OSError):
                os.close(self._open(path, os.O_WRONLY | os.O_NONBLOCK, dir_fd=folder))
        self._read(plain, True, path, *args, **options)

    def _rename(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        old, new = self._resolved(src, src_dir_fd, False), self._resolved(dst, dst_dir_fd, False)
        if not (
            _mode(self._files + old) or any(map(self._is_copied, (old, new, os.path.dirname(new))))
        ):
            try:
                _plain.rename(old, new)
                return
            except OSError as error:
                if error.errno not in (*REFUSALS, errno.EXDEV):  # each overlay is a device
                    raise
        is_folder = stat.S_ISDIR(os.lstat(old).st_mode)
        os.stat(os.path.dirname(new))
        if new.startswith(f"{old}/"):
            raise _error(errno.EINVAL, old)
        if old == new:
            return
        with suppress(FileNotFoundError):
            (os.rmdir if is_folder else os.unlink)(new)
        if self._is_copied(old) and not _mode(old) and self._is_copied(os.path.dirname(new)):
            _plain.rename(self._files + old, self._copy(new, with_content=False))
        elif is_folder:
            shutil.copytree(old, new, symlinks=True)
            shutil.rmtree(old)
        else:
            shutil.copy2(old, new, follow_symlinks=False)
            os.unlink(old)

    def _entries(self, given: Any) -> list[os.DirEntry[str]] | None:
        """List a folder in the view, or give None where the plain listing is right."""
        is_open = isinstance(given, int)
        name = "." if is_open or given is None else given
        if self._is_idle(name):
            return None
        path = self._resolved(name, given if is_open else None)
        if self._is_copied(path):
            return [*_plain.scandir(self._files + path)]
        found = {entry.name: entry for entry in _plain.scandir(path)}
        with suppress(OSError):
            copied = _plain.scandir(self._files + path)
            found |= {e.name: e for e in copied if self._is_copied(os.path.join(path, e.name))}
        return [e for name, e in found.items() if _mode(self._place(os.path.join(path, name)))]

    def _listdir(self, path: Any = None) -> Any:
        found = None if isinstance(path, bytes) else self._entries(path)
        return _plain.listdir(path) if found is None else [entry.name for entry in found]

    def _scandir(self, path: Any = None) -> Any:
        found = None if isinstance(path, bytes) else self._entries(path)
        if found is None:
            return _plain.scandir(path)
        folder = "" if isinstance(path, int) else os.fspath(path or ".")
        return _Listing([_Entry(entry, folder) for entry in found])

    def install(self) -> None:
        """Replace the functions of `os`, `io` and `builtins` in this process."""
        replacements: dict[str, Callable[..., Any]] = {
            name: getattr(self, f"_{name}")
            for name in ("open", "mkdir", "symlink", "link", "rename", "listdir", "scandir")
        }
        replacements["replace"] = self._rename
        for names, how, arguments in (
            (("stat", "access", "chdir", "listxattr", "getxattr"), self._read, (True,)),
            (("lstat", "readlink"), self._read, (False,)),
            (("remove", "unlink", "rmdir"), self._remove, ()),
            (("truncate", "chmod", "chown", "utime", "setxattr"), self._alter, ()),
        ):
            replacements |= {
                name: partial(how, getattr(_plain, name), *arguments) for name in names
            }
        # pathlib holds the plain functions in Python 3.10, and its globber does in 3.13.
        globber = getattr(glob, "_StringGlobber", None)
        accessor = getattr(pathlib, "_NormalAccessor", SimpleNamespace())
        for name, function in replacements.items():
            plain = getattr(_plain, name)
            setattr(os, name, replaced := _Builtin(function, plain, "os"))
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                able.update([replaced] if plain in able else [])
            for keeper in (accessor, globber):
                if getattr(keeper, name, None) is plain:
                    setattr(keeper, name, replaced)
        opening = _Builtin(self._file, _plain.file, "io")
        for holder in (builtins, io, accessor):
            holder.open = opening  # type: ignore[union-attr]


class _Builtin:
    """Like a builtin, it does not become a method in a class, and is pickled by its name."""

    def __init__(self, function: Callable[..., Any], plain: Any, module: str) -> None:
        update_wrapper(self, plain)
        self._function, self._name, self.__module__ = function, str(plain.__name__), module

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self._function(*args, **options)

    def __reduce__(self) -> str:
        return self._name


class _Entry:
    """An entry that may lie among the copies, under the path by which it was asked for."""

    def __init__(self, entry: os.DirEntry[str], folder: str) -> None:
        self._entry, self.path = entry, os.path.join(folder, entry.name)

    def __fspath__(self) -> str:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)


class _Listing(Iterator[_Entry]):
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def close(self) -> None:
        pass


def of_this_process() -> Copies | None:
    """The view, if this process is in a sandbox."""
    folder = os.environ.get(VARIABLE)
    return Copies(Path(folder)) if folder else None

"""One replay's sandbox: the ways into it, and what the script has left there."""

import errno
import filecmp
import os
import re
import select
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from twinrun._check.scripts.sandbox import copies, landlock, mounts
from twinrun._errors import NoRoom, is_out_of_room
from twinrun._messages import Message, Reason
from twinrun._report import Phase
from twinrun._side import Failure

# What libraries keep for themselves. It is not worth a word in the report.
_CACHES = re.compile(r"/(__pycache__|\.triton|\.nv|\.cache|(torchinductor|torchelastic)_[^/]+)/")
_SEGMENTS = re.compile(r"sem\.|torch_|nccl-|psm_|cuda[._]|__KMP_|pulse-shm|pym?p?-|joblib_")
_COMPILERS_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_REFUSED = re.compile("|".join([*map(os.strerror, copies.REFUSALS), "read-?only"]), re.IGNORECASE)
_READ_ONLY = "read-only"  # marks that only Python can write in the working folder
_HOW_TO_ALLOW = "If it may really write in some folder, name that with --allow-writes."


@dataclass(frozen=True)
class Sandbox:
    """One replay's sandbox, which lies in `folder`. Writes in `spared` are real."""

    folder: Path
    spared: tuple[Path, ...] = ()

    @property
    def _files(self) -> Path:
        return self.folder / "files"

    @property
    def _own(self) -> Path:
        """The part that the script's processes write themselves."""
        return self.folder / "own"

    def ways(self) -> list[Callable[[], None]]:
        """List ways into the sandbox. One that raises `OSError` leaves this process spoilt."""
        return [self._by_mounts, self._by_landlock] if sys.platform == "linux" else []

    def _prepare(self) -> None:
        self._own.mkdir(exist_ok=True)
        os.environ[copies.VARIABLE] = str(self._own)

    def _by_mounts(self) -> None:
        self._prepare()
        for name in ("files", "work"):
            (self.folder / name).mkdir()
        spared, has_landlock = (self._own, *self.spared), bool(landlock.version())
        covered = mounts.enter(self._files, self.folder / "work", spared, has_landlock)
        if not any(map(self.folder.parent.is_relative_to, covered)):
            self._move_temporary_files()
        if has_landlock:
            landlock.restrict([*covered, *spared, *_devices()])
        if not any(map(Path.cwd().is_relative_to, (*covered, *spared))):
            (self._own / _READ_ONLY).touch()

    def _by_landlock(self) -> None:
        self._prepare()
        self._move_temporary_files()
        (self._own / _READ_ONLY).touch()
        # Landlock cannot tell new files from old, so shared memory is open only if it holds none.
        memory = mounts.SHARED_MEMORY
        is_empty = all(_SEGMENTS.match(path.name) for path in memory.glob("*") if _is_ours(path))
        landlock.restrict([self._own, *self.spared, *_devices(), *[memory] * is_empty])

    def _move_temporary_files(self) -> None:
        """Compilers and sockets need a real TMPDIR. What a job has staged there stays in sight."""
        temporary = Path(tempfile.mkdtemp(prefix="", dir=self._own))
        for entry in Path(old).glob("*") if (old := os.environ.get("TMPDIR")) else ():
            (temporary / entry.name).symlink_to(entry.absolute())
        os.environ["TMPDIR"] = str(temporary)
        os.environ.update({name: str(self._own / name.lower()) for name in _COMPILERS_CACHES})

    def hindrance(self, failure: Failure | None) -> Message | None:
        """Why the sandbox, and not the script, may be to blame for a failure.

        With no `failure`, only the command's exit status is known.
        """
        text = failure.text if failure else ""
        if is_out_of_room(text, self.folder):
            return NoRoom("the script's versions of its files").message
        if (not failure or os.strerror(errno.EPIPE) in text) and _output_is_closed():
            return Reason.SANDBOX(
                "the script failed, and nothing reads its output\nSend that to a file."
            )
        between_steps = failure is None or failure.phase is Phase.STATE
        if _REFUSED.search(text) or (between_steps and (self._own / _READ_ONLY).exists()):
            return Reason.SANDBOX(
                "the script failed, perhaps because it may not change real files: here only "
                f"Python's own writes can be sent to copies\n{_HOW_TO_ALLOW}"
            )
        return None

    def collect(self) -> tuple[list[str], Path]:
        """Give the paths that an ended script has changed, and the folder of its versions.

        All else is removed, and so is that folder if no path was changed.
        """
        changed = {*copies.removed_in(self._own)}
        _open_up(self.folder)
        for top in (self._files, copies.files_in(self._own)):
            for version in [*_entries(top)]:
                real, kept = "/" / version.relative_to(top), self._files / version.relative_to(top)
                is_removal = stat.S_ISCHR(version.lstat().st_mode)  # as an overlay marks it
                if not (_CACHES.search(str(real)) or _is_same(version, real)):
                    changed.add(str(real))
                    if not is_removal:
                        kept.parent.mkdir(parents=True, exist_ok=True)
                        version.replace(kept)
                        continue
                version.unlink()
        for name in ("own", "work"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        for folder, _, _ in os.walk(self.folder, topdown=False):
            with suppress(OSError):
                os.rmdir(folder)
        here = os.path.join(os.getcwd(), "")
        return sorted(changed, key=lambda path: (not path.startswith(here), path)), self._files

    def discard(self) -> None:
        _open_up(self.folder)
        shutil.rmtree(self.folder, ignore_errors=True)


def _devices() -> list[Path]:
    """Writing to these changes no file, but for one that the user sends the output to."""
    devices = (path for path in Path("/dev").iterdir() if not path.is_symlink())
    streams = (Path(f"/proc/self/fd/{number}") for number in (1, 2))
    return [Path("/proc"), *streams, *(path for path in devices if path != mounts.SHARED_MEMORY)]


def _output_is_closed() -> bool:
    (streams := select.poll()).register(1, 0)
    streams.register(2, 0)
    return bool(streams.poll(0))


def _is_ours(path: Path) -> bool:
    return os.access(path, os.W_OK)


def _open_up(top: Path) -> None:
    """The kernel's work folders, and some of a script's, give their owner no access."""
    for folder, inner, _ in os.walk(top):
        for path in (Path(folder, name) for name in inner):
            with suppress(OSError):
                if not (path.is_symlink() or os.access(path, os.R_OK | os.W_OK | os.X_OK)):
                    path.chmod(0o700)


def _entries(top: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(top):
        yield from (Path(folder, name) for name in names)
        yield from (path for name in inner if (path := Path(folder, name)).is_symlink())


def _is_same(version: Path, real: Path) -> bool:
    with suppress(OSError):
        return not version.is_symlink() and filecmp.cmp(version, real)
    return False

"""A copy-on-write view of every file system, in a mount namespace.

Each mount is made read-only, which is what protects the originals. Overlays on top then let writes
succeed. A folder that takes no overlay merely stays read-only.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from twinrun._check.scripts.sandbox import libc

SHARED_MEMORY = Path("/dev/shm")

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_RDONLY, _REMOUNT, _BIND, _REC, _PRIVATE, _SLAVE = 1, 32, 4096, 16384, 1 << 18, 1 << 19
# A user namespace may not drop these in a remount.
_KEPT_FLAGS = {"nosuid": 2, "nodev": 4, "noexec": 8, "nosymfollow": 256}
_NO_FILES = (Path("/proc"), Path("/sys"))


@dataclass(frozen=True)
class _Mount:
    path: Path
    options: tuple[str, ...]
    kind: str


def _mounts() -> list[_Mount]:
    """The topmost at each path."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        plain = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4])
        path, kind = Path(os.fsdecode(plain)), fields[fields.index(b"-") + 1].decode()
        found[path] = _Mount(path, tuple(fields[5].decode().split(",")), kind)
    return [*found.values()]


def _is_under(path: Path, folders: Collection[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _handle(path: Path) -> str:
    """A name that needs no escaping, and still leads there once the path is mounted over."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _mount(
    source: str | None, target: Path, kind: str | None, flags: int, options: str | None = None
) -> None:
    libc.call("mount", source, str(target), kind, flags, options)


def _unshare() -> bool:
    """Enter a new mount namespace, and say whether that took a user namespace."""
    with suppress(PermissionError):
        libc.call("unshare", _CLONE_NEWNS)
        return False
    user, group = os.geteuid(), os.getegid()
    libc.call("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return True


def _make_read_only(mount: _Mount) -> None:
    flags = sum(_KEPT_FLAGS.get(option, 0) for option in mount.options)
    try:
        _mount(None, mount.path, None, _REMOUNT | _BIND | _RDONLY | flags)
    except OSError:
        # One that another mount hides, or that this user cannot reach, is in no danger.
        if os.path.ismount(mount.path):
            raise


def _unbroken(folder: Path, points: Collection[Path]) -> Iterator[Path]:
    """The largest folders here with no mount inside, which an overlay would hide."""
    if not any(point != folder and point.is_relative_to(folder) for point in points):
        yield folder
        return
    with suppress(OSError):
        for entry in [*os.scandir(folder)]:
            if Path(entry) not in points and entry.is_dir(follow_symlinks=False):
                yield from _unbroken(Path(entry), points)


def _sockets() -> list[Path]:
    """A socket that is seen through an overlay takes no connection."""
    with suppress(OSError):
        names = re.findall(rb"(?m) (/.*)$", Path("/proc/net/unix").read_bytes())
        return [Path(os.fsdecode(name)) for name in {*names} if os.path.exists(name)]
    return []


def _overlay(folder: Path, upper: Path, work: Path, visited: Sequence[Path], options: str) -> None:
    # A user namespace cannot copy another user's folder up, so the way to ours is laid beforehand.
    ways = (way for path in visited for way in (path, *path.parents) if way.is_relative_to(folder))
    for way in sorted({folder, *ways}):
        (made := upper / way.relative_to(folder)).mkdir(parents=True, exist_ok=True)
        made.chmod(way.stat().st_mode | 0o700)
    work.mkdir(parents=True)
    handles = [_handle(path) for path in (folder, upper, work)]
    try:
        layers = "lowerdir={},upperdir={},workdir={}".format(*handles)
        _mount("overlay", folder, "overlay", 0, f"{layers},{options}")
    finally:
        for handle in handles:
            os.close(int(os.path.basename(handle)))


def enter(files: Path, work: Path, spared: Sequence[Path], follows_host: bool) -> list[Path]:
    """Give this process, which has one thread, the view. Raises `OSError` if it cannot be had.

    Args:
        files: An empty folder, where each changed file will stand under its full path.
        work: An empty folder beside it, for the kernel.
        spared: Folders in which writes are real.
        follows_host: Let mounts that come later, as from an automounter, into the view. They are
            writable, so something else must protect them.

    Returns:
        The folders that have an overlay.
    """
    here, sockets = Path.cwd(), _sockets()
    options = "userxattr" if _unshare() else "redirect_dir=on"
    _mount(None, Path("/"), None, _REC | (_SLAVE if follows_host else _PRIVATE))
    mounts, scratch = _mounts(), files.parent
    for folder in sorted([scratch, *spared]):
        _mount(str(folder), folder, None, _BIND | _REC)
    # Shared memory must stay in memory.
    (memory := work / "memory").mkdir()
    _mount("tmpfs", memory, "tmpfs", 0)
    kept = {path: _handle(path) for path in sorted([*spared, *sockets])}
    files, work, memory = (Path(_handle(path)) for path in (files, work, memory))

    left_alone = (*_NO_FILES, scratch, *spared)
    writable = [m for m in mounts if "rw" in m.options and m.kind != "autofs"]
    writable = [mount for mount in writable if not _is_under(mount.path, left_alone)]
    for mount in writable:
        _make_read_only(mount)
    points = {mount.path for mount in mounts}
    folders = [folder for mount in writable for folder in _unbroken(mount.path, points)]
    visited = [path.resolve() for path in (here, Path(os.path.expanduser("~"))) if path.is_dir()]
    covered = []
    for number, folder in enumerate(folders):
        in_memory = folder.is_relative_to(SHARED_MEMORY)
        if _is_under(folder, (*spared, *([] if in_memory else [Path("/dev")]))):
            continue
        upper = (memory if in_memory else files) / folder.relative_to("/")
        with suppress(OSError):
            _overlay(folder, upper, (memory if in_memory else work) / str(number), visited, options)
            covered.append(folder)
    for path, handle in kept.items():
        if _is_under(path.resolve(), covered):
            _mount(handle, path, None, _BIND | _REC)
    os.chdir(here)  # the old one lies under its overlay
    return covered

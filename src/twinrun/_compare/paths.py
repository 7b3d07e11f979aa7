"""Dotted paths of modules and tensors."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from glob import escape

from twinrun._side import BESIDE


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def last(path: str) -> str:
    return path.rpartition(".")[2]


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def outwards(path: str) -> list[str]:
    """The path, its parent, and so on to the root."""
    paths = [path]
    while path:
        paths.append(path := parent(path))
    return paths


def is_inside(path: str, outer: str) -> bool:
    return outer != path and (not outer or path.startswith(outer + "."))


def common(paths: Sequence[str]) -> str:
    """The innermost path that is, or encloses, each of these."""
    return next(o for o in outwards(paths[0]) if all(p == o or is_inside(p, o) for p in paths))


def outermost(paths: Sequence[str]) -> list[str]:
    known = set(paths)
    return [path for path in paths if known.isdisjoint(outwards(path)[1:])]


def matches(path: str, globs: Iterable[str]) -> bool:
    """Whether a glob names this path or one that encloses it, the root excepted."""
    names = [outer for outer in outwards(path) if outer or not path]
    names += outwards(path.removeprefix(BESIDE))[:-1] if path.startswith(BESIDE) else []
    return any(fnmatchcase(name, glob) for glob in globs for name in names)


def translated(globs: Sequence[str], names: Mapping[str, str]) -> tuple[str, ...]:
    """Turn globs of the reference's paths into globs of the candidate's.

    Args:
        globs: Of the reference's modules and tensors.
        names: The reference's name for each module of the candidate, or for the nearest around it.
    """
    renamed = {path: name for path, name in names.items() if path != name}
    found = []
    for glob in globs:
        meant = [path for path, name in names.items() if matches(name, [glob])]
        strays = any(
            (matches(path, [glob]) and path not in meant) or glob.startswith(f"{path}.")
            for path in renamed
        )
        found += [] if strays else [glob]
        found += [escape(path) for path in outermost(meant) if strays or path in renamed]
        # What is left of the glob names tensors, which keep their names.
        around = [name for name in names.values() if glob.startswith(f"{name}.")]
        for name in [max(around, key=len)] if around and not meant else ():
            twin = min((path for path in names if names[path] == name), key=len)
            found.append(escape(twin) + glob.removeprefix(name))
    return tuple(dict.fromkeys(found))

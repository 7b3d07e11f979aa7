"""Other inputs for a graph: each free axis at other sizes, and values that take other branches."""

import ast
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from twinrun._errors import Unavailable
from twinrun._graph import Arrays, Axes
from twinrun._judge.distance import is_float
from twinrun._messages import Message, Note, Reason
from twinrun._report import some
from twinrun._side import Array

_Place = tuple[str, int]  # an input, and one of its axes
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_NAMELESS = re.compile(r"|s\d+|unk__\d+|.*:\d+")  # what exporters, and twinrun, make up
_LONGEST_FORMULA = 200  # characters
_LONGEST_GROWN = 256  # memory may go with the square of a length
_SMALL_BATCH = 1 << 22  # elements; a larger one is not grown either
_JITTER = 0.25  # a repeated float shrinks by up to this share, or it would tie with its source
_SCALES = (-1, 16, 1 / 16)
OTHER_BRANCH = "it shows on other values of the inputs, which take another branch"


def only_at(batch: Arrays, usual: Arrays) -> str:
    """The remark on a fault that shows only at another size."""
    changed = [name for name in batch if batch[name].shape != usual[name].shape]
    new, old = (some(f"{n} {list(b[n].shape)}" for n in changed) for b in (batch, usual))
    return f"it shows with {new}, and not with {old}: look for a length that is baked in"


def try_each(
    batch: Arrays, axes: Axes, runs: Callable[[Arrays], bool], ignore: Sequence[str]
) -> list[Message]:
    """Call `runs` on the batch at other sizes, and give notes on what was tried.

    It answers whether the reference could run them. An axis that `ignore` names keeps its length.
    """
    axes = {
        name: tuple(
            length if any(fnmatchcase(str(axis), glob) for glob in ignore) else axis
            for axis, length in zip(shape, batch[name].shape, strict=True)
        )
        for name, shape in axes.items()
    }
    lengths: dict[_Place, set[int]] = {}
    for name, shape in axes.items():
        lengths |= {(name, n): set() for n, axis in enumerate(shape) if isinstance(axis, str)}
    for trial in _other_sizes(batch, axes):
        if other := next(filter(runs, trial), None):
            for (name, number), found in lengths.items():
                found |= {other[name].shape[number]} - {batch[name].shape[number]}
    names = {
        (name, n): f"axis {n} of {name}"
        if _NAMELESS.fullmatch(str(axes[name][n]))
        else axes[name][n]
        for name, n in lengths
    }
    tried = [f"{names[p]} = {', '.join(map(str, sorted(n)))}" for p, n in lengths.items() if n]
    stuck = [str(names[place]) for place, found in lengths.items() if not found]
    notes = (
        [Note.OTHER_SIZES(f"free axes were also tried at {'; '.join(dict.fromkeys(tried))}")]
        if tried
        else []
    )
    return notes + [Note.LEFT_OUT(f"no other size could be run for {some(stuck)}")] * bool(stuck)


def shared_axes(reference: Axes, candidate: Axes) -> Axes:
    """The axes of inputs that fit two graphs, both by the reference's names of the inputs.

    Raises `Unavailable` if there are none.
    """
    axes = {
        name: [axis if axis != "" else f"{name}:{n}" for n, axis in enumerate(shape)]
        for name, shape in reference.items()
    }

    def substitute(old: str, new: int | str) -> None:
        word = re.compile(rf"(?<![\w:]){re.escape(old)}(?![\w:])")
        for shape in axes.values():
            shape[:] = [
                new if a == old else a if isinstance(a, int) else word.sub(lambda _: str(new), a)
                for a in shape
            ]

    first: dict[str, _Place] = {}
    for name, shape in ((n, shape) for n, shape in candidate.items() if n in axes):
        fits = len(shape) == len(axes[name])
        for number, wanted in enumerate(shape if fits else ()):
            if isinstance(wanted, str):
                tied = first.setdefault(wanted, (name, number)) if wanted else (name, number)
                wanted = axes[tied[0]][tied[1]]
            if isinstance(mine := axes[name][number], str):
                substitute(mine, wanted)
            elif isinstance(wanted, str):
                substitute(wanted, mine)
            elif isinstance(shape[number], int):
                fits &= mine == wanted
        if not fits:
            raise Unavailable(
                Reason.NOTHING_COMPARED(
                    f"no input fits both files: the reference takes {name} as "
                    f"{list(reference[name])}, and the candidate as {list(shape)}\nExport both "
                    "with the same or with free axes."
                )
            )
    return {name: tuple(shape) for name, shape in axes.items()}


def derived(axis: str, lengths: Mapping[str, int]) -> int | None:
    """The length of an axis whose name is a formula, such as `past + 1`, in the others' names."""

    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return int(_ARITHMETIC[type(node.op)](value(node.left), value(node.right)))
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        return lengths[node.id if isinstance(node, ast.Name) else ""]

    try:
        tree = ast.parse(axis[:_LONGEST_FORMULA], mode="eval").body
        return value(tree) if isinstance(tree, ast.BinOp) else None
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None


def _other_sizes(batch: Arrays, axes: Axes) -> Iterator[Iterator[Arrays]]:
    """Trials, each a few batches of which the first that the reference can run is meant.

    Arrays that `axes` leaves out, such as labels, follow the axes that have their place and length.
    """
    named = {
        (name, number): axis or f"{name}:{number}"
        for name, shape in axes.items()
        for number, axis in enumerate(shape)
        if isinstance(axis, str)
    }
    now = {axis: batch[name].shape[number] for (name, number), axis in named.items()}
    formulas = {axis for axis in now if derived(axis, now) is not None}
    free = {p: axis for p, axis in named.items() if axis not in formulas and now[axis]}

    def resized(lengths: Mapping[str, int]) -> Iterator[Arrays]:
        new = {**now, **lengths}
        new |= {axis: derived(axis, new) or 0 for axis in formulas}
        wanted = {p: new[axis] for p, axis in named.items() if new[axis] != now[axis]}
        alike = {(p[1], now[named[p]]): length for p, length in wanted.items()}
        made = dict(batch)
        for name, array in batch.items():
            for number, old in enumerate(array.shape):
                length = wanted.get((name, number)) if name in axes else alike.get((number, old))
                if length is not None and old:
                    made[name] = _resized(made[name], number, max(length, 1))
        if all(_keeps_rows(made[name], array) for name, array in batch.items()):
            yield made

    def trial(group: list[str], *rules: int) -> Iterator[Arrays]:
        for length in dict.fromkeys(rules):
            if length != now[group[0]]:
                yield from resized(dict.fromkeys(group, length))

    groups = _moving_together(free, now)
    is_small = sum(array.size for array in batch.values()) < _SMALL_BATCH
    for group in groups:
        n = now[group[0]]
        # An odd length shows what is rounded the wrong way, and some networks take only even ones.
        larger: tuple[int, ...] = (n + n // 2 + 1) | 1, 2 * n
        larger = larger if n <= _LONGEST_GROWN and is_small else (n // 2,) * (n > 3)
        yield trial(group, *larger)
        if n > 3:
            yield trial(group, n // 2 | 1, n // 2)
        yield trial(group, 1)
        for axis in group if len(group) > 1 else ():
            yield trial([axis], *larger)
    for n, number in Counter(now[group[0]] for group in groups).items():
        if number > 1:  # a picture may have to be square
            sides = [axis for group in groups if now[group[0]] == n for axis in group]
            yield trial(sides, n // 2 if n > 3 else 2 * n)


def _moving_together(free: Mapping[_Place, str], now: Mapping[str, int]) -> list[list[str]]:
    """Exporters often give each input its own name for the batch axis, and for the length."""
    alike: dict[tuple[int, int], set[str]] = defaultdict(set)
    for (_, number), axis in free.items():
        alike[number, now[axis]].add(axis)
    groups: list[set[str]] = []
    for names in alike.values():
        joined = names.union(*(group for group in groups if group & names))
        groups = [*(group for group in groups if not group & names), joined]
    return [sorted(group) for group in groups]


def _resized(array: Array, axis: int, length: int) -> Array:
    """Stretch or thin out an axis, so that padding stays at its end and positions still count."""
    old = array.shape[axis]
    if array.dtype.kind in "iu" and old > 1 and (np.diff(array, axis=axis) == 1).all():
        steps = np.arange(length, dtype=array.dtype).reshape(-1, *[1] * (array.ndim - axis - 1))
        return np.asarray(array.take([0], axis) + steps)
    rows = np.linspace(0, old - 1, length).round().astype(np.intp)
    made = array.take(rows, axis)
    if is_float(array.dtype) and length > old:
        factors = 1 - _JITTER * np.random.default_rng(length).random(made.shape, np.float32)
        with np.errstate(all="ignore"):
            made = np.where(made == np.round(made), made, (made * factors).astype(array.dtype))
    return made


def _keeps_rows(made: Array, array: Array) -> bool:
    """Whether no row of a mask has become empty, on which sound kernels differ."""
    is_mask = array.ndim > 1 and bool(((array == 0) | (array == 1)).all())
    is_mask = is_mask and int(np.diff(array != 0).sum(-1).max(initial=0)) <= 2  # a run of ones
    return not is_mask or bool(made.any(-1).all()) or not array.any(-1).all()


def other_values(batch: Arrays) -> Iterator[Arrays]:
    """Batches that may send a graph down its other branches: other flags, signs and scales."""
    for name, array in batch.items():
        if array.size == 1 and array.dtype.kind in "biu":
            yield {**batch, name: np.asarray(array == 0, array.dtype)}
    floats = {n: a for n, a in batch.items() if is_float(a.dtype) and (a != np.round(a)).any()}
    for scale in _SCALES if floats else ():
        with np.errstate(all="ignore"):
            moved = {name: np.asarray(a * scale, a.dtype) for name, a in floats.items()}
        yield {**batch, **moved}
    for sign in (1, -1) if floats else ():
        yield {**batch, **{name: np.asarray(sign * abs(a), a.dtype) for name, a in floats.items()}}

"""Plain patterns in a difference, in words. They explain a finding and never decide one."""

import itertools

import ml_dtypes
import numpy as np

from twinrun._judge.distance import is_float, unit
from twinrun._side import Array

# A pattern must explain all but this share of the error.
_RESIDUE = 0.05
# Larger tensors are searched only in their first part, and only for patterns of value.
_LARGEST = 1 << 24


def describe(candidate: Array, reference: Array) -> str | None:
    if candidate.shape != reference.shape:
        return _transposed(candidate, reference)
    if not reference.size:
        return None
    whole = reference.size <= _LARGEST
    if not whole:
        candidate, reference = candidate.reshape(-1)[:_LARGEST], reference.reshape(-1)[:_LARGEST]
    with np.errstate(all="ignore"):
        mine, theirs = candidate.astype(np.float64), reference.astype(np.float64)
        if found := _not_finite(mine, theirs):
            return found
        if not candidate.any() and reference.any():
            return "it is all zeros"
        wrong = wrong_places(candidate, reference)
        if not wrong.any():
            return None
        if whole and wrong.sum() == 1:
            at = tuple(int(i) for i in np.argwhere(wrong)[0])
            values = f"{mine[at]:.8g} where the reference has {theirs[at]:.8g}"
            return (
                f"only element {list(at)} differs: {values}"
                if wrong.size > 1
                else f"it is {values}"
            )
        if is_float(reference.dtype) and (found := _of_value(candidate, reference, mine, theirs)):
            return found
        if not whole:
            return None
        return _transposed(candidate, reference) or _of_place(wrong) or _reordered(mine, theirs)


def wrong_places(candidate: Array, reference: Array) -> Array:
    """The elements that carry the error, leaving out those that merely round differently."""
    with np.errstate(all="ignore"):
        error = np.abs(candidate.astype(np.float64) - reference.astype(np.float64))
    error = np.nan_to_num(error, nan=0.0, posinf=float(np.finfo(np.float32).max))
    return np.asarray(error > error.max() * _RESIDUE / 5)


def _not_finite(mine: Array, theirs: Array) -> str | None:
    for name, test in (("NaN", np.isnan), ("an infinity", np.isinf)):
        for who, a, b in (("it", mine, theirs), ("the reference", theirs, mine)):
            if (places := test(a) & ~test(b)).any():
                first = [int(i) for i in np.argwhere(places)[0]] if places.ndim else []
                where = f" in {int(places.sum()):,} of {places.size:,} places, first at {first}"
                return f"only {who} holds {name}{where if places.ndim else ''}".replace(
                    "only it holds", "it holds"
                )
    return None


def _of_value(candidate: Array, reference: Array, mine: Array, theirs: Array) -> str | None:
    plain = np.isfinite(mine) & np.isfinite(theirs)
    mine, theirs = mine[plain], theirs[plain]
    error = mine - theirs
    if not error.any():
        return None
    is_varied = len(np.unique(mine[:1024])) > 3  # a few round numbers fit any type
    for narrow in map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32)):
        close = np.linalg.norm(error) < 8 * unit(narrow) * np.linalg.norm(theirs)
        if close and _fits(candidate, narrow) and not _fits(reference, narrow) and is_varied:
            return f"its values are rounded to {narrow.name}"
    if theirs.any():
        excess = float(error @ theirs / (theirs @ theirs))
        if np.linalg.norm(error - excess * theirs) < _RESIDUE * np.linalg.norm(error):
            digits = min(12, max(4, 3 - int(np.floor(np.log10(abs(excess))))))
            factor = float(mine @ theirs / (theirs @ theirs))
            if np.linalg.norm(mine - factor * theirs) < _RESIDUE * np.linalg.norm(mine):
                return f"it is the reference's times a constant factor, {factor:.{digits}g}"
    if error.std() < _RESIDUE * abs(error.mean()):
        return f"it is the reference's plus a constant, {error.mean():.4g}"
    return None


def _fits(array: Array, narrow: np.dtype[np.generic]) -> bool:
    return bool(np.array_equal(array.astype(narrow).astype(np.float64), array.astype(np.float64)))


def _transposed(candidate: Array, reference: Array) -> str | None:
    if candidate.ndim != reference.ndim or reference.size > _LARGEST:
        return None
    mine, theirs = candidate.astype(np.float64), reference.astype(np.float64)
    for a, b in itertools.combinations(range(reference.ndim), 2):
        swapped = theirs.swapaxes(a, b)
        if swapped.shape == mine.shape and _close(mine, swapped, theirs):
            return f"it is the reference's transpose, with axes {a} and {b} swapped"
    return None


def _close(mine: Array, guess: Array, theirs: Array) -> bool:
    """Whether `guess` is far nearer to the candidate than the reference is."""
    error = np.linalg.norm(mine - theirs if mine.shape == theirs.shape else theirs)
    return bool(np.linalg.norm(mine - guess) < _RESIDUE / 5 * error)


def _of_place(wrong: Array) -> str | None:
    index, narrowed = [], False
    for axis, length in enumerate(wrong.shape):
        others = tuple(other for other in range(wrong.ndim) if other != axis)
        hit = np.flatnonzero(wrong.any(axis=others))
        span = hit[-1] - hit[0] + 1
        if span == len(hit) < length and span <= max(1, length // 2):
            index.append(str(hit[0]) if span == 1 else f"{hit[0]}:{hit[-1] + 1}")
            narrowed = True
        else:
            index.append(":")
    if narrowed:
        one_row = sum(part != ":" for part in index) == 1 and index[0].isdigit() and wrong.ndim > 1
        place = f"[{', '.join(index)}] of shape {list(wrong.shape)}"
        return f"only one row differs: {place}" if one_row else f"only {place} differs"
    if wrong.mean() <= _RESIDUE:
        return f"the error lies in {int(wrong.sum()):,} of {wrong.size:,} elements"
    return None


def _reordered(mine: Array, theirs: Array) -> str | None:
    error = np.linalg.norm(mine - theirs)
    sorted_error = np.linalg.norm(np.sort(mine, axis=None) - np.sort(theirs, axis=None))
    return "it holds the same values in another order" if sorted_error < 1e-5 * error else None

"""Plain patterns in a difference, in words. They explain a finding and never decide one."""

import itertools
from collections.abc import Iterator

import numpy as np

from twinrun._judge import limits
from twinrun._judge.distance import blocks, distance, is_float, size
from twinrun._side import Array

# A pattern must explain all but this share of the error.
_RESIDUE = 0.05
# In a larger tensor, patterns of value are sought in a sample of about this size.
_SAMPLE = 1 << 17
_LARGEST_SORTED = 1 << 24


def describe(candidate: Array, reference: Array) -> str | None:
    if candidate.shape != reference.shape:
        return _transposed(candidate, reference)
    if not reference.size:
        return None
    with np.errstate(all="ignore"):
        if found := _not_finite(candidate, reference):
            return found
        if not candidate.any() and reference.any():
            return "it is all zeros"
        wrong = wrong_places(candidate, reference)
        if not (number := np.count_nonzero(wrong)):
            return None
        if number == 1:
            at = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
            values = (
                f"{float(candidate[at]):.8g} where the reference has {float(reference[at]):.8g}"
            )
            return (
                f"only element {list(at)} differs: {values}"
                if wrong.size > 1
                else f"it is {values}"
            )
        if is_float(reference.dtype) and (found := _of_value(*_sampled(candidate, reference))):
            return found
        return (
            _transposed(candidate, reference)
            or _of_place(wrong)
            or _reordered(candidate, reference)
        )


def _sampled(*arrays: Array) -> list[Array]:
    if (count := arrays[0].size) <= _SAMPLE:
        return [*arrays]
    places = np.sort(np.random.default_rng(0).integers(count, size=_SAMPLE))
    return [array.reshape(-1)[places] for array in arrays]


def wrong_places(candidate: Array, reference: Array) -> Array:
    """The elements that carry the error, leaving out those that merely round differently."""

    def errors() -> Iterator[Array]:
        for cand, ref in blocks(candidate, reference):
            error = np.abs(np.subtract(cand, ref, out=cand), out=cand)
            is_plain = error.max() < np.inf
            yield (
                error if is_plain else np.nan_to_num(error, posinf=float(np.finfo(np.float32).max))
            )

    with np.errstate(all="ignore"):
        line = max((error.max() for error in errors()), default=0) * _RESIDUE / 5
        found = [error > line for error in errors()]
    return np.concatenate(found or [np.empty(0, bool)]).reshape(reference.shape)


def _not_finite(candidate: Array, reference: Array) -> str | None:
    if np.isfinite(candidate).all() and np.isfinite(reference).all():
        return None
    for name, test in (("NaN", np.isnan), ("an infinity", np.isinf)):
        for who, a, b in (("it", candidate, reference), ("the reference", reference, candidate)):
            if (places := test(a) & ~test(b)).any():
                first = [int(i) for i in np.argwhere(places)[0]] if places.ndim else []
                where = f" in {int(places.sum()):,} of {places.size:,} places, first at {first}"
                return f"only {who} holds {name}{where if places.ndim else ''}".replace(
                    "only it holds", "it holds"
                )
    return None


def factor_between(candidate: Array, reference: Array) -> float | None:
    """Find the one factor that makes the candidate of the reference. Both are in float64."""
    cand, ref = (array.ravel() for array in _sampled(candidate, reference))
    with np.errstate(all="ignore"):
        factor = float(cand @ ref / (ref @ ref))
        left, least = (
            np.linalg.norm(cand - factor * ref),
            min(map(np.linalg.norm, (cand - ref, cand))),
        )
    return factor if left < _RESIDUE * least else None


def _of_value(candidate: Array, reference: Array) -> str | None:
    cand, ref = candidate.astype(np.float64), reference.astype(np.float64)
    plain = np.isfinite(cand) & np.isfinite(ref)
    cand, ref = cand[plain], ref[plain]
    error = cand - ref
    if not error.any():
        return None
    is_varied = len(np.unique(cand[:1024])) > 3  # a few round numbers fit any type
    with np.errstate(all="ignore"):
        for name in ("bfloat16", "float16", "float32") if is_varied else ():
            close = np.linalg.norm(error) < 8 * limits.UNITS[name] * np.linalg.norm(ref)
            if close and _fits(candidate, name) and not _fits(reference, name):
                return f"its values are rounded to {name}"
    if factor := factor_between(cand, ref):
        digits = min(12, max(4, 3 - int(np.floor(np.log10(abs(factor - 1) or 1e-12)))))
        return f"it is the reference's times a constant factor, {factor:.{digits}g}"
    if error.std() < _RESIDUE * abs(error.mean()):
        return f"it is the reference's plus a constant, {error.mean():.4g}"
    return None


def _fits(array: Array, narrow: str) -> bool:
    """Whether a narrower type holds every value. A bfloat16 is the upper half of a float32."""
    if narrow == "bfloat16":
        return (
            _fits(array, "float32")
            and not array.astype(np.float32).view(np.uint32).astype(np.uint16).any()
        )
    return bool(np.array_equal(array.astype(narrow).astype(np.float64), array.astype(np.float64)))


def _transposed(candidate: Array, reference: Array) -> str | None:
    for a, b in itertools.combinations(range(reference.ndim), 2):
        if (swapped := reference.swapaxes(a, b)).shape == candidate.shape:
            # The corner of a large tensor is enough to tell.
            side = round(_SAMPLE ** (1 / reference.ndim)) if reference.size > _SAMPLE else None
            corner = (slice(side),) * reference.ndim
            if _close(
                *(array[corner].astype(np.float64) for array in (candidate, swapped, reference))
            ):
                return f"it is the reference's transpose, with axes {a} and {b} swapped"
    return None


def _close(candidate: Array, guess: Array, reference: Array) -> bool:
    """Whether `guess` is far nearer to the candidate than the reference is."""
    error = np.linalg.norm(
        candidate - reference if candidate.shape == reference.shape else reference
    )
    return bool(np.linalg.norm(candidate - guess) < _RESIDUE / 5 * error)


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


def _reordered(candidate: Array, reference: Array) -> str | None:
    found = distance(candidate, reference)
    line = 1e-5 * found.error.rms
    if reference.size > _LARGEST_SORTED or abs(size(candidate).rms - found.size.rms) >= line:
        return None
    in_order = distance(np.sort(candidate, axis=None), np.sort(reference, axis=None))
    return "it holds the same values in another order" if in_order.error.rms < line else None

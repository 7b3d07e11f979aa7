"""What a sound quantization loses, at a given bit width and granularity."""

import math
from collections.abc import Mapping

import numpy as np

from twinrun._dump import ROW, Grid, Quantization
from twinrun._judge import limits
from twinrun._side import Array, Shape

_BYTE = Grid(8)
_SETTINGS = 8  # a vector up to this long may be a setting, such as a factor for each axis
_LEAST_SLICE = 16  # elements; a shorter row's error is mostly chance
_RUN = 8  # neighbours that share a scale, under any grouping in use


def _is_plain(values: Array) -> Array:
    """Tell numbers from masks, NaN and infinity."""
    return (values > -limits.MASK_VALUE) & np.isfinite(values)


def on_grid(values: Array, grid: Grid) -> Array:
    """Round to the nearest of the levels that span each group, symmetric about zero."""
    length = values.shape[-1] if values.ndim else 1
    group = values.size if grid.group is None else length if grid.group == ROW else grid.group
    if not values.size:
        return values
    rows = values.reshape(-1, length if values.size % group else group).astype(np.float32)
    is_plain = _is_plain(rows)
    peaks = np.abs(rows).max(1, keepdims=True, initial=0, where=is_plain)
    steps = peaks / (2 ** (grid.bits - 1) - 1)
    with np.errstate(all="ignore"):
        found = np.where(is_plain & (steps > 0), np.round(rows / steps) * steps, rows)
    return found.reshape(values.shape).astype(values.dtype)


def quantizations(weight: Array, grid: Grid) -> list[Array]:
    """Quantize a weight in each way: a matrix may be grouped along either axis."""
    if weight.ndim > 2 and grid.group == ROW:  # a kernel's row is an output channel
        grid = Grid(grid.bits, weight.size // len(weight))
    is_grouped = weight.ndim == 2 and grid.group not in (None, weight.size)
    return [on_grid(weight, grid), *([on_grid(weight.T, grid).T] if is_grouped else [])]


def weight_on_grid(weight: Array, grid: Grid) -> Array:
    """Quantize a weight in the way that loses the most."""
    return max(quantizations(weight, grid), key=lambda made: float(np.linalg.norm(made - weight)))


def grids_of(shapes: Mapping[str, Shape], quantization: Quantization) -> dict[str, Grid]:
    """Tell by their sizes which of the reference's weights the candidate quantizes, and how."""

    def coarseness(grid: Grid) -> tuple[int, float]:
        return -grid.bits, grid.group or math.inf

    sizes = {name: math.prod(shape) for name, shape in shapes.items() if len(shape) > 1}
    by_size = dict(sorted(quantization.weights, key=lambda weight: coarseness(weight[1])))
    # The candidate may have fused or split some.
    strays = [grid for size, grid in by_size.items() if size not in sizes.values()]
    default = max(strays, key=coarseness, default=None)
    found = {name: grid for name, size in sizes.items() if (grid := by_size.get(size, default))}
    vectors = (name for name, shape in shapes.items() if len(shape) == 1 and shape[0] > _SETTINGS)
    return found | dict.fromkeys(vectors if quantization.is_static else (), _BYTE)


def as_calibrated(
    exact: Array, candidate: Array, modelled: Array, is_named: bool
) -> tuple[Array, Array]:
    """Give `exact` and `modelled` the range and the step of a statically quantized tensor.

    A calibration may clip a tenth of the elements at each end, and may span more than this
    batch does. Past those bounds its scale is wrong, and nothing is excused.
    """
    is_plain = _is_plain(exact)
    levels = np.unique(candidate[is_plain & np.isfinite(candidate)])
    if not 1 < len(levels) <= 2**_BYTE.bits:
        # Without a name to go by, a quantized tensor just before it may have gone unmatched.
        return exact, modelled if is_named else on_grid(modelled, _BYTE)
    span = np.ptp(np.append(exact[is_plain], 0))
    step = min(np.diff(levels).min(), limits.CALIBRATED_SPAN * span / (2**_BYTE.bits - 1))
    low, high = np.quantile(exact[is_plain], [1 - limits.BULK, limits.BULK])
    with np.errstate(all="ignore"):
        modelled = np.where(is_plain & (step > 0), np.round(modelled / step) * step, modelled)
    # A sum may be clipped before its bias is added, so the levels do not tell where.
    is_clipped = (high <= candidate) & (candidate < exact - step)
    is_clipped |= (exact + step < candidate) & (candidate <= low) & is_plain
    return np.where(is_clipped, candidate, exact), np.where(is_clipped, candidate, modelled)


def is_unlike_noise(exact: Array, candidate: Array, modelled: Array) -> bool:
    """Whether an error is a factor, or lies in one token or channel, as noise does not."""
    if exact.ndim < 2:
        return False
    is_plain = _is_plain(exact)
    with np.errstate(all="ignore"):
        values, error, noise = (
            np.where(is_plain, array, 0).astype(np.float64).reshape(-1, exact.shape[-1])
            for array in (exact, candidate - exact, modelled - exact)
        )
    power = np.square(values).sum(0)
    if not (power.any() and noise.any()):
        return False
    for axis in (axis for axis in (0, 1) if values.shape[axis] >= _LEAST_SLICE):
        sizes, errors, sound = (np.linalg.norm(a, axis=axis) for a in (values, error, noise))
        is_lost = errors > limits.LARGEST_EXCUSE * sizes
        lines = np.where(is_lost, limits.ENGINE_FLOORS, limits.SLICE_FLOORS) * sound.max()
        if (errors > lines).any():
            return True
    # A weight's rounding is the same for all tokens, so only the channels are separate draws.
    chance = np.linalg.norm(noise) * np.linalg.norm(power) / power.sum() ** 1.5
    factor, usual = (abs(np.vdot(array, values)) / power.sum() for array in (error, noise))
    return bool(factor > limits.FACTOR_DEVIATIONS * chance + limits.ENGINE_FLOORS * usual)


def keeps_order(exact: Array, candidate: Array, grid: Grid) -> bool:
    """Whether a matrix can be the result of rounding `exact` to the nearest of any levels.

    Among elements that share a scale, the larger never rounds to the smaller level. Slightly other
    weights, as of an older checkpoint, break that order long before their error shows.
    """

    def is_ordered(exact: Array, candidate: Array) -> bool:
        width, group = exact.shape[1], grid.group or _RUN
        is_wrapped = group < width and width % group and exact.size % group == 0
        run = min(math.gcd(_RUN, width) if is_wrapped else _RUN, group, width)
        run = width if has_one_scale or grid.group == width else run
        exact, candidate = (
            a[:, : width - width % run].reshape(-1, run) for a in (exact, candidate)
        )
        order = exact.argsort(1)
        rises, steps = (np.diff(np.take_along_axis(a, order, 1)) for a in (exact, candidate))
        peaks = np.abs(exact).max(1, keepdims=True)
        is_larger = rises > limits.UNHOOKED_FLOORS * limits.FLOAT32 * peaks
        return not (is_larger & (steps < -limits.ORDER_SLACK * peaks)).any()

    # Other scales in other rows would show as more levels than the type has.
    has_one_scale = grid.group is None and len(np.unique(candidate)) <= 2**grid.bits < exact.size
    if has_one_scale:
        return is_ordered(exact.reshape(1, -1), candidate.reshape(1, -1))
    return is_ordered(exact, candidate) or is_ordered(exact.T, candidate.T)


def factors(exact: Array, candidate: Array, sound: Array, axis: int | None) -> Array:
    """Give the factors on a weight, or on its rows or columns, that rounding does not explain.

    Each element is rounded by itself, so their noise averages out. A quantizer that clips shrinks a
    weight by about the square of its error.
    """
    exact = exact.astype(np.float64)
    with np.errstate(all="ignore"):
        power = np.square(exact).sum(axis, keepdims=True)
        factor = (candidate * exact).sum(axis, keepdims=True) / power
        errors = candidate - factor * exact, sound - exact
        lost = np.maximum(*(np.square(error).sum(axis, keepdims=True) / power for error in errors))
        chance = np.sqrt(lost * power.size / exact.size)
        if axis is not None and exact.ndim == 2:
            # An outlier widens its own channel's steps, and weighs the most in the slice across it.
            variance = np.square(errors[1]).mean(1 - axis, keepdims=True)
            weighted = (np.square(exact) * variance).sum(axis, keepdims=True)
            chance = np.maximum(chance, np.sqrt(weighted) / power)
        line = limits.FACTOR_DEVIATIONS * chance + limits.CLIPPING_SHRINKS * lost
    if exact.size < _LEAST_SLICE * power.size:
        return np.empty(0)
    return np.asarray(factor[np.abs(factor - 1) > np.maximum(line, limits.UNITS["bfloat16"])])

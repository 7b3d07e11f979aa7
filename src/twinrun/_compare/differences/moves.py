"""Random directions, and runs of a side with its weights and tensors moved along them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from twinrun._compare.differences.accounts import Variable
from twinrun._compare.lockstep.hooks import Listener
from twinrun._compare.lockstep.stage import Stage
from twinrun._side import Array, Entry, Key, Plan, Run, Seen, Site, Stored
from twinrun._trace.trace import Arranged

Direction = Mapping[Variable, Array]
Still = Mapping[Key, Stored | None]
Look = Callable[[Key, Array, Array], None]  # a tensor as it was made, and as it goes on

_SAMPLE = 4096


def reach(values: Array, zeros_move: bool) -> Array:
    """How far each element moves for a step of one: by its own size, or by a typical one's."""
    sizes = np.abs(values.astype(np.float64))
    plain = np.isfinite(sizes)
    if zeros_move:
        sample = sizes[plain & (sizes > 0)]
        sample = sample[:: sample.size // _SAMPLE + 1]
        sizes = np.maximum(sizes, np.median(sample) / 2 if sample.size else 1.0)
    return np.where(plain, sizes, 0.0)


def scattered(sizes: Array, *seeds: int) -> Array:
    """Draw moves of either sign, never under half the size, so that every element counts."""
    noise = np.random.default_rng(seeds).random(sizes.shape) - 0.5
    return np.asarray(sizes * (noise + np.copysign(0.5, noise)))


def scattered_by_value(sizes: Array, values: Array, *seeds: int) -> Array:
    """Equal values move alike, in whichever tensor they lie, so that ties stay ties."""
    key = np.random.default_rng(seeds).integers(1 << 62, size=2, dtype=np.uint64) * 2 + 1
    bits = values.astype(np.float64).reshape(-1).view(np.uint64)
    for factor in key:
        bits = (bits ^ (bits >> np.uint64(32))) * factor
    noise = (bits >> np.uint64(11)).reshape(sizes.shape) * 2.0**-53 - 0.5
    return np.asarray(sizes * (noise + np.copysign(0.5, noise)))


def mirrored(moves: Array) -> Array:
    return np.asarray(np.triu(moves) + np.triu(moves, 1).swapaxes(-1, -2))


class _Mover(Listener):
    def __init__(
        self, moves: Direction, muted: Mapping[Key, Array], still: Still, look: Look
    ) -> None:
        super().__init__()
        self._moves, self._muted, self._still, self._look = moves, muted, still, look

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        replacements = {}
        for slot, made in seen.arrays.items():
            key, passed = Key(site, slot), made
            if made is None or passed is None:
                continue
            if (stored := self._still.get(key)) and stored.shape == made.shape:
                passed = replacements[slot] = stored.load()
            if (move := self._moves.get(key)) is not None and move.shape == made.shape:
                passed = replacements[slot] = _added(passed, move, made.dtype)
            if (mask := self._muted.get(key._replace(site=site._replace(turn=(0, 0))))) is not None:
                made = passed = replacements[slot] = np.where(mask, 0, made).astype(made.dtype)
            if not seen.again:
                self._look(key, made, passed)
        return replacements


def _added(values: Array, move: Array, dtype: np.dtype[np.generic]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(values.astype(np.float64) + move).astype(dtype)


@dataclass
class Runs:
    """Makes and counts the runs of one step."""

    stage: Stage
    plan: Plan
    count: int = 0

    def run(
        self,
        moves: Sequence[tuple[float, Direction]],
        look: Look,
        backward: bool = False,
        bridged: Iterable[Key] = (),
        muted: Mapping[Key, Array] | None = None,
        still: Still | None = None,
    ) -> Run:
        """Run with each variable moved by the sum of these multiples of directions."""
        runner, moves = self.stage.reference, [move for move in moves if move[0]]
        variables = {variable for _, direction in moves for variable in direction}

        def total(variable: Variable) -> Array:
            return np.asarray(sum(by * d[variable] for by, d in moves if variable in d))

        def move(name: str, stored: Stored, parts: Sequence[Array]) -> Array:
            dtype = np.dtype(np.float64) if self.plan.upcast else stored.dtype
            return _added(parts[0], total(name), dtype)

        arrays = dict(runner.state.arrays)
        for name in (variable for variable in variables if isinstance(variable, str)):
            own = arrays[Entry(name)]
            arrays[Entry(name)] = Arranged([own], partial(move, name, own))
        at_boundaries: Direction = {v: total(v) for v in variables if isinstance(v, Key)}
        hook = _Mover(at_boundaries, muted or {}, still or {}, look)
        self.count += 1
        self.stage.progress(f"finite differences, point {self.count}")
        plan = replace(self.plan, backward=backward, bridged=frozenset(bridged))
        state = replace(runner.state, arrays=arrays)
        return runner.side.run(self.stage.step, state, runner.batch, plan, hook)

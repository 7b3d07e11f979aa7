"""What one run of a step shows to its hook, and what it learns on the way."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from twinrun._backends.shared.cases import seed_for
from twinrun._backends.shared.context import Escape
from twinrun._report import Phase
from twinrun._side import Array, Call, Draw, Hook, Key, OperatorStats, Plan, Role, Seen, Shape, Site

_DRAW_STREAM = 3


class RunContext:
    def __init__(self, hook: Hook, plan: Plan, seed: int) -> None:
        self._hook, self.plan, self._seed = hook, plan, seed
        self.stats: dict[str | None, OperatorStats] = defaultdict(OperatorStats)
        self.phase = Phase.FORWARD
        self.path: str | None = None  # of the function that is running
        self.error: BaseException | None = None  # raised where NNabla's engine cannot pass it on
        self._counts: Counter[object] = Counter()

    def count(self, what: object) -> int:
        """How often it has been asked for before."""
        self._counts[what] += 1
        return self._counts[what] - 1

    def begin(self, path: str) -> Call:
        return Call(path, self.count(path))

    @contextmanager
    def at(self, phase: Phase, path: str | None) -> Iterator[None]:
        """A failure leaves the place as it was then."""
        before = self.phase, self.path
        self.phase, self.path = phase, path
        yield
        if self.error is None:
            self.phase, self.path = before

    def check(self) -> None:
        if self.error:
            raise self.error

    def see(self, site: Site, seen: Seen) -> Mapping[str, Array | None]:
        self.check()
        try:
            return self._hook.see(site, seen)
        except Exception as error:
            raise Escape from error

    def see_gradient(
        self, key: Key, role: Role, gradient: Array | None, zeros: Array
    ) -> Array | None:
        """The gradient to go on with, at the boundary `key`."""
        if gradient is None and key not in self.plan.bridged:
            return None
        site = Site(role, *key.site.call, turn=(1, self.count(key)))
        shown = zeros if gradient is None else gradient
        return self.see(site, Seen({key.slot: shown})).get(key.slot, gradient)

    def next_draw(self, shape: Shape) -> Draw:
        # NNabla takes a seed as a C int.
        return Draw(seed_for(self._seed, _DRAW_STREAM, self.count(Draw)) >> 1, shape)

    def draw(self, call: Call | None, draw: Draw) -> Draw:
        chosen = self._hook.draw(call, draw, True)
        stats = self.stats[call and call.path]
        stats.drew = True
        stats.drew_unshared |= chosen.rows is not None
        return Draw(chosen.seed % 2**31, chosen.shape)

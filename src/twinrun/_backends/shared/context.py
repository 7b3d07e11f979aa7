"""What the parts of one run share, in any framework: the hook, and where in the step it is."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from twinrun._backends.shared.trees import Leaf
from twinrun._report import Phase
from twinrun._side import GRADIENT_OF, Array, Call, Hook, Key, OperatorStats, Plan, Role, Seen, Site


class Escape(BaseException):
    """Carries one of twinrun's own errors past the `except Exception` of the user's code."""


class Pruned(BaseException):
    """Ends a user's step at its first backward pass."""


@contextmanager
def unwrapping_escapes() -> Iterator[None]:
    try:
        yield
    except Escape as escape:
        raise escape.__cause__ or escape from None


@dataclass
class StepContext:
    """A framework that calls its modules eagerly adds what is its own, and says `in_backward`."""

    hook: Hook
    plan: Plan
    phase: Phase = Phase.FORWARD
    depth: int = 0  # of the module calls in progress, hooked or not
    calls: list[Call] = field(default_factory=list)  # the hooked ones
    callers: dict[Call, Call | None] = field(default_factory=dict)
    passes: int = 0  # backward passes begun
    in_backward_of: Call | None = None
    stats: dict[str | None, OperatorStats] = field(
        default_factory=lambda: defaultdict(OperatorStats)
    )
    _failed_in: tuple[BaseException, str] | None = None
    _counts: Counter[object] = field(default_factory=Counter)

    @property
    def in_backward(self) -> bool:
        return self.phase is Phase.BACKWARD

    @property
    def call(self) -> Call | None:
        if self.calls:
            return self.calls[-1]
        return self.in_backward_of if self.in_backward else None

    @property
    def is_too_deep(self) -> bool:
        return self.plan.depth is not None and self.depth > self.plan.depth + 1

    def current_stats(self) -> OperatorStats:
        call = self.call
        return self.stats[call.path if call else None]

    def count(self, what: object) -> int:
        """How often this has been asked for before."""
        self._counts[what] += 1
        return self._counts[what] - 1

    def begin(self, path: str) -> Call:
        self.callers[call := Call(path, self.count(path))] = self.call
        return call

    def inside(self, path: str, run: Callable[..., Any], *args: Any) -> Any:
        """Make a module's call, and note the innermost one that fails."""
        self.depth += 1
        try:
            return run(*args)
        except Exception as error:
            if self._failed_in is None or self._failed_in[0] is not error:
                self._failed_in = error, path
            raise
        finally:
            self.depth -= 1

    def place_of(self, error: BaseException, own_step: bool) -> tuple[Phase, str | None]:
        if self._failed_in and self._failed_in[0] is error:
            return self.phase, self._failed_in[1]
        if self.phase is Phase.BACKWARD and self.in_backward_of:
            return self.phase, self.in_backward_of.path
        is_outside = self.phase is Phase.FORWARD and own_step  # in the user's step
        return Phase.LOSS if is_outside else self.phase, None

    def at_boundary(
        self,
        site: Site,
        leaves: list[Leaf],
        values: Mapping[str, Array],
        learns: Callable[[Any], bool] | None,
        again: bool,
    ) -> tuple[Seen, dict[int, list[Leaf]]]:
        """Give what the hook is shown, and the leaves that it may replace, by their identity.

        `learns` says whether a tensor gets a gradient. It is None while gradients are off.
        """
        groups: dict[int, list[Leaf]] = {}
        for leaf in (leaf for leaf in leaves if leaf.replaceable):
            groups.setdefault(id(leaf.value), []).append(leaf)
        learning = (group for group in groups.values() if learns and learns(group[0].value))
        seen = Seen(
            values,
            caller=self.callers[site.call],
            twins={leaf.slot: group[0].slot for group in groups.values() for leaf in group[1:]},
            tracked=frozenset(leaf.slot for group in learning for leaf in group),
            fixed=frozenset(leaf.slot for leaf in leaves if not leaf.replaceable),
            gradients_on=learns is not None,
            again=again,
        )
        return seen, groups

    def pass_gradient(self, key: Key) -> Site:
        """Note that backward passes a boundary, and give the site of its gradient."""
        role, call = key.site.role, key.site.call
        self.in_backward_of = call if role is Role.OUTPUT else self.callers[call]
        return Site(GRADIENT_OF[role], *call, (self.passes, self.count((key, self.passes))))

"""The seam between drivers and a script that twinrun watches but does not own.

A script's step cannot be asked for again. So while it runs, its operators are written down as a
program, and that can be run again under any plan, by the process that recorded it or by another.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from twinrun._messages import Message
from twinrun._report import Phase
from twinrun._side import (
    Array,
    Entry,
    Failure,
    Hook,
    Keep,
    Key,
    ModelStructure,
    Plan,
    Run,
    Seen,
    Site,
    Snapshot,
    Stored,
)

Settings = Mapping[str, object]

OPTIMIZER, SCHEDULER, SCALER, RATE = "optimizer", "scheduler", "GradScaler", "learning rate"
AT_START, AFTER_STEP = "at the start", "after the step"  # a light trace's names for its state
# What --ignore calls a trace's steps that a script does not take, and the state after the last.
LATER_STEPS, FINAL_STATE = "later-steps", "final-state"
PERMUTATION = "permutation"  # a kind of draw, of which a part is none
# Among a step's helpers: the generators that nothing has seeded, each with when it was drawn from.
UNSEEDED = "unseeded"
EARLIER, FOR_WEIGHTS, BETWEEN_STEPS = "earlier", "for the weights", "between steps"
FRAMEWORKS_GENERATOR = "PyTorch's generator"
# Among the helpers of the state that follows a trace's last step: the moment at which it was taken.
TAKEN = "taken"
WHOLE = "whole"  # beside it: the script ended before all the steps that were asked for
NEXT_STEP, EXIT, CRASH = "as the next step begins", "as the script ends", "as the script fails"


@dataclass(frozen=True)
class Drawn:
    """The random numbers of one operator. Equal kinds with equal parameters are interchangeable."""

    kind: str
    parameters: tuple[float, ...]
    values: Stored | None  # None if they depend on a tensor, or a fused kernel keeps them


@dataclass(frozen=True)
class Program:
    """One step's operators. Only the framework that wrote `code` can read it."""

    code: Any
    constants: Sequence[Stored]
    targets: tuple[int, ...] = ()  # the constants that code outside the model read for the loss
    draws: Mapping[int, Drawn] = field(default_factory=dict)  # by seed


@dataclass(frozen=True)
class Taken:
    """What is known once a script has taken a step."""

    run: Run
    program: Program
    given: frozenset[Key]
    bridged: frozenset[Key]
    muted: frozenset[Key]  # boundaries at which, after all, no gradient was hooked
    device: str
    redrawn: frozenset[int]  # seeds whose own numbers were not those that it was handed


class Fingerprint(NamedTuple):
    """What a light trace keeps of a tensor."""

    digest: bytes
    norm: float


def print_name(phase: Phase, name: str, what: str, number: int) -> str:
    """Name a fingerprint by a module's or weight's path. `number` counts its repeats."""
    return f"{phase}|{what}|{number}|{name}"


@dataclass(frozen=True)
class Steering:
    """How a step is to be watched."""

    hook: Hook
    keep: Keep
    draws: Mapping[int, Drawn] = field(default_factory=dict)  # that the hook may hand out
    guide: "Guide | None" = None
    first: bool = False  # no step has been watched before
    also_full: bool = False  # a light observer wants this step's `Taken` too


class Guide(Protocol):
    def expects_gradient(self, key: Key, in_pass: int | None) -> bool:
        """Whether the reference has a gradient at this boundary, in one backward pass or any."""


class Player(Protocol):
    def play(
        self, program: Program, state: Snapshot, plan: Plan, hook: Hook, ideal: bool = False
    ) -> Run:
        """Play a tape. `ideal` computes in float64, and rounds only what the hook sees."""


Answers = Mapping[int, Mapping[str, Array | None]]


class RanksHook(Protocol):
    """The hook of several ranks' programs, which are played together."""

    def named(self, site: Site, rank: int) -> Site:
        """The name that a rank's site has for all ranks, and in the other two methods."""

    def party(self, site: Site, rank: int) -> Collection[int]:
        """The ranks whose tensors are seen at once with this one's. Empty if it is not seen."""

    def see(self, site: Site, seen: Mapping[int, Seen]) -> Answers:
        """Both go by rank."""


# A framework's way to play each rank's program from its state. The flag is `ideal`.
PlayTogether = Callable[[Sequence[Program], Sequence[Snapshot], Plan, RanksHook, bool], Run]


class Team(Protocol):
    """The processes that train one model."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def has_group(self) -> bool:
        """Say whether ranks can meet. If not, each rank's own value is all that it gets."""

    def first_offer(self, name: str, offer: str) -> str:
        """The value of whichever rank asked first. It does not wait."""

    def of_rank_zero(self, name: str, offer: str) -> str: ...


class Script(Player, Protocol):
    """A script's model and optimizers, between two steps. Of a sharded weight it has its shard."""

    @property
    def team(self) -> Team: ...
    @property
    def structure(self) -> ModelStructure: ...
    @property
    def trains(self) -> bool:
        """Say whether its steps end with an optimizer's. If not, each model call is one."""

    @property
    def notes(self) -> tuple[Message, ...]: ...

    def environment(self) -> Mapping[str, str]: ...

    def state(self, keep: Keep) -> Snapshot:
        """Weights, buffers and optimizer state."""

    def helpers(self) -> Mapping[str, Settings]:
        """The plain state of schedulers and gradient scalers, and each optimizer's kind."""

    def adopt(self, arrays: Mapping[Entry, Stored]) -> None:
        """Take on these values. State that an optimizer lacks is added to it."""

    def stepped(self) -> tuple[set[str], set[str]]:
        """The weights that its optimizers' steps change, and those whose state they keep."""


class Enough(Exception):
    """An observer wants no more steps."""


class Observer(Protocol):
    """What a script's steps are reported to. Either method may raise `Enough`."""

    @property
    def light(self) -> bool: ...

    def begin(self, script: Script) -> Steering | None:
        """Say how to watch a step, or with None not to. `SystemExit` ends the script."""

    def end(self, script: Script, taken: Taken | None, prints: Mapping[str, Fingerprint]) -> None:
        """A light observer gets `prints`, and any other `taken`, unless it was not watching."""

    @property
    def hooks_beside(self) -> bool:
        """Whether modules that no optimizer holds are hooked too."""

    @property
    def records(self) -> bool: ...

    def wants(self, trains: bool) -> bool:
        """Whether a step of this kind counts."""

    def unfinished(self, backward: bool) -> None:
        """The process is ending in the middle of a step, perhaps after a backward pass."""

    def crashed(self, failure: Failure) -> None:
        """The script's own code raised, and the process is ending."""

    def fail(self, error: BaseException) -> None:
        """Watching went wrong, and has stopped."""

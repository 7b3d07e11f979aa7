"""The seam between drivers and frameworks.

A side runs one case one way. A run of a step is a pure function of a snapshot and a batch, so a
driver may repeat it under another plan. While it runs, the side shows each named tensor to a hook,
and carries on with whatever the hook gives back.
"""

import math
from collections.abc import Callable, Collection, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from twinrun._graph import Engine
from twinrun._listing import Listing
from twinrun._messages import Message
from twinrun._report import Phase

Array = NDArray[Any]
Shape = tuple[int, ...]


class Stored(Protocol):
    """An array that may be on disk. Equal digests mean equal type, shape and bits."""

    @property
    def digest(self) -> bytes: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def load(self) -> Array: ...


AFTERWARDS = " after the call"  # ends the slot of an input that is seen among the outputs
ATTRIBUTE = "attribute "  # begins such a slot if it is of a tensor that the model keeps
GENERATOR = "generator"  # what a finding about random numbers is called
REWINDS = "rewinds"  # the sign of a step that leaves a generator behind where its draws took it
# Among a scheduler's settings: it never changes the rate; and the numbers in its function's code.
CONSTANT, WRITTEN = "constant", "the numbers in function"
OUTSIDE = "<outside the model>"  # starts the name of a weight that only an optimizer holds

# Starts the name of a module that no optimizer holds, or of a list of tensors like the weights.
BESIDE = "<beside the model>"

PARTIAL = "<stage>"  # starts the name of a module of which a pipeline's stage has only a part

Keep = Callable[[Array], Stored]

_NUMBERS_OF_A_RANK = 1 << 32
_TELLING_SIZE = 64  # one smaller tensor may resemble a weight by chance


def mirrors(shapes: Sequence[Shape], model: Sequence[Shape]) -> bool:
    """Whether tensors of these shapes could be copies of a model's, or of a part of it."""
    if not (shapes and {*shapes} <= {*model}) or len(shapes) > 2 * len(model):
        return False
    if len(shapes) == 1 < len(model) and math.prod(shapes[0]) < _TELLING_SIZE:
        return False
    return max(map(len, shapes)) >= min(2, max(map(len, model)))


def on_rank(number: int, rank: int) -> int:
    """Number a rank's call. Where several ranks are one side, each has its own range."""
    return rank * _NUMBERS_OF_A_RANK + number


def rank_of(number: int) -> int:
    return number // _NUMBERS_OF_A_RANK


def within_rank(number: int) -> int:
    return number % _NUMBERS_OF_A_RANK


class Role(Enum):
    """The moment at which a tensor is seen."""

    __hash__ = object.__hash__  # an Enum's own runs Python code, for each key of a trace

    INPUT = auto()
    OUTPUT = auto()
    LOSS = auto()  # of one backward pass
    TOTAL_LOSS = auto()  # over all of a step's backward passes
    CARRIED_GRADIENT = auto()  # of a weight, left over when a backward pass begins
    OUTPUT_GRADIENT = auto()
    INPUT_GRADIENT = auto()
    GRADIENT = auto()  # of a weight, when a backward pass ends
    APPLIED_GRADIENT = auto()  # of a weight, as the optimizer gets it
    BEFORE_UPDATE = auto()
    AFTER_UPDATE = auto()
    FINAL = auto()  # a weight or buffer when the step ends
    WEIGHT = auto()  # as a backward pass begins, if the plan asks for it


GRADIENT_OF = {Role.INPUT: Role.INPUT_GRADIENT, Role.OUTPUT: Role.OUTPUT_GRADIENT}
WEIGHT_GRADIENTS = (Role.CARRIED_GRADIENT, Role.GRADIENT, Role.APPLIED_GRADIENT)
VALUE_OF = {gradient: value for value, gradient in GRADIENT_OF.items()}


class Call(NamedTuple):
    """The `number`th call of the module at `path` in one step."""

    path: str
    number: int


class Site(NamedTuple):
    """A place and moment. `path` names a module at a boundary, and a weight elsewhere."""

    role: Role
    path: str = ""
    number: int = 0
    turn: tuple[int, int] = (0, 0)  # backward passes begun, and earlier gradients since the last

    @property
    def call(self) -> Call:
        return Call(self.path, self.number)


class Key(NamedTuple):
    """One tensor. `slot` is an argument, a part of an output, or an optimizer's state."""

    site: Site
    slot: str = ""


@dataclass(frozen=True)
class Optimizer:
    """The optimizer and settings under which one weight was updated."""

    name: str
    kind: str  # optimizers of one kind mean the same by the names of their state
    code: object  # equal if the same code makes the update
    settings: Mapping[str, object]
    rounds_settings: bool = field(default=False, compare=False)  # its kernel takes them in float32

    @property
    def is_standard(self) -> bool:
        """Whether its class is the framework's own. Only those go by their names in `code`."""
        return isinstance(self.code, tuple) and self.code[0] == self.name


@dataclass(frozen=True)
class Seen:
    """The tensors at one site. The arrays are valid only until the hook returns."""

    arrays: Mapping[str, Array | None]
    caller: Call | None = None
    twins: Mapping[str, str] = field(default_factory=dict)  # the first slot of the same object
    tracked: frozenset[str] = frozenset()  # slots that a gradient can reach
    fixed: frozenset[str] = frozenset()  # slots that cannot be replaced
    gradients_on: bool = True
    optimizer: Optimizer | None = None
    again: bool = False  # a recomputation of a call that was seen before
    partial: bool = False  # some values are yet to come, and the site is then shown once more


@dataclass(frozen=True)
class Draw:
    """Random numbers: those that `seed` gives for `shape`, or their `rows` along `axis`."""

    seed: int
    shape: Shape
    axis: int = 0
    rows: tuple[int, ...] | None = None


class Hook(Protocol):
    """What a side reports to while it runs."""

    def see(self, site: Site, seen: Seen) -> Mapping[str, Array | None]:
        """Look at the tensors, and give replacements for some."""

    def recall(self, path: str, inputs: Mapping[str, Array]) -> Call | None:
        """The earlier call that a recomputation with these inputs repeats."""

    def draw(self, call: Call | None, requested: Draw, fresh: bool) -> Draw:
        """The numbers to use. `fresh`: the next in the step's stream, with no reseeding."""


class Entry(NamedTuple):
    """A tensor in a snapshot: a weight, buffer or part of a batch, or with a slot, its state."""

    name: str
    slot: str = ""


@dataclass(frozen=True)
class Snapshot:
    """Arrays that a driver may replace, and the rest of a side's state, which it may not."""

    arrays: Mapping[Entry, Stored]
    private: Any = None


@dataclass(frozen=True)
class ModuleInfo:
    kind: str
    source: str | None
    settings: Mapping[str, object]
    operator: bool = False  # one function of a graph; without weights, its name is only a count


def is_recurrent(module: ModuleInfo) -> bool:
    return any(word in module.kind for word in ("LSTM", "GRU", "RNN"))


@dataclass(frozen=True)
class Shard:
    """The block of a weight that one rank holds."""

    whole: Shape
    start: tuple[int, ...]
    shape: Shape

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(a, a + n) for a, n in zip(self.start, self.shape, strict=True))


@dataclass(frozen=True)
class TensorInfo:
    names: tuple[str, ...]  # several if it is tied
    is_weight: bool
    memory_of: str | None = None  # an earlier tensor that lies in the very same memory
    shard: Shard | None = None
    drawn: str | None = None  # the rule by which twinrun drew it, where a file has no values
    frozen: bool = False  # a weight that does not learn


@dataclass(frozen=True)
class ModelStructure:
    """A model's modules by path and its weights and buffers by first name, in their own order."""

    modules: Mapping[str, ModuleInfo]
    tensors: Mapping[str, TensorInfo]
    schedule: Mapping[str, object] = field(default_factory=dict)  # its schedulers' settings


@dataclass
class Variables:
    """What one side has done with environment variables so far."""

    chosen: dict[str, str | None] = field(default_factory=dict)  # by the user's code; None is unset
    read: set[str] = field(default_factory=set)
    read_by_shared_code: set[str] = field(default_factory=set)  # which may keep what it has read


@dataclass(frozen=True)
class Traits:
    backward: bool  # it runs backward passes and updates
    own_step: bool  # the training step is the user's code
    exact: bool  # it runs the reference's kernels, so one changed bit is a finding
    by_design: bool  # layers that draw numbers or keep statistics are meant to differ
    compiles: bool = False  # the case asks for a compiler itself, which this side leaves out
    blind_spot: Message | None = None  # why this side cannot vouch for agreement
    function: bool = False  # the case is one operator, with a cotangent in place of a loss
    foreign: bool = False  # its operators are out of sight, and may work in any precision
    upcasts: bool = True  # it can run in float64
    runs_passively: bool = False  # it can run under a passive plan
    shares_draws: bool = False  # a step has drawn numbers, so untouched runs now share theirs too
    batch_changes_state: bool = False  # the latest batch set something that a step reads
    moves_tokens: bool = False  # it gives its model the batch's tokens in another layout
    rounds_settings: bool = False  # its optimizers' kernels take their settings in float32
    rounds_constants: bool = False  # in 16 bits, float64 does not undo that
    has_shared_keys: bool = False  # the hook's numbers have stood in for those of its own keys
    library: str = ""  # of its layers, where a framework has several. Another's make it a port
    variables: Variables = field(default_factory=Variables, compare=False)
    scaler: Mapping[str, object] = field(default_factory=dict, compare=False)  # GradScaler's state
    # The content of each part that it cannot show, by its name and the reason.
    not_shown: Mapping[tuple[str, str], bytes] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Plan:
    """How to run one step."""

    depth: int | None = None  # hook only calls nested this deep; 0 leaves the model untouched
    update: bool = True
    backward: bool = True  # False lets a side leave its backward passes out
    upcast: frozenset[str] = frozenset()  # run these types in float64
    tf32: bool = True  # False switches TF32 off, whatever the case has chosen
    round_to: str | None = None  # round every operation to this type
    bridged: frozenset[Key] = frozenset()  # boundaries that backward must visit, gradient or not
    inputs_after: bool = False  # count what the model leaves in its inputs among its outputs
    shows_weights: bool = False
    tries_clipping: bool = False  # a tape shows zeros for what it cannot give, and lists readings
    passive: bool = False  # show only what can be seen without touching the run
    keep: Keep | None = None  # take a snapshot after the step
    listing: Listing | None = None  # to be filled with the forward pass's operators


@dataclass(frozen=True)
class Failure:
    """An exception in the user's code or the framework."""

    phase: Phase
    path: str | None
    text: str
    unsupported: bool = False  # the machine or the variant cannot do it; nobody's bug


@dataclass
class OperatorStats:
    """What one module's own code did in one run."""

    forward_terms: int = 1  # in its longest sum
    backward_terms: int = 1
    running_sum: int = 0  # the most additions in 16 bits, of which each took the last one's result
    types: set[str] = field(default_factory=set)
    constants: set[object] = field(default_factory=set)  # known only to float32's accuracy
    not_upcasted: set[str] = field(default_factory=set)  # operators with no float64 kernel
    drew: bool = False
    drew_unshared: bool = False
    compiled: bool = False  # it ran compiled code out of sight: a script's, or a Triton kernel
    readings: set[float] = field(default_factory=set)  # that an update took out of its tensors
    precision: str | None = None  # of its own model, if another model in the step is narrower

    def add(self, other: "OperatorStats") -> None:
        self.forward_terms = max(self.forward_terms, other.forward_terms)
        self.backward_terms = max(self.backward_terms, other.backward_terms)
        self.running_sum = max(self.running_sum, other.running_sum)
        self.types |= other.types
        self.constants |= other.constants
        self.not_upcasted |= other.not_upcasted
        self.drew |= other.drew
        self.drew_unshared |= other.drew_unshared
        self.compiled |= other.compiled
        self.readings |= other.readings
        self.precision = self.precision or other.precision


class Signature(NamedTuple):
    """What a segment computes, and from what."""

    operators: bytes  # a digest of them, their constants, and how they are wired to `inputs`
    inputs: Sequence[Key | Stored]  # boundaries that were fed, and weights and tables
    kernels: object  # if this is equal too, and the run's settings, no bit can differ
    is_multilinear: bool  # it only adds, multiplies and rearranges its inputs


class Segments(Protocol):
    """A finished run in pieces. A segment is all that lies behind some tensors, back to `fed`."""

    @property
    def outline(self) -> Hashable:
        """Equal for two runs that called the same operators in the same order."""

    @property
    def hooks_may_matter(self) -> bool:
        """Whether hooks may have hidden a change in place, or that two tensors are one object."""

    def signature(self, keys: Collection[Key], fed: Container[Key]) -> Signature | None:
        """Describe the segment that made these tensors. None if a part of it is out of sight."""

    def evaluate(
        self,
        keys: Collection[Key],
        fed: Container[Key],
        moved: Mapping[Entry, Stored],
        plan: Plan,
        hook: Hook,
    ) -> bool:
        """Run that segment again in the plan's type, and say whether it could be done.

        The hook is shown `keys`, and asked for what is `fed`. `moved` takes the place of weights.
        """


class Reading(NamedTuple):
    """A number that a script took into Python before its update. A tape cannot follow it there."""

    value: float  # of a comparison, how many times the one operand is the other
    decides: bool  # it is a comparison, or tensors were scaled in place after it


@dataclass(frozen=True)
class Run:
    """What is known once a step has run."""

    precision: str
    stats: Mapping[str | None, OperatorStats]
    observed: frozenset[str]  # of kernels, layouts and devices: the evidence for variants
    failure: Failure | None = None
    after: Snapshot | None = None
    flaws: tuple[Failure, ...] = ()  # what a function does wrong whatever it is compared with
    segments: Segments | None = None  # without them, the whole step is run again
    readings: tuple[Reading, ...] = ()


class Failed(Exception):
    """A case's own code failed outside a step."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.text)
        self.failure = failure


class Variant(Protocol):
    """One way to run a case."""

    @property
    def text(self) -> str: ...

    def evidence(self, observed: frozenset[str], other: frozenset[str], bits_differ: bool) -> str:
        """What shows, in the signs of the two runs, that it took effect. Raises `NoEffect`."""


class Side(Protocol):
    """One case, run one way."""

    @property
    def structure(self) -> ModelStructure: ...
    @property
    def traits(self) -> Traits: ...
    @property
    def variants(self) -> tuple[Variant, ...]: ...
    @property
    def notes(self) -> tuple[Message, ...]: ...
    @property
    def engine(self) -> Engine | None: ...

    def start(self, keep: Keep, anew: bool = False) -> Snapshot:
        """The state before step 0. `anew` builds the model again, to see whether it repeats."""

    def batch(self, step: int, keep: Keep, anew: bool = False) -> Snapshot: ...

    def run(self, step: int, state: Snapshot, batch: Snapshot, plan: Plan, hook: Hook) -> Run: ...


class Learner(Side, Protocol):
    """A side whose gradients can be checked against its own forward pass."""

    @property
    def learning(self) -> Mapping[str, tuple[int, ...]]:
        """The weights that should get a gradient, each with the rows that are meant to get none."""

    @property
    def constants(self) -> frozenset[str]:
        """The slots of a function's outputs that its operators declare to have no gradient."""

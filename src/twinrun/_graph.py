"""The seam for candidates that are graphs: compiled, exported, or read from a model file."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from numpy import dtype
from numpy.typing import NDArray

from twinrun._listing import Listing
from twinrun._messages import Message

Arrays = Mapping[str, NDArray[Any]]
Files = Mapping[str, bytes]
Weights = Callable[[], Iterable[tuple[str, NDArray[Any]]]]
# For each input, the length of each axis. A free axis goes by its name, which may be empty.
Axes = Mapping[str, tuple[int | str, ...]]

# A reproducer's script, and the word that it prints when it shows the fault.
SCRIPT, MISMATCH = "repro.py", "MISMATCH"


@dataclass(frozen=True)
class Pass:
    name: str
    fired: bool
    about: str = ""
    rules: tuple[str, ...] = ()  # parts of it that can be switched off by themselves


def switches(passes: Sequence[Pass]) -> list[str]:
    return [name for one in passes for name in (one.name, *one.rules)]


@dataclass(frozen=True)
class Node:
    name: str
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    settings: Mapping[str, object] = field(default_factory=dict)
    module: str | None = None  # the path of the module that it came from
    held: tuple[NDArray[Any], ...] = ()  # the constants in its attributes and its bodies

    @property
    def quantizes(self) -> bool:
        return bool(re.search(r"[qQ]uantize|^Q[A-Z]|Integer|NBits|Bnb4", self.kind))


@dataclass(frozen=True)
class Body:
    """A branch or a loop's body, as one run found it."""

    node: Node
    attribute: str
    taken: bool
    reachable: bool  # some input may run it
    computes: bool  # it does more than move elements about

    @property
    def name(self) -> str:
        return f"{self.node.name}/{self.attribute}"


def makers(nodes: Sequence[Node]) -> dict[str, Node]:
    return {name: node for node in nodes for name in node.outputs}


def segment(made_by: Mapping[str, Node], name: str, edge: Collection[str]) -> list[Node]:
    """The nodes that make a tensor from the tensors in `edge`, each after those that feed it."""
    found: dict[str, Node] = {}
    begun: set[str] = set()
    waiting = [made_by[name]] if name in made_by else []
    while waiting:
        if (node := waiting[-1]).name in begun:
            found[node.name] = waiting.pop()
            continue
        begun.add(node.name)
        feeders = (made_by[n] for n in reversed(node.inputs) if n in made_by and n not in edge)
        waiting += [feeder for feeder in feeders if feeder.name not in begun]
    return list(found.values())


@dataclass(frozen=True)
class Drawing:
    """A graph before and after its passes, and the names of the nodes at fault in each."""

    before: Sequence[Node]
    after: Sequence[Node]
    marked: tuple[Collection[str], Collection[str]] = ((), ())


class Passes(Protocol):
    """The transformations behind a candidate's latest run."""

    def passes(self) -> Sequence[Pass]: ...

    def suspects(self) -> Iterator[Sequence[str]]:
        """Sets of passes to switch off, best first. Each is tried before the next is made."""

    def advice(self, passes: Sequence[str]) -> Sequence[str]:
        """Who is at fault if these passes are, or if none is, and how to switch them off."""


class Float64(Enum):
    """What an engine's run in float64 is worth."""

    EXACT = auto()  # the same graph, at the cost of one run
    COSTLY = auto()  # it takes another compilation, and casts may survive in it
    ROUNDED = auto()  # the graph holds constants that were computed in float32


@dataclass(frozen=True)
class Aim:
    """How much of a model an engine runs. The default is the untouched candidate."""

    parts: range | None = None  # only these parts of the captured graph; the rest runs plainly
    modules: frozenset[str] = frozenset()  # only these modules, each captured by itself
    off: frozenset[str] = frozenset()
    watch: bool = False  # note the passes and graphs, even if that takes bypassing a cache


class Engine(Passes, Protocol):
    """Runs a model in a way that cannot be hooked."""

    @property
    def float64(self) -> Float64: ...
    @property
    def upcasted_all(self) -> bool:
        """Whether every operator of its latest float64 run had a float64 kernel."""

    @property
    def shares_draws(self) -> bool: ...
    @property
    def weights(self) -> Weights | None:
        """Lists the weights of a file. Any other engine runs on the model's own."""

    @property
    def quantized(self) -> bool: ...
    @property
    def parts(self) -> Sequence[str]:
        """After a run aimed at parts: the module behind each stretch of the graph, in order."""

    @property
    def free_axes(self) -> Sequence[tuple[NDArray[Any], tuple[int | str, ...]]]:
        """The inputs of its latest run, each with the axes that its graph declares."""

    @property
    def lacking(self) -> Mapping[str, Sequence[str]]:
        """The slots of the model's outputs that its graph lacks, each with its names."""

    @property
    def notes(self) -> Sequence[Message]: ...
    @property
    def covered(self) -> Collection[str] | None:
        """The modules that have run in it, if it can leave some out."""

    def holds_for(self, shapes: Sequence[tuple[int, ...]]) -> bool:
        """Whether its graph was captured to take inputs of these shapes, as in `free_axes`."""

    def is_meant(self, path: str) -> bool:
        """Whether it was asked to run this module."""

    def why_left_out(self) -> str: ...

    def aimed(self, aim: Aim) -> AbstractContextManager[None]:
        """Start afresh, and run so until the block ends."""

    def evidence(self) -> str:
        """What shows that it took effect. Raises `Unavailable`."""

    def drawing(self, culprit: str | None) -> Drawing: ...

    def reproducer(self, limit: float, summary: str) -> Files | None:
        """A script that reruns the parts last aimed at, and fails on an error over `limit`."""


class Graph(Protocol):
    """A graph that runs as it stands, with no optimization."""

    @property
    def nodes(self) -> Sequence[Node]: ...
    @property
    def inputs(self) -> Sequence[str]: ...
    @property
    def outputs(self) -> Sequence[str]: ...
    @property
    def constants(self) -> Arrays: ...
    @property
    def stored_type(self) -> dtype[Any] | None:
        """The 16-bit type of the file that it was optimized from. Optimizers upcast constants."""

    def cast(self, inputs: Arrays) -> Arrays:
        """The inputs in the types that it takes."""

    def run(self, given: Arrays) -> Arrays:
        """Every tensor that it makes. Nodes read `given` in place of what was made."""

    def run_wide(self, given: Arrays, nodes: Collection[Node], real: Arrays) -> "Wide":
        """Run these nodes in float64. `real` is what they made in their own type.

        `given` may also stand in for constants.
        """

    def listing(self, tensors: Arrays) -> Listing:
        """List its nodes, and the bodies that ran, as one run made these tensors."""

    def bodies(self, node: Node, tensors: Arrays) -> Sequence[Body]: ...

    def opened(
        self, body: Body, nodes: Collection[Node], tensors: Arrays, outputs: Sequence[str] = ()
    ) -> "Graph":
        """A graph of these nodes, in which a body has taken the place of its own.

        Its outputs are by default the body's. `tensors` gives the types of its inputs.
        """

    def outline(self, names: Mapping[str, str]) -> bytes:
        """A digest of its operators and constants, and of its inputs under these names."""

    def terms(self, node: Node, tensors: Arrays) -> int:
        """The length of the node's longest sum."""


@dataclass(frozen=True)
class Wide:
    tensors: Arrays
    not_upcasted: Collection[str] = ()  # nodes that could run only in their own type


class GraphSide(Passes, Protocol):
    """A model file, run one way. Both runs raise `Failed`."""

    @property
    def layout_passes(self) -> frozenset[str]:
        """Passes after which the tensors inside can no longer be recognised."""

    def run(self, inputs: Arrays, off: frozenset[str] = frozenset()) -> Arrays:
        """The outputs of the untouched model."""

    def graph(self, off: frozenset[str] = frozenset()) -> Graph:
        """The graph that is left when its passes have run."""

    def evidence(self) -> Sequence[str]: ...

    def reproducers(
        self, reference: "GraphSide", cut: "Cut", limit: float, summary: str
    ) -> Iterator[Files]:
        """Scripts that may show the fault, the smallest first."""


@dataclass(frozen=True)
class Cut:
    """The part of the reference's graph that makes one tensor, and what it was given."""

    tensor: str
    tensors: Arrays  # all of the reference's
    edge: Mapping[str, str]  # from the candidate's names of shared tensors to the reference's

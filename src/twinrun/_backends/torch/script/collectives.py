"""torch.distributed's operators, on a tape as one of a few ways to join the ranks' tensors."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor, distributed, nn

from twinrun._backends.torch import arrays, private, sharding, versions
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.operators import Arguments, Facts, Keywords, tensors_in
from twinrun._backends.torch.script.tape import Tape
from twinrun._backends.torch.script.team import has_group

NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")
# Tapes store these values.
REDUCE, BROADCAST, GATHER, SCATTER = "reduce", "broadcast", "gather", "scatter"
ALL_TO_ALL = "trade"
SEND, RECEIVE = "send", "receive"
UNKNOWN = "unknown"

# By a part of the operator's name; the first that fits counts.
_KINDS = {"reduce_scatter": SCATTER, "reduce": REDUCE, "broadcast": BROADCAST, "gather": GATHER}
_KINDS |= dict.fromkeys(("scatter", "alltoall", "all_to_all"), ALL_TO_ALL)
_IDLE = ("wait_tensor", "_wrap_tensor_autograd", "barrier", "check_for_nan")
_hook = threading.local()


def see_into_hooks() -> None:
    """What a DDP hook does once its collective ends would run in another thread, out of sight."""
    plain = nn.parallel.DistributedDataParallel.register_comm_hook

    @functools.wraps(plain)
    def register(model: Any, state: object, hook: Callable[..., Any]) -> None:
        @functools.wraps(hook)
        def noted(*args: Any) -> Any:
            _hook.running = True
            try:
                return hook(*args)
            finally:
                _hook.running = False

        plain(model, state, noted if callable(hook) else hook)

    nn.parallel.DistributedDataParallel.register_comm_hook = register  # type: ignore[assignment]


def let_threads_finish() -> None:
    """Gloo's threads need Python to let go of their last tensors, and abort if it is ending."""
    if has_group():
        time.sleep(0.1)


class Collectives:
    """A collective's result is noted when it begins: a sound script waits before it reads."""

    def __init__(self, tape: Tape, context: RunContext, observed: set[str]) -> None:
        self._tape, self._context, self._observed = tape, context, observed
        self._awaited: set[object] = set()

    def run(
        self, operator: private.Operator, known: Facts, args: Arguments, kwargs: Keywords
    ) -> Any:
        name, named, tape = known.name.partition("::")[2], known.named(args, kwargs), self._tape
        if any(word in name for word in _IDLE):
            return operator(*args, **kwargs)
        if name in ("send", "recv_"):
            return self._between_two(operator, known, args, kwargs)
        kind = next((kind for word, kind in _KINDS.items() if word in name), UNKNOWN)
        read, into = (
            [v for key, v in named.items() if key.startswith(starts) and [*tensors_in(v)]]
            for starts in (("input", "tensor"), ("out",))
        )
        with self._context.aside():
            read = [self._for_each_rank(read[0], named)] if kind == ALL_TO_ALL and read else read
            inputs = [[*map(tape.view, tensors_in(each))] for each in _each(read, name)]
        result = operator(*args, **kwargs)
        if getattr(_hook, "running", False) and operator.namespace == "c10d":
            distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        if operator.namespace != "c10d":
            into = [result]
        elif kind != GATHER:
            into = into or read
        outputs = _each(into, name) if into else [[]]
        self._observed.add(known.name)
        with self._context.aside():
            for views, given in zip(inputs or [[]], outputs, strict=False):
                tensors = [*tensors_in(given)]
                tape.join(kind, *_how(named), views, [*map(self._target, tensors)])
                self._awaited.update(map(arrays.place, tensors) if kind == SCATTER else ())
        return result

    def _between_two(
        self, operator: private.Operator, known: Facts, args: Arguments, kwargs: Keywords
    ) -> Any:
        """Write down a send or a receive, whose group is the sender and then the receiver."""
        named, tape, rank = known.named(args, kwargs), self._tape, distributed.get_rank()
        group, tensors = _how(named)[0], [*tensors_in(named["tensors"])]
        self._observed.add(known.name)
        with self._context.aside():
            if "dst" in named:
                tape.join(
                    SEND, [rank, group[named["dst"]]], "", None, [*map(tape.view, tensors)], []
                )
            else:
                views = [*map(self._target, tensors)]
                tape.join(RECEIVE, [group[named["src"]], rank], "", None, [], views)
        return operator(*args, **kwargs)

    def _for_each_rank(self, given: Any, named: Keywords) -> Any:
        if not isinstance(given, Tensor):
            return given
        self._tape.view(given)
        sizes = named["input_split_sizes"] or len(given) // len(_how(named)[0])
        pieces = given.split(sizes)
        for piece in pieces:
            self._tape.follow(piece, [given])
        return pieces

    def _target(self, tensor: Tensor) -> int | None:
        self._tape.overwritten(tensor)
        return self._tape.written(tensor)

    def delivers(self, known: Facts, args: Arguments) -> bool:
        """Whether this is the copy from Gloo's own memory with which a reduce-scatter ends."""
        if known.name != "copy_" or not self._awaited or self._tape.knows(args[1]):
            return False
        place = arrays.place(args[0])
        awaited = place in self._awaited
        self._awaited.discard(place)
        return awaited


def _each(given: list[Any], name: str) -> list[Any]:
    """A coalesced operator is one collective for each item."""
    return [*given[0]] if given and "coalesced" in name else given[:1]


def _how(named: Keywords) -> tuple[list[int], str, int | None]:
    """The ranks of the group, the reduction, and the root's place in the group."""
    if "process_group" in named:
        group = distributed.ProcessGroup.unbox(named["process_group"])
    elif isinstance(group := named["group_name"], str):
        group = sharding.group_named(group)
    reduction = named.get("reduce_op", "")
    if not isinstance(reduction, str):
        reduction = versions.reduction_name(reduction)
    root = named.get("root_rank", named.get("src"))
    return distributed.get_process_group_ranks(group), reduction.lower(), root

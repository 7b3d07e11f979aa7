"""A network's functions with its loops taken turn by turn, and as NNabla expands them.

The two share nothing but the format's rule for names, so that each is a check on the other.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from nnabla.core.graph_def import ProtoGraph
from nnabla.utils import nnabla_pb2

from twinrun._backends.nnabla.files.reading import Flaw

_MOST_FUNCTIONS = 50_000
_LOOP_CONTROL = "$EC$/"  # starts the name of an Identity that NNabla leaves for one
# By kind: how many inputs it has, and the field that names its loop.
_CONTROLS = {
    "RepeatStart": (2, "repeat_param"),
    "RepeatEnd": (1, "repeat_param"),
    "RecurrentInput": (1, "recurrent_param"),
    "RecurrentOutput": (1, "recurrent_param"),
    "Delay": (2, "recurrent_param"),
}

Turns = Mapping[str, int]


class Step(NamedTuple):
    name: str
    entry: Any  # its kind and settings; None passes its one input on
    inputs: Sequence[str]
    outputs: Sequence[str]


def leaves(network: Any) -> Iterator[tuple[str, Any]]:
    """Inputs and parameters, once for each turn of the loops that they are in."""
    times = {loop.id: loop.times for loop in network.repeat_info}
    made = {name for entry in network.function for name in entry.output}
    for own in (variable for variable in network.variable if variable.name not in made):
        for turns in product(*(range(times[loop]) for loop in own.repeat_id)):
            yield (
                _in_turn(own.name, own.repeat_id, dict(zip(own.repeat_id, turns, strict=True))),
                own,
            )


def check(network: Any) -> None:
    times = {loop.id: loop.times for loop in network.repeat_info}
    variables = {variable.name for variable in network.variable}
    made: set[str] = set()
    for entry in (*network.variable, *network.function):
        if wrong := [loop for loop in entry.repeat_id if times.get(loop, 0) < 1]:
            raise Flaw(
                f"{entry.name} is in the loop {wrong[0]!r}. Give that a repeat_info with times."
            )
    for entry in network.function:
        if unknown := [name for name in (*entry.input, *entry.output) if name not in variables]:
            raise Flaw(f"{entry.name} uses {unknown[0]!r}, which is no variable. Declare it.")
        if made & {*entry.output} or not entry.output:
            raise Flaw(f"{entry.name} has no output of its own. Give it a new variable for one.")
        made.update(entry.output)
        if entry.type in _CONTROLS:
            inputs, field = _CONTROLS[entry.type]
            if len(entry.input) != inputs or getattr(entry, field).repeat_id not in times:
                raise Flaw(
                    f"{entry.name} needs {inputs} input(s), and a {field} that names a loop."
                )
    for entries in (network.function, network.variable):
        total = sum(math.prod(times[loop] for loop in entry.repeat_id) for entry in entries)
        if total > _MOST_FUNCTIONS * (1 if entries is network.function else 4):
            raise Flaw(
                f"it unrolls to {total:,} entries, and twinrun follows at most "
                f"{_MOST_FUNCTIONS:,} functions. Check it with fewer repeats."
            )


def _in_turn(name: str, loops: Sequence[str], turns: Turns) -> str:
    """The format's name for one turn's copy: `w{loop}` becomes `w[2]`, and `h` `h_loop[2]`."""
    for loop in loops:
        if loop not in turns:
            raise Flaw(f"{name} is used outside its loop {loop!r}. Pass it through a RepeatEnd.")
        mark, index = f"{{{loop}}}", f"[{turns[loop]}]"
        name = name.replace(mark, index) if mark in name else f"{name}_{loop}{index}"
    return name


class _Turns:
    """Follows each value back to what makes it, in the turn in which it is asked for."""

    def __init__(self, network: Any) -> None:
        self._times = {loop.id: loop.times for loop in network.repeat_info}
        self.variables = {variable.name: variable for variable in network.variable}
        self.makers = {name: entry for entry in network.function for name in entry.output}

    def name(self, variable: str, turns: Turns) -> str:
        return _in_turn(variable, self.variables[variable].repeat_id, turns)

    def step(self, entry: Any, turns: Turns) -> tuple[Step, list[tuple[str, Turns]]]:
        loop = getattr(entry, _CONTROLS[entry.type][1]).repeat_id if entry.type in _CONTROLS else ""
        every = [{**turns, loop: turn} for turn in range(self._times[loop] if loop else 0)]
        made, needs = [(name, turns) for name in entry.output], [(n, turns) for n in entry.input]
        loops, runs = entry.repeat_id, entry
        if entry.type in ("RepeatStart", "Delay"):
            first, later = needs if entry.type == "RepeatStart" else needs[::-1]
            _in_turn(entry.name, [loop], turns)
            needs, runs = [(later[0], every[turns[loop] - 1]) if turns[loop] else first], None
        elif entry.type == "RepeatEnd":
            needs, runs = [(entry.input[0], every[-1])], None
        elif entry.type == "RecurrentInput":
            made, runs = [(entry.output[0], variable) for variable in every], _along(entry, "Split")
            loops = [own for own in loops if own != loop]
        elif entry.type == "RecurrentOutput":
            needs, runs = [(entry.input[0], variable) for variable in every], _along(entry, "Stack")
        inputs, outputs = ([self.name(*value) for value in part] for part in (needs, made))
        return Step(_in_turn(entry.name, loops, turns), runs, inputs, outputs), needs


def _along(entry: Any, kind: str) -> Any:
    made = nnabla_pb2.Function(type=kind)
    getattr(made, f"{kind.lower()}_param").axis = entry.recurrent_param.axis
    return made


def turn_by_turn(network: Any, results: Sequence[str]) -> list[Step]:
    """Unroll the loops, so that each function comes after those that it needs."""
    walk, steps = _Turns(network), []
    begun: set[str] = set()
    done: set[str] = set()
    stack: list[Step | tuple[str, Turns]] = [(name, {}) for name in reversed(results)]
    while stack:
        if isinstance(top := stack.pop(), Step):
            steps.append(top)
            done.update(top.outputs)
        elif (name := walk.name(*top)) in done:
            continue
        elif name in begun:
            raise Flaw(f"{name} depends on itself. Close a loop with RepeatStart or Delay.")
        elif top[0] in walk.makers:
            step, needs = walk.step(walk.makers[top[0]], top[1])
            begun.update(step.outputs)
            stack += [step, *reversed(needs)]
    return steps


def expanded(network: Any, results: Sequence[str]) -> list[Step]:
    graph = ProtoGraph.from_proto(nnabla_pb2.NNablaProtoBuf(network=[network]))
    flat = graph.default_graph().expand_loop_control()
    flat.outputs = [*results]
    steps = []
    for function in flat.forward_sequence():
        entry = None if function.name.startswith(_LOOP_CONTROL) else function.proto
        steps.append(Step(function.name, entry, function.inputs, function.outputs))
    return steps

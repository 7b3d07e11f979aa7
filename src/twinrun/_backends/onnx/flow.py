"""If, Loop and Scan, around any way of running their bodies."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

RunBody = Callable[[onnx.GraphProto, Sequence[Any]], list[Any]]

# A loop that waits for its values to settle may never end in a finer type.
_MOST_ROUNDS = 10_000


def _if(run: RunBody, condition: Any, **branches: onnx.GraphProto) -> list[Any]:
    return run(branches["then_branch" if condition.all() else "else_branch"], ())


def _loop(
    run: RunBody, most: Any = None, going: Any = None, *first: Any, body: onnx.GraphProto
) -> list[Any]:
    state, rounds = list(first), []
    going = np.array(True) if going is None else going
    for number in itertools.count() if most is None else range(int(most.item())):
        if not going.all():
            break
        if number == _MOST_ROUNDS:
            raise RuntimeError("the loop does not end")
        going, *made = run(body, [np.array(number, np.int64), going, *state])
        state = made[: len(first)]
        rounds.append(made[len(first) :])
    return [*state, *map(np.stack, zip(*rounds, strict=True))]


def _scan(
    run: RunBody, *given: Any, body: onnx.GraphProto, num_scan_inputs: int, **settings: Any
) -> list[Any]:
    def layouts(side: str) -> Any:
        lists = (
            settings.get(f"scan_{side}_{n}", itertools.repeat(0)) for n in ("axes", "directions")
        )
        return ((axis, -1 if backwards else 1) for axis, backwards in zip(*lists, strict=False))

    state, rounds = list(given[:-num_scan_inputs]), []
    scanned = zip(given[-num_scan_inputs:], layouts("input"), strict=False)
    for items in zip(*(np.moveaxis(x, axis, 0)[::way] for x, (axis, way) in scanned), strict=True):
        made = run(body, [*state, *items])
        rounds.append(made[len(state) :])
        state = made[: len(state)]
    results = zip(zip(*rounds, strict=True), layouts("output"), strict=False)
    return [*state, *(np.stack(items[::way], axis) for items, (axis, way) in results)]


FLOWS: dict[str, Callable[..., list[Any]]] = {"If": _if, "Loop": _loop, "Scan": _scan}

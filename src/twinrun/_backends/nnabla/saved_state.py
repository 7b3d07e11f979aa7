"""All that a step can change, so that it can be run again."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import nnabla as nn
import numpy as np
from nnabla.solvers import Solver

from twinrun._backends.nnabla import arrays, solvers
from twinrun._backends.nnabla.job import Job
from twinrun._backends.shared.saved import State
from twinrun._backends.shared.undo import LARGEST_LOOSE, Undoer
from twinrun._side import Array, Entry, Keep, Snapshot, Stored


class SavedState(Undoer):
    stateful = (nn.Module,)

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job
        for solver in job.solvers.values():
            self._undo.append(partial(solver.set_learning_rate, solver.learning_rate()))
        for weight in job.tensors.values():
            # Only the case's own step can carry a gradient over to the next.
            carried = arrays.gradient(weight) if job.case.step else None
            self._undo.append(partial(arrays.set_gradient, weight, carried))
        self._visit([job.model, job.schedulers], Entry(""))
        self._into = self._undo_variables
        self._visit([job.case.loss, job.case.step], Entry(""))

    def _take(self, value: Any, entry: Entry) -> bool:
        if not isinstance(value, nn.Variable | nn.NdArray):
            return isinstance(value, Solver)
        held = value if isinstance(value, nn.NdArray) else value.data
        computed = getattr(value, "parent", None) is not None
        if not computed and held not in self._job.names and held.size <= LARGEST_LOOSE:
            get, put = lambda: np.array(held.get_data("r")), partial(arrays.write, held)
            self._undo.append(State(held, get, put))
        return True

    def _prefixes(self) -> list[tuple[Any, str]]:
        """A second solver of the same weights keeps its state under its own name."""
        found, held = [], set[Any]()
        for name, solver in self._job.solvers.items():
            weights = {weight.data for weight in solver.get_parameters().values()}
            found.append((solver, f"{name}:" if weights & held else ""))
            held |= weights
        return found

    def snapshot(self, keep: Keep) -> Snapshot:
        job = self._job
        kept = {
            Entry(name): keep(arrays.read(variable.data)) for name, variable in job.tensors.items()
        }
        for solver, prefix in self._prefixes():
            for name, slots in solvers.state_of(solver, job.names).items():
                kept |= {Entry(name, prefix + slot): keep(array) for slot, array in slots.items()}
        return Snapshot(kept, self)

    def restore(self, kept: Mapping[Entry, Stored], variables: bool = True) -> None:
        job = self._job
        self._undo_all(variables)
        for name, variable in job.tensors.items():
            values = kept[Entry(name)].load()
            arrays.write(variable.data, values.astype(arrays.read(variable.data).dtype, copy=False))
        for solver, prefix in self._prefixes():
            state: dict[str, dict[str, Array]] = {}
            for (name, slot), stored in kept.items():
                if slot and slot.startswith(prefix):
                    state.setdefault(name, {})[slot.removeprefix(prefix)] = stored.load()
            solvers.set_state(solver, job.names, state)

"""A step on other inputs than the case's: at other sizes, or with other values."""

from dataclasses import replace

from twinrun._compare.lockstep.stage import Stage
from twinrun._graph import Arrays, Engine
from twinrun._side import Entry, Shape, Snapshot
from twinrun._trace.store import Store, digest


def arrays_of(stage: Stage) -> Arrays:
    return {entry.name: stored.load() for entry, stored in stage.reference.batch.arrays.items()}


class FreeAxes:
    """The axes that an engine's graph declares, by the tensors of the batch that it was given."""

    def __init__(self, stage: Stage, engine: Engine) -> None:
        batch, self._engine = stage.reference.batch.arrays, engine
        self.axes: dict[str, tuple[int | str, ...]] = {}
        self._inputs: list[str | Shape] = []  # the shape of one that is not in the batch
        for array, axes in engine.free_axes:
            alike = [e for e in batch if batch[e].shape == array.shape and e.name not in self.axes]
            alike.sort(key=lambda entry: batch[entry].digest != digest(array))
            self._inputs.append(alike[0].name if alike else array.shape)
            if alike and len(axes) == array.ndim:
                self.axes[alike[0].name] = axes

    def allow(self, arrays: Arrays) -> bool:
        shapes = [
            arrays[value].shape if isinstance(value, str) else value for value in self._inputs
        ]
        return self._engine.holds_for(shapes)


def with_batch(stage: Stage, arrays: Arrays) -> Stage:
    store = Store()
    kept = {Entry(name): store.keep(array) for name, array in arrays.items()}
    reference, candidate = (
        replace(runner, batch=Snapshot(kept, runner.batch.private))
        for runner in (stage.reference, stage.candidate)
    )
    return replace(stage, reference=reference, candidate=candidate, store=store, draws={}, stats={})

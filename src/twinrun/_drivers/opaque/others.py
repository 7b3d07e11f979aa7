"""A step on other inputs than the case's: at other sizes, or with other values."""

from dataclasses import replace

from twinrun._drivers.tapped.stage import Stage
from twinrun._graph import Arrays, Axes, Engine
from twinrun._side import Entry, Snapshot
from twinrun._trace.store import Store, digest


def arrays_of(stage: Stage) -> Arrays:
    return {entry.name: stored.load() for entry, stored in stage.reference.batch.arrays.items()}


def free_axes(stage: Stage, engine: Engine) -> Axes:
    """The axes that the engine's graph declares, by the tensors of the batch that it was given."""
    batch, axes = stage.reference.batch.arrays, dict[str, tuple[int | str, ...]]()
    for array, shape in engine.free_axes:
        alike = [e for e, own in batch.items() if own.shape == array.shape and e.name not in axes]
        alike.sort(key=lambda entry: batch[entry].digest != digest(array))
        if alike and len(shape) == array.ndim:
            axes[alike[0].name] = shape
    return axes


def with_batch(stage: Stage, arrays: Arrays) -> Stage:
    store = Store()
    kept = {Entry(name): store.keep(array) for name, array in arrays.items()}
    reference, candidate = (
        replace(runner, batch=Snapshot(kept, runner.batch.private))
        for runner in (stage.reference, stage.candidate)
    )
    return replace(stage, reference=reference, candidate=candidate, store=store, draws={}, work={})

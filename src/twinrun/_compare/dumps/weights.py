"""A quantized candidate's weights. A wrong one may act too faintly to show beside the noise."""

from collections import defaultdict
from collections.abc import Iterator

from twinrun._compare import paths
from twinrun._compare.dumps.judging import Judge
from twinrun._dump import Dump, Grid
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float
from twinrun._judge.quantized import grids_of, is_unlike_noise, weight_on_grid
from twinrun._judge.verdict import Unseen
from twinrun._side import Entry


def other_weights(judge: Judge, dump: Dump) -> Iterator[Unseen]:
    """Name those that are not the reference's, rounded. They may be meant so, as under GPTQ."""
    runner, quantization = judge.reference.runner, dump.quantization
    if quantization is None or judge.reference.step:
        return
    tensors, by_name = runner.side.structure.tensors, defaultdict(list)
    if dump.is_complete and any(paths.last(name) == "running_var" for name in tensors):
        return  # an exporter folds the norms into weights that may keep their names
    own = {n: s for n in tensors if (s := runner.state.arrays.get(Entry(n))) and is_float(s.dtype)}
    grids = grids_of({name: stored.shape for name, stored in own.items()}, quantization)
    for name in own:
        for alias in (*tensors[name].names, f"*.{paths.last(name)}"):
            by_name[alias].append(name)
    for alias, held in dump.weights():
        for name in (name for name in by_name[alias] if own[name].shape == held.shape):
            exact, grid = (
                own[name].load(),
                grids.get(name, Grid(8) if quantization.is_static else None),
            )
            sound = weight_on_grid(exact, grid) if grid else exact
            found = distance(held, exact)
            least = limits.ENGINE_FLOORS * judge.unit
            line = max(limits.ENGINE_FLOORS * distance(sound, exact).relative, least)
            is_skewed = found.relative > least and is_unlike_noise(exact, held, sound)
            if found.relative > line or is_skewed:
                why = f"it is off by {found.relative:.1e} in a way that rounding does not explain"
                yield Unseen(name, f"{why}, and quantization's noise may hide the effect")

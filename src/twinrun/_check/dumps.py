"""The check of a dump, and the inputs for the engine that is to write one."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from twinrun._backends.detection import backend_of
from twinrun._backends.dumps import DumpSettings
from twinrun._backends.registry import TORCH
from twinrun._case import is_model_file
from twinrun._check.request import Candidate, Request
from twinrun._check.way import Way
from twinrun._compare.dumps.driver import Dumped
from twinrun._compare.dumps.following import FORWARD
from twinrun._compare.lockstep.hooks import Recorder
from twinrun._compare.sides import Options, reference_fails
from twinrun._errors import UsageError
from twinrun._judge.verdict import inconclusive
from twinrun._opening import Unbuilt
from twinrun._report import Report
from twinrun._side import Array, Failed, Side
from twinrun._trace.store import Store


def _open(request: Request, stack: ExitStack) -> Side:
    way = Way(TORCH, request.case, request.reference)
    if is_model_file(request.case) or backend_of(request.case) != TORCH or request.python:
        raise UsageError("A dump is compared with a PyTorch case, in this Python. Write one.")
    if others := [spec.text for spec in way.specs if spec not in way.hooked or way.ranks]:
        raise UsageError(f"{others[0]} cannot be the reference of a dump. Check it by itself.")
    TORCH.require()
    from twinrun._backends.torch.sides import open_side

    return stack.enter_context(open_side(request.case, way.specs, request.seed, infers=True))


def check(request: Request, candidate: Candidate, options: Options) -> Report:
    if candidate.case or candidate.specs[1:]:
        raise UsageError(f"{candidate.name}: a dump is joined with nothing. Name it alone.")
    with ExitStack() as stack:
        dump = DumpSettings(candidate.specs[0]).open(stack)
        try:
            return Dumped(_open(request, stack), dump, options).report(candidate.name)
        except Unbuilt as error:
            return inconclusive(reference_fails(0, error.failure), candidate.name)


def _inputs(request: Request) -> dict[str, Array]:
    """Give what the model gets for the first batch, by the names of its arguments."""
    with ExitStack() as stack:
        store, hook = Store(), Recorder(Store())
        try:
            side = _open(request, stack)
            state, batch = side.start(store.keep), side.batch(0, store.keep)
            failure = side.run(0, state, batch, FORWARD, hook).failure
        except (Unbuilt, Failed) as error:
            failure = error.failure
    if not (calls := [call for call, by in hook.trace.callers.items() if by is None]):
        raise UsageError(f"The case does not call its model. {failure.text if failure else ''}")
    return {slot: np.array(stored.load()) for slot, stored in hook.trace.inputs(calls[0]).items()}


def write_inputs(request: Request, path: Path) -> dict[str, Array]:
    if path.exists():
        raise UsageError(f"{path} exists, and would be overwritten. Name a new file or folder.")
    if path.suffix not in ("", ".npz", ".safetensors"):
        raise UsageError(f"{path} is no .npz or .safetensors. Name one, or a folder for .npy files.")
    arrays = _inputs(request)
    try:
        if path.suffix == ".npz":
            np.savez(path, allow_pickle=False, **arrays)
        elif path.suffix:
            from safetensors.numpy import save

            path.write_bytes(save(arrays))
        else:
            path.mkdir()
            for name, array in arrays.items():
                np.save(path / f"{name.replace('/', '.')}.npy", array)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None
    return arrays

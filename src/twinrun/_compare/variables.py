"""Environment variables on which two sides differ, and which one process cannot keep apart."""

import re
from collections.abc import Iterator

from twinrun._judge.verdict import Unseen
from twinrun._side import Variables

# These steer logs, downloads, threads and launchers, and change no formula.
_HARMLESS = re.compile(
    r"^(WANDB|MLFLOW|COMET|HF|MASTER|PYTHON|KMP|NCCL|GLOO|TQDM|MPL)|_(NUM_THREADS|HOME|DIR|CACHE)$"
    r"|VERBOS|TELEMETRY|LOG|WARN|OFFLINE|TOKENIZERS_PARALLELISM|WORKSPACE_CONFIG|ALLOC_CONF"
)


def without_effect(reference: Variables, candidate: Variables) -> Iterator[Unseen]:
    """The variables that a library may have read once, for both sides."""
    sides = reference, candidate
    for name in sorted(reference.chosen.keys() | candidate.chosen.keys()):
        values = {side.chosen.get(name, NotImplemented) for side in sides}
        if len(values) == 1 or _HARMLESS.search(name):
            continue
        is_unread = not any(name in side.read for side in sides)
        if is_unread or len({name in side.read_by_shared_code for side in sides}) > 1:
            why = (
                "the cases set this variable differently, and a library that reads it only once "
                "gives both the same; to test it, set it around `twinrun record` and `replay`"
            )
            yield Unseen(name, why)

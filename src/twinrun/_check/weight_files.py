"""The comparison of two files of weights."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from twinrun._drivers.weights.driver import compare_weights
from twinrun._frameworks.checkpoints.opening import open_weights
from twinrun._report import Report


def diff_files(
    first: Path, second: Path, ignore: tuple[str, ...], progress: Callable[[float, str], None]
) -> Report:
    with ExitStack() as stack:
        files = open_weights(first, stack), open_weights(second, stack)
        return compare_weights(files, (str(first), str(second)), ignore, progress)

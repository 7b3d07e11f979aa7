"""The comparison of two files of weights, or of two traces."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from twinrun._drivers.recorded.bits import compare_traces
from twinrun._drivers.weights.driver import compare_weights
from twinrun._frameworks.checkpoints.opening import open_weights
from twinrun._report import Report
from twinrun._trace.folder import Reader, is_trace


def diff_files(
    first: Path,
    second: Path,
    ignore: tuple[str, ...],
    progress: Callable[[float, str], None],
    looks: bool = False,
) -> Report:
    if is_trace(first) or is_trace(second):
        traces = Reader(first), Reader(second)
        for trace in traces:
            progress(0, f"reading {trace.folder}")
            trace.verify()
        return compare_traces(*traces, ignore)
    with ExitStack() as stack:
        files = open_weights(first, stack), open_weights(second, stack)
        return compare_weights(files, (str(first), str(second)), ignore, progress, looks)

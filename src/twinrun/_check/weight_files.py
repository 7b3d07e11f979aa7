"""The comparison of two files or folders of weights, or of two traces."""

from collections.abc import Callable, Iterable
from pathlib import Path

from twinrun._backends.checkpoints.folders import list_saved
from twinrun._compare.weights.driver import compare_weights
from twinrun._report import Report
from twinrun._trace.folder import Reader, is_trace


def diff_files(
    first: Path,
    second: Path,
    ignore: tuple[str, ...],
    progress: Callable[[float, str], None],
    looks: bool = False,
    will_read: Callable[[Iterable[Path]], None] = lambda files: None,
) -> Report:
    """Compare `second` with the reference `first`. The options are those of `compare_weights`."""
    if is_trace(first) or is_trace(second):
        from twinrun._compare.recorded.bits import compare_traces

        traces = Reader(first), Reader(second)
        for trace in traces:
            progress(0, f"reading {trace.folder}")
            trace.verify()
        return compare_traces(*traces, ignore)
    sides = list_saved(first), list_saved(second)
    return compare_weights(sides, ignore, progress, looks, will_read)

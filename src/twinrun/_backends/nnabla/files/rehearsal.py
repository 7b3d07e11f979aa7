"""NNabla's kernels trust their settings, so a file is first run in a fork that may crash."""

import faulthandler
import os
from collections.abc import Callable
from contextlib import suppress

from twinrun._backends.nnabla.files.reading import Flaw


def rehearse(work: Callable[[], object]) -> None:
    """An exception is left for the real run to meet."""
    if not hasattr(os, "fork"):
        return
    if (child := os.fork()) == 0:
        try:
            faulthandler.disable()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            with suppress(Exception):
                work()
        finally:
            os._exit(0)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        raise Flaw(
            f"NNabla crashes on it (signal {abs(status)}). Look for a function whose settings are "
            "missing, such as a stride of 0, or for an index that is out of range."
        )

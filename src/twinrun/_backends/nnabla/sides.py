"""Open one NNabla side."""

import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from twinrun._backends.shared.cases import python_generators_kept
from twinrun._opening import Opening

if TYPE_CHECKING:
    from twinrun._backends.nnabla.side import NNablaSide


@contextmanager
def open_one(opening: Opening) -> Iterator["NNablaSide"]:
    _import_quietly()
    from twinrun._backends.nnabla import loading

    with python_generators_kept(), loading.opened(opening) as side:
        yield side


def _import_quietly() -> None:
    """NNabla announces itself, and sets up the root logger to print every library's messages."""
    root = logging.getLogger()
    silence = logging.NullHandler()
    root.addHandler(silence)
    try:
        importlib.import_module("nnabla")
    finally:
        root.removeHandler(silence)

"""Run by its path, in any Python 3.10 or newer. It loads the twinrun that started it."""

import importlib
import importlib.util
import os
import sys
from typing import Any

if __name__ == "__main__":
    _PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    _incoming, _outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path[0] = os.getcwd()
    try:
        if sys.version_info < (3, 10):  # noqa: UP036
            raise ImportError(name="python")
        _spec: Any = importlib.util.spec_from_file_location("twinrun", _PACKAGE + "/__init__.py")
        sys.modules["twinrun"] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules["twinrun"])
        importlib.import_module("ml_dtypes")
        _host = importlib.import_module("twinrun._check.remote.host")
    except ImportError as error:
        _outgoing.write(b"lacks " + str(error.name).encode() + b"\n")
        _outgoing.flush()
        sys.exit(1)
    _outgoing.write(b"ready\n")
    _outgoing.flush()
    _host.serve(_incoming, _outgoing)

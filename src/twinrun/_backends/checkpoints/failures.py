"""What to say when a file cannot be read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from twinrun._errors import UsageError, is_installed
from twinrun._side import Array
from twinrun._weights import Read, Unsupported


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any error of a reader into one that names the file."""
    try:
        yield
    except UsageError:
        raise
    except MemoryError:
        raise UsageError(
            f"{path} holds a tensor that does not fit in memory. Leave it out with --ignore."
        ) from None
    except (FileNotFoundError, PermissionError) as error:
        raise UsageError(
            f"{error.filename or path} cannot be read: {error.strerror}. Check the path."
        ) from None
    except Exception as error:  # each library has errors of its own for a damaged file
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")[:300]
        raise UsageError(
            f"{path} is damaged, cut short, or holds what twinrun does not read ({cause}). "
            "Save or copy it again."
        ) from None


def lazily(path: Path, load: Callable[..., Any], *args: Any) -> Read:
    """Put off `load(*args)` until the array is asked for."""

    def read() -> Array:
        with reading(path):
            return np.asarray(load(*args))

    return read


def require(path: Path, package: str) -> None:
    if not is_installed(package):
        raise Unsupported(f"{path} needs {package}. Install it with `pip install {package}`.")

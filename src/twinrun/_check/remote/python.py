"""Which Python the user means."""

import os
import shutil
from pathlib import Path

from twinrun._errors import UsageError


def interpreter(given: str | os.PathLike[str]) -> Path:
    """A program, a name on the PATH, or the folder of an environment."""
    path = Path(given)
    inside = (path / "bin" / "python", path / "Scripts" / "python.exe") if path.is_dir() else ()
    found = next(filter(None, (shutil.which(path) for path in (*inside, given))), None)
    if found is None:
        raise UsageError(
            f"--python {given}: there is no such program. Give the path of an environment's "
            "Python, such as .venv/bin/python."
        )
    return Path(found).absolute()  # a link must stay one, or the environment is lost

"""A scratch folder for messages between twinrun's command and the script's process."""

import json
import os
from pathlib import Path
from typing import Any

from twinrun._trace.files import write_whole

VARIABLE = "TWINRUN_SCRATCH"  # boot/sitecustomize.py reads it too
_BOOT = Path(__file__).with_name("boot")


class Mailbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def environment(self) -> dict[str, str]:
        """The variables that bring twinrun into a command's Python processes."""
        path = os.pathsep.join(filter(None, [str(_BOOT), os.environ.get("PYTHONPATH")]))
        return {"PYTHONPATH": path, VARIABLE: str(self.folder)}

    def put(self, name: str, value: Any = True) -> None:
        write_whole(self.folder / name, json.dumps(value).encode(), f".{os.getpid()}")

    def get(self, name: str) -> Any:
        path = self.folder / name
        return json.loads(path.read_bytes()) if path.exists() else None

    def touch(self, name: str) -> bool:
        """Whether this process is the first to."""
        try:
            os.close(os.open(self.folder / name, os.O_CREAT | os.O_EXCL | os.O_WRONLY))
        except OSError:
            return False
        return True

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

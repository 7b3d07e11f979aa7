"""Several ranks as one side."""

from typing import Any


def open_team(*args: Any) -> Any: ...

"""A file of weights, as named arrays that are read when they are asked for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Callable[[], NDArray[Any]]]
    unread: list[str] = field(default_factory=list)  # objects that are neither tensors nor data
    holders: dict[str, str] = field(default_factory=dict)  # the dict or group that holds each

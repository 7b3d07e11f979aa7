"""What is the same in any framework when a script's step is watched."""

import platform
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from twinrun._errors import UsageError
from twinrun._report import Phase
from twinrun._script import AFTER_STEP, AT_START, Fingerprint, print_name
from twinrun._side import Entry

MOST_ENTRIES = 500_000  # of a tape
_name = lru_cache(1 << 16)(print_name)


def check_length(entries: int) -> None:
    if entries > MOST_ENTRIES:
        raise UsageError(
            f"a step ran over {MOST_ENTRIES:,} operators, which is the limit. Is "
            "optimizer.step() missing, or does an evaluation run with gradients on?"
        )


def versions_of(libraries: Iterable[str]) -> dict[str, str]:
    """Give the versions of Python, the machine and those libraries that the script has imported."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in libraries}
    versions = {name: str(version) for name, version in found.items() if version}
    return {"python": platform.python_version(), "machine": platform.machine(), **versions}


class Prints:
    """The fingerprints of a light step. `take` gives None for a tensor that it cannot read."""

    def __init__(
        self, take: Callable[[Any], Fingerprint | None], start: Mapping[Entry, Any]
    ) -> None:
        self._take, self._seen = take, Counter[str]()
        self.taken: dict[str, Fingerprint] = {}
        for name, slot in start:
            self.add(Phase.STATE, name, AT_START, None if slot else start[Entry(name)])

    @property
    def passes(self) -> int:
        return self._seen[_name(Phase.LOSS, "loss", "", 0)]

    def add(self, phase: Phase, name: str, what: str, tensor: Any) -> None:
        if tensor is not None and (found := self._take(tensor)):
            first = _name(phase, name, what, 0)
            self.taken[_name(phase, name, what, self._seen[first])] = found
            self._seen[first] += 1

    def end(self, buffers: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Fingerprint]:
        for phase, tensors in ((Phase.STATE, buffers), (Phase.UPDATE, weights)):
            for name, tensor in tensors.items():
                self.add(phase, name, AFTER_STEP, tensor)
        return self.taken

"""Which generators a recorded script draws from with no seed, and when."""

import functools
from typing import Any

import torch
from torch import nn

from twinrun._backends.shared import entropy
from twinrun._script import BETWEEN_STEPS, EARLIER, FOR_WEIGHTS, FRAMEWORKS_GENERATOR, Settings

_SYSTEM_BITS = 32  # PyTorch takes over 50 from the system


class Unseeded:
    """Tracks draws with no seed. It must be made before the script can have seeded PyTorch."""

    def __init__(self) -> None:
        self._seed, self._first = torch.initial_seed(), _state()
        self._loaded = False  # some weights
        self._entropy: entropy.Entropy | None = None
        self._latest: dict[str, object] = {}
        entropy.watch_python()
        entropy.watch_numpy()
        seed, load = torch.seed, nn.Module.load_state_dict

        @functools.wraps(seed)
        def reseed() -> int:
            self._seed = seed()
            return self._seed

        @functools.wraps(load)
        def loading(*args: Any, **kwargs: Any) -> Any:
            self._loaded = True
            return load(*args, **kwargs)

        torch.seed, nn.Module.load_state_dict = reseed, loading  # type: ignore[method-assign]

    def _of_pytorch(self) -> dict[str, object]:
        is_unseeded = torch.initial_seed() == self._seed and self._seed >> _SYSTEM_BITS
        return {FRAMEWORKS_GENERATOR: _state()} if is_unseeded else {}

    def marks(self) -> dict[str, object]:
        """Give the marks of Python's and NumPy's generators, which a replay cannot hand over."""
        return self._entropy.marks() if self._entropy else {}

    def step_ends(self) -> None:
        self._latest = self.marks() | self._of_pytorch() if self._entropy else {}

    def as_step_begins(self) -> Settings:
        now = self.marks() | (generators := self._of_pytorch())
        between = [name for name, mark in self._latest.items() if now.get(name, mark) != mark]
        self._entropy = entropy.Entropy()
        found = dict.fromkeys(self._entropy.used(), EARLIER)
        if generators and _state() != self._first:
            found[FRAMEWORKS_GENERATOR] = EARLIER if self._loaded else FOR_WEIGHTS
        return found | dict.fromkeys(between, BETWEEN_STEPS)


def _state() -> bytes:
    return bytes(torch.get_rng_state().numpy())

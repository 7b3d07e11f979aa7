"""What a case changes in the process, with PyTorch's switches and its compiler's settings."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from twinrun._backends.shared import surroundings
from twinrun._backends.torch import flags, private

_PATCHED = (
    *(torch.Tensor, torch.nn.Module, torch.autograd.Function, torch.distributions.Distribution),
    *(torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler),
)


class Surroundings(surroundings.Surroundings):
    def __init__(self, folder: Path | None) -> None:
        super().__init__(folder, "torch", _PATCHED)
        self._flags: flags.Flags = {"gradients": True}
        self._compiler: dict[str, dict[str, Any]] = {}

    def _enter(self, stack: ExitStack) -> None:
        stack.enter_context(flags.using(self._flags))
        super()._enter(stack)
        for module, values in self._compiler.items():
            stack.enter_context(sys.modules[module].patch(values))

    @contextmanager
    def learning(self) -> Iterator[None]:
        with super().learning():
            settings = private.compiler_settings()
            try:
                yield
            finally:
                self._flags = flags.current()
                self._take_compiler_settings(settings)

    def _take_compiler_settings(self, before: dict[str, dict[str, Any]]) -> None:
        for module, values in private.compiler_settings().items():
            for key, value in values.items():
                if key not in before[module]:
                    private.reset_compiler_setting(module, key)
                elif before[module][key] != value:
                    setattr(sys.modules[module], key, before[module][key])
                else:
                    continue
                self._compiler.setdefault(module, {})[key] = value

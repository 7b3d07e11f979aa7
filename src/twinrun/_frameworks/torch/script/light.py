"""A step of which only hashes and norms are kept. Nothing is put between the script's tensors."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from twinrun._frameworks.shared.patching import patched
from twinrun._frameworks.torch import arrays, private, sharding, trees
from twinrun._frameworks.torch.job import held_by
from twinrun._frameworks.torch.script.model import Found
from twinrun._frameworks.torch.script.step import Arguments, Unwatched
from twinrun._report import Phase
from twinrun._script import AFTER_STEP, AT_START, Fingerprint, Taken, print_name
from twinrun._trace.store import digest


class Light(Unwatched):
    def __init__(self, found: Found, first: bool) -> None:
        self._found, self._depth = found, 0
        self._weights = found.job.weights()
        self._prints: dict[str, Fingerprint] = {}
        self._seen: Counter[str] = Counter()
        for entry, tensor in found.tensors().items() if first else ():
            if not entry.slot:
                self._add(Phase.STATE, entry.name, AT_START, tensor)
        plain = torch.autograd.backward

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            for loss in () if private.in_backward() else trees.tensors(tensors):
                self._add(Phase.LOSS, "loss", "", loss)
            plain(tensors, *args, **kwargs)

        self._stack = ExitStack()
        self._stack.enter_context(patched(torch.autograd, "backward", backward))

    def _add(self, phase: Phase, name: str, what: str, tensor: Tensor | None) -> None:
        plain = None if tensor is None else arrays.dense(sharding.local(tensor).detach())
        if plain is None:
            return
        full = print_name(phase, name, what, 0)
        self._seen[full] += 1
        wide = plain if plain.dtype in (torch.float32, torch.float64) else plain.abs().float()
        norm = float(torch.linalg.vector_norm(wide)) if plain.numel() else math.nan
        full = print_name(phase, name, what, self._seen[full] - 1)
        self._prints[full] = Fingerprint(digest(arrays.to_array(plain)), norm)

    def call(self, run: Callable[..., Any], module: nn.Module, given: Arguments) -> Any:
        if self._depth or private.in_backward() or private.in_function_transform():
            return run(*given[0], **given[1])
        path = self._found.paths[id(module)]
        for slot, tensor, _ in trees.of_call(module, *given):
            if tensor.grad_fn is None:
                self._add(Phase.DATA, path, f"input {slot}", tensor)
        self._depth += 1
        try:
            output = run(*given[0], **given[1])
        finally:
            self._depth -= 1
        for slot, tensor, _ in trees.leaves(output):
            self._add(Phase.FORWARD, path, f"output {slot}".strip(), tensor)
        return output

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        held = held_by([optimizer])
        # Backward reaches the last layers first.
        for name, weight in reversed(self._weights.items()):
            if id(weight) in held:
                self._add(Phase.BACKWARD, name, "gradient", weight.grad)

    def finish(self) -> tuple[Taken | None, Mapping[str, Fingerprint]]:
        self.leave()
        for name, buffer in self._found.job.model.named_buffers():
            self._add(Phase.STATE, name, AFTER_STEP, buffer)
        for name, weight in self._weights.items() if self._found.trains or self.passes else ():
            self._add(Phase.UPDATE, name, AFTER_STEP, weight)
        return None, self._prints

    @property
    def passes(self) -> int:
        return self._seen[print_name(Phase.LOSS, "loss", "", 0)]

    def leave(self) -> None:
        self._stack.close()

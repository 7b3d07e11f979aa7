"""A step of which only hashes and norms are kept. Nothing is put between the script's tensors."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from twinrun._backends.shared import watching
from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import arrays, private, sharding, trees
from twinrun._backends.torch.job import held_by
from twinrun._backends.torch.script.model import Found
from twinrun._backends.torch.script.step import Arguments, Unwatched, Watched
from twinrun._report import Phase
from twinrun._script import Fingerprint, Steering, Taken
from twinrun._trace.store import digest

_WIDE = (torch.float32, torch.float64)
_SMALL = 1 << 13  # NumPy's BLAS starts no threads for so few, and is quicker to call


def _fingerprint(tensor: Tensor) -> Fingerprint | None:
    if (dense := arrays.dense(sharding.local(tensor))) is None:
        return None
    dense = dense.detach()
    array = arrays.to_array(dense)
    if dense.dtype not in _WIDE:
        squares = 0.0
    elif array.size <= _SMALL:
        squares = float(np.vdot(array, array))
    else:
        squares = float(torch.vdot(flat := dense.reshape(-1), flat))
    if 1e-30 < squares < math.inf:
        return Fingerprint(digest(array), math.sqrt(squares))
    wide = dense if dense.dtype in _WIDE else dense.abs().float()
    norm = float(torch.linalg.vector_norm(wide)) if array.size else math.nan
    return Fingerprint(digest(array), norm)


_Take = Callable[[Tensor], Fingerprint | None]


class Light(Unwatched):
    def __init__(self, found: Found, first: bool, take: _Take = _fingerprint) -> None:
        self._found, self._depth = found, 0
        self._weights = found.job.weights()
        self._prints = watching.Prints(take, found.tensors() if first else {})
        plain = torch.autograd.backward

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            for loss in () if private.in_backward() else trees.tensors(tensors):
                self._prints.add(Phase.LOSS, "loss", "", loss)
            plain(tensors, *args, **kwargs)

        self._stack = ExitStack()
        self._stack.enter_context(patched(torch.autograd, "backward", backward))

    def call(self, run: Callable[..., Any], module: nn.Module, given: Arguments) -> Any:
        if self._depth or private.in_backward() or private.in_function_transform():
            return run(*given[0], **given[1])
        path = self._found.paths[id(module)]
        for slot, tensor, _ in trees.of_call(module, *given):
            if tensor.grad_fn is None:
                self._prints.add(Phase.DATA, path, f"input {slot}", tensor)
        self._depth += 1
        try:
            output = run(*given[0], **given[1])
        finally:
            self._depth -= 1
        for slot, tensor, _ in trees.leaves(output):
            self._prints.add(Phase.FORWARD, path, f"output {slot}".strip(), tensor)
        return output

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        held = held_by([optimizer])
        # Backward reaches the last layers first.
        for name, weight in reversed(self._weights.items()):
            if id(weight) in held:
                self._prints.add(Phase.BACKWARD, name, "gradient", weight.grad)

    def finish(self) -> tuple[Taken | None, Mapping[str, Fingerprint]]:
        self.leave()
        weights = self._weights if self._found.trains or self.passes else {}
        return None, self._prints.end(dict(self._found.job.model.named_buffers()), weights)

    @property
    def passes(self) -> int:
        return self._prints.passes

    def leave(self) -> None:
        self._stack.close()


def _off_the_tape(tensor: Tensor) -> Fingerprint | None:
    with private.unobserved():
        return _fingerprint(tensor)


class LightAndWatched(Watched):
    """A step that goes into a light trace, and may turn out to be wanted in full."""

    def __init__(self, found: Found, steering: Steering, seeds: set[int]) -> None:
        super().__init__(found, steering, seeds, every_draw=False)
        self._light = Light(found, steering.first, _off_the_tape)

    def call(self, run: Callable[..., Any], module: nn.Module, given: Arguments) -> Any:
        watched = super().call
        return self._light.call(lambda *a, **k: watched(run, module, (a, k)), module, given)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._light.before_update(optimizer)
        super().before_update(optimizer)

    def finish(self) -> tuple[Taken | None, Mapping[str, Fingerprint]]:
        return super().finish()[0], self._light.finish()[1]

    def leave(self) -> None:
        self._light.leave()
        super().leave()

"""A model that exists before the check. Each side works on a copy, and the caller's stays as it is.

The case's functions may still name the original, as `batch` does that sets a temperature, or `loss`
that reads a weight. While a side runs, those names must lead to its copy.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from twinrun._backends.torch import trees, versions


def _swapped(value: Any, copies: dict[int, Tensor]) -> Any:
    """Plain enough for Dynamo to trace."""
    if type(value) in (list, tuple):
        return type(value)([_swapped(item, copies) for item in value])
    return copies.get(id(value), value) if isinstance(value, Tensor) else value


class _Redirected(TorchFunctionMode):
    def __init__(self, copies: dict[int, Tensor]) -> None:
        super().__init__()
        self._copies = copies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: _swapped(value, self._copies) for name, value in (kwargs or {}).items()}
        return func(*_swapped(args, self._copies), **named)


class Copied:
    def __init__(self, original: nn.Module) -> None:
        self.model = trees.copied_module(original)
        self._modules = [*zip(original.modules(), self.model.modules(), strict=True)]
        self._tensors = [
            (*value.parameters(), *value.buffers()) for value in (original, self.model)
        ]
        self._originals = {id(value) for value in (*original.modules(), *self._tensors[0])}
        self.tensors_are_named = False  # some variable of the case holds an original weight

    def is_original(self, value: object) -> bool:
        found = id(value) in self._originals
        self.tensors_are_named |= found and isinstance(value, Tensor)
        return found

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Have each original module share all its attributes with its copy."""
        with ExitStack() as stack:
            for original, copy in self._modules:
                stack.callback(object.__setattr__, original, "__dict__", vars(original))
                object.__setattr__(original, "__dict__", vars(copy))
            yield

    @contextmanager
    def redirecting(self) -> Iterator[None]:
        """An operation on an original weight or buffer works on its copy."""
        copies = dict(zip(map(id, self._tensors[0]), self._tensors[1], strict=True))
        with _Redirected(copies), versions.function_arguments_mapped(lambda a: _swapped(a, copies)):
            yield

"""Tensors that a forward pass leaves in its modules' plain attributes, as an auxiliary loss."""

from collections.abc import Iterator

from torch import nn

from twinrun._backends.torch import private, trees
from twinrun._side import AFTERWARDS, ATTRIBUTE

_PLUMBING = frozenset(vars(nn.Module()))


def _leaves(model: nn.Module) -> Iterator[trees.Leaf]:
    for path, module in model.named_modules():
        for name in vars(module).keys() - _PLUMBING:
            found = trees.leaves(vars(module)[name], f"{path}.{name}".lstrip("."))
            yield from (leaf for leaf in found if not isinstance(leaf.value, nn.Parameter))


class Attributes:
    """Made before the call."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = {id(t): (t, private.version(t)) for _, t, _ in _leaves(model)}

    def changed(self) -> list[trees.Leaf]:
        return [
            trees.Leaf(ATTRIBUTE + slot + AFTERWARDS, tensor, False)
            for slot, tensor, _ in sorted(_leaves(self._model), key=lambda leaf: leaf.slot)
            if id(tensor) not in self._before
            or self._before[id(tensor)][1] != private.version(tensor)
        ]

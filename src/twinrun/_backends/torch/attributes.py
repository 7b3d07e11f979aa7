"""Tensors that a call leaves behind: in its modules' plain attributes, or in a cache object."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor, nn

from twinrun._backends.torch import private, trees
from twinrun._side import AFTERWARDS, ATTRIBUTE

_PLUMBING = frozenset(vars(nn.Module()))


def in_attributes(model: nn.Module) -> Iterator[trees.Leaf]:
    """Give what a model keeps besides its weights and buffers, such as an auxiliary loss."""
    for path, module in model.named_modules():
        for name in vars(module).keys() - _PLUMBING:
            found = trees.leaves(vars(module)[name], ATTRIBUTE + f"{path}.{name}".lstrip("."))
            yield from (leaf for leaf in found if not isinstance(leaf.value, nn.Parameter))


def in_cache(cache: object) -> Iterator[trees.Leaf]:
    found = trees.leaves(cache, "cache", everything=True)
    return (leaf for leaf in found if isinstance(leaf.value, Tensor) and leaf.value.numel())


class LeftBehind:
    """Made before a call. `find` lists the tensors to watch."""

    def __init__(self, find: Callable[[], Iterable[trees.Leaf]]) -> None:
        self._find = find
        self._before = {id(t): (t, private.version(t)) for _, t, _ in find()}

    def changed(self) -> list[trees.Leaf]:
        return [
            trees.Leaf(slot + AFTERWARDS, tensor, False)
            for slot, tensor, _ in sorted(self._find(), key=lambda leaf: leaf.slot)
            if id(tensor) not in self._before
            or self._before[id(tensor)][1] != private.version(tensor)
        ]

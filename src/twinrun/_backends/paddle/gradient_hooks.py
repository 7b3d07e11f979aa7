"""Show the tensors at one boundary, and give those that go on, with a hook on their gradients."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import paddle

from twinrun._backends.paddle import arrays
from twinrun._backends.paddle.arrays import Tensor
from twinrun._backends.paddle.context import RunContext
from twinrun._backends.shared.trees import Leaf
from twinrun._side import Array, Key, Seen, Site


class GradientHooks:
    renames = False  # every tensor goes on as another object, so that a tape can tell the two apart

    def __init__(self, context: RunContext) -> None:
        self._context = context

    def hook(
        self, site: Site, leaves: list[Leaf], values: Mapping[str, Array], again: bool = False
    ) -> dict[int, Tensor]:
        """The tensors to go on with, by the identity of the old ones."""
        context, learns = self._context, _can_learn if paddle.is_grad_enabled() else None
        seen, groups = context.at_boundary(site, leaves, values, learns, again)
        with context.aside(gradients=True):
            answer, found = context.hook.see(site, seen), {}
            for identity, group in groups.items():
                key, tensor = Key(site, group[0].slot), group[0].value
                given = (answer.get(leaf.slot) for leaf in group)
                array = next((tensor for tensor in given if tensor is not None), None)
                if key.slot in seen.tracked or (arrays.is_float(tensor) and self._is_bridged(key)):
                    found[identity] = self._through_identity(
                        key, tensor, array, key.slot in seen.tracked
                    )
                elif array is not None:
                    found[identity] = arrays.made_like(array, tensor)
                elif self.renames:
                    found[identity] = tensor.detach()
            return found

    def _is_bridged(self, key: Key) -> bool:
        return key in self._context.plan.bridged

    def _through_identity(
        self, key: Key, tensor: Tensor, array: Array | None, tracked: bool
    ) -> Tensor:
        if not tracked:
            tensor = tensor.detach()
            tensor.stop_gradient = False
        passed = tensor.clone()
        if array is not None:
            arrays.write(array, passed)
        passed.register_hook(partial(self._on_gradient, key))
        if self._is_bridged(key):
            self._context.bridges[key] = passed.sum()
        return passed

    def _on_gradient(self, key: Key, gradient: Tensor) -> Any:
        context, site = self._context, self._context.pass_gradient(key)
        if context.over or not arrays.is_plain(gradient):
            return None
        with context.aside(gradients=not gradient.stop_gradient):
            own = arrays.to_array(gradient)
            is_ours = context.zeroed and not own.any()
            answer = context.hook.see(site, Seen({key.slot: None if is_ours else own}))
            if key.slot not in answer:
                return None
            if (array := answer[key.slot]) is None:
                # Paddle's backward pass cannot be told to skip what follows.
                context.zeroed |= bool(own.any())
                return paddle.zeros_like(gradient)
            return arrays.write(array, gradient.clone())


def _can_learn(tensor: Tensor) -> bool:
    return not tensor.stop_gradient and (arrays.is_float(tensor) or tensor.is_complex())

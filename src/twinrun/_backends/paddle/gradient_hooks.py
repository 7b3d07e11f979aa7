"""Show the tensors at one boundary, and give those that go on, with a hook on their gradients."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import paddle

from twinrun._backends.paddle import arrays
from twinrun._backends.paddle.arrays import Tensor
from twinrun._backends.paddle.context import RunContext
from twinrun._backends.shared.trees import Leaf
from twinrun._side import GRADIENT_OF, Array, Call, Key, Role, Seen, Site


class GradientHooks:
    renames = False  # every tensor goes on as another object, so that a tape can tell the two apart

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.callers: dict[Call, Call | None] = {}
        self._turns: Counter[tuple[Key, int]] = Counter()

    def hook(
        self, site: Site, leaves: list[Leaf], values: Mapping[str, Array], again: bool = False
    ) -> dict[int, Tensor]:
        """The tensors to go on with, by the identity of the old ones."""
        context, gradients_on = self._context, paddle.is_grad_enabled()
        groups: dict[int, list[Leaf]] = {}
        for leaf in (leaf for leaf in leaves if leaf.replaceable):
            groups.setdefault(id(leaf.value), []).append(leaf)
        learning = (leaf for leaf in leaves if leaf.replaceable and _can_learn(leaf.value))
        seen = Seen(
            values,
            caller=self.callers[site.call],
            twins={leaf.slot: group[0].slot for group in groups.values() for leaf in group[1:]},
            tracked=frozenset(leaf.slot for leaf in learning if gradients_on),
            fixed=frozenset(leaf.slot for leaf in leaves if not leaf.replaceable),
            gradients_on=gradients_on,
            again=again,
        )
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
        context, (role, path, number, _) = self._context, key.site
        call = Call(path, number)
        context.in_backward_of = call if role is Role.OUTPUT else self.callers[call]
        site = Site(
            GRADIENT_OF[role], path, number, (context.passes, self._turns[key, context.passes])
        )
        self._turns[key, context.passes] += 1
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

"""The hooks of a script's step. Each also marks the tape, so that a later run stops there too."""

from collections.abc import Callable, Mapping
from typing import Any

import paddle

from twinrun._backends.paddle import arrays
from twinrun._backends.paddle.arrays import Tensor
from twinrun._backends.paddle.context import RunContext
from twinrun._backends.paddle.gradient_hooks import GradientHooks
from twinrun._backends.paddle.script.tape import Tape, site_out
from twinrun._backends.paddle.training import Shower
from twinrun._backends.shared.trees import Leaf
from twinrun._script import Guide
from twinrun._side import Array, Key, Optimizer, Role, Site


class MarkedGradientHooks(GradientHooks):
    """Backward is made to visit each boundary that the trace's gradient passed."""

    renames = True

    def __init__(self, context: RunContext, tape: Tape, guide: Guide | None) -> None:
        super().__init__(context)
        self._tape, self.guide = tape, guide
        self.given: set[Key] = set()

    def _is_bridged(self, key: Key) -> bool:
        return bool(
            self.guide and not self._context.in_backward and self.guide.expects_gradient(key, None)
        )

    def hook(
        self, site: Site, leaves: list[Leaf], values: Mapping[str, Array], again: bool = False
    ) -> dict[int, Tensor]:
        tape, slots = self._tape, {}
        enters = site.role is Role.INPUT and self._context.callers[site.call] is None
        with self._context.aside():
            for slot, value, _ in (leaf for leaf in leaves if leaf.slot in values):
                is_tensor = arrays.is_plain(value)
                if enters and not (is_tensor and tape.is_live(value)):
                    self.given.add(Key(site, slot))
                slots[slot] = [tape.argument(value if is_tensor else values[slot]), None, False]
        found = super().hook(site, leaves, values, again)
        with self._context.aside():
            for slot, value, _ in (leaf for leaf in leaves if leaf.replaceable):
                slots[slot][1:] = (
                    tape.made(found[id(value)]),
                    Key(site, slot) in self._context.bridges,
                )
        tape.add(
            "boundary",
            site_out(site),
            slots,
            self._context.callers[site.call],
            paddle.is_grad_enabled(),
            again,
        )
        return found


class MarkedShower(Shower):
    def __init__(self, context: RunContext, tape: Tape, guide: Guide | None) -> None:
        super().__init__(context)
        self._tape, self._guide = tape, guide

    def show(self, site: Site, tensors: Mapping[str, Tensor], by: Optimizer | None = None) -> None:
        with self._context.aside():
            slots = {slot: self._tape.argument(tensor) for slot, tensor in tensors.items()}
        self._tape.add("show", site_out(site), slots)
        super().show(site, tensors, by)

    def show_gradient(self, site: Site, weight: Tensor) -> None:
        self._tape.add("show gradient", site_out(site), self._tape.argument(weight))
        super().show_gradient(site, weight)

    def bridges(self) -> dict[Key, Tensor]:
        guide, context = self._guide, self._context
        return {
            key: bridge
            for key, bridge in context.bridges.items()
            if guide and not context.in_backward and guide.expects_gradient(key, context.passes)
        }

    def run_backward(self, plain: Callable[..., Any], roots: list[Tensor], *args: Any) -> None:
        with self._context.aside():
            given = self._tape.argument([roots, args[0] or []])
            keys = [[*site_out(key.site), key.slot] for key in self.bridges()]
        self._tape.add("backward", *given or ([], []), bool(args[1]), keys)
        super().run_backward(plain, roots, *args)

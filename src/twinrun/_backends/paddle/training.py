"""Hook the backward passes and optimizer steps of a training step that twinrun does not own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle

from twinrun._backends.paddle import arrays, optimizers, private
from twinrun._backends.paddle.arrays import Tensor
from twinrun._backends.paddle.context import RunContext
from twinrun._backends.paddle.job import Job
from twinrun._backends.paddle.optimizers import Clip
from twinrun._backends.paddle.saved_state import set_gradient
from twinrun._backends.shared.context import Pruned
from twinrun._backends.shared.patching import patched
from twinrun._report import Phase
from twinrun._side import Key, Optimizer, Role, Seen, Site


class Shower:
    """Shows tensors outside the layers to the hook, and writes its answers into them."""

    def __init__(self, context: RunContext) -> None:
        self._context = context

    def show(self, site: Site, tensors: Mapping[str, Tensor], by: Optimizer | None = None) -> None:
        with self._context.aside():
            values = {slot: arrays.to_array(tensor) for slot, tensor in tensors.items()}
            for slot, array in self._context.hook.see(site, Seen(values, optimizer=by)).items():
                if array is not None:
                    arrays.write(array, tensors[slot])

    def show_gradient(self, site: Site, weight: Tensor) -> None:
        with self._context.aside():
            gradient = private.dense_gradient(weight)
            values = None if gradient is None else arrays.to_array(gradient)
            # Backward adds to zeros as it does to nothing.
            is_none = site.role is Role.CARRIED_GRADIENT or self._context.zeroed
            if is_none and values is not None and not values.any():
                values = None
                if site.role is Role.APPLIED_GRADIENT:
                    set_gradient(weight, None)
            answer = self._context.hook.see(site, Seen({"": values}))
            if "" not in answer:
                return
            if (array := answer[""]) is not None and arrays.is_plain(weight.grad):
                arrays.write(array, weight.grad)
            else:
                set_gradient(weight, None if array is None else arrays.made_like(array, weight))

    def bridges(self) -> dict[Key, Tensor]:
        if self._context.in_backward:
            return {}
        bridges, self._context.bridges = self._context.bridges, {}
        return bridges

    def run_backward(self, plain: Callable[..., Any], roots: list[Tensor], *args: Any) -> None:
        """Run backward. `args` are the roots' gradients, `retain_graph`, and Paddle's others."""
        context = self._context
        if bridges := [*self.bridges().values()]:
            with context.aside():
                given = args[0] or [paddle.ones_like(root) for root in roots]
                # Adding a positive zero would change the sign of a negative one.
                zeros = (arrays.made_like(np.array(-0.0), bridge) for bridge in bridges)
                args = [*given, *zeros], True, *args[2:]
            roots = [*roots, *bridges]
        before, context.phase, context.in_backward_of = context.phase, Phase.BACKWARD, None
        plain(roots, *args)
        context.phase = before


class Training:
    def __init__(self, job: Job, context: RunContext, shower: Shower) -> None:
        self._job, self._context, self._shower = job, context, shower
        self._weights = job.weights()
        self._names = {id(weight): name for name, weight in self._weights.items()}
        self._losses: list[Tensor] = []
        self._updating = False

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as stack:
            plain = getattr(*private.BACKWARD)
            stack.enter_context(patched(*private.BACKWARD, partial(self.backward, plain)))
            for optimizer in self._job.optimizers.values():
                for name in ("step", "minimize"):
                    hooked = partial(self.update, optimizer, getattr(optimizer, name))
                    stack.enter_context(patched(optimizer, name, hooked))
            yield

    def backward(self, plain: Callable[..., Any], roots: list[Tensor], *args: Any) -> None:
        context, job, shower = self._context, self._job, self._shower
        if context.in_backward:
            shower.run_backward(plain, roots, *args)
            return
        number, context.passes = context.passes, context.passes + 1
        self._see_losses(Site(Role.LOSS, number=number), roots)
        if job.pruned and job.own_step:
            raise Pruned
        for name, weight in self._weights.items() if context.plan.shows_weights else ():
            shower.show(Site(Role.WEIGHT, name, number), {"": weight})
        if job.pruned or not (context.plan.backward or job.own_step):
            return
        for name, weight in self._weights.items():
            shower.show_gradient(Site(Role.CARRIED_GRADIENT, name, number), weight)
        shower.run_backward(plain, roots, *args)
        if job.after_backward:
            with context.aside():
                job.after_backward()
        for name, weight in self._weights.items():
            shower.show_gradient(Site(Role.GRADIENT, name, number), weight)

    def _see_losses(self, site: Site, roots: list[Tensor]) -> None:
        with paddle.no_grad():
            losses = [root.reshape([]) if arrays.size(root) == 1 else root for root in roots]
        if site.role is Role.LOSS:
            self._losses += [loss for loss in losses if not loss.shape]
        self._shower.show(site, {str(n) if n else "": loss for n, loss in enumerate(losses)})

    def update(
        self, optimizer: Any, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Paddle clips inside the step, so that is where such gradients are seen."""
        if self._updating:
            return plain(*args, **kwargs)
        job, context, shower = self._job, self._context, self._shower
        has_closure, result = any(map(callable, (*args, *kwargs.values()))), None
        sites: dict[int, tuple[Site, Optimizer]] = {}

        def seeing(clip: Clip, pairs: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
            for weight, gradient in (clipped := clip(pairs)):
                if id(weight) in sites and arrays.is_plain(gradient):
                    shower.show(sites[id(weight)][0], {"": gradient})
            return clipped

        runs = context.plan.update or has_closure
        for group in optimizers.groups(optimizer):
            clip, pairs = optimizers.clip_of(optimizer, group), []
            for weight in (weight for weight in group["params"] if id(weight) in self._names):
                name = self._names[id(weight)]
                site = Site(
                    Role.APPLIED_GRADIENT, name, self._context.count((Role.APPLIED_GRADIENT, name))
                )
                with context.aside():
                    described = optimizers.describe(optimizer, group, weight, job.ported)
                sites[id(weight)] = site, described
                if clip and arrays.is_plain(weight.grad):
                    pairs.append((weight, weight.grad))
                elif not has_closure:
                    shower.show_gradient(site, weight)
            if clip and pairs and not runs:
                with paddle.no_grad():
                    seeing(clip, pairs)
        if runs:
            self._see_update(Role.BEFORE_UPDATE, sites, optimizer)
            before, context.phase, self._updating = context.phase, Phase.UPDATE, True
            with optimizers.clips_wrapped(optimizer, lambda clip: partial(seeing, clip)):
                result = plain(*args, **kwargs)
            context.phase, self._updating = before, False
        # The rest of a user's step may need the new weights, even if the update is left out.
        if runs or job.own_step:
            self._see_update(Role.AFTER_UPDATE, sites, optimizer if runs else None)
        return result

    def _see_update(
        self, role: Role, sites: Mapping[int, tuple[Site, Optimizer]], optimizer: Any
    ) -> None:
        for site, described in sites.values():
            weight = self._weights[site.path]
            state = optimizers.state_of(optimizer, weight, self._job.ported) if optimizer else {}
            self._shower.show(site._replace(role=role), {"": weight, **state}, described)

    def finish(self, returned: Any) -> None:
        """Show what can be seen only when the step is over."""
        job, context = self._job, self._context
        if not context.passes and arrays.is_plain(returned):
            self._see_losses(Site(Role.LOSS), [returned])
        if self._losses:
            self._see_losses(Site(Role.TOTAL_LOSS), [sum(self._losses[1:], self._losses[0])])
        if job.pruned and not job.infers:
            return
        trains = context.passes and not (job.optimizers or job.pruned)
        for name, weight in self._weights.items() if trains else ():
            self._shower.show_gradient(Site(Role.APPLIED_GRADIENT, name), weight)
        weights = self._weights if context.plan.update or not job.optimizers else {}
        for name, tensor in (weights | job.buffers()).items():
            self._shower.show(Site(Role.FINAL, name), {"": tensor})

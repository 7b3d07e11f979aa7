"""Tap the backward passes and optimizer steps of a training step that twinrun does not own."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import paddle

from twinrun._frameworks.paddle import arrays, optimizers, private
from twinrun._frameworks.paddle.arrays import Tensor
from twinrun._frameworks.paddle.job import Job
from twinrun._frameworks.paddle.memory import set_gradient
from twinrun._frameworks.paddle.optimizers import Clip
from twinrun._frameworks.paddle.watch import Watch
from twinrun._frameworks.shared.patching import patched
from twinrun._report import Phase
from twinrun._side import Optimizer, Role, Seen, Site


class Pruned(BaseException):
    """Ends a user's step at its first backward pass."""


class Shower:
    """Shows tensors outside the layers to the tap, and writes its answers into them."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def show(self, site: Site, tensors: Mapping[str, Tensor], by: Optimizer | None = None) -> None:
        with self._watch.aside():
            values = {slot: arrays.to_array(tensor) for slot, tensor in tensors.items()}
            for slot, array in self._watch.tap.see(site, Seen(values, optimizer=by)).items():
                if array is not None:
                    arrays.write(array, tensors[slot])

    def show_gradient(self, site: Site, weight: Tensor) -> None:
        with self._watch.aside():
            gradient = private.dense_gradient(weight)
            values = None if gradient is None else arrays.to_array(gradient)
            # Backward adds to zeros as it does to nothing.
            is_none = site.role is Role.CARRIED_GRADIENT or self._watch.zeroed
            values = None if is_none and values is not None and not values.any() else values
            answer = self._watch.tap.see(site, Seen({"": values}))
            if "" not in answer:
                return
            if (array := answer[""]) is not None and arrays.is_plain(weight.grad):
                arrays.write(array, weight.grad)
            else:
                set_gradient(weight, None if array is None else arrays.made_like(array, weight))

    def run_backward(self, plain: Callable[..., Any], roots: list[Tensor], *args: Any) -> None:
        """`args` are the roots' gradients, whether to retain the graph, and Paddle's others."""
        watch = self._watch
        if bridges := watch.bridges:
            with watch.aside():
                given = args[0] or [paddle.ones_like(root) for root in roots]
                args = [*given, *map(paddle.zeros_like, bridges)], True, *args[2:]
            roots, watch.bridges = [*roots, *bridges], []
        before, watch.phase, watch.in_backward_of = watch.phase, Phase.BACKWARD, None
        plain(roots, *args)
        watch.phase = before


class Training:
    def __init__(self, job: Job, watch: Watch, shower: Shower) -> None:
        self._job, self._watch, self._shower = job, watch, shower
        self._weights = job.weights()
        self._names = {id(weight): name for name, weight in self._weights.items()}
        self._updates: Counter[str] = Counter()
        self._losses: list[Tensor] = []
        self._updating = False

    @contextmanager
    def tapped(self) -> Iterator[None]:
        with ExitStack() as stack:
            plain = getattr(*private.BACKWARD)
            stack.enter_context(patched(*private.BACKWARD, partial(self.backward, plain)))
            for optimizer in self._job.optimizers.values():
                for name in ("step", "minimize"):
                    tapped = partial(self.update, optimizer, getattr(optimizer, name))
                    stack.enter_context(patched(optimizer, name, tapped))
            yield

    def backward(self, plain: Callable[..., Any], roots: list[Tensor], *args: Any) -> None:
        watch, job, shower = self._watch, self._job, self._shower
        if watch.in_backward:
            plain(roots, *args)
            return
        number, watch.passes = watch.passes, watch.passes + 1
        self._see_losses(Site(Role.LOSS, number=number), roots)
        if job.pruned and job.own_step:
            raise Pruned
        for name, weight in self._weights.items() if watch.plan.shows_weights else ():
            shower.show(Site(Role.WEIGHT, name, number), {"": weight})
        if job.pruned or not (watch.plan.backward or job.own_step):
            return
        for name, weight in self._weights.items():
            shower.show_gradient(Site(Role.CARRIED_GRADIENT, name, number), weight)
        shower.run_backward(plain, roots, *args)
        if job.after_backward:
            with watch.aside():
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
        job, watch, shower = self._job, self._watch, self._shower
        has_closure, result = any(map(callable, (*args, *kwargs.values()))), None
        sites: dict[int, tuple[Site, Optimizer]] = {}

        def seeing(clip: Clip, pairs: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
            for weight, gradient in (clipped := clip(pairs)):
                if id(weight) in sites and arrays.is_plain(gradient):
                    shower.show(sites[id(weight)][0], {"": gradient})
            return clipped

        runs = watch.plan.update or has_closure
        for group in optimizers.groups(optimizer):
            clip, pairs = optimizers.clip_of(optimizer, group), []
            for weight in (weight for weight in group["params"] if id(weight) in self._names):
                name = self._names[id(weight)]
                site = Site(Role.APPLIED_GRADIENT, name, self._updates[name])
                self._updates[name] += 1
                with watch.aside():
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
            before, watch.phase, self._updating = watch.phase, Phase.UPDATE, True
            with optimizers.clips_wrapped(optimizer, lambda clip: partial(seeing, clip)):
                result = plain(*args, **kwargs)
            watch.phase, self._updating = before, False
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
        job, watch = self._job, self._watch
        if not watch.passes and arrays.is_plain(returned):
            self._see_losses(Site(Role.LOSS), [returned])
        if self._losses:
            self._see_losses(Site(Role.TOTAL_LOSS), [sum(self._losses[1:], self._losses[0])])
        if job.pruned and not job.infers:
            return
        trains = watch.passes and not (job.optimizers or job.pruned)
        for name, weight in self._weights.items() if trains else ():
            self._shower.show_gradient(Site(Role.APPLIED_GRADIENT, name), weight)
        weights = self._weights if watch.plan.update or not job.optimizers else {}
        for name, tensor in (weights | job.buffers()).items():
            self._shower.show(Site(Role.FINAL, name), {"": tensor})

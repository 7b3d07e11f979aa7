"""Hook the backward passes and optimizer steps of a training step that twinrun does not own."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from twinrun._backends.shared.context import Pruned
from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import arrays, private, sharding
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.job import Job
from twinrun._report import Phase
from twinrun._side import Array, Optimizer, Role, Seen, Site

# Settings that choose a kernel. The two whose effect depends on others are left to the numbers.
_KERNEL_CHOICES = ("fused", "foreach", "capturable", "differentiable")
_NOT_SETTINGS = {"params", "initial_lr", "decoupled_weight_decay", *_KERNEL_CHOICES}
_RETAINED = {"retain_graph": True}


class Training:
    def __init__(self, job: Job, context: RunContext, before_update: Callable[[], None]) -> None:
        self._job, self._context, self._before_update = job, context, before_update
        self._weights = {
            n: w for n, w in job.weights().items() if arrays.is_plain(sharding.local(w))
        }
        self._names = {id(weight): name for name, weight in self._weights.items()}
        self._losses: list[Tensor] = []
        self._next_scale = 1.0
        self._updating = False

    @contextmanager
    def passes_hooked(self) -> Iterator[None]:
        plain_backward, plain_scale = torch.autograd.backward, torch.amp.GradScaler.scale

        def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            self._next_scale = scaler.get_scale()
            self._job.scaler.update(scaler.state_dict())
            return plain_scale(scaler, outputs)

        with (
            patched(torch.autograd, "backward", functools.partial(self._backward, plain_backward)),
            patched(torch.amp.GradScaler, "scale", scale),
        ):
            yield

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.passes_hooked())
            for optimizer in self._job.optimizers.values():
                engine = self._job.engine
                plain = engine.update(optimizer.step) if engine else optimizer.step
                step = functools.partial(self._update, optimizer, plain)
                stack.enter_context(
                    patched(optimizer, "step", functools.wraps(optimizer.step)(step))
                )
            yield

    @contextmanager
    def _phase(self, phase: Phase) -> Iterator[None]:
        """A failure leaves the phase as it was then. A variant's autocast is for forward only."""
        before, self._context.phase = self._context.phase, phase
        with ExitStack() as stack:
            if self._job.autocast:
                stack.enter_context(torch.autocast(self._job.device.type, enabled=False))
            yield
        self._context.phase = before

    def _backward(
        self,
        plain: Callable[..., None],
        tensors: Any,
        grad_tensors: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        context = self._context
        roots = [tensors] if isinstance(tensors, Tensor) else tensors
        if private.in_backward() or not all(isinstance(root, Tensor) for root in roots):
            return plain(tensors, grad_tensors, *args, **kwargs)
        number, context.passes = context.passes, context.passes + 1
        context.loss_scale, self._next_scale = self._next_scale, 1.0
        if context.loss_scale != 1:
            context.dataflow = None  # the hook is shown other values than the run has
        with self._reckoning():
            context.mark(Site(Role.LOSS, number=number), {"": roots[0]})
            losses = [root.detach() / context.loss_scale for root in roots]
            self._losses += [loss.reshape(()) for loss in losses if loss.numel() == 1]
        self._see_losses(Site(Role.LOSS, number=number), losses)
        if self._job.pruned:
            if self._job.case.step:
                raise Pruned
            return None
        for name, weight in self._weights.items() if context.plan.shows_weights else ():
            self._show(Site(Role.WEIGHT, name, number), {"": weight})
        if not (context.plan.backward or self._job.case.step):
            return None
        for name in self._weights:
            self._see_gradient(Site(Role.CARRIED_GRADIENT, name, number), context.loss_scale)
        if bridges := self._bridges(roots):
            given = [grad_tensors] if isinstance(grad_tensors, Tensor) else grad_tensors
            grad_tensors = [*(given or [None] * len(roots)), *(zeros for _, zeros in bridges)]
            tensors = [*roots, *(start for start, _ in bridges)]
            # A later pass may still need what lies behind a bridge.
            args, kwargs = ((True, *args[1:]), kwargs) if args else ((), kwargs | _RETAINED)
        context.in_backward_of = None
        with self._phase(Phase.BACKWARD):
            plain(tensors, grad_tensors, *args, **kwargs)
        for name in self._weights:
            self._see_gradient(Site(Role.GRADIENT, name, number), context.loss_scale)
        context.loss_scale = 1.0
        return None

    def _reckoning(self) -> AbstractContextManager[Any]:
        """Surround twinrun's own arithmetic on the losses."""
        return self._context.aside()

    def _bridges(self, roots: Sequence[Tensor]) -> list[tuple[Any, Tensor]]:
        """List where else this backward pass starts, and with what."""
        bridges, self._context.bridges = self._context.bridges, []
        return [(bridge, torch.zeros_like(bridge)) for bridge in bridges]

    def _see_losses(self, site: Site, losses: list[Tensor]) -> None:
        if self._job.function:
            return
        with self._reckoning():
            found = {
                str(i) if i else "": loss.reshape(()) if loss.numel() == 1 else loss
                for i, loss in enumerate(losses)
            }
        self._show(site, found)

    def _show(self, site: Site, tensors: Mapping[str, Tensor]) -> None:
        """Show the hook tensors that are never replaced."""
        with self._context.aside():
            self._context.mark(site, tensors if site.role is Role.FINAL else {})
            values = {slot: self._context.read(tensor) for slot, tensor in tensors.items()}
            self._context.hook.see(site, Seen(values))

    def _see_gradient(self, site: Site, scale: float) -> None:
        weight = self._weights[site.path]
        with self._context.aside():
            gradient = sharding.local(weight.grad)
            self._context.mark(site, {"": gradient})
            values = self._context.read(gradient, scale)
            if site.role is Role.CARRIED_GRADIENT and values is not None and not values.any():
                values = None  # backward adds to zeros as it does to nothing
            answer = self._context.hook.see(site, Seen({"": values}))
            if "" not in answer:
                return
            if (array := answer[""]) is None:
                weight.grad = None
            elif (
                arrays.is_plain(gradient)
                and not gradient.requires_grad
                and gradient.is_contiguous()
            ):
                arrays.write(array, gradient).mul_(scale)
            else:
                like = gradient if arrays.is_plain(gradient) else sharding.local(weight)
                value = sharding.sharded_like(weight, arrays.made_like(array, like).mul_(scale))
                if arrays.is_plain(gradient) and arrays.is_plain(value):
                    self._context.hand_on(gradient, value)
                weight.grad = (
                    value.to_sparse(1) if gradient is not None and gradient.is_sparse else value
                )

    def _update(
        self,
        optimizer: torch.optim.Optimizer,
        plain: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._updating or overflowed(optimizer):
            return plain(*args, **kwargs)
        has_closure = any(map(callable, (*args, *kwargs.values())))
        weights = self._begin_update(optimizer, with_gradients=not has_closure)

        result, runs = None, self._context.plan.update or has_closure
        if runs:
            with self._context.aside():
                self._before_update()
            for site, described in () if self._context.plan.passive else weights:
                self._see_update(site._replace(role=Role.BEFORE_UPDATE), optimizer, described)
            self._updating = True
            with self._phase(Phase.UPDATE):
                result = plain(*args, **kwargs)
            self._updating = False
        # The rest of a user's step may need the new weights, even if the update is left out.
        for site, described in weights if runs or self._job.case.step else ():
            self._see_update(
                site._replace(role=Role.AFTER_UPDATE), optimizer if runs else None, described
            )
        return result

    def _begin_update(
        self, optimizer: torch.optim.Optimizer, with_gradients: bool
    ) -> list[tuple[Site, Optimizer]]:
        weights, scale = [], getattr(optimizer, "grad_scale", None)
        for group in optimizer.param_groups:
            described = _describe(sharding.worker_of(optimizer), group)
            for name in filter(None, (self._names.get(id(w)) for w in group["params"])):
                weights.append(
                    (
                        Site(
                            Role.APPLIED_GRADIENT,
                            name,
                            self._context.count((Role.APPLIED_GRADIENT, name)),
                        ),
                        described,
                    )
                )
        for site, _ in weights if with_gradients else ():
            self._see_gradient(site, 1.0 if scale is None else float(scale))
        return weights

    def _see_update(
        self, site: Site, optimizer: torch.optim.Optimizer | None, described: Optimizer
    ) -> None:
        tensors = with_state(self._weights[site.path], optimizer)
        with self._context.aside():
            self._context.mark(site, tensors)
            values: dict[str, Array | None] = {s: arrays.to_array(t) for s, t in tensors.items()}
            for slot, array in self._context.hook.see(
                site, Seen(values, optimizer=described)
            ).items():
                if array is not None:
                    arrays.write(array, tensors[slot].data)

    def finish(self, returned: Any) -> None:
        """Show what can be seen only when the step is over."""
        job, context = self._job, self._context
        with self._reckoning():
            if not context.passes and isinstance(returned, Tensor):
                self._see_losses(Site(Role.LOSS), [returned])
                context.mark(Site(Role.LOSS), {"": returned})
                self._losses.append(returned.detach())
            if self._losses:
                self._see_losses(Site(Role.TOTAL_LOSS), [functools.reduce(torch.add, self._losses)])
        if job.pruned and not job.infers:
            return
        for name in self._weights if context.passes and not (job.optimizers or job.pruned) else ():
            self._see_gradient(Site(Role.APPLIED_GRADIENT, name), 1.0)
        weights = self._weights if context.plan.update or not job.optimizers else {}
        for name, tensor in (*weights.items(), *job.model.named_buffers()):
            self._show(Site(Role.FINAL, name), {"": sharding.local(tensor)})


def overflowed(optimizer: torch.optim.Optimizer) -> bool:
    """A GradScaler leaves it to a fused optimizer to unscale, and to skip such a step."""
    overflow = getattr(optimizer, "found_inf", None)
    return overflow is not None and bool(overflow.item())


def with_state(weight: Tensor, optimizer: torch.optim.Optimizer | None) -> dict[str, Tensor]:
    """Give this rank's part of a weight, and of the optimizer's state for it."""
    state = sharding.worker_of(optimizer).state.get(weight) if optimizer else None
    found = {str(slot): sharding.local(value) for slot, value in (state or {}).items()}
    return {"": sharding.local(weight)} | {s: t for s, t in found.items() if arrays.is_plain(t)}


def kind_of(optimizer: torch.optim.Optimizer) -> str:
    lineage = type(sharding.worker_of(optimizer)).__mro__
    standard = [
        k for k in lineage if k.__module__.startswith("torch.") and k is not torch.optim.Optimizer
    ]
    return (standard or lineage)[0].__name__


def _describe(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Optimizer:
    cls = type(optimizer)
    settings = {name: _number(value) for name, value in group.items() if name not in _NOT_SETTINGS}
    return Optimizer(
        name=type(optimizer).__name__,
        kind=kind_of(optimizer),
        code=(
            # Two files may each define a class of one name, so only PyTorch's go by it.
            cls.__name__ if cls.__module__.startswith("torch.") else cls,
            *(group.get(n) for n in (*_KERNEL_CHOICES, "decoupled_weight_decay")),
        ),
        settings={name: value for name, value in settings.items() if value is not None},
        rounds_settings=bool(group.get("fused") or group.get("capturable"))
        and not all(weight.is_cpu for weight in group["params"]),
    )


def _number(value: Any) -> Any:
    if isinstance(value, tuple | list):
        numbers = tuple(map(_number, value))
        return None if None in numbers else numbers
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else None
    return value if isinstance(value, int | float) else None

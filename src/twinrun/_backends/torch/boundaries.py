"""Hook what enters and leaves each module, forward and backward.

`Module.__call__` is stood in for, as torch.fx does. Forward hooks would be copied along with a
model, would come after the user's own, and would switch off the transformer layers' fast path.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from twinrun._backends.shared.patching import patched
from twinrun._backends.shared.trees import is_cache
from twinrun._backends.torch import arrays, devices, private, sharding, trees
from twinrun._backends.torch.attributes import LeftBehind, in_attributes, in_cache
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.engines.base import Invocation, TorchEngine
from twinrun._backends.torch.job import Job
from twinrun._backends.torch.relaid import Relaid
from twinrun._backends.torch.script.team import has_group
from twinrun._messages import Note
from twinrun._side import AFTERWARDS, Array, Call, Key, Role, Seen, Site

OnGradient = Callable[[Tensor], Tensor | None]


class _Identity(torch.autograd.Function):
    """Has the value in `box`, and sends its gradient through `on_gradient` to `tensor`."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, anchor: Tensor | None, box: list[Tensor], on_gradient: OnGradient
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.on_gradient = on_gradient
        return box.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return None if gradient is None else ctx.on_gradient(gradient), None, None, None


def _unchanged(gradient: Tensor) -> Tensor:
    return gradient


def _learns(tensor: Tensor) -> bool:
    return tensor.requires_grad


class Boundaries:
    keeps_identity = False  # a module that gives back its input gives its caller's very tensor

    def __init__(self, job: Job, context: RunContext) -> None:
        self._job, self._context = job, context
        self._paths = {id(module): path for path, module in job.named_modules().items()}
        self._device = job.device.type
        self._latest: tuple[Tensor, int, Array] | None = None
        self._relaid = Relaid()
        self._hooks = ExitStack()
        self._cache_writes = 0

    @contextmanager
    def hooked(self) -> Iterator[None]:
        plain = nn.Module.__call__

        def through(
            engine: TorchEngine, module: nn.Module, path: str, /, *args: Any, **kwargs: Any
        ) -> Any:
            # A compiler would trace the hooks, and fuse differently for it.
            with patched(nn.Module, "__call__", plain):
                return engine.call(Invocation(module, path, args, kwargs))

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            path = self._paths.get(id(module))
            if path is None:
                return plain(module, *args, **kwargs)
            engine, run = self._job.engine, partial(plain, module)
            if engine and engine.takes(path, outermost=not self._context.depth):
                run = partial(through, engine, module, path)
            return self.around(run, module, args, kwargs)

        with patched(nn.Module, "__call__", call), self._hooks:
            yield

    def around(
        self,
        run: Callable[..., Any],
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Hook one call of one of the model's modules, which `run` makes."""
        path = self._paths[id(module)]
        return self._context.inside(path, self._call, run, module, path, args, kwargs)

    def _call(
        self,
        run: Callable[..., Any],
        module: nn.Module,
        path: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        context, again = self._context, private.in_backward()
        if again:
            self._job.observed.add("recomputed")
        is_unreadable = private.in_function_transform() or devices.is_capturing()
        if (context.plan.passive if again else context.is_too_deep) or is_unreadable:
            return run(*args, **kwargs)
        with context.aside():
            leaves = trees.of_call(module, args, kwargs)
            values = self._read(leaves)
            call = context.hook.recall(path, values) if again else self._begin(path)
        if call is None:
            return run(*args, **kwargs)

        inputs = self._hook(Site(Role.INPUT, *call), leaves, values, again)
        versions = {key: private.version(tensor) for key, tensor in inputs.items()}
        before = [private.version(leaf.value) for leaf in leaves if context.plan.inputs_after]
        shows_attributes = self._job.shows_attributes and not path
        kept = LeftBehind(partial(in_attributes, module)) if shows_attributes else None
        cache = next(filter(is_cache, (*args, *kwargs.values())), None) if path else None
        cached = None if cache is None else LeftBehind(partial(in_cache, cache))
        writes = self._cache_writes
        undo: trees.Undo = []
        context.calls.append(call)
        try:
            if inputs:
                args, kwargs = trees.swap((args, dict(kwargs)), inputs, undo)
            output = self._awaited(run(*args, **kwargs))
            # A module that works in place changes its caller's tensor, hook or no hook.
            returned = None
            for leaf in leaves:
                hooked = inputs.get(id(leaf.value))
                if hooked is not None and private.version(hooked) != versions[id(leaf.value)]:
                    if hooked is output and self.keeps_identity:
                        returned = leaf.value
                    else:
                        leaf.value.copy_(hooked)
                        context.hand_on(leaf.value, hooked)
                    versions[id(leaf.value)] = private.version(hooked)
            with context.aside():
                results = trees.leaves(output, everything=context.callers[call] is None)
                after = self._inputs_after(leaves, before) if context.plan.inputs_after else []
                if self._job.function and not (path or self._job.infers):
                    after = self._inputs_not_returned(leaves, inputs, results)
                leaves = [*results, *after, *(kept.changed() if kept else ())]
                if cached and writes == self._cache_writes:  # the innermost writer answers for it
                    leaves += (written := cached.changed())
                    self._cache_writes += bool(written)
                values = self._read(leaves)
            outputs = self._hook(Site(Role.OUTPUT, *call), leaves, values, again)
            output = trees.swap(output, outputs) if outputs else output
            return output if returned is None else returned.copy_(output)
        finally:
            context.calls.pop()
            trees.unswap(undo)

    def _awaited(self, output: Any) -> Any:
        """Wait for a row-parallel layer's sum, as its next use would, so that it can be read."""
        if not has_group():
            return output
        with self._context.aside():
            pending = (
                leaf.value for leaf in trees.leaves(output) if sharding.is_pending(leaf.value)
            )
            boxes = [(tensor, [sharding.awaited(tensor).data]) for tensor in pending]
        made = {id(tensor): _Identity.apply(tensor, None, box, _unchanged) for tensor, box in boxes}
        return trees.swap(output, made) if made else output

    def _read(self, leaves: list[trees.Leaf]) -> dict[str, Array]:
        quick = ((leaf, self._relaid.read(leaf.value)) for leaf in leaves)
        values = (
            (leaf.slot, trees.read(leaf) if array is None else array) for leaf, array in quick
        )
        return {slot: array for slot, array in values if array is not None}

    def _holds(self, tensor: Tensor, array: Array) -> bool:
        """Whether it is the tensor that was last made of this very array, and has not changed."""
        made, version, source = self._latest or (None, 0, None)
        return made is tensor and source is array and private.version(tensor) == version

    def _inputs_after(self, leaves: list[trees.Leaf], versions: list[int]) -> list[trees.Leaf]:
        """A cache that is passed in and written to is a result too."""
        if not self._job.infers:
            return [trees.Leaf(leaf.slot + AFTERWARDS, leaf.value, False) for leaf in leaves]
        for leaf, version in zip(leaves, versions, strict=True):
            note = Note.CASE_ADVICE(
                f"the model writes to its input {leaf.slot}, which no ONNX model does"
            )
            if private.version(leaf.value) != version and note not in self._job.notes:
                self._job.notes.append(note)
        return []

    def _inputs_not_returned(
        self, leaves: list[trees.Leaf], hooked: dict[int, Tensor], results: list[trees.Leaf]
    ) -> list[trees.Leaf]:
        """A kernel must not spoil its inputs. One that it gives back is judged as that output."""
        self._context.results = {arrays.place(leaf.value) for leaf in results if leaf.replaceable}
        given = [(leaf.slot, hooked.get(id(leaf.value), leaf.value)) for leaf in leaves]
        given = [(slot, tensor) for slot, tensor in given if arrays.is_plain(tensor)]
        self._context.spared = [(f"input {slot}", t, private.version(t)) for slot, t in given]
        for _, result, _ in results:
            if arrays.is_plain(result) and result.grad_fn and self._context.plan.keep:
                result.register_hook(self._context.spare_gradient)
        shows_all = self._job.function and self._job.function.shows_inputs
        return [
            trees.Leaf(slot + AFTERWARDS, tensor, False)
            for slot, tensor in given
            if shows_all or arrays.place(tensor) not in self._context.results
        ]

    def _begin(self, path: str) -> Call:
        kind = self._device
        cast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        if self._context.calls:
            self._context.casts[cast] += 1
        else:
            self._context.autocast = self._context.autocast or cast
        return self._context.begin(path)

    def _hook(
        self, site: Site, leaves: list[trees.Leaf], values: Mapping[str, Array], again: bool
    ) -> dict[int, Tensor]:
        """Show the values, and give the tensors to go on with, by the identity of the old ones."""
        context, learns = self._context, _learns if torch.is_grad_enabled() else None
        seen, groups = context.at_boundary(site, leaves, values, learns, again)
        with context.aside():
            context.mark(site, {leaf.slot: leaf.value for leaf in leaves}, again)
            replacements = context.hook.see(site, seen)
            found: dict[int, Tensor] = {}
            for identity, group in groups.items():
                slot, tensor, _ = group[0]
                if context.plan.passive:
                    if slot in seen.tracked:
                        hook = partial(self._on_summed_gradient, Key(site, slot))
                        self._hooks.enter_context(tensor.register_hook(hook))
                    continue
                array = next(
                    (a for leaf in group if (a := replacements.get(leaf.slot)) is not None), None
                )
                if array is not None and not self._holds(tensor, array):
                    found[identity] = self._relaid.made_like(array, tensor)
                bridged = self._is_bridged(Key(site, slot), seen)
                if bridged or slot in seen.tracked:
                    # `.data` shares the memory but is no view, which could not be changed in place.
                    box = [found.get(identity, tensor.data)]
                    found[identity] = self._through_identity(Key(site, slot), tensor, box, bridged)
                if identity in found:
                    found[identity].__dict__ = tensor.__dict__  # a model may label its tensors
                    self._note_made(found[identity], array)
                    context.hand_on(tensor, found[identity])
            return found

    def _note_made(self, tensor: Tensor, array: Array | None) -> None:
        if array is not None and self._context.plan.upcast and not tensor.is_inference():
            self._latest = tensor, private.version(tensor), array

    def _is_bridged(self, key: Key, seen: Seen) -> bool:
        return key in self._context.plan.bridged

    def _through_identity(
        self, key: Key, tensor: Tensor, box: list[Tensor], bridged: bool
    ) -> Tensor:
        anchor = torch.zeros((), requires_grad=True) if bridged else None
        with torch.enable_grad():
            passed: Tensor = _Identity.apply(tensor, anchor, box, partial(self._on_gradient, key))
            self._note_identity(key, passed, bridged)
        return passed

    def _note_identity(self, key: Key, passed: Tensor, bridged: bool) -> None:
        if bridged:
            self._context.bridges.append(passed.sum())

    def _on_summed_gradient(self, key: Key, gradient: Tensor | None) -> None:
        """Show the sum over a tensor's uses, which `register_hook` sees in the plain graph."""
        if gradient is not None:
            self._on_gradient(key, gradient)

    def _on_gradient(self, key: Key, gradient: Tensor) -> Tensor | None:
        context, site = self._context, self._context.pass_gradient(key)
        if arrays.is_plain(gradient):
            return self._see_gradient(site, key.slot, gradient)
        with context.aside():
            dense = arrays.dense(gradient) if gradient.is_sparse else None
        if dense is None or (answer := self._see_gradient(site, key.slot, dense)) is dense:
            return gradient
        return answer if answer is None else answer.to_sparse(gradient.sparse_dim())

    def _see_gradient(self, site: Site, slot: str, gradient: Tensor) -> Tensor | None:
        context = self._context
        with context.aside():
            context.mark(site, {slot: gradient})
            values = self._relaid.read(gradient) if context.loss_scale == 1 else None
            if values is None:
                values = context.read(gradient, context.loss_scale)
            answer = context.hook.see(site, Seen({slot: values}))
            if slot not in answer:
                return gradient
            if (array := answer[slot]) is None:
                return None
            if self._holds(gradient, array):
                return gradient
            value = self._relaid.made_like(array, gradient)
            value = value if context.loss_scale == 1 else value.mul_(context.loss_scale)
            self._note_made(value, array)
            context.hand_on(gradient, value)
        if not gradient.requires_grad:
            return value
        # A gradient penalty differentiates the gradient again.
        passed: Tensor = _Identity.apply(gradient, None, [value], _unchanged)
        return passed

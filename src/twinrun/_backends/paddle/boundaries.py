"""Hook what enters and leaves each layer, by standing in for `Layer.__call__`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import paddle
from paddle import nn

from twinrun._backends.paddle import operators, private
from twinrun._backends.paddle.arrays import trees
from twinrun._backends.paddle.context import RunContext
from twinrun._backends.paddle.gradient_hooks import GradientHooks
from twinrun._backends.paddle.job import Layer, layers_of
from twinrun._backends.shared.patching import patched
from twinrun._backends.shared.trees import Undo
from twinrun._side import Role, Site

if TYPE_CHECKING:
    from twinrun._backends.paddle.engines.base import PaddleEngine

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Boundaries:
    def __init__(self, model: Layer, context: RunContext, gradient_hooks: GradientHooks) -> None:
        self._context, self._gradient_hooks = context, gradient_hooks
        self.paths = {id(layer): path for path, layer in layers_of(model).items()}

    @contextmanager
    def hooked(self, engine: "PaddleEngine | None") -> Iterator[None]:
        plain = nn.Layer.__call__

        def through(layer: Layer, path: str, /, *args: Any, **kwargs: Any) -> Any:
            assert engine
            with patched(nn.Layer, "__call__", plain), operators.intercepted(None):
                return engine.call(layer, path, args, kwargs)

        def call(layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
            if (path := self.paths.get(id(layer))) is None or not paddle.in_dynamic_mode():
                return plain(layer, *args, **kwargs)
            taken = engine and engine.takes(path, outermost=not self._context.depth)
            run = partial(through, layer, path) if taken else partial(plain, layer)
            return self.around(run, layer, args, kwargs)

        with patched(nn.Layer, "__call__", call):
            yield

    def around(
        self, run: Callable[..., Any], layer: Layer, args: Arguments, kwargs: Keywords
    ) -> Any:
        return self._context.inside(self.paths[id(layer)], self._call, run, layer, args, kwargs)

    def _call(
        self, run: Callable[..., Any], layer: Layer, args: Arguments, kwargs: Keywords
    ) -> Any:
        context, path, again = self._context, self.paths[id(layer)], self._context.in_backward
        if context.is_too_deep and not again:
            return run(*args, **kwargs)
        with context.aside():
            leaves = trees.of_call(layer, args, kwargs)
            values = trees.read_all(leaves)
            call = context.hook.recall(path, values) if again else context.begin(path)
        if call is None:
            return run(*args, **kwargs)
        inputs = self._gradient_hooks.hook(Site(Role.INPUT, *call), leaves, values, again)
        originals = {id(leaf.value): leaf.value for leaf in leaves}
        versions = {identity: private.version(tensor) for identity, tensor in inputs.items()}
        undo: Undo = []
        context.calls.append(call)
        try:
            if inputs:
                args, kwargs = trees.swap((args, dict(kwargs)), inputs, undo)
            output = run(*args, **kwargs)
            # A layer that works in place changes its caller's tensor, hook or no hook.
            for identity, tensor in inputs.items():
                if private.version(tensor) != versions[identity]:
                    paddle.assign(tensor, originals[identity])
            with context.aside():
                results = trees.leaves(output, everything=context.callers[call] is None)
                values = trees.read_all(results)
            outputs = self._gradient_hooks.hook(Site(Role.OUTPUT, *call), results, values, again)
            return trees.swap(output, outputs) if outputs else output
        finally:
            context.calls.pop()
            trees.unswap(undo)

"""A function as a module: its arguments put together, and its results picked out."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from twinrun._backends.torch import trees
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.functions.foreign import Foreign
from twinrun._backends.torch.functions.inputs import Sparse
from twinrun._errors import UsageError, suggest
from twinrun._function import Output
from twinrun._report import count


@dataclass
class Calling:
    function: Callable[..., Any]
    sparse: Mapping[int, Sparse]
    pinned: tuple[int, ...]
    outputs: tuple[Output, ...] | None = None
    foreign: Foreign | None = None
    written: tuple[int, ...] = ()  # the tensors that stand for the result, if it returns none
    densify: bool = False
    weights: Mapping[str, Tensor] = field(default_factory=dict)  # that the function closes over
    shows_inputs: bool = False  # its reference works in place, so it must change no other input
    context: RunContext | None = field(default=None, repr=False)  # of the run in progress

    def is_pinned(self, slot: str) -> bool:
        return any(f"{slot}.".startswith(f"inputs.{place}.") for place in self.pinned)

    def arguments(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(
            self.sparse[i].joined(a) if i in self.sparse else a for i, a in enumerate(args)
        )

    def results(self, args: tuple[Any, ...], output: Any) -> Any:
        if self.written:
            tensors = trees.leaves(args)
            output = tuple(tensors[number].value for number in self.written)
            output = output[0] if len(output) == 1 else output
        if self.outputs:
            chosen = tuple(_pick(output, name) for name in self.outputs)
            output = chosen[0] if len(chosen) == 1 else chosen
        if self.densify:
            sparse = (leaf.value for leaf in trees.leaves(output) if is_sparse(leaf.value))
            output = trees.swap(output, {id(tensor): tensor.to_dense() for tensor in sparse})
        return output

    def module(self) -> nn.Module:
        """A module stays the root, so that its layers keep their paths."""
        if not isinstance(self.function, nn.Module):
            return self._wrapper()
        module = _copied(self.function)
        if self.sparse:
            module.register_forward_pre_hook(lambda _, args: self.arguments(args))
        if self.written or self.outputs or self.densify:
            module.register_forward_hook(lambda _, args, output: self.results(args, output))
        return module

    def _wrapper(self) -> nn.Module:
        function, foreign = self.function, self.foreign

        def forward(_: nn.Module, *args: Any) -> Any:
            args = self.arguments(args)
            return self.results(args, foreign(args, self.context) if foreign else function(*args))

        inner = _innermost(function)
        name = getattr(inner, "__name__", None) or getattr(inner, "_name", type(inner).__name__)
        kind = type(f"{str(name).strip('<>')}()", (Wrapper,), {"forward": forward})
        module: nn.Module = kind()
        vars(module)["_parameters"].update(self.weights)
        return module

    @property
    def innermost(self) -> Any:
        return _innermost(self.function)

    @property
    def code(self) -> Any:
        return getattr(self.innermost, "__code__", None)


class Wrapper(nn.Module):
    pass


def is_sparse(tensor: Tensor) -> bool:
    return "sparse" in str(tensor.layout)


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and hasattr(owner, "backward"):
        return owner  # the `apply` of an autograd.Function
    return inspect.unwrap(function) if inspect.isfunction(function) else function


def _copied(module: nn.Module) -> nn.Module:
    try:
        return trees.copied_module(module)
    except Exception as error:
        raise UsageError(
            f"The module cannot be copied ({error}). Write twinrun.Case(model=..., batch=...) with "
            "a function that builds it."
        ) from None


def _pick(output: Any, name: Output) -> Any:
    if isinstance(output, Mapping):
        known = {**dict(enumerate(output.values())), **output}
    elif isinstance(output, tuple | list):
        names = getattr(type(output), "__match_args__", ())
        known = dict(
            [
                *enumerate(output),
                *enumerate(output, -len(output)),
                *zip(names, output, strict=False),
            ]
        )
    else:
        known = {0: output, **getattr(output, "__dict__", {})}
    if name in known:
        return known[name]
    names = [key for key in known if isinstance(key, str)]
    length = sum(isinstance(key, int) and key >= 0 for key in known)
    fix = suggest(str(name), names) or f" It has {count(length, 'output')}, counted from 0."
    raise UsageError(f"outputs: the function has no output {name!r}.{fix}")

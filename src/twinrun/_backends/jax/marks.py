"""Identity primitives that mark the modules' boundaries in a jaxpr, under any transformation."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from twinrun._backends.shared.trees import Leaf, Trees, Undo
from twinrun._backends.shared.users import is_users_file
from twinrun._errors import short_path
from twinrun._side import Role, Shape

Lineage = tuple[str, ...]  # the paths of the calls in progress, from the model's own inwards

_SCOPE = "twinrun:"
_numbers = itertools.count()


@dataclass(frozen=True)
class Mark:
    """One end of one call in the traced code. In a loop it stands for many calls.

    Attributes:
        slots: The names of each operand. One tensor may be passed under several.
        fixed: Slots whose tensors cannot be replaced.
        tracked: Slots that a gradient can reach.
        bridged: Slots that backward must visit, though no gradient gets there.
    """

    role: Role
    number: int = -1
    lineage: Lineage = ()
    slots: tuple[tuple[str, ...], ...] = (("",),)
    fixed: frozenset[str] = frozenset()
    tracked: frozenset[str] = frozenset()
    bridged: frozenset[str] = frozenset()


VALUES, GRADIENT, _TANGENT = map(Primitive, ("twinrun_values", "twinrun_grad", "twinrun_tangent"))
MARKS = (VALUES, GRADIENT, _TANGENT)


def _batched(primitive: Primitive) -> Callable[..., Any]:
    def rule(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
        """Put the batch axis first, where a model that is not vmapped has it."""
        pairs = zip(operands, axes, strict=True)
        moved = [value if axis is None else jnp.moveaxis(value, axis, 0) for value, axis in pairs]
        return primitive.bind(*moved, **params), [None if axis is None else 0 for axis in axes]

    return rule


def _values_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, mark: Mark) -> Any:
    tracked, passed = set[str](), []
    for slots, tangent in zip(mark.slots, tangents, strict=True):
        if not isinstance(tangent, ad.Zero) and mark.lineage and slots[0] not in mark.fixed:
            tracked.update(slots)
            (tangent,) = _TANGENT.bind(tangent, mark=replace(mark, slots=(slots,)))
        passed.append(tangent)
    return VALUES.bind(*primals, mark=replace(mark, tracked=frozenset(tracked))), passed


def _tangent_transpose(cotangents: Sequence[Any], tangent: Any, *, mark: Mark) -> Any:
    is_absent = isinstance(cotangents[0], ad.Zero)
    if is_absent and mark.slots[0][0] not in mark.bridged:
        return cotangents
    return GRADIENT.bind(ad.instantiate_zeros(cotangents[0]), mark=mark, is_absent=is_absent)


def _keep_bridged(used: Sequence[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    mark = equation.params["mark"]
    return ([True], equation) if used[0] or mark.slots[0][0] in mark.bridged else ([False], None)


for _primitive in MARKS:
    _primitive.multiple_results = True
    _primitive.def_impl(lambda *operands, **params: operands)
    _primitive.def_abstract_eval(lambda *operands, **params: operands)
    mlir.register_lowering(_primitive, lambda context, *operands, **params: operands)
    batching.primitive_batchers[_primitive] = _batched(_primitive)
    ad.primitive_jvps[_primitive] = lambda primals, tangents, **params: (primals, tangents)
ad.primitive_jvps[VALUES] = _values_jvp
ad.primitive_transposes[_TANGENT] = _tangent_transpose
pe.dce_rules[_TANGENT] = _keep_bridged


def lineage_of(equation: JaxprEqn, outer: Lineage) -> Lineage:
    """Tell which calls an equation is a part of, in backward too. `outer` is its jaxpr's."""
    names = (entry.name for entry in equation.source_info.name_stack.stack)
    inner = (name.removeprefix(_SCOPE) for name in names if name.startswith(_SCOPE))
    return tuple(dict.fromkeys([*outer, *inner]))


def is_key(value: Any) -> bool:
    is_raw = value.dtype == np.uint32 and value.shape[-1:] == (2,)
    return bool(is_raw or jnp.issubdtype(value.dtype, jax.dtypes.prng_key))


@dataclass(frozen=True)
class Called:
    """A module as it was first called."""

    module: Any
    line: str | None
    shape: Shape  # of its first input


@dataclass
class Marker:
    """Marks the calls of one trace.

    Attributes:
        bridged: The slots that backward must visit, by their role and their module's path.
        is_shallow: Only the model's own call is marked.
        failed_in: The latest error, and the innermost module that it came from.
        anchor: A zero with a gradient. Adding it gives a bridged tensor one.
    """

    trees: Trees
    bridged: frozenset[tuple[Role, str, str]] = frozenset()
    is_shallow: bool = False
    called: dict[str, Called] = field(default_factory=dict)
    failed_in: tuple[BaseException, str] | None = None
    anchor: Any = None
    _lineage: Lineage = ()
    _kept: list[Any] = field(default_factory=list)  # JAX drops a tangent that nothing holds

    def call(self, path: str, module: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a module. One that wraps itself, as under `nn.scan`, is marked on the outside."""
        if path in self._lineage or (path and (self.is_shallow or not self._lineage)):
            return run(*args, **kwargs)
        leaves, number = self.trees.of_call(module, args, kwargs), next(_numbers)
        if path not in self.called:
            shapes = (leaf.value.shape for leaf in leaves)
            self.called[path] = Called(module, _users_line(), next(shapes, ()))
        undo: Undo = []
        with self._inside(path):
            try:
                inputs = self._marked(Mark(Role.INPUT, number), leaves)
                args, kwargs = self.trees.swap((args, dict(kwargs)), inputs, undo)
                output = run(*args, **kwargs)
                results = self.trees.leaves(output, everything=not path)
                return self.trees.swap(output, self._marked(Mark(Role.OUTPUT, number), results))
            finally:
                self.trees.unswap(undo)

    @contextmanager
    def _inside(self, path: str) -> Iterator[None]:
        outer, self._lineage = self._lineage, (*self._lineage, path)
        try:
            with jax.named_scope(_SCOPE + path):
                yield
        except Exception as error:
            if not (self.failed_in and self.failed_in[0] is error):
                self.failed_in = error, path
            raise
        finally:
            self._lineage = outer

    def _marked(self, mark: Mark, leaves: list[Leaf]) -> dict[int, Any]:
        """Give the tensors to go on with, by the identity of the old ones."""
        groups: dict[int, list[Leaf]] = {}
        for leaf in leaves:
            is_tensor = isinstance(leaf.value, jax.Array)
            # Inside the model, an array that no tracer stands for may be a shape or an index.
            is_shown = isinstance(leaf.value, jax.core.Tracer) or len(self._lineage) == 1
            if is_shown and not (is_tensor and is_key(leaf.value)):
                groups.setdefault(id(leaf.value), []).append(leaf)
        firsts = [group[0] for group in groups.values()]
        where = mark.role, self._lineage[-1]
        mark = replace(
            mark,
            lineage=self._lineage,
            slots=tuple(tuple(leaf.slot for leaf in group) for group in groups.values()),
            fixed=frozenset(leaf.slot for leaf in leaves if not leaf.replaceable),
            bridged=frozenset(leaf.slot for leaf in firsts if (*where, leaf.slot) in self.bridged),
        )
        values = [jnp.asarray(self.trees.read(leaf)) for leaf in firsts]
        for number in (n for n, leaf in enumerate(firsts) if leaf.slot in mark.bridged):
            values[number] += self.anchor.astype(values[number].dtype)
        passed = [*zip(firsts, VALUES.bind(*values, mark=mark) if values else (), strict=True)]
        self._kept += passed if mark.bridged else ()
        return {id(leaf.value): value for leaf, value in passed if leaf.replaceable}


def marked_loss(loss: Any) -> Any:
    return VALUES.bind(loss, mark=Mark(Role.LOSS))[0]


def _users_line() -> str | None:
    frame: Any = sys._getframe(1)
    while frame and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and f"{short_path(frame.f_code.co_filename)}:{frame.f_lineno}"

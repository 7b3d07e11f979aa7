"""One call of the model, as one function in the graph of the training step.

NNabla's classes cannot be patched, so this is how twinrun sees a `forward()` or a `backward()`
that the case's own code calls.
"""

from collections.abc import Callable, Sequence
from typing import Any

import nnabla as nn
from nnabla.function import PythonFunction

from twinrun._backends.nnabla import arrays
from twinrun._backends.nnabla.arrays import TREES
from twinrun._backends.nnabla.context import RunContext
from twinrun._backends.nnabla.job import Job
from twinrun._backends.nnabla.origins import Origins
from twinrun._backends.nnabla.runners import Built, Runner, Stepwise, Whole, zeros_like
from twinrun._backends.shared.trees import Leaf
from twinrun._errors import UsageError
from twinrun._report import Phase
from twinrun._side import Array, Call, Key, Role, Seen, Site


class HookedModel:
    """Stands in for the model in a step."""

    def __init__(self, job: Job, context: RunContext) -> None:
        vars(self).update(_job=job, _context=context)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._job.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._job.model, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        job: Job = self._job
        context: RunContext = self._context
        whole = context.plan.depth == 0
        given = _distinct(TREES.leaves(dict(enumerate(args)) | kwargs))
        inner = [
            arrays.variable(zeros_like(variable), variable.need_grad) for _, variable, _ in given
        ]
        for made, (_, variable, _) in zip(inner, given, strict=True):
            # A model may read its inputs' values while it builds its graph.
            if variable.parent is None or nn.get_auto_forward():
                arrays.write(made.data, arrays.read(variable.data))
        new = {id(leaf.value): made for leaf, made in zip(given, inner, strict=True)}
        origins = Origins(
            context.next_draw, lambda variable: context.draw(None, variable) if whole else variable
        )
        with context.at(Phase.FORWARD, ""):
            output = job.build(origins, *TREES.swap((args, kwargs), new))
        if not (results := _distinct(TREES.leaves(output))):
            raise UsageError(f"{job.name}: the model returned no nn.Variable. Return its outputs.")
        outputs = [leaf.value for leaf in results]
        nodes, named = job.read(outputs, origins)
        built = Built(inner, outputs, nodes, [path for path, _ in named], job.weights)
        with nn.auto_forward(False):
            runner = (Whole if whole else Stepwise)(built, context)
        slots = [leaf.slot for leaf in given], [leaf.slot for leaf in results]
        anchor = nn.Variable((), need_grad=True)  # so that backward comes here, whatever the inputs
        ends = _Boundary(built, runner, context, *slots)(
            *(leaf.value for leaf in given), anchor, n_outputs=len(outputs)
        )
        ends = ends if isinstance(ends, tuple | list) else [ends]
        return TREES.swap(output, {id(old): end for old, end in zip(outputs, ends, strict=True)})


def _distinct(leaves: Sequence[Leaf]) -> list[Leaf]:
    return [*{id(leaf.value): leaf for leaf in reversed(leaves)}.values()][::-1]


class _Boundary(PythonFunction):  # type: ignore[misc]
    name = "Model"

    def __init__(
        self, built: Built, runner: Runner, context: RunContext, taken: list[str], given: list[str]
    ) -> None:
        super().__init__(nn.get_current_context())
        self._built, self._runner, self._context = built, runner, context
        self._slots = {Role.INPUT: taken, Role.OUTPUT: given}
        self._call: Call | None = None

    def min_outputs(self) -> int:
        return len(self._built.outputs)

    def grad_depends_input_data(self, i: int, j: int) -> bool:
        return False

    def grad_depends_output_data(self, i: int, o: int) -> bool:
        return False

    def setup_impl(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        for output, inner in zip(outputs, self._built.outputs, strict=True):
            output.reset_shape(inner.shape, True)

    def forward_impl(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        for output in outputs:
            output.data.zero()
        self._guarded(Phase.FORWARD, lambda: self._forward(inputs[:-1], outputs))

    def backward_impl(
        self, inputs: Sequence[Any], outputs: Sequence[Any], wanted: Any, adds: Sequence[bool]
    ) -> None:
        for variable, keeps in zip(inputs, adds, strict=True):
            if not keeps:
                variable.grad.zero()
        self._guarded(Phase.BACKWARD, lambda: self._backward(inputs[:-1], outputs))

    def _guarded(self, phase: Phase, work: Callable[[], None]) -> None:
        """NNabla's engine would print an exception, or turn it into another."""
        if self._context.error is None:
            try:
                with self._context.at(phase, ""), nn.auto_forward(False):
                    work()
            except BaseException as error:
                self._context.error = error

    def _pass(
        self, site: Site, values: Sequence[Array], inner: Sequence[Any], into: Sequence[Any]
    ) -> None:
        slots = self._slots[site.role]
        tracked = frozenset(
            slot for slot, variable in zip(slots, inner, strict=True) if variable.need_grad
        )
        answer = self._context.see(
            site, Seen(dict(zip(slots, values, strict=True)), tracked=tracked)
        )
        for slot, array, variable in zip(slots, values, into, strict=True):
            new = answer.get(slot)
            arrays.write(variable.data, array if new is None else new.astype(array.dtype))

    def _forward(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        built, context = self._built, self._context
        self._call = call = context.begin("")
        values = [arrays.read(variable.data) for variable in inputs]
        self._pass(Site(Role.INPUT, *call), values, built.inputs, built.inputs)
        results = self._runner.forward(call)
        self._pass(Site(Role.OUTPUT, *call), results, built.outputs, outputs)
        outside = context.stats[None]  # the loss may add up a whole output
        outside.forward_terms = max(outside.forward_terms, *(result.size for result in results))

    def _backward(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        built, context, call = self._built, self._context, self._call
        if call is None:
            raise RuntimeError("backward() was called before forward()")
        given = [
            self._gradient(call, Role.OUTPUT, slot, arrays.gradient(end), inner)
            if inner.need_grad
            else None
            for slot, end, inner in zip(
                self._slots[Role.OUTPUT], outputs, built.outputs, strict=True
            )
        ]
        of_inputs, of_weights = self._runner.backward(given)
        for slot, variable, values in zip(self._slots[Role.INPUT], inputs, of_inputs, strict=True):
            _add(variable, self._gradient(call, Role.INPUT, slot, values, variable))
        again = context.count((call, Role.GRADIENT))
        for name, values in of_weights.items():
            site = Site(Role.GRADIENT, name, call.number, (0, again))
            _add(built.weights[name], context.see(site, Seen({"": values})).get("", values))

    def _gradient(
        self, call: Call, role: Role, slot: str, values: Array | None, like: Any
    ) -> Array | None:
        seen_as = Role.INPUT_GRADIENT if role is Role.INPUT else Role.OUTPUT_GRADIENT
        key = Key(Site(role, *call), slot)
        return self._context.see_gradient(key, seen_as, values, zeros_like(like))


def _add(variable: Any, values: Array | None) -> None:
    if values is not None:
        before = arrays.gradient(variable)
        arrays.set_gradient(variable, values if before is None else before + values)

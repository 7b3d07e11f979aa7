"""A model as a training program in Paddle's older form, which alone has test clones and fusions."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import paddle
from paddle import nn, static
from paddle.base.dygraph.base import to_static_mode_guard
from paddle.framework.ir import _apply_pass
from paddle.pir_utils import OldIrGuard

from twinrun._backends.paddle import arrays, private
from twinrun._backends.paddle.arrays import Tensor, trees
from twinrun._backends.paddle.engines.base import PaddleEngine
from twinrun._backends.paddle.engines.older import lowering
from twinrun._backends.paddle.job import Layer, layers_of, named_tensors
from twinrun._backends.shared.patching import patched
from twinrun._backends.shared.trees import Trees
from twinrun._errors import NoEffect
from twinrun._graph import Node, Pass
from twinrun._report import count, some
from twinrun._side import Array

PASSES = {
    "fuse_relu_depthwise_conv_pass": "a ReLU into the depthwise convolution after it",
    "fuse_bn_act_pass": "a BatchNorm with its activation",
    "fuse_bn_add_act_pass": "a BatchNorm with an add and its activation",
    "fuse_elewise_add_act_pass": "an add with its activation, forward and backward",
}
_OLD_VARIABLES = Trees(paddle.base.framework.Variable, nn.Layer, lambda _: True, lambda _: None)


class Form(Enum):
    WHOLE = "the training program"
    TEST = "the training program's test clone"
    PRUNED = "the training program, pruned to its outputs,"


@dataclass(frozen=True)
class _Captured:
    program: Any
    result: Any  # with variables where the tensors go
    outputs: list[Any]
    inputs: list[str]
    cotangents: dict[int, str]  # by the number of the output
    gradients: list[str | None]  # of each input, and then of each weight


@contextmanager
def _older_form() -> Iterator[None]:
    with paddle.set_grad_enabled(True), OldIrGuard():
        yield


class Programmed(PaddleEngine):
    """An engine that runs a static program. `off` is None if no pass is to touch that."""

    def __init__(self, form: Form, off: frozenset[str] | None) -> None:
        super().__init__(off or frozenset())
        self._form, self._fuses = form, off is not None

    def call(self, layer: Layer, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = list({id(t): t for t in trees.tensors((args, kwargs))}.values())
        held = list({id(t): t for _, t, _ in named_tensors(layer)}.values())
        key = path, self.wide, *((*t.shape, t.dtype, t.stop_gradient) for t in given)
        if key not in self.made:
            with self.capturing("a static program"), _older_form(), lowering():
                self.made[key] = self._capture(layer, path, (args, kwargs), given, held)
        captured: _Captured = self.made[key]
        run = _Run(captured, given, held)
        results = _Identity.apply(run, *given, *held) if run.learns else run.forward()
        results = results if isinstance(results, tuple | list) else [results]
        made = dict(zip(map(id, captured.outputs), results, strict=True))
        return _OLD_VARIABLES.swap(captured.result, made)

    def _capture(
        self, layer: Layer, path: str, call: Any, given: list[Tensor], held: list[Tensor]
    ) -> _Captured:
        main, modules = static.Program(), dict[str, str]()
        with static.program_guard(main, static.Program()), to_static_mode_guard(True):
            inputs = [_variable(f"input_{n}", tensor) for n, tensor in enumerate(given)]
            args, kwargs = trees.swap(call, dict(zip(map(id, given), inputs, strict=True)))
            with self._as_trained(layer, path), _noting(layer, path, main, modules):
                result = layer(*args, **kwargs)
            outputs = list({id(v): v for v in _OLD_VARIABLES.tensors(result)}.values())
            block = main.global_block()
            sources = [*inputs, *(block.vars.get(tensor.name) for tensor in held)]
            cotangents, gradients = _add_backward(outputs, sources)
        program = main
        if self._form is Form.TEST:
            program = main.clone(for_test=True)
        if self._form is not Form.WHOLE:
            program = program._prune([program.global_block().var(v.name) for v in outputs])
            cotangents, gradients = {}, []
        before = _nodes(program if self._fuses else main, modules)
        known = [self._apply(name, program) for name in PASSES] if self._fuses else []
        if not self.wide:
            self.known, self.drawn = known, (before, _nodes(program, modules))
        return _Captured(program, result, outputs, [v.name for v in inputs], cotangents, gradients)

    @contextmanager
    def _as_trained(self, layer: Layer, path: str) -> Iterator[None]:
        with ExitStack() as stack:
            for inner, sublayer in layers_of(layer).items():
                training = self.job.trained[".".join(filter(None, (path, inner)))]
                stack.enter_context(patched(sublayer, "training", training))
            yield

    def _apply(self, name: str, program: Any) -> Pass:
        before = [op.type for op in program.global_block().ops]
        if name not in self.off:
            _apply_pass(program, static.Program(), name, {"use_cuda": False}, {"use_cuda": "bool"})
        fired = before != [op.type for op in program.global_block().ops]
        return Pass(name, fired, f"fuses {PASSES[name]}")

    def evidence(self) -> str:
        fired = [one.name for one in self.known if one.fired]
        if self._fuses and not fired and not self.off:
            raise NoEffect("no pass found anything to fuse")
        passes = f", after {some(fired)}" if fired else ""
        return f"{self._form.value} ran, with {count(len(self.drawn[1]), 'operator')}{passes}"

    def advice(self, passes: Sequence[str]) -> Sequence[str]:
        names = (name.removesuffix("_pass") for name in passes)
        switches = (f"build_strategy.{n}{'_ops' * n.endswith('act')} = False" for n in names)
        return [f"to switch it off: {', '.join(switches)}"] if passes else super().advice(passes)


def _variable(name: str, like: Any) -> Any:
    variable: Any = static.data(name, list(like.shape), arrays.type_name(like.dtype))
    variable.stop_gradient = like.stop_gradient
    return variable


def _add_backward(outputs: list[Any], sources: list[Any]) -> tuple[dict[int, str], list[Any]]:
    targets = {
        number: output
        for number, output in enumerate(outputs)
        if not output.stop_gradient and arrays.type_name(output.dtype) in arrays.FLOATS
    }
    learning = [source for source in sources if source is not None and not source.stop_gradient]
    if not (targets and learning):
        return {}, []
    cotangents = {n: _variable(f"cotangent_{n}", output) for n, output in targets.items()}
    for cotangent in cotangents.values():
        cotangent.stop_gradient = True
    loss = paddle.add_n([(targets[n] * cotangent).sum() for n, cotangent in cotangents.items()])
    static.append_backward(loss)
    block = loss.block
    names = (source is not None and f"{source.name}@GRAD" for source in sources)
    gradients = [name if name and block.has_var(name) else None for name in names]
    return {number: cotangent.name for number, cotangent in cotangents.items()}, gradients


@contextmanager
def _noting(layer: Layer, path: str, program: Any, modules: dict[str, str]) -> Iterator[None]:
    """Fills `modules` with the layer that makes each variable."""
    paths = {
        id(sublayer): ".".join(filter(None, (path, p))) for p, sublayer in layers_of(layer).items()
    }
    plain = nn.Layer.__call__

    def call(sublayer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        ops = program.global_block().ops
        start, result = len(ops), plain(sublayer, *args, **kwargs)
        for name in (name for op in ops[start:] for name in op.output_arg_names):
            modules.setdefault(name, paths.get(id(sublayer), path))
        return result

    with patched(nn.Layer, "__call__", call):
        yield


def _nodes(program: Any, modules: dict[str, str]) -> list[Node]:
    nodes = []
    for number, op in enumerate(program.global_block().ops):
        inputs, outputs = tuple(op.input_arg_names), tuple(op.output_arg_names)
        # A gradient's operator takes the gradient of what its layer made.
        names = (name.partition("@GRAD")[0] for name in inputs if "@GRAD" in name)
        module = next((modules[name] for name in (*outputs, *names) if name in modules), None)
        made = tuple(name for name in outputs if name not in inputs)
        nodes.append(Node(f"{op.type}_{number}", op.type, inputs, made, module=module))
    return nodes


class _Run:
    """A program makes its outputs and its gradients at once, so backward runs all of it again."""

    def __init__(self, captured: _Captured, given: list[Tensor], held: list[Tensor]) -> None:
        self._captured, self._held, self.sources = captured, held, [*given, *held]
        self._feed = dict(zip(captured.inputs, (value.numpy() for value in given), strict=True))
        self._state = {tensor.name: tensor.numpy() for tensor in held}
        self._generator = paddle.get_rng_state()
        self.learns = bool(captured.cotangents) and paddle.is_grad_enabled()

    def _execute(self, cotangents: dict[int, Array], fetch: list[str]) -> tuple[list[Any], Any]:
        captured, scope = self._captured, static.Scope()
        for name, array in self._state.items():
            scope.var(name).get_tensor().set(array, paddle.CPUPlace())
        block, feed = captured.program.global_block(), dict(self._feed)
        for number, name in captured.cotangents.items():
            like = block.var(name)
            zeros = np.zeros([max(n, 1) for n in like.shape], arrays.type_name(like.dtype))
            feed[name] = cotangents.get(number, zeros)
        feed = {name: array for name, array in feed.items() if block.has_var(name)}
        paddle.set_rng_state(self._generator)
        with _older_form():
            executor = static.Executor(paddle.CPUPlace())
            found = executor.run(captured.program, feed=feed, fetch_list=fetch, scope=scope)
        return [paddle.to_tensor(array) for array in found], scope

    def forward(self) -> list[Tensor]:
        results, scope = self._execute({}, [value.name for value in self._captured.outputs])
        for tensor in (tensor for tensor in self._held if tensor.stop_gradient):
            private.overwrite(tensor, np.array(scope.find_var(tensor.name).get_tensor()))
        return results

    def backward(self, cotangents: Sequence[Tensor]) -> list[Tensor | None]:
        captured, after = self._captured, paddle.get_rng_state()
        given = {
            n: cotangent.numpy()
            for n, cotangent in enumerate(cotangents)
            if arrays.is_plain(cotangent)
        }
        names = [name for name in captured.gradients if name]
        found = dict(zip(names, self._execute(given, names)[0], strict=True))
        paddle.set_rng_state(after)
        pairs = zip(captured.gradients, self.sources, strict=True)
        return [None if value.stop_gradient else found.get(name or "") for name, value in pairs]


class _Identity(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, run: _Run, *sources: Tensor) -> Any:
        context.run = run
        return tuple(run.forward())

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> Any:
        return tuple(context.run.backward(cotangents))

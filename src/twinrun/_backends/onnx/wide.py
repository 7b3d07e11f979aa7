"""ONNX nodes in float64, for which the runtime lacks kernels: by ONNX's reference evaluator."""

import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from twinrun._backends.onnx.flow import FLOWS
from twinrun._backends.onnx.protos import (
    constants_of,
    graphs_in,
    in_order,
    model_like,
    name_of,
    reads,
    value_info,
)
from twinrun._backends.onnx.runtime import Runtime
from twinrun._graph import Arrays, Wide
from twinrun._judge import limits
from twinrun._judge.distance import distance, is_float, unit
from twinrun._side import Array, Failed

_NARROW = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_erf = np.frompyfunc(math.erf, 1, 1)


def upcast(array: Any) -> Any:
    if isinstance(array, np.generic):
        array = np.asarray(array)
    floats = isinstance(array, np.ndarray) and is_float(array.dtype)
    return array.astype(np.float64, copy=False) if floats else array


def evaluate(
    model: onnx.ModelProto,
    nodes: Mapping[str, onnx.NodeProto],
    constants: Arrays,
    given: Arrays,
    real: Arrays,
    doubt: bool = True,
) -> Wide:
    """Nodes read `given` in place of what was made. `real` is what the runtime made.

    With `doubt`, a node on which the evaluator and the runtime disagree is left to the runtime.
    """
    made: dict[str, Any] = {}
    stuck = []
    for name, node in nodes.items():
        sources = {
            n: next((s for s in (given, made, constants) if n in s), {}) for n in reads(node)
        }
        inputs = {n: upcast(source.get(n)) for n, source in sources.items()}
        outputs = _by_reference(model, node, inputs)
        if outputs is None or (doubt and not _resemble(outputs, real)):
            # The evaluator has gaps and faults, and a floor that came from one would excuse
            # anything.
            types = {
                n: next((s[n].dtype for s in (real, constants, given) if n in s), None)
                for n in inputs
            }
            rounded = _narrowed(inputs, types)
            narrow = _by_runtime(model, node, rounded) if rounded is not None else None
            # A result that cancels may owe its whole difference to the rounding of its inputs.
            again = outputs
            if outputs is not None and narrow and rounded:
                again = _by_reference(model, node, {n: upcast(a) for n, a in rounded.items()})
            narrow = narrow or {n: real[n] for n in node.output if n in real}
            if outputs is None or again is None or not _resemble(again, narrow):
                outputs = {n: upcast(array) for n, array in narrow.items()}
                stuck.append(name)
        made.update(outputs)
    return Wide({n: a for n, a in made.items() if isinstance(a, np.ndarray)}, stuck)


def bodies_run(model: onnx.ModelProto, name: str, node: onnx.NodeProto, given: Arrays) -> set[str]:
    """The names of the bodies that run inside a node, as far as it can be evaluated."""
    trail = _Trail(name, set())
    _by_reference(model, node, {n: upcast(given.get(n)) for n in reads(node)}, trail)
    return trail.ran


class _Trail(NamedTuple):
    node: str  # its name, after those of the bodies around it
    ran: set[str]


def _resemble(wide: Mapping[str, Any], real: Arrays) -> bool:
    for name in wide.keys() & real.keys():
        exact, actual = wide[name], real[name]
        if not isinstance(exact, np.ndarray) or exact.shape != actual.shape:
            return False
        if is_float(actual.dtype):
            found = distance(actual, exact)
            share = max(limits.SAME_MEANING, limits.KERNEL_FLOORS * unit(actual.dtype))
            if found.misplaced or found.relative > share:
                return False
    return True


def _narrowed(inputs: Mapping[str, Any], types: Mapping[str, Any]) -> Arrays | None:
    if not all(isinstance(array, np.ndarray) for array in inputs.values()):
        return None
    with np.errstate(all="ignore"):
        return {name: np.array(a, types[name], order="C") for name, a in inputs.items()}


def _by_runtime(model: onnx.ModelProto, node: onnx.NodeProto, narrow: Arrays) -> Arrays | None:
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph(
        [node], "node", [value_info(*pair) for pair in narrow.items()], outputs
    )
    try:
        return Runtime().session(model_like(model, graph)).run(narrow)
    except Failed:
        return None


def _by_reference(
    model: onnx.ModelProto,
    node: onnx.NodeProto,
    inputs: Mapping[str, Any],
    trail: _Trail | None = None,
) -> dict[str, Any] | None:
    settings = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    opsets = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import}
    if node.domain not in ("", "ai.onnx") or (graphs_in(node) and node.op_type not in FLOWS):
        return None
    names = [name for name in node.output if name]
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            arguments = [inputs[name] if name else None for name in node.input]
            if flow := FLOWS.get(node.op_type):
                run = partial(_run_body, model, inputs, settings, trail or _Trail("", set()))
                results = flow(run, *arguments, **settings)
                return {name: v for name, v in zip(node.output, results, strict=True) if name}
            kernel = _OWN.get(node.op_type) if len(names) == 1 else None
            if kernel and (result := kernel(*arguments, **settings)) is not None:
                return {names[0]: upcast(result)}
            if node.op_type == "Cast" and settings["to"] in _NARROW:
                node = helper.make_node("Cast", node.input, node.output, to=TensorProto.DOUBLE)
            values = ReferenceEvaluator(node, opsets=opsets).run(names, dict(inputs))
    except Exception:  # it refuses what it lacks with errors of every class
        return None
    return dict(zip(names, map(upcast, values), strict=True))


def _run_body(
    model: onnx.ModelProto,
    outer: Mapping[str, Any],
    settings: Mapping[str, Any],
    trail: _Trail,
    body: onnx.GraphProto,
    given: Sequence[Any],
) -> list[Any]:
    """Run a body in float64. Raises if one of its nodes has none."""
    path = f"{trail.node}/{next(name for name, value in settings.items() if value is body)}"
    trail.ran.add(path)
    known = {**outer, **{name: upcast(array) for name, array in constants_of(body).items()}}
    known.update(zip((value.name for value in body.input), map(upcast, given), strict=True))
    for node in (node for node in in_order(body.node) if node.op_type != "Constant"):
        inner = _Trail(f"{path}/{name_of(node)}", trail.ran)
        if (made := _by_reference(model, node, {n: known[n] for n in reads(node)}, inner)) is None:
            raise NotImplementedError(node.op_type)
        known.update(made)
    return [known[value.name] for value in body.output]


def _error_function(x: Array) -> Array:
    return np.asarray(_erf(x), np.float64)


def _gelu(x: Array, approximate: bytes = b"none") -> Array:
    if approximate == b"tanh":
        return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)
    return np.asarray(x * (1 + _error_function(x / math.sqrt(2))) / 2)


_EPSILON = float(np.float32(1e-5))


def _rms_norm(x: Array, scale: Array, axis: int = -1, epsilon: float = _EPSILON, **_: Any) -> Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    return np.asarray(x / np.sqrt(np.square(x).mean(axes, keepdims=True) + epsilon) * scale)


def _layer_norm(x: Array, scale: Array, bias: Array | None = None, **settings: Any) -> Array:
    axes = tuple(range(settings.get("axis", -1) % x.ndim, x.ndim))
    normal = _rms_norm(x - x.mean(axes, keepdims=True), scale, **settings)
    return normal if bias is None else normal + bias


def _windows(x: Array, kernel: Any, fill: float, settings: Mapping[str, Any]) -> list[Array] | None:
    """Give the elements that each place in the kernel meets."""
    if settings.get("auto_pad", b"NOTSET") != b"NOTSET" or settings.get("ceil_mode"):
        return None
    rank = len(kernel)
    pads = settings.get("pads", [0] * 2 * rank)
    x = np.pad(
        x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=fill
    )
    steps = (settings.get(name, [1] * rank) for name in ("strides", "dilations"))
    axes = [
        [slice(at * gap, length - (size - 1 - at) * gap, stride) for at in range(size)]
        for length, size, stride, gap in zip(x.shape[2:], kernel, *steps, strict=True)
    ]
    return [x[(slice(None), slice(None), *place)] for place in itertools.product(*axes)]


def _convolution(
    x: Array, weight: Array, bias: Array | None = None, **settings: Any
) -> Array | None:
    if (windows := _windows(x, weight.shape[2:], 0, settings)) is None:
        return None
    groups, shape = settings.get("group", 1), windows[0].shape[2:]
    weights = weight.reshape(groups, -1, weight.shape[1], len(windows))
    total = sum(
        np.ascontiguousarray(weights[..., n]) @ window.reshape(len(x), groups, weight.shape[1], -1)
        for n, window in enumerate(windows)
    )
    result = np.reshape(total, (len(x), -1, *shape))
    return result if bias is None else result + bias.reshape(-1, *[1] * len(shape))


def _max_pool(x: Array, **settings: Any) -> Array | None:
    windows = (
        _windows(x, settings["kernel_shape"], -np.inf, settings) if is_float(x.dtype) else None
    )
    return None if windows is None else np.maximum.reduce(windows)


def _average_pool(x: Array, **settings: Any) -> Array | None:
    kernel, counted = settings["kernel_shape"], settings.get("count_include_pad", 0)
    values, ones = (
        _windows(x, kernel, 0, settings),
        _windows(np.ones_like(x), kernel, counted, settings),
    )
    return None if values is None or ones is None else np.add.reduce(values) / np.add.reduce(ones)


# The evaluator's own are only as accurate as float32, or loop in Python over every element.
_OWN: dict[str, Callable[..., Array | None]] = {
    "AveragePool": _average_pool,
    "Conv": _convolution,
    "Erf": _error_function,
    "Gelu": _gelu,
    "LayerNormalization": _layer_norm,
    "MaxPool": _max_pool,
    "RMSNormalization": _rms_norm,
    "SimplifiedLayerNormalization": _rms_norm,
}

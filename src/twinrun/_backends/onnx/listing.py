"""An ONNX graph as a listing, with the runtime's fused operators and the bodies that ran."""

import math
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from twinrun._graph import Arrays, Body, Graph, Node, makers, segment
from twinrun._judge.distance import is_float
from twinrun._listing import Gelu, Listing, Op, Term, needs_sizes, size_of, variance
from twinrun._side import Array, Failed

_KINDS = {
    Op.SAME: "Cast CastLike Expand Flatten Identity Reshape Slice Squeeze Transpose Unsqueeze",
    Op.ADD: "Add Sum",
    Op.MAX: "Clip Max",
    Op.MUL: "Mul",
    Op.DIV: "Div Reciprocal",
    Op.POW: "Pow",
    Op.ROOT: "Sqrt",
    Op.LOG: "Log",
    Op.MEAN: "ReduceMean",
    Op.ERF: "Erf",
    Op.TANH: "Tanh",
    Op.SIGMOID: "Sigmoid",
    Op.ORDER: "Ceil Floor LogSoftmax Neg Round Softmax",
}
_OPS = {kind: op for op, kinds in _KINDS.items() for kind in kinds.split()}
_PICKS = frozenset(
    {"ArgMax", "ArgMin", "Cast", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
    | {"Multinomial", "NonMaxSuppression", "TopK"}
)
_GELUS = {"BiasGelu": Gelu.ERF, "FastGelu": Gelu.TANH, "Gelu": Gelu.ERF}
_GELUS_INSIDE = {"BiasSplitGelu": Gelu.ERF, "GemmFastGelu": Gelu.TANH}  # their input is not seen
# ONNX has no schemas, and so no defaults, for the runtime's own operators.
_DEFAULT_EPS = {
    "EmbedLayerNormalization": 1e-12,
    "GroupNorm": 1e-5,
    "LayerNormalization": 1e-5,
    "SimplifiedLayerNormalization": 1e-5,
    "SkipGroupNorm": 1e-5,
    "SkipLayerNormalization": 1e-12,
    "SkipSimplifiedLayerNormalization": 1e-12,
}


class _Graph(Graph, Protocol):
    @property
    def protos(self) -> Mapping[str, Any]: ...

    def opened(
        self, body: Body, nodes: Collection[Node], tensors: Arrays, outputs: Sequence[str] = ()
    ) -> "_Graph": ...


def fill(listing: Listing, graph: _Graph, tensors: Arrays, bodies: bool = True) -> None:
    """List a graph by what it made of one batch. A body's terms have its outermost node's place."""
    _Lister(listing, graph, tensors, {}, None).run(bodies)


class _Lister:
    def __init__(
        self,
        listing: Listing,
        graph: _Graph,
        tensors: Arrays,
        terms: MutableMapping[str, Term],
        place: str | None,
    ) -> None:
        self._listing, self._graph, self._terms, self._place = listing, graph, terms, place
        self._tensors = {**graph.constants, **tensors}

    def run(self, bodies: bool) -> None:
        self._listing.types |= {a.dtype for a in self._tensors.values() if is_float(a.dtype)}
        self._listing.types |= {dtype for dtype in [self._graph.stored_type] if dtype is not None}
        for node in self._graph.nodes:
            place = self._place or node.name
            self._add_fused(node, place)
            for name in node.outputs:
                self._terms[name] = self._made(node, name, place)
            for body in self._graph.bodies(node, self._tensors) if bodies else ():
                if body.reachable:
                    self._listing.branches[body.name] = body.taken
                if body.taken and body.computes:
                    with suppress(Failed):
                        self._add_body(node, body, place)

    def _term(self, name: str) -> Term:
        if name not in self._terms:
            array = self._tensors.get(name)
            self._terms[name] = term = Term(
                name=name, is_float=array is None or is_float(array.dtype)
            )
            if array is not None and array.size == 1 and name in self._graph.constants:
                with suppress(TypeError, ValueError):  # text
                    term.number = float(array.item())
            term.values = array if self._listing.keeps_values else None
        return self._terms[name]

    def _made(self, node: Node, name: str, place: str) -> Term:
        array, op = self._tensors.get(name), _OPS.get(node.kind, Op.OTHER)
        operands = [self._term(source) for source in node.inputs]
        for source, term in zip(node.inputs, operands, strict=True):
            if term.size is None and term.is_float and needs_sizes(op, operands):
                term.size = size_of(self._tensors.get(source))
        floats = array is None or is_float(array.dtype)
        if not floats and any(term.is_float for term in operands):
            op = Op.PICK if node.kind in _PICKS else Op.OTHER
        elif node.kind == "Reciprocal":
            operands.insert(0, Term(number=1.0))
        elif node.kind == "Clip":
            low = self._graph.protos[node.name].input[1:2]
            least = node.settings.get("min")  # an attribute before opset 11
            bound = Term(number=least) if isinstance(least, float) else Term()
            operands = [operands[0], self._term(low[0]) if any(low) else bound]
            operands[0].size = size_of(self._tensors.get(node.inputs[0]))
        elif op is Op.ADD and len(operands) != 2:
            op = Op.OTHER
        term = self._listing.add(op, operands[:1] if op is Op.SAME else operands, place)
        term.name, term.is_float = name, floats
        term.values = array if self._listing.keeps_values else None
        is_constant = all(operand.number is not None for operand in term.operands)
        if is_constant and array is not None and array.size == 1 and "Random" not in node.kind:
            term.number = float(array.item())
        return term

    def _add_fused(self, node: Node, place: str) -> None:
        settings: Mapping[str, Any] = node.settings
        kind, eps = node.kind, settings.get("epsilon", _DEFAULT_EPS.get(node.kind))
        given = [self._tensors.get(name) for name in self._graph.protos[node.name].input]
        if isinstance(eps, float):
            self._listing.add_norm(eps, _variance(kind, settings, given), place)
        if kind in _GELUS:
            form = Gelu.TANH if settings.get("approximate") == "tanh" else _GELUS[kind]
            self._listing.add_gelu(form, _total(given), place)
        elif kind in _GELUS_INSIDE:
            self._listing.add_gelu(_GELUS_INSIDE[kind], None, place)
        elif kind == "QuickGelu":  # x * sigmoid(alpha * x), which is SiLU too
            factors = Term(size=size_of(given[0])), Term(number=settings.get("alpha", 1.702))
            self._listing.add(Op.SIGMOID, [self._listing.add(Op.MUL, factors, place)], place)

    def _add_body(self, node: Node, body: Body, place: str) -> None:
        nodes = segment(makers(self._graph.nodes), node.outputs[0], self._tensors)
        inner = self._graph.opened(body, nodes, self._tensors)
        given = {name: self._tensors[name] for name in inner.inputs}
        tensors = {**given, **inner.run(given)}
        _Lister(self._listing, inner, tensors, self._terms, place).run(bodies=True)


def _total(arrays: list[Array | None]) -> Array | None:
    """An input with the residual or the bias that a fused operator adds to it."""
    if arrays[0] is None:
        return None
    rest = (array.astype(np.float64) for array in arrays[1:] if array is not None)
    try:
        return np.asarray(sum(rest, arrays[0].astype(np.float64)))
    except ValueError:  # the runtime broadcasts a residual in a way of its own
        return None


def _variance(kind: str, settings: Mapping[str, Any], given: list[Array | None]) -> Array | None:
    """What a fused norm adds its eps to."""
    if (x := given[0]) is None:
        return None
    centred = "Simplified" not in kind and "RMS" not in kind
    if kind in ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"):
        return variance(x, math.prod(x.shape[settings.get("axis", -1) :]), centred)
    if kind in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
        total = _total([*given[:2], *given[4 if centred else 3 :]])
        return None if total is None else variance(total, x.shape[-1], centred)
    if kind == "InstanceNormalization":
        return variance(x, math.prod(x.shape[2:]))
    if kind == "GroupNormalization":
        return variance(x, math.prod(x.shape[1:]) // settings["num_groups"])
    if kind == "BatchNormalization" and not settings.get("training_mode"):
        return given[4]
    return None

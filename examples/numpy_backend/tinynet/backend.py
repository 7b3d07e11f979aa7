"""The twinrun backend for tinynet, whose model is a dict of layers that run in order."""

import inspect
from collections import defaultdict
from contextlib import nullcontext
from functools import partial

import numpy as np

from tinynet import SGD, Layer, Linear, Tanh
from twinrun import Phase, UsageError
from twinrun.extend import (
    Backend,
    Call,
    CaseFunctions,
    Entry,
    Failed,
    ModelStructure,
    ModuleInfo,
    NoEffect,
    OperatorStats,
    Optimizer,
    Role,
    Run,
    Seen,
    Site,
    Snapshot,
    TensorInfo,
    Traits,
    Variant,
)

BACKEND = Backend(
    name="tinynet",
    title="tinynet",
    install="Install it from twinrun's examples.",
    opener="tinynet.backend:open_side",
    builtin_variants="tinynet.backend:VARIANTS",
)


class Repeat(Variant):
    usage = "repeat"
    summary = "the same again, which must give the same bits"

    def evidence(self, observed, other_observed, bits_differ):
        return "the model was built and run a second time"


class Float64(Variant):
    usage = "float64"
    summary = "in float64"

    def evidence(self, observed, other_observed, bits_differ):
        if "float64" in other_observed:
            raise NoEffect("the other side runs in float64 too")
        return "the layers ran in float64"


VARIANTS = Repeat, Float64


def open_side(opening):
    return nullcontext(TinySide(opening))


def settings(part, before=None):
    """State on a layer or an optimizer would escape the snapshots, and so the comparison."""
    found = dict(vars(part))
    is_plain = all(isinstance(value, int | float | str) for value in found.values())
    if not is_plain or before not in (None, found):
        raise UsageError(
            f"{type(part).__name__} keeps state. In tinynet, only settings may be kept."
        )
    return found


def pair(function, *args):
    first, second = function(*args)
    return first, second


def describe(layer):
    code = inspect.unwrap(layer.forward).__code__
    source = f"{code.co_filename}:{code.co_firstlineno}"
    return ModuleInfo(type(layer).__name__, source, settings(layer))


class TinySide:
    engine = None

    def __init__(self, opening):
        self.code = code = CaseFunctions(opening, "tinynet", (Layer, Linear, Tanh, SGD))
        if not (code.case.loss and code.case.optimizer) or code.case.step or code.case.scheduler:
            raise UsageError("A tinynet case has model, batch, loss and optimizer, and no more.")
        self.notes, self.variants = code.notes, tuple(map(BACKEND.variant, opening.specs))
        self.dtype = "float64" if any(isinstance(v, Float64) for v in self.variants) else "float32"
        self.layers, self.weights = code.model(self.build)
        modules = {path: describe(layer) for path, layer in self.layers.items()}
        tensors = {name: TensorInfo((name,), is_weight=True) for name in self.weights}
        self.structure = ModelStructure({"": ModuleInfo("dict", None, {}), **modules}, tensors)
        self.traits = Traits(
            backward=True,
            own_step=False,
            exact=opening.exact,
            by_design=False,
            variables=code.variables,
        )

    def build(self, layers):
        drawn = ((path, layer.weights()) for path, layer in layers.items())
        return layers, {f"{p}.{n}": np.float32(w) for p, own in drawn for n, w in own.items()}

    def snapshot(self, arrays, keep):
        return Snapshot({Entry(name): keep(a.astype(self.dtype)) for name, a in arrays.items()})

    def start(self, keep, anew=False):
        return self.snapshot(self.code.model(self.build)[1] if anew else self.weights, keep)

    def batch(self, step, keep, anew=False):
        inputs, target = map(np.float32, self.code.batch(step))
        return self.snapshot({"inputs": inputs, "target": target}, keep)

    def run(self, step, state, batch, plan, hook):
        dtype = "float64" if plan.upcast else plan.round_to or self.dtype
        weights, data = (
            {entry.name: stored.load().astype(dtype) for entry, stored in given.arrays.items()}
            for given in (state, batch)
        )
        training, observed = (
            Step(self.code, self.layers, weights, plan, hook),
            frozenset([self.dtype]),
        )
        try:
            with self.code.running(step):
                training.take(data["inputs"], data["target"])
        except Failed as error:
            return Run(self.dtype, training.stats, observed, error.failure)
        for path, layer in self.layers.items():
            settings(layer, self.structure.modules[path].settings)
        after = plan.keep and self.snapshot(weights, plan.keep)
        return Run(self.dtype, training.stats, observed, after=after)


class Step:
    """One training step, which shows each tensor to the hook and goes on with its answer."""

    def __init__(self, code, layers, weights, plan, hook):
        self.code, self.layers, self.weights, self.plan, self.hook = (
            code,
            layers,
            weights,
            plan,
            hook,
        )
        self.stats = defaultdict(OperatorStats)

    def show(self, role, name, array, **facts):
        array = np.asarray(np.nan if array is None else array)
        given = self.hook.see(Site(role, name), Seen({"": array}, **facts)).get("")
        return array if given is None else given.astype(array.dtype)

    def boundary(self, role, path, array):
        if path and self.plan.depth == 0:
            return array
        caller = Call("", 0) if path else None
        return self.show(role, path, array, caller=caller, tracked=frozenset([""]))

    def method(self, path, name):
        own = {
            n.rpartition(".")[2]: w for n, w in self.weights.items() if n.rpartition(".")[0] == path
        }
        return partial(getattr(self.layers[path], name), **own)

    def take(self, x, target):
        call, inputs, gradients = self.code.call, {}, {}
        x = self.boundary(Role.INPUT, "", x)
        for path in self.layers:
            x = inputs[path] = self.boundary(Role.INPUT, path, x)
            # The longest sum that a layer may make, which is allowed more rounding.
            stats = self.stats[path if self.plan.depth != 0 else ""]
            stats.add(OperatorStats(x.shape[-1], max(x.shape), types={x.dtype.name}))
            y = call(Phase.FORWARD, path, self.method(path, "forward"), x.copy())
            x = self.boundary(Role.OUTPUT, path, y)
        x = self.boundary(Role.OUTPUT, "", x)
        loss, gradient = call(Phase.LOSS, None, pair, self.code.case.loss, x, target)
        for role in (Role.LOSS, Role.TOTAL_LOSS):
            self.show(role, "", loss)
        gradient = self.boundary(Role.OUTPUT_GRADIENT, "", gradient)
        for path in reversed(self.layers):
            gradient = self.boundary(Role.OUTPUT_GRADIENT, path, gradient)
            backward = self.method(path, "backward")
            gradient, own = call(
                Phase.BACKWARD, path, pair, backward, gradient.copy(), inputs[path]
            )
            gradients |= {f"{path}.{name}": array for name, array in own.items()}
            gradient = self.boundary(Role.INPUT_GRADIENT, path, gradient)
        self.boundary(Role.INPUT_GRADIENT, "", gradient)
        self.update(gradients)

    def update(self, gradients):
        optimizer = self.code.call(Phase.UPDATE, None, self.code.case.optimizer, self.weights)
        kind, before = type(optimizer), settings(optimizer)
        described = Optimizer(kind.__name__, kind.__name__, kind.update.__code__, before)
        for name, weight in self.weights.items():
            gradient = gradients.get(name, np.zeros_like(weight))
            for role in (Role.GRADIENT, Role.APPLIED_GRADIENT):
                gradient = self.show(role, name, gradient)
            if self.plan.update:
                self.show(Role.BEFORE_UPDATE, name, weight, optimizer=described)
                weight = self.code.call(Phase.UPDATE, None, optimizer.update, weight, gradient)
                self.weights[name] = self.show(Role.AFTER_UPDATE, name, weight, optimizer=described)
        settings(optimizer, before)

"""One case, built: its model, its parameters and its solvers."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import nnabla as nn
from nnabla.solvers import Solver

from twinrun._backends.nnabla import arrays, private
from twinrun._backends.nnabla.arrays import NNABLA_FOLDER, TREES
from twinrun._backends.nnabla.graph import Node, nodes_of
from twinrun._backends.nnabla.naming import dotted, name_functions, scopes_of
from twinrun._backends.nnabla.origins import Origins
from twinrun._backends.shared.cases import describe, seed_python, users_code
from twinrun._backends.shared.surroundings import Surroundings
from twinrun._case import Case, has_backward
from twinrun._compare import paths
from twinrun._errors import UsageError
from twinrun._report import Phase, some
from twinrun._side import Draw, ModelStructure, ModuleInfo, TensorInfo

T = TypeVar("T")


def seed_all(seed: int) -> None:
    seed_python(seed)
    nn.seed(seed % 2**31)


def arguments(inputs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), inputs
    return (inputs if isinstance(inputs, tuple) else (inputs,)), {}


class Globals:
    """NNabla's process-wide state, of which each side has its own."""

    def __init__(self, surroundings: Surroundings) -> None:
        self.surroundings = surroundings
        self.scope: dict[str, Any] = {}
        self._context, self._eager = nn.get_current_context(), nn.get_auto_forward()

    @contextmanager
    def active(self, learning: bool = False) -> Iterator[None]:
        logger = logging.getLogger("nnabla")
        with ExitStack() as stack:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
            stack.callback(nn.set_default_context, nn.get_current_context())
            stack.callback(nn.set_auto_forward, nn.get_auto_forward())
            nn.set_default_context(self._context)
            nn.set_auto_forward(self._eager)
            stack.enter_context(nn.parameter_scope("", self.scope))
            stack.enter_context(private.own_graph_builder())
            entered = self.surroundings
            stack.enter_context(entered.learning() if learning else entered.active())
            yield
            if learning:
                self._context, self._eager = nn.get_current_context(), nn.get_auto_forward()


@dataclass
class Extras:
    """What a network file knows, and a Python case does not."""

    labels: dict[Any, tuple[str, str]] = field(default_factory=dict)  # of the latest graph
    drawn: dict[str, str] = field(default_factory=dict)  # by NNabla's name of a parameter
    schedule: dict[str, object] = field(default_factory=dict)
    observed: set[str] = field(default_factory=set)
    not_run: dict[str, bytes] = field(default_factory=dict)  # a digest of each such part


def call(phase: Phase, function: Callable[..., T], *args: Any) -> T:
    return users_code(NNABLA_FOLDER, phase, function, *args)


class Job:
    """NNabla makes a parameter at its first use, so `survey` must come before `make_solvers`."""

    def __init__(self, name: str, case: Case, scope: dict[str, Any], extras: Extras) -> None:
        self.name, self.case, self._scope, self.extras = name, case, scope, extras
        self.model = self.code = call(Phase.STATE, case.model)
        if isinstance(self.model, nn.Variable) or not callable(self.model):
            raise UsageError(
                f"{name}: model() returned {describe(self.model)}. Return an nn.Module, or a "
                "function that takes the inputs and builds the graph."
            )
        if isinstance(self.model, nn.Module):
            if (
                type(self.model).call is nn.Module.call
                and type(self.model).__call__ is nn.Module.__call__
            ):
                raise UsageError(
                    f"{name}: the model has no call(). twinrun follows one call of the whole "
                    "model, so add one that runs all its parts."
                )
            self.model.training = (case.mode or ("train" if has_backward(case) else "")) == "train"
        self.parameters: dict[str, Any] = {}  # by NNabla's names
        self.tensors: dict[str, Any] = {}  # by path, each once
        self.weights: dict[str, Any] = {}
        self.names: dict[Any, str] = {}  # paths, by NdArray
        self.solvers: dict[str, Any] = {}
        self.schedulers: dict[str, Any] = {}

    def build(self, origins: Origins, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.extras.labels.clear()
        with origins.noted():
            return self.code(*args, **kwargs)

    def read(
        self, outputs: Sequence[Any], origins: Origins
    ) -> tuple[list[Node], list[tuple[str, ModuleInfo]]]:
        nodes = nodes_of(outputs, self.names, origins.found)
        scopes = {id(inner): dotted(start) for start, inner in scopes_of(self._scope, self.model)}
        return nodes, name_functions(nodes, scopes, self.extras.labels)

    def _found(self) -> dict[str, Any]:
        return {
            start + name: inner
            for start, scope in scopes_of(self._scope, self.model)
            for name, inner in scope.items()
            if isinstance(inner, nn.Variable)
        }

    def require_known_parameters(self) -> None:
        if new := [
            name for name, variable in self._found().items() if variable.data not in self.names
        ]:
            raise UsageError(
                f"{self.name}: a step made the parameters {some(new)}, which no solver can know. "
                "Make every parameter in model(), or in the model's first call."
            )

    def survey(self, batch: Any) -> tuple[Any, ModelStructure]:
        """Build the graph once, to learn the parameters and the functions. Gives its output too."""
        origins = Origins(lambda shape: Draw(0, shape), lambda draw: draw)
        output = call(Phase.FORWARD, self.build, origins, *arguments(batch[0]))
        if self.case.loss and not self.case.step:
            call(Phase.LOSS, self.case.loss, output, batch[1])
        self.parameters, self.names = self._found(), {}
        aliases: dict[str, list[str]] = {}
        for name, variable in self.parameters.items():
            arrays.write(variable.data, arrays.read(variable.data))
            aliases.setdefault(self.names.setdefault(variable.data, dotted(name)), []).append(name)
        self.tensors = {path: self.parameters[names[0]] for path, names in aliases.items()}
        self.weights = {
            path: variable for path, variable in self.tensors.items() if variable.need_grad
        }
        _, functions = self.read([leaf.value for leaf in TREES.leaves(output)], origins)
        kind = type(self.model).__name__ if isinstance(self.model, nn.Module) else "network"
        modules = {"": ModuleInfo(kind, None, {})} | dict(functions)
        for path in map(dotted, self.parameters):
            for outer in paths.outwards(path)[1:]:
                modules.setdefault(outer, ModuleInfo("parameter scope", None, {}))
        tensors = {
            path: TensorInfo(
                tuple(map(dotted, names)),
                path in self.weights,
                drawn=self.extras.drawn.get(names[0]),
            )
            for path, names in aliases.items()
        }
        return output, ModelStructure(modules, tensors)

    def make_solvers(self) -> None:
        case = self.case
        learning = {
            name: variable
            for name, variable in self.parameters.items()
            if dotted(name) in self.weights
        }
        if case.optimizer:
            self.solvers = {"optimizer": call(Phase.UPDATE, case.optimizer, dict(learning))}
        elif case.optimizers:
            self.solvers = call(Phase.UPDATE, case.optimizers, self.model)
        given = self.solvers.values() if isinstance(self.solvers, dict) else [self.solvers]
        if not isinstance(self.solvers, dict) or not all(isinstance(s, Solver) for s in given):
            raise UsageError(
                f"{self.name}: optimizer(params) must return a solver, such as S.Adam(), and "
                f"optimizers(model) a dict of them. One gave {describe(next(iter(given)))}."
            )
        for name, solver in self.solvers.items():
            if case.optimizer and not solver.get_parameters():
                solver.set_parameters(learning)
            if case.scheduler:
                self.schedulers[name] = self._scheduler(call(Phase.UPDATE, case.scheduler, solver))
        if strangers := self.strangers():
            raise UsageError(
                f"{self.name}: a solver holds {some(strangers)}, which the model does not. "
                "Keep every parameter in the model's parameter scope or its submodules."
            )
        call(Phase.UPDATE, self.schedule, 0)

    def strangers(self) -> list[str]:
        held = (item for s in self.solvers.values() for item in s.get_parameters().items())
        return [key for key, variable in held if variable.data not in self.names]

    def _scheduler(self, given: Any) -> Any:
        if not (hasattr(given, "get_learning_rate") or hasattr(given, "step") or callable(given)):
            raise UsageError(
                f"{self.name}: scheduler(optimizer) returned {describe(given)}. Return one of "
                "NNabla's schedulers, or a function from the step to the learning rate."
            )
        return given

    def schedule(self, step: int) -> None:
        """Set the learning rates for this step."""
        for name, scheduler in self.schedulers.items():
            if not hasattr(scheduler, "step"):
                rate = getattr(scheduler, "get_learning_rate", scheduler)(step)
                self.solvers[name].set_learning_rate(rate)
            elif step:
                scheduler.step()

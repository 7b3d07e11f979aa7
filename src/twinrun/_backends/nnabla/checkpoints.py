"""Saving and loading, by NNabla's own functions or by the case's."""

import json
from pathlib import Path
from typing import Any

import nnabla as nn
from nnabla.utils.save import save as save_network

from twinrun._backends.nnabla import arrays
from twinrun._backends.nnabla.arrays import TREES
from twinrun._backends.nnabla.graph import nodes_of
from twinrun._backends.nnabla.job import Job, arguments, call
from twinrun._backends.nnabla.variants import OWN
from twinrun._errors import Unavailable
from twinrun._messages import Reason
from twinrun._opening import Checkpoint
from twinrun._report import Phase, some
from twinrun._script import OPTIMIZER, RATE, SCHEDULER
from twinrun._side import Failed, Failure

_NETWORK, _SETTINGS = "network.nnp", "settings.json"


def helpers(job: Job) -> dict[str, dict[str, object]]:
    if not job.solvers:
        return {}
    return {
        OPTIMIZER: {"kind": " and ".join(dict.fromkeys(s.name for s in job.solvers.values()))},
        RATE: {name: arrays.typed(s.learning_rate()) for name, s in job.solvers.items()},
        SCHEDULER: {
            f"{name}.{key}": value
            for name, scheduler in job.schedulers.items()
            for key, value in _numbers(scheduler).items()
        },
    }


def _numbers(scheduler: Any) -> dict[str, Any]:
    found = getattr(scheduler, "__dict__", {})
    return {key: value for key, value in found.items() if isinstance(value, int | float)}


def _format(job: Job, checkpoint: Checkpoint) -> str:
    has_own = job.case.save and job.case.load
    if checkpoint.format == OWN and not has_own:
        raise Unavailable(
            Reason.CANNOT_RUN(
                "the case has no checkpoint code. Define save(folder, model, optimizers) and "
                "load(...)"
            )
        )
    return checkpoint.format or (OWN if has_own else "h5")


def save(job: Job, checkpoint: Checkpoint, batch: Any) -> str:
    kind, folder = _format(job, checkpoint), checkpoint.folder
    if job.case.save and kind == OWN:
        call(Phase.STATE, job.case.save, folder, job.model, job.solvers)
        return "the case's save() and load()"
    call(Phase.STATE, _save_training, job, folder, kind)
    ways = ["save_parameters"]
    if checkpoint.whole:
        ways = call(Phase.STATE, _save_network, job, folder, kind, batch)
    ways += ["the solver's save_states and its learning rate"] if job.solvers else []
    return f"{', '.join(ways)} ({kind})"


def _save_training(job: Job, folder: Path, kind: str) -> None:
    nn.save_parameters(str(folder / f"parameters.{kind}"), job.parameters)
    for number, solver in enumerate(job.solvers.values()):
        solver.save_states(str(folder / f"solver{number}.{kind}"))
    # A solver's states leave out its learning rate.
    settings = {
        RATE: [solver.learning_rate() for solver in job.solvers.values()],
        SCHEDULER: [_numbers(scheduler) for scheduler in job.schedulers.values()],
    }
    (folder / _SETTINGS).write_text(json.dumps(settings))


def _ports(prefix: str, tree: Any) -> dict[str, Any]:
    distinct = {id(leaf.value): leaf.value for leaf in TREES.leaves(tree)}
    return {f"{prefix}{number}": variable for number, variable in enumerate(distinct.values())}


def _save_network(job: Job, folder: Path, kind: str, batch: Any) -> list[str]:
    args, kwargs = arguments(batch[0])
    inputs, outputs = _ports("x", (args, kwargs)), _ports("y", job.code(*args, **kwargs))
    nodes = nodes_of([*outputs.values()], job.names, {})
    if written := [node.kind for node in nodes if node.in_python]:
        return [f"save_parameters, since no network file can hold {some(written)}"]
    size = next((variable.shape[0] for variable in inputs.values() if variable.shape), 1)
    network = {"name": "main", "batch_size": size, "outputs": outputs, "names": inputs}
    with nn.parameter_scope("", {}), nn.auto_forward(False):
        for name, variable in job.parameters.items():
            nn.parameter.set_parameter(name, variable)
        try:
            save_network(
                str(folder / _NETWORK), {"networks": [network]}, parameter_format=f".{kind}"
            )
        except AssertionError as error:
            raise ValueError(
                "NNabla cannot give this network a variable batch size: a Reshape, Broadcast or "
                "Constant in it does not have the batch as its first axis"
            ) from error
    return ["a .nnp with a variable batch size"]


def load_network(job: Job, checkpoint: Checkpoint, output: Any) -> bool:
    """Put the saved network, if any, in the place of the model's code. `output` is that code's."""
    path = checkpoint.folder / _NETWORK
    if path.exists():
        job.code = call(Phase.STATE, _Saved, job, path, output)
    return path.exists()


def load(job: Job, checkpoint: Checkpoint) -> None:
    kind = _format(job, checkpoint)
    if job.case.load and kind == OWN:
        call(Phase.STATE, job.case.load, checkpoint.folder, job.model, job.solvers)
    else:
        call(Phase.STATE, _load_training, job, checkpoint.folder, kind)


def require_same_parameters(job: Job) -> None:
    """`Module.load_parameters` puts new variables in the place of those that a solver holds."""
    if stale := job.strangers():
        text = (
            f"load() replaced the model's parameters, and the solver still updates the old "
            f"{some(stale)}\nCall the solver's set_parameters again, before its load_states."
        )
        raise Failed(Failure(Phase.STATE, None, text))


def _load_training(job: Job, folder: Path, kind: str) -> None:
    source = folder / _NETWORK if (folder / _NETWORK).exists() else folder / f"parameters.{kind}"
    with nn.parameter_scope("", {}):
        nn.load_parameters(str(source))
        for name, variable in nn.get_parameters(grad_only=False).items():
            arrays.write(job.parameters[name].data, arrays.read(variable.data))
    settings = json.loads((folder / _SETTINGS).read_text())
    for number, solver in enumerate(job.solvers.values()):
        solver.load_states(str(folder / f"solver{number}.{kind}"))
        solver.set_learning_rate(settings[RATE][number])
    for scheduler, numbers in zip(job.schedulers.values(), settings[SCHEDULER], strict=True):
        getattr(scheduler, "__dict__", {}).update(numbers)


class _Saved:
    """The network as NNabla loads it, on the job's parameters."""

    def __init__(self, job: Job, path: Path, output: Any) -> None:
        self._output, self._job = output, job
        self._graph = nn.graph_def.load(str(path), exclude_parameter=True)
        self._network = self._graph.default_graph()
        self._settings = {
            name: dict(function.args) for name, function in self._network.functions.items()
        }
        if lost := [name for name in self._network.inputs if not name[1:].isdigit()]:
            text = (
                f"the saved network has no values for {some(lost)}: NNabla saves only parameters. "
                "Make each constant with F.constant, or a parameter with need_grad=False"
            )
            raise ValueError(text)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        network, inputs = self._network, _ports("x", (args, kwargs))
        for name, entry in network.parameters.items():
            variable = self._job.parameters[name]
            entry.need_grad = variable.need_grad
            self._graph.set_parameter(name, variable.get_unlinked_variable())
        for name, function in network.functions.items():
            # Both would keep the last call's batch size.
            function.function_instance, function.args = None, dict(self._settings[name])
        size = next((variable.shape[0] for variable in inputs.values() if variable.shape), 1)
        network(*(inputs[name] for name in network.inputs), batch_size=size)
        ends = _ports("y", self._output).items()
        new = {id(old): network.variables[name].variable_instance for name, old in ends}
        return TREES.swap(self._output, new)

"""A network file as a case."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import nnabla as nn
import numpy as np

from twinrun._backends.nnabla.files import feeding, loops, training
from twinrun._backends.nnabla.files.network import Network
from twinrun._backends.nnabla.files.reading import Contents, Flaw, read
from twinrun._backends.nnabla.files.rehearsal import rehearse
from twinrun._backends.nnabla.job import Extras, call
from twinrun._backends.nnabla.variants import EXPANDED, NETWORK
from twinrun._backends.shared.inputs import describe
from twinrun._case import Case
from twinrun._errors import UsageError, suggest
from twinrun._messages import Message, Note
from twinrun._opening import Opening
from twinrun._report import Phase, count, some
from twinrun._side import Array
from twinrun._trace.store import digest, digest_of_bytes

_BATCH = 4  # for a free first axis, so that files saved at two batch sizes get the same inputs


def file_case(
    path: Path, opening: Opening, expands: bool, name: str | None, extras: Extras
) -> tuple[Case, list[Message]]:
    """Make a case of the network `name` in a file."""
    try:
        return _File(path, read(path), name).case(opening, expands, extras)
    except Flaw as flaw:
        raise UsageError(f"{path}: {flaw}") from None


class _File:
    def __init__(self, path: Path, contents: Contents, name: str | None) -> None:
        self._path, self._contents, proto = path, contents, contents.proto
        networks = {network.name: network for network in proto.network if network.function}
        if not networks:
            raise Flaw("it holds no network. Save one with nnabla.utils.save.save.")
        users = [*proto.optimizer, *proto.executor]
        name = name or next((user.network_name for user in users), next(iter(networks)))
        if name not in networks:
            fix = suggest(name, networks) or f" It has {some(networks)}."
            raise Flaw(f"it has no network {name!r}.{fix}")
        self._network = networks.pop(name)
        self._user = next((user for user in users if user.network_name == name), None)
        self._trains = hasattr(self._user, "solver")
        self._notes = []
        if networks:
            self._notes.append(
                Note.LEFT_OUT(
                    f"only the network {name} was checked, and not {some(networks)}; choose "
                    "another for both sides with the variant network:NAME"
                )
            )
        if sum(optimizer.network_name == name for optimizer in proto.optimizer) > 1:
            self._notes.append(Note.LEFT_OUT("only the network's first optimizer was checked"))
        if self._trains and contents.solver_state:
            self._notes.append(
                Note.LEFT_OUT(f"the solver's state in {path} was left out: its steps start afresh")
            )
        loops.check(self._network)

    def _not_run(self) -> dict[str, bytes]:
        contents, proto = self._contents, self._contents.proto
        others = [optimizer for optimizer in proto.optimizer if optimizer != self._user]
        found = {
            f"optimizer:{other.name}": other.SerializeToString(deterministic=True)
            for other in others
        }
        used = {variable.name for variable in self._network.variable}
        for network in (network for network in proto.network if network.name != self._network.name):
            names = (
                v.name for v in network.variable if v.name in contents.parameters.keys() - used
            )
            values = b"".join(digest(contents.parameters[name].values) for name in names)
            functions = (
                function.SerializeToString(deterministic=True) for function in network.function
            )
            found[f"network:{network.name}"] = b"".join(functions) + values
        found["solver-state"] = contents.solver_state
        return {name: digest_of_bytes(content) for name, content in found.items()}

    def _results(self) -> list[str]:
        network, field = self._network, "loss_variable" if self._trains else "output_variable"
        made = [name for entry in network.function for name in entry.output]
        if named := [item.variable_name for item in getattr(self._user, field, ())]:
            if unknown := [name for name in named if name not in made]:
                raise Flaw(f"no function makes its result {unknown[0]!r}. Mend that name.")
            return named
        used = {name for entry in network.function for name in entry.input}
        used |= {variable.name for variable in network.variable if variable.repeat_id}
        if not (ends := [name for name in made if name not in used]):
            raise Flaw("its network has no output. Name one in an executor.")
        return ends

    def _model(self, steps: list[loops.Step], extras: Extras) -> tuple[Network, dict[str, Any]]:
        """Make the model, and give the entries of its inputs with it."""
        used = {name for step in steps for name in step.inputs}
        leaves = {name: entry for name, entry in loops.leaves(self._network) if name in used}
        parameters = {name: entry for name, entry in leaves.items() if entry.type == "Parameter"}
        saved = self._contents.parameters
        model = Network(self._path.name, steps, parameters, self._results(), saved, extras)
        model.check()
        return model, {name: entry for name, entry in leaves.items() if name not in parameters}

    def _feed(self, model: Network, entries: Mapping[str, Any], opening: Opening) -> feeding.Feed:
        generators = {n: e.initializer for n, e in entries.items() if e.initializer.type}
        generators |= {g.variable_name: g for g in getattr(self._user, "generator_variable", ())}
        given: Mapping[str, Array] = {}
        sizes = [_BATCH, max(self._network.batch_size, 1)]
        if opening.inputs is not None:
            given = feeding.given_inputs(opening.inputs, entries, [*generators])
            sizes = [len(value) for value in given.values() if value.ndim][:1] or sizes
        for size in sizes:
            shapes = feeding.shapes_at({n: e for n, e in entries.items() if n not in given}, size)
            shapes = {name: shapes.get(name) or np.shape(given.get(name, 0)) for name in entries}
            try:
                uses = feeding.uses_of(model, shapes)
                break
            except Flaw:
                if size == sizes[-1]:
                    raise
        feeding.check_indices(given, uses)
        return feeding.Feed(shapes, uses, given, generators, tracked=not self._trains)

    def _tried(self, model: Network, entries: Mapping[str, Any], opening: Opening) -> feeding.Feed:
        def forward() -> None:
            nn.forward_all([*model(**self._feed(model, entries, opening)(0)[0]).values()])

        with nn.parameter_scope("", {}):
            try:
                model.make(np.random.RandomState(0))
                rehearse(forward)
                feed = self._feed(model, entries, opening)
                first = {
                    name: array.d for name, array in feed(0)[0].items() if name not in feed.given
                }
            except (AssertionError, IndexError, ValueError) as error:
                raise Flaw(
                    f"NNabla cannot build it ({error!r}). Check its names and shapes."
                ) from None
        if drawn := {name: array for name, array in first.items() if name not in feed.generators}:
            self._notes.append(
                Note.RANDOM_VALUES(f"the inputs were drawn at random: {describe(drawn)}")
            )
        return feed

    def case(self, opening: Opening, expands: bool, extras: Extras) -> tuple[Case, list[Message]]:
        network, results = self._network, self._results()
        model, entries = self._model(loops.turn_by_turn(network, results), extras)
        parts: dict[str, Any] = {"loss": training.with_cotangent(opening.seed)}
        if self._trains:
            parts = training.of_optimizer(self._user)
            extras.schedule = training.intervals(self._user)
            if extras.schedule != training.EVERY_STEP:
                self._notes.append(
                    Note.RUN_CHANGED(
                        "every step made an update, whatever the optimizer's intervals"
                    )
                )
        feed = self._tried(model, entries, opening)
        if extras.drawn:
            self._notes.append(
                Note.RANDOM_VALUES(
                    f"{self._path} has no values for {some(extras.drawn)}; they were drawn"
                )
            )
        extras.observed.add(f"{NETWORK}{network.name}")
        extras.not_run = self._not_run()
        if expands and (looped := sum(bool(entry.repeat_id) for entry in network.function)):
            steps = call(Phase.STATE, loops.expanded, network, results)
            model, its = replace(model, steps=steps), count(len(network.repeat_info), "loop")
            extras.observed.add(
                f"{EXPANDED}{count(looped, 'function')} in {its}, to "
                f"a network of {len(steps):,}; the reference ran the loops turn by turn"
            )
        return Case(model=lambda: model.make(nn.random.prng), batch=feed, **parts), self._notes

"""A recorded step and a model's layout, to JSON and back. docs/traces.md describes the fields."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any, TypeVar

from twinrun._judge import limits
from twinrun._script import Drawn, Program, Settings, Taken
from twinrun._side import (
    Call,
    Draw,
    Entry,
    Key,
    ModelStructure,
    ModuleInfo,
    OperatorStats,
    Optimizer,
    Role,
    Run,
    Shard,
    Site,
    Snapshot,
    Stored,
    TensorInfo,
)
from twinrun._trace.trace import Trace

T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    number: int
    state: Snapshot  # at its start
    helpers: Mapping[str, Settings]
    trace: Trace
    run: Run
    program: Program
    device: str


def taken_step(
    number: int, state: Snapshot, helpers: Mapping[str, Settings], trace: Trace, taken: Taken
) -> Step:
    """A step that a script has just taken, with the trace that its hook has kept."""
    trace.given.update(taken.given)
    trace.tracked -= taken.muted
    return Step(number, state, helpers, trace, taken.run, taken.program, taken.device)


def only_state(number: int, state: Snapshot, helpers: Mapping[str, Settings]) -> Step:
    """A step that was not taken."""
    return Step(
        number, state, helpers, Trace(), Run("float32", {}, frozenset()), Program(None, []), ""
    )


def typed(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise TypeError
    return value


def _setting_out(value: Any) -> Any:
    if isinstance(value, tuple):
        return [*map(_setting_out, value)]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value if isinstance(value, int | float | str | None) else str(value)


def _setting_in(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_setting_in, value))
    return float(value["float"]) if isinstance(value, dict) else value


def _settings_out(settings: Settings) -> dict[str, Any]:
    return {name: _setting_out(value) for name, value in settings.items()}


def _settings_in(settings: Any) -> dict[str, Any]:
    return {name: _setting_in(value) for name, value in settings.items()}


def structure_out(structure: ModelStructure) -> dict[str, Any]:
    return {
        "modules": {
            path: {"class": m.kind, "source": m.source, "settings": _settings_out(m.settings)}
            for path, m in structure.modules.items()
        },
        "tensors": {
            name: {"names": t.names, "weight": t.is_weight, "memory_of": t.memory_of}
            | ({"shard": astuple(t.shard)} if t.shard else {})
            for name, t in structure.tensors.items()
        },
    }


def _shard_in(data: Any) -> Shard | None:
    if data is None:
        return None
    shard = Shard(*(tuple(typed(int, size) for size in sizes) for sizes in data))
    sizes = zip(shard.whole, shard.start, shard.shape, strict=True)
    if any(min(start, size) < 0 or (size and start + size > whole) for whole, start, size in sizes):
        raise ValueError
    return shard


def structure_in(data: Any) -> ModelStructure:
    modules = {
        path: ModuleInfo(typed(str, m["class"]), m["source"], _settings_in(m["settings"]))
        for path, m in data["modules"].items()
    }
    tensors = {
        name: TensorInfo(
            tuple(typed(str, n) for n in t["names"]),
            t["weight"],
            t["memory_of"],
            _shard_in(t.get("shard")),
        )
        for name, t in data["tensors"].items()
    }
    return ModelStructure(modules, tensors)


def _name(stored: Stored | None) -> str | None:
    return None if stored is None else stored.digest.hex()


def _site_out(site: Site, trace: Trace) -> dict[str, Any]:
    slots, optimizer = trace.sites[site], trace.optimizers.get(site)
    marked = {"tracked": trace.tracked, "fixed": trace.fixed, "given": trace.given}
    more = {name: [s for s in slots if Key(site, s) in keys] for name, keys in marked.items()}
    return {
        "at": [site.role.name, *site[1:]],
        "tensors": {slot: _name(stored) for slot, stored in slots.items()},
        **{name: value for name, value in (more | {"twins": trace.twins[site]}).items() if value},
        **({"optimizer": _optimizer_out(optimizer)} if optimizer else {}),
        **({"rounds_settings": True} if optimizer and optimizer.rounds_settings else {}),
    }


def _optimizer_out(optimizer: Optimizer) -> list[Any]:
    code, settings = _setting_out(optimizer.code), _settings_out(optimizer.settings)
    return [optimizer.name, optimizer.kind, code, settings]


def _stats_out(stats: OperatorStats) -> dict[str, Any]:
    return {
        "terms": [stats.forward_terms, stats.backward_terms],
        "types": sorted(stats.types),
        "constants": sorted(map(_setting_out, stats.constants), key=str),
        "readings": sorted(map(_setting_out, stats.readings), key=str),
        "did": [name for name in ("drew", "drew_unshared", "compiled") if getattr(stats, name)],
    } | {name: value for name in ("precision", "running_sum") if (value := getattr(stats, name))}


def _stats_in(data: Any) -> OperatorStats:
    return OperatorStats(
        typed(int, data["terms"][0]),
        typed(int, data["terms"][1]),
        running_sum=typed(int, data.get("running_sum", 0)),
        types={typed(str, name) for name in data["types"]},
        constants={*_setting_in(data["constants"])},
        readings={*_setting_in(data["readings"])},
        drew="drew" in data["did"],
        drew_unshared="drew_unshared" in data["did"],
        compiled="compiled" in data["did"],
        precision=data["precision"] if data.get("precision") in limits.UNITS else None,
    )


def step_out(step: Step) -> dict[str, Any]:
    trace, program = step.trace, step.program
    return {
        "device": step.device,
        "precision": step.run.precision,
        "state": [[*entry, _name(stored)] for entry, stored in step.state.arrays.items()],
        "helpers": {name: _settings_out(settings) for name, settings in step.helpers.items()},
        "calls": [[c, by, c not in trace.without_gradients] for c, by in trace.callers.items()],
        "sites": [_site_out(site, trace) for site in trace.sites],
        "draws": [[call, draw.seed, draw.shape] for call, draw in trace.draws],
        "drawn": [
            [seed, drawn.kind, _setting_out(drawn.parameters), _name(drawn.values)]
            for seed, drawn in program.draws.items()
        ],
        "work": [[path, _stats_out(stats)] for path, stats in step.run.stats.items()],
        "constants": [*map(_name, program.constants)],
        "targets": program.targets,
        "program": program.code,
    }


def _call_in(data: Any) -> Call:
    return Call(typed(str, data[0]), typed(int, data[1]))


def _trace_in(data: Any, tensors: Mapping[str, Stored]) -> Trace:
    trace = Trace()
    for listed, by, gradients_on in data["calls"]:
        call, caller = _call_in(listed), None if by is None else _call_in(by)
        # A caller comes before its calls, so that none can be its own.
        if call in trace.callers or (caller and caller not in trace.callers):
            raise ValueError
        trace.callers[call] = caller
        trace.without_gradients |= set() if gradients_on else {call}
    for seen in data["sites"]:
        role, path, number, (passes, turn) = seen["at"]
        site = Site(Role[role], *_call_in([path, number]), (typed(int, passes), typed(int, turn)))
        trace.sites[site] = {
            s: None if n is None else tensors[n] for s, n in seen["tensors"].items()
        }
        trace.twins[site] = dict(seen.get("twins", {}))
        for name in ("tracked", "fixed", "given"):
            getattr(trace, name).update(Key(site, slot) for slot in seen.get(name, ()))
        if "optimizer" in seen:
            name, kind, code, settings = seen["optimizer"]
            trace.optimizers[site] = Optimizer(
                name, kind, _setting_in(code), _settings_in(settings), "rounds_settings" in seen
            )
    for by, seed, shape in data["draws"]:
        draw = Draw(typed(int, seed), tuple(typed(int, size) for size in shape))
        trace.draws.append((None if by is None else _call_in(by), draw))
    return trace


def step_in(number: int, data: Any, tensors: Mapping[str, Stored]) -> Step:
    """Read a step from its JSON. Raises one of Python's own errors if it is no step's."""
    state = {Entry(typed(str, n), typed(str, s)): tensors[name] for n, s, name in data["state"]}
    constants = [tensors[name] for name in data["constants"]]
    drawn = {
        seed: Drawn(kind, _setting_in(parameters), None if name is None else tensors[name])
        for seed, kind, parameters, name in data["drawn"]
    }
    if data["precision"] not in limits.UNITS or not all(constants[i] for i in data["targets"]):
        raise ValueError
    stats = {path: _stats_in(module_stats) for path, module_stats in data["work"]}
    return Step(
        number,
        Snapshot(state),
        {name: _settings_in(settings) for name, settings in data["helpers"].items()},
        _trace_in(data, tensors),
        Run(data["precision"], stats, frozenset()),
        Program(data["program"], constants, tuple(data["targets"]), drawn),
        typed(str, data["device"]),
    )

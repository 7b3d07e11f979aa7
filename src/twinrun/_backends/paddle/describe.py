"""A model's layers and tensors as plain data, with the lines of code behind them."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from paddle import nn

from twinrun._backends.paddle import private
from twinrun._backends.paddle.job import STATISTICS, Job, Layer, layers_of, named_tensors
from twinrun._backends.shared.describing import is_setting, schedule
from twinrun._backends.shared.patching import patched
from twinrun._errors import is_own_code, short_path
from twinrun._opening import Convention
from twinrun._side import ModelStructure, ModuleInfo, TensorInfo

Births = WeakKeyDictionary[Layer, str]

_NAMED_ALIKE = ("training", "p", "negative_slope", "ceil_mode", "groups")


def _is_users(filename: str) -> bool:
    return not (filename.startswith((private.FOLDER, "<frozen")) or is_own_code(filename))


@contextmanager
def noting_births(births: Births) -> Iterator[None]:
    plain = nn.Layer.__init__

    def note(layer: Layer, /, *args: Any, **kwargs: Any) -> None:
        frame: Any = sys._getframe(1)
        while frame and not _is_users(frame.f_code.co_filename):
            frame = frame.f_back
        if frame and type(layer).__hash__ is not None:
            births[layer] = f"{short_path(frame.f_code.co_filename)}:{frame.f_lineno}"
        plain(layer, *args, **kwargs)

    with patched(nn.Layer, "__init__", note):
        yield


def _source(layer: Layer, births: Births) -> str | None:
    """Find a layer's own `forward`, or for one of Paddle's, the line that made it."""
    forward = vars(layer).get("forward") or inspect.getattr_static(type(layer), "forward", None)
    forward = getattr(forward, "dygraph_function", forward)
    code = getattr(inspect.unwrap(forward), "__code__", None) if callable(forward) else None
    if code and _is_users(code.co_filename):
        return f"{short_path(code.co_filename)}:{code.co_firstlineno}"
    return births.get(layer) if type(layer).__hash__ is not None else None


@cache
def plumbing() -> frozenset[str]:
    with private.naming(private.new_names()):
        return frozenset(vars(nn.Layer())) - {"training"}


def _settings(layer: Layer, ported: bool) -> Mapping[str, object]:
    is_standard = type(layer).__module__.startswith("paddle.")
    found = {}
    for name, value in vars(layer).items():
        plain = tuple(value) if isinstance(value, list) else value
        wanted = name not in plumbing() and not name.endswith(("name", "_attr"))
        if wanted and is_setting(name, plain):
            found[name.lstrip("_")] = plain
    return _in_pytorch(found, is_standard) if ported else found


def _in_pytorch(given: Mapping[str, Any], is_standard: bool) -> dict[str, object]:
    """Give the settings of a Paddle layer whose twins in PyTorch are known to mean the same."""
    found = {
        name: value for name, value in given.items() if name in _NAMED_ALIKE or not is_standard
    }
    if "epsilon" in given:
        found["eps"] = given["epsilon"]
    if "momentum" in given and is_standard:
        found["momentum"] = round(1 - given["momentum"], 12)
    if isinstance(given.get("approximate"), bool | str) and is_standard:
        found["approximate"] = "tanh" if given["approximate"] in (True, "tanh") else "none"
    if "exclusive" in given:
        found["count_include_pad"] = not given["exclusive"]
    return found


def structure(job: Job, births: Births) -> ModelStructure:
    modules = {
        path: ModuleInfo(type(layer).__name__, _source(layer, births), _settings(layer, job.ported))
        for path, layer in layers_of(job.model).items()
    }
    names: dict[int, list[str]] = {}
    kinds = {}
    for name, tensor, is_weight in named_tensors(job.model):
        names.setdefault(id(tensor), []).append(name)
        kinds[name] = TensorInfo((), is_weight, frozen=is_weight and tensor.stop_gradient)
    tensors = {group[0]: replace(kinds[group[0]], names=tuple(group)) for group in names.values()}
    return ModelStructure(modules, tensors, {} if job.ported else schedule(job.schedulers))


def conventions(model: Layer) -> dict[str, Convention]:
    found: dict[str, Convention] = {}
    for path, layer in layers_of(model).items():
        prefix = f"{path}." if path else ""
        found |= {prefix + n: Convention((name,), statistic=True) for n, name in STATISTICS.items()}
        if isinstance(layer, nn.Linear):
            found[f"{prefix}weight"] = Convention(("weight",), (1, 0))
        if type(layer).__name__.startswith("InstanceNorm"):
            found[f"{prefix}scale"] = Convention(("weight",))
        if type(layer) is nn.PReLU:
            found[f"{prefix}_weight"] = Convention(("weight",))
    return found

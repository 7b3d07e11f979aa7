"""A model's modules and tensors as plain data, and in PyTorch's terms for a port."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from jax import lax

from twinrun._backends.jax.marks import Called
from twinrun._backends.shared.describing import is_setting
from twinrun._backends.shared.users import is_users_file
from twinrun._compare import paths
from twinrun._errors import short_path
from twinrun._opening import Convention
from twinrun._side import ModuleInfo, Shape

_KINDS = {"Dense": "Linear", "DenseGeneral": "Linear", "LinearGeneral": "Linear"}
_KINDS |= {"Embed": "Embedding", "MultiHeadDotProductAttention": "MultiheadAttention"}
_SETTINGS = {"epsilon": "eps", "eps": "eps", "rate": "p", "p": "p", "strides": "stride"}
_SETTINGS |= {"stride": "stride", "kernel_dilation": "dilation", "feature_group_count": "groups"}
_SETTINGS |= {name: name for name in ("dilation", "groups", "num_groups", "num_heads")}
_WEIGHTS = ("kernel", "scale", "embedding", "weight")
_STATISTICS = {"mean": "running_mean", "var": "running_var"}
_STATISTICS |= {f"batch_state_index[{n}]": name for n, name in enumerate(_STATISTICS.values())}
_STATISTICS |= {n.replace("batch", "ema"): name for n, name in _STATISTICS.items()}


def _standard_kind(module: Any) -> str:
    """Name a module's class if it is one of Flax's or Equinox's layers, or is made of one."""
    homes = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(module).__mro__)
    name = next((name for home, name in homes if home in ("flax", "equinox")), "Module")
    return "" if name == "Module" else name


def _source(module: Any, called: Called | None) -> str | None:
    """Find a module's own `__call__`, or for a library's, the line that calls it."""
    call = module if inspect.isfunction(module) else getattr(type(module), "__call__", None)  # noqa: B004
    code = getattr(inspect.unwrap(call), "__code__", None) if call else None
    if code and is_users_file(code.co_filename):
        return f"{short_path(code.co_filename)}:{code.co_firstlineno}"
    return called.line if called else None


def module_info(module: Any, called: Called | None, ported: bool) -> ModuleInfo:
    held = getattr(module, "__dict__", {}).items()
    public = ((n, v) for n, v in held if not n.startswith("_") and n not in ("name", "parent"))
    plain = ((name, tuple(v) if isinstance(v, list) else v) for name, v in public)
    settings = {name: value for name, value in plain if is_setting(name, value)}
    kind = getattr(module, "__name__", "") if inspect.isfunction(module) else type(module).__name__
    if ported and _standard_kind(module):
        kind, settings = _in_pytorch(module, settings, called.shape if called else ())
    return ModuleInfo(kind, _source(module, called), settings)


def _in_pytorch(module: Any, given: Mapping[str, Any], shape: Shape) -> tuple[str, dict[str, Any]]:
    """Give a layer's class, and the settings whose twins in PyTorch are known to mean the same."""
    kind, is_flax = _standard_kind(module), not hasattr(module, "weight")
    found = {_SETTINGS[name]: value for name, value in given.items() if name in _SETTINGS}
    if kind == "BatchNorm":
        found["momentum"] = round(1 - given["momentum"], 12)
        kind += f"{max(len(shape) - 1 - is_flax, 1)}d"
    elif kind in ("Conv", "ConvTranspose") or hasattr(module, "num_spatial_dims"):
        sizes = _each(module.kernel_size, 1)
        found |= {n: _each(found.get(n), len(sizes)) for n in ("stride", "dilation")}
        lengths = shape[-1 - len(sizes) : -1] if is_flax else shape[-len(sizes) :]
        if "Transpose" not in kind and len(lengths) == len(sizes):
            found["padding"] = _padding(module.padding, lengths, sizes, found)
        kind += f"{len(sizes)}d" * (not kind.endswith("d"))
    return _KINDS.get(kind, kind), found


def _each(value: Any, axes: int) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value or 1,) * axes


def _padding(given: Any, lengths: Shape, sizes: Shape, settings: Mapping[str, Any]) -> object:
    """PyTorch pads both ends alike. With a stride, "SAME" may put more at the far end."""
    if given in ("SAME", "VALID"):
        spans = [(n - 1) * d + 1 for n, d in zip(sizes, settings["dilation"], strict=True)]
        pads = lax.padtype_to_pads(lengths, spans, settings["stride"], given)
    else:
        pads = [(each,) * 2 if isinstance(each, int) else each for each in _each(given, len(sizes))]
    is_even = not isinstance(given, str) or given in ("SAME", "VALID")
    is_even = is_even and all(low == high for low, high in pads) and given != 0
    return tuple(int(low) for low, _ in pads) if is_even else given or (0,) * len(sizes)


def convention(name: str, module: Any, shape: Shape) -> Convention | None:
    """Say how a tensor of a standard layer is written in PyTorch. `name` is from the layer on."""
    kind, rank = _standard_kind(module), len(shape)
    if kind == "BatchNorm" and name in _STATISTICS:
        return Convention((_STATISTICS[name],), statistic=True)
    if not kind or name not in (*_WEIGHTS, "bias"):
        return None
    if name == "bias":
        return Convention((name,), shape=(math.prod(shape),) if "Norm" not in kind else None)
    spatial = tuple(range(rank - 2))
    if name == "weight" and "ConvTranspose" in kind:
        return Convention((name,), (1, 0, *range(2, rank)), flipped=tuple(range(2, rank)))
    if name != "kernel":
        return Convention(("weight",))
    if kind == "ConvTranspose" and not module.transpose_kernel:
        return Convention(("weight",), (rank - 2, rank - 1, *spatial), flipped=spatial)
    if "Conv" in kind:
        return Convention(("weight",), (rank - 1, rank - 2, *spatial))
    inputs = len(_each(getattr(module, "axis", 1), 1))
    matrix = math.prod(shape[inputs:]), math.prod(shape[:inputs])
    return Convention(("weight",), (*range(inputs, rank), *range(inputs)), matrix)


def rank_in_layer(name: str) -> int:
    """Order a layer's tensors as PyTorch does, where JAX sorts them by name."""
    return [*_WEIGHTS, paths.last(name)].index(paths.last(name)) // len(_WEIGHTS)

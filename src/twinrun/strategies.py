"""Hypothesis strategies: tensors, and the devices and variants that this machine has."""

try:
    from twinrun._backends.torch.strategies import (
        devices,
        dtypes,
        layouts,
        shapes,
        tensors,
        variants,
    )
except ModuleNotFoundError as _error:
    if _error.name not in ("hypothesis", "torch"):
        raise
    raise ModuleNotFoundError(
        f"twinrun.strategies needs {_error.name}. Install it with `pip install {_error.name}`.",
        name=_error.name,
    ) from None

__all__ = ["devices", "dtypes", "layouts", "shapes", "tensors", "variants"]

"""A large tensor that stays on its GPU, in the place of the array that a hook would be shown."""

from abc import ABC, abstractmethod
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from twinrun._side import Array, Shape, Stored


class OnDevice(NDArrayOperatorsMixin, ABC):
    """A tensor that is hashed, kept and measured on its GPU. Other uses copy it to the host."""

    shape: Shape
    dtype: np.dtype[Any]

    @abstractmethod
    def digest(self) -> bytes: ...

    @abstractmethod
    def is_finite(self) -> bool: ...

    @abstractmethod
    def kept(self, digest: bytes) -> Stored | None:
        """A copy on the device, if that has room to spare."""

    @abstractmethod
    def norms(self, reference: Any, block: int) -> Array | None:
        """Give each block's sums of squares of its error and of `reference`, then their peaks.

        None if `reference` lies elsewhere.
        """

    @abstractmethod
    def _copy_to_host(self) -> Array: ...

    @cached_property
    def _host(self) -> Array:
        return self._copy_to_host()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return (np.array if copy else np.asarray)(self._host, dtype)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        arrays = (np.asarray(value) if isinstance(value, OnDevice) else value for value in inputs)
        return getattr(ufunc, method)(*arrays, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        return self._host[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # through NumPy's other protocols, bfloat16 would lose its type
            raise AttributeError(name)
        return getattr(self._host, name)

"""PyTorch's tensors, from the calls that a pickle records for them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from twinrun._backends.checkpoints.elements import unpacked_float4
from twinrun._backends.checkpoints.failures import lazily, require
from twinrun._backends.checkpoints.spans import Span
from twinrun._backends.checkpoints.tree import Node, plain
from twinrun._backends.checkpoints.unpickling import Call, Global, as_span
from twinrun._dtypes import named_type
from twinrun._errors import UsageError
from twinrun._side import Array
from twinrun._weights import Entry, Quantized

_STORAGES = {
    **{"Double": "f8", "Float": "f4", "Half": "f2", "BFloat16": "bfloat16", "Bool": "?"},
    **{"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1", "Untyped": "u1"},
    **{"ComplexDouble": "c16", "ComplexFloat": "c8"},
    **{"QInt8": "i1", "QInt32": "i4", "QUInt8": "u1", "QUInt4x2": "u1", "QUInt2x4": "u1"},
}
_FLOAT4 = "float4_e2m1fn_x2"
_STAND_INS = {
    _FLOAT4: np.dtype("u1"),
    "complex32": np.dtype(("f2", 2)),
    "bits16": np.dtype("u2"),
    **{f"bits{form}": np.dtype("u1") for form in ("8", "1x8", "2x4", "4x2")},
}
# A sparse tensor is made dense, and a broadcast one contiguous, up to so many elements.
_MOST_FILLED_IN = 1 << 28


@dataclass(frozen=True, eq=False)
class Storage:
    """The elements that tensors are views of."""

    key: str
    kind: str  # as in FloatStorage
    span: Callable[[], Span]
    is_swapped: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return storage_type(self.kind)


def storage_type(kind: str) -> np.dtype[Any]:
    return named_type(_STORAGES[kind.removesuffix("Storage")])


class Tensors:
    """Explains the calls of `torch._utils`. Each method takes the arguments of its function.

    Args:
        embedded: Gives the storage in the bytes that `pickle.dump` writes for one.
    """

    def __init__(self, path: Path, embedded: Callable[[Span], Storage]) -> None:
        self._path = path
        self.makers: dict[str, Callable[..., Any]] = {
            "torch._utils._rebuild_tensor": self._dense,
            "torch._utils._rebuild_tensor_v2": self._dense,
            "torch._utils._rebuild_tensor_v3": self._of_newer_type,
            "torch._utils._rebuild_qtensor": self._quantized,
            "torch._utils._rebuild_sparse_tensor": self._sparse,
            "torch._utils._rebuild_nested_tensor": self._nested,
            "torch._utils._rebuild_meta_tensor_no_storage": self._meta,
            "torch.storage._load_from_bytes": lambda raw: embedded(as_span(path, raw)),
        }

    def whole(self, storage: Storage) -> Entry:
        return Entry(lazily(self._path, lambda: storage.span().array().view(storage.dtype)))

    def _storage(self, storage: Any) -> Storage:
        found: Storage = self._made(storage) if isinstance(storage, Call) else storage
        return found

    def _made(self, call: Call) -> Any:
        return self.makers[call.name](*call.args)

    def _values(self, tensor: Any) -> Array:
        return np.asarray(self._made(tensor).read() if isinstance(tensor, Call) else tensor)

    def _view(
        self, storage: Any, offset: int, shape: Any, strides: Any, dtype: Any = None
    ) -> Array:
        storage = self._storage(storage)
        dtype = storage.dtype if dtype is None else dtype
        shape, size = sizes(shape), dtype.itemsize
        if 0 in shape:
            return np.empty(shape, dtype)
        reach = 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
        if math.prod(shape) > max(reach, _MOST_FILLED_IN):
            raise UsageError(
                f"{self._path} holds a tensor that is broadcast to over {_MOST_FILLED_IN:,} "
                "elements. Leave it out with --ignore."
            )
        raw = storage.span().part(offset * size, reach * size).array()
        array: Array = np.ndarray(shape, dtype, raw.data, 0, [step * size for step in strides])
        return array.byteswap() if storage.is_swapped else np.require(array, requirements="C")

    def _dense(self, storage: Any, offset: int, shape: Any, strides: Any, *more: Any) -> Entry:
        view = partial(self._view, storage, offset, shape, strides)
        # Each storage that pickle.dump has embedded is a file of its own, with keys of its own.
        memory = f"{storage.key, offset, shape, strides}" if isinstance(storage, Storage) else None
        return Entry(lazily(self._path, _with_flags, view, *more[2:3]), memory=memory)

    def _of_newer_type(
        self, storage: Any, offset: int, shape: Any, strides: Any, *more: Any
    ) -> Entry:
        name = more[2].short
        try:
            dtype = _STAND_INS[name] if name in _STAND_INS else named_type(name)
        except TypeError:
            why = f"it is of the type {name}, which twinrun does not know"
            return Entry(self.whole(self._storage(storage)).read, unread=why)
        view = partial(self._view, storage, offset, shape, strides, dtype)
        if name == _FLOAT4:
            return Entry(lazily(self._path, lambda: unpacked_float4(view())))
        return Entry(lazily(self._path, _with_flags, view, *more[3:4]))

    def _quantized(self, storage: Any, offset: int, shape: Any, strides: Any, *more: Any) -> Any:
        storage, (_, scale, zero, *axis) = self._storage(storage), more[0]
        if "x" in storage.kind:  # several elements to a byte
            grid = [("scale", scale), ("zero_point", zero), ("shape", shape), ("offset", offset)]
            return Node(self.whole(storage), grid)

        def dequantized() -> Array:
            codes = self._view(storage, offset, shape, strides)
            along = [-1 if [n] == axis else 1 for n in range(codes.ndim)]
            step, centre = (self._values(part).reshape(along) for part in (scale, zero))
            return np.asarray((codes - centre.astype(np.float64)) * step, np.float32)

        kind = storage.kind.removesuffix("Storage").lower()
        return Entry(lazily(self._path, dequantized), quantized=Quantized(kind))

    def _sparse(self, layout: Call, content: tuple[Any, ...]) -> Any:
        require(self._path, "torch")
        from twinrun._backends.torch import sparse

        name = layout.args[0].removeprefix("torch.")
        count = 2 if name == "sparse_coo" else 3
        shape = sizes(content[count])

        def part(take: Callable[[Any], Array]) -> Entry:
            def read() -> Array:
                return take(sparse.rebuilt(name, [*map(self._values, content[:count])], shape))

            return Entry(lazily(self._path, read))

        if math.prod(shape) <= _MOST_FILLED_IN:
            return part(sparse.dense)
        return {"indices": part(sparse.indices), "values": part(sparse.values), "shape": shape}

    def _nested(self, buffer: Call, *layout: Call) -> list[Entry]:
        storage, start = buffer.args[:2]
        dtype = self._values(buffer).dtype
        return [
            Entry(lazily(self._path, self._view, storage, start + offset, shape, strides, dtype))
            for shape, strides, offset in zip(
                *(self._values(part).tolist() for part in layout), strict=True
            )
        ]

    def _meta(self, *args: Any) -> Entry:
        return Entry(None, unread="it is on the meta device, so the file has no values for it")

    def wrapper(self, kind: Global, dtype: Global, shape: Any) -> Entry:
        """A subclass that computes its values from other tensors."""
        text = f"{kind.short} of {dtype.short} {sizes(shape)}"
        why = f"it is the tensor subclass {text}, whose values only its own code can give"
        return Entry(plain(self._path, text), unread=why)


def sizes(shape: Any) -> list[int]:
    """A shape, which is pickled as a tuple or as a call of `torch.Size`."""
    return [int(length) for length in (shape.args[0] if isinstance(shape, Call) else shape)]


def _with_flags(view: Callable[[], Array], flags: dict[str, bool] | None = None) -> Array:
    """PyTorch keeps a negation or a conjugate as a flag beside the untouched elements."""
    array, flags = view(), flags or {}
    array = array.conj() if flags.get("conj") else array
    return -array if flags.get("neg") else array

"""Hash, keep and measure large tensors on their GPU, so that a check need not copy them off it."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import devices
from twinrun._on_device import OnDevice
from twinrun._side import Array, Stored
from twinrun._trace import store

_WORTH_IT = 1 << 16  # elements; for fewer, one copy is quicker than several kernels
_CHUNK = 1 << 22
_FREE_SHARE = 0.5  # of a device's memory is left to the runs, of which one is in float64
_WORDS = {"float64": "int32", "float32": "int32", "float16": "int16", "bfloat16": "int16"}
_TYPES = {getattr(torch, name) for name in _WORDS}

_ASKING_SHARE = 1 / 128  # of it may be taken before the driver, which is slow, is asked again

_kept: weakref.WeakSet["_Kept"] = weakref.WeakSet()
_granted: dict[torch.device, float] = {}  # bytes
_drawn: dict[int, dict[Hashable, Tensor]] = {}  # by the seed of the latest step


@contextmanager
def staying(reference: torch.device) -> Iterator[None]:
    """Let large tensors stay on their device, if the reference runs on a GPU."""
    is_far = reference.type == "cuda" and devices.has_float64(reference)
    try:
        with patched(store, "digest_as_on_device", _digest_on_host) if is_far else nullcontext():
            yield
    finally:
        _drawn.clear()


def stays(tensor: Tensor) -> bool:
    is_large = tensor.is_cuda and tensor.dtype in _TYPES and tensor.numel() >= _WORTH_IT
    return is_large and store.digest_as_on_device is not None


@cache
def _factors(device: torch.device | None) -> Any:
    """Odd random numbers: an array, or a tensor on `device`."""
    if device:
        return torch.from_numpy(_factors(None)).to(device)
    return np.random.default_rng(0).integers(-(1 << 63), 1 << 63, _CHUNK, np.int64) | 1


def _digest(like: Array | OnDevice, words: Any, factors: Any, stack: Callable[..., Any]) -> bytes:
    """Multiply each word of memory by its factor, and add the products modulo 2**64.

    No order of adding changes that sum. One changed word always shows, and several escape with a
    chance of 2**-32 at most.
    """
    chunks = (words[start : start + _CHUNK] for start in range(0, len(words), _CHUNK))
    sums = stack([(chunk * factors[: len(chunk)]).sum() for chunk in chunks]).tolist()
    return store.digest_of_bytes(repr((like.dtype.name, like.shape, sums)).encode())


def _digest_on_host(array: Array) -> bytes | None:
    if array.size < _WORTH_IT or array.dtype.name not in _WORDS:
        return None
    words = np.ascontiguousarray(array).reshape(-1).view(_WORDS[array.dtype.name])
    return _digest(array, words, _factors(None), np.stack)


def _has_room(tensor: Tensor) -> bool:
    """Whether a copy may stay on its device. If not, the earlier ones leave it too."""
    device = tensor.device
    _granted[device] = _granted.get(device, 0) - tensor.nbytes
    if _granted[device] > 0:
        return True
    free, total = _memory(device)
    if free > total * _FREE_SHARE:
        _granted[device] = total * _ASKING_SHARE
        return True
    _drawn.clear()
    host = store.Store()
    while _kept:
        _kept.pop().move_to(host)
    return False


def _memory(device: torch.device) -> tuple[int, int]:
    try:
        return torch.cuda.mem_get_info(device)
    except (AssertionError, AttributeError, RuntimeError):  # some devices cannot tell
        return 1, 1


def drawn_once(seed: int, key: Hashable, draw: Callable[[], Tensor]) -> Tensor:
    """Keep a step's random numbers on their GPU. Drawing them on the CPU is most of a run."""
    if seed not in _drawn:
        _drawn.clear()
    if (numbers := _drawn.setdefault(seed, {}).get(key)) is None:
        numbers = draw()
        if numbers.is_cuda and numbers.numel() >= _WORTH_IT and _has_room(numbers):
            _drawn[seed][key] = numbers
    return numbers


@cache
def _array_type(dtype: torch.dtype, to_host: Callable[[Tensor], Array]) -> np.dtype[Any]:
    return to_host(torch.zeros(1, dtype=dtype, device="cpu")).dtype


class TensorOnDevice(OnDevice):
    def __init__(self, tensor: Tensor, to_host: Callable[[Tensor], Array]) -> None:
        self.tensor, self._to_host = tensor, to_host
        self.shape, self.dtype = tuple(tensor.shape), _array_type(tensor.dtype, to_host)
        self._has_room = _has_room(tensor)

    def digest(self) -> bytes:
        words = self.tensor.contiguous().view(-1).view(getattr(torch, _WORDS[self.dtype.name]))
        return _digest(self, words, _factors(words.device), torch.stack)

    def is_finite(self) -> bool:
        return bool(self.tensor.isfinite().all())

    def any(self) -> bool:
        return bool(self.tensor.any())

    def take(self, indices: Any, axis: int) -> Array:
        rows = self.tensor.index_select(axis, torch.tensor(indices, device=self.tensor.device))
        return (
            cast(Array, TensorOnDevice(rows, self._to_host)) if stays(rows) else self._to_host(rows)
        )

    def kept(self, digest: bytes) -> Stored | None:
        return _Kept(digest, self) if self._has_room else None

    def norms(self, reference: Any, block: int) -> Array | None:
        device = self.tensor.device
        if not isinstance(reference, TensorOnDevice) or reference.tensor.device != device:
            return None
        found = []
        chunks = (t.reshape(-1).split(_CHUNK) for t in (self.tensor, reference.tensor))
        for candidate, exact in zip(*chunks, strict=True):
            both = exact.new_zeros(2, -(-len(exact) // block) * block, dtype=torch.float64)
            both[1, : len(exact)] = exact
            both[0, : len(exact)] = candidate - both[1, : len(exact)]
            both = both.view(2, -1, block)
            found.append(torch.cat([both.square().sum(-1), both.abs().amax(-1)]).T)
        return torch.cat(found).cpu().numpy()

    def _copy_to_host(self) -> Array:
        return self._to_host(self.tensor)


class _Kept:
    """A copy on the device, until that runs short of memory."""

    def __init__(self, digest: bytes, of: TensorOnDevice) -> None:
        self.digest, self.shape, self.dtype, self._to_host = digest, of.shape, of.dtype, of._to_host
        self._place: Tensor | Stored = of.tensor.clone(memory_format=torch.contiguous_format)
        _kept.add(self)

    def move_to(self, host: store.Store) -> None:
        assert isinstance(self._place, Tensor)
        self._place = host.keep(self._to_host(self._place), self.digest)

    def load(self) -> Array:
        if isinstance(place := self._place, Tensor):
            return cast(Array, TensorOnDevice(place, self._to_host))
        return place.load()

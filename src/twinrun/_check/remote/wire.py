"""Calls between two processes, in both directions, over a pair of pipes.

Plain data is copied. What cannot be, such as a hook or an array on disk, stays where it is, and the
other process gets a stand-in whose methods call back.
"""

import io
import itertools
import pickle
import struct
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

import ml_dtypes  # noqa: F401  (gives NumPy the names of its types)
import numpy as np

from twinrun._backends.shared.sending import pickled, received
from twinrun._case import Case
from twinrun._dtypes import named_type
from twinrun._errors import Unavailable, UsageError
from twinrun._side import Array, Failed, Optimizer, Plan, Run, Shape, Snapshot
from twinrun._trace.store import raw_bytes

_LENGTH = struct.Struct("<Q")


class Gone(Exception):
    """The other process has ended."""


class FarFault(Exception):
    """twinrun's own code raised in the other process."""


@dataclass(frozen=True)
class Lent:
    """Stays in this process."""

    value: Any


class Far:
    def __init__(self, peer: "Peer", number: int) -> None:
        self._peer, self._number = peer, number

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._peer.call, self, name)

    def __call__(self, *args: Any) -> Any:
        return self._peer.call(self, "__call__", *args)

    def __del__(self) -> None:
        self._peer.dropped.append(self._number)


class _FarStored(Far):
    def __init__(self, peer: "Peer", number: int, digest: bytes, shape: Shape, dtype: str) -> None:
        super().__init__(peer, number)
        self.digest, self.shape, self.dtype = digest, shape, named_type(dtype)


@dataclass(frozen=True)
class Request:
    target: Any
    method: str
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Reply:
    value: Any = None
    error: tuple[type[Exception], tuple[Any, ...]] | None = None  # its class and arguments

    def result(self) -> Any:
        if self.error:
            raise self.error[0](*self.error[1])
        return self.value


def _array(content: bytes, dtype: str, shape: Shape) -> Array:
    return np.frombuffer(bytearray(content), named_type(dtype)).reshape(shape)


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], peer: "Peer") -> None:
        super().__init__(file, protocol=4)
        self._peer = peer

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Far) and value._peer is self._peer:
            return ("yours", value._number)
        if isinstance(value, Lent):
            is_home = isinstance(value.value, Far) and value.value._peer is self._peer
            return self.persistent_id(value.value) if is_home else ("mine", self._lend(value.value))
        if isinstance(value, _FarStored) or _is_stored(value):
            return ("stored", self._lend(value), value.digest, value.shape, value.dtype.name)
        return ("mine", self._lend(value)) if isinstance(value, Far) else None

    def _lend(self, value: Any) -> int:
        self._peer.lent[number := next(self._peer.numbers)] = value
        return number

    def reducer_override(self, value: Any) -> Any:
        # NumPy's own pickles do not all load in its other versions.
        if isinstance(value, np.ndarray) and value.dtype != object:
            native = value.astype(value.dtype.newbyteorder("="), copy=False)
            return _array, (bytes(raw_bytes(native)), value.dtype.name, value.shape)
        if isinstance(value, Case):
            return received, (sys.path, pickled(value))
        if isinstance(value, Snapshot):
            return Snapshot, (dict(value.arrays), Lent(value.private))
        if isinstance(value, Plan) and value.keep:
            return partial(replace, keep=Lent(value.keep)), (replace(value, keep=None),)
        if isinstance(value, Run) and value.segments:
            return replace(value, segments=None).__reduce__()  # they hold this process's operators
        if isinstance(value, Optimizer) and not isinstance(value.code, str):
            return Optimizer, (value.name, value.kind, repr(value.code), value.settings)
        return NotImplemented


def _is_stored(value: Any) -> bool:
    return hasattr(type(value), "load") and not isinstance(value, type) and hasattr(value, "digest")


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, peer: "Peer") -> None:
        super().__init__(io.BytesIO(content))
        self._peer = peer

    def persistent_load(self, name: Any) -> Any:
        kind, number, *facts = name
        if kind == "yours":
            return self._peer.lent[number]
        return _FarStored(self._peer, number, *facts) if facts else Far(self._peer, number)


class Peer:
    """The other process. `root` is what it may call before it has been lent anything."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], root: Any = None) -> None:
        self.incoming, self._outgoing, self._root = incoming, outgoing, root
        self.lent: dict[int, Any] = {}
        self.dropped: list[int] = []
        self.numbers = itertools.count()

    def send(self, message: Request | Reply) -> None:
        dropped, self.dropped, content = self.dropped, [], io.BytesIO()
        _Pickler(content, self).dump((message, dropped))
        try:
            self._outgoing.write(_LENGTH.pack(content.tell()))
            self._outgoing.write(content.getbuffer())
            self._outgoing.flush()
        except OSError:
            raise Gone from None

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self.incoming.read(size)):
                raise Gone
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def receive(self) -> Request | Reply:
        (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
        found: tuple[Request | Reply, list[int]] = _Unpickler(self._read(size), self).load()
        message, dropped = found
        for number in dropped:
            del self.lent[number]
        return message

    def answer(self, request: Request) -> None:
        target = self._root if request.target is None else request.target
        try:
            self.send(Reply(getattr(target, request.method)(*request.args)))
        except Gone:
            raise
        except Failed as error:
            self.send(Reply(error=(Failed, (error.failure,))))
        except Unavailable as error:
            self.send(Reply(error=(type(error), error.args)))
        except UsageError as error:
            self.send(Reply(error=(UsageError, (str(error),))))
        except Exception as error:
            self.send(Reply(error=(FarFault, ("".join(traceback.format_exception(error)),))))

    def wait(self) -> Any:
        """The result of the latest call. Until it comes, the other's calls are answered."""
        while isinstance(message := self.receive(), Request):
            self.answer(message)
        return message.result()

    def call(self, target: Far | None, method: str, *args: Any) -> Any:
        self.send(Request(target, method, args))
        return self.wait()

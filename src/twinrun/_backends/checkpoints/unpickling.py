"""Read a pickle as inert data: nothing that it names is imported, called or given a state.

Each instruction that would call something leaves a record of the call instead. For that, this
module alone touches the insides of the standard library's unpickler that is written in Python.
"""

import pickle
import pickletools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from twinrun._backends.checkpoints.spans import WORTH_MAPPING, Span
from twinrun._weights import Unsupported

_PYTHON_2 = {"__builtin__": "builtins", "copy_reg": "copyreg"}


@dataclass(frozen=True)
class Global:
    """A class or a function, by its full name."""

    name: str

    @property
    def short(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass(eq=False)
class Call:
    """The object that `callee(*args)` would give, and what the pickle then puts in it."""

    callee: Any
    args: tuple[Any, ...] = ()
    state: Any = field(default=None, repr=False)
    items: list[Any] = field(default_factory=list, repr=False)
    pairs: list[tuple[Any, Any]] = field(default_factory=list, repr=False)

    @property
    def name(self) -> str:
        """The callee's, or nothing if that is itself the result of a call."""
        return self.callee.name if isinstance(self.callee, Global) else ""

    def append(self, item: Any) -> None:
        self.items.append(item)

    add = append

    def extend(self, items: Iterable[Any]) -> None:
        self.items.extend(items)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))


@dataclass(frozen=True)
class Pickle:
    content: Any
    effects: list[Call]  # calls whose results it drops, which would change the content
    rest: Span  # what follows it


def unpickle(span: Span, persistent: Callable[[Any], Any] | None = None) -> Pickle:
    """Read the pickle at the start of a span. Long runs of bytes in it are left there, as spans.

    Args:
        persistent: Gives what stands for an object that is stored outside the pickle.
    """
    with span.open() as file:
        unpickler = _Unpickler(span, file, persistent)
        return Pickle(unpickler.load(), unpickler.effects, span.part(file.tell()))


def is_pickle(span: Span) -> bool:
    """Whether a span starts with a pickle. Protocols 0 and 1 have no mark, and are read through."""
    start = span.head(2)
    if start[:1] == pickle.PROTO:
        return b"\2" <= start[1:] <= bytes([pickle.HIGHEST_PROTOCOL])
    if start[:1] not in (pickle.MARK, pickle.EMPTY_DICT, pickle.EMPTY_LIST, b"c", b"L"):
        return False
    try:
        with span.open() as file:
            return sum(1 for _ in pickletools.genops(file)) > 1
    except (ValueError, MemoryError, OverflowError):
        return False


def as_span(path: Path, content: Any) -> Span:
    """Bytes, in any of the forms that a pickle gives them."""
    if isinstance(content, Span):
        return content
    if isinstance(content, Call) and content.name == "_codecs.encode":  # protocols 0 to 2
        content = content.args[0]
    elif isinstance(content, Call) and content.name in ("builtins.bytes", "builtins.bytearray"):
        return as_span(path, content.args[0] if content.args else b"")
    if not isinstance(content, str | bytes):
        raise TypeError(f"a {type(content).__name__} stands where bytes should")
    return Span.holding(path, content.encode("latin1") if isinstance(content, str) else content)


class _Unpickler(pickle._Unpickler):
    stack: list[Any]
    read: Callable[[int], bytes]
    load_pop: Callable[[], None]

    def __init__(self, span: Span, file: Any, persistent: Callable[[Any], Any] | None) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 kept an array's bytes as text
        self._span, self._file, self._persistent = span, file, persistent
        self._latest = Call(None)
        self.effects: list[Call] = []

    def find_class(self, module: str, name: str) -> Global:
        if module == "joblib.numpy_pickle":
            raise Unsupported(
                f"{self._span.path} is from joblib.dump, which diff does not read. "
                "Save it with pickle.dump."
            )
        return Global(f"{_PYTHON_2.get(module, module)}.{name}")

    def persistent_load(self, key: Any) -> Any:
        if self._persistent is None:
            raise Unsupported(
                f"{self._span.path} refers to objects that are stored outside it. "
                "Name the whole checkpoint that it is a part of."
            )
        return self._persistent(key)

    def _instantiate(self, callee: Any, args: Iterable[Any]) -> None:
        self._latest = Call(callee, tuple(args))
        self.stack.append(self._latest)

    def _call(self) -> None:
        args = self.stack.pop()
        self._instantiate(self.stack.pop(), args)

    def _call_with_keywords(self) -> None:
        keywords, args = self.stack.pop(), self.stack.pop()
        self._instantiate(self.stack.pop(), (*args, keywords))

    def _build(self) -> None:
        state, made = self.stack.pop(), self.stack[-1]
        if not isinstance(made, Call):
            raise pickle.UnpicklingError(f"a {type(made).__name__} is given a state")
        made.state = state if made.state is None else (made.state, state)

    def _pop(self) -> None:
        if self.stack and self.stack[-1] is self._latest:
            self.effects.append(self.stack[-1])
        self.load_pop()

    def _skip_frame(self) -> None:
        """Frames only help to read ahead. Without them, the file's place is the pickle's."""
        self.read(8)

    def _bytes(self, width: int) -> None:
        size = int.from_bytes(self.read(width), "little")
        content = self._span.part(self._file.tell(), size)
        if size < WORTH_MAPPING:
            self.stack.append(self.read(size))
        else:
            self.stack.append(content)
            self._file.seek(size, 1)

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: _call,
        pickle.NEWOBJ_EX[0]: _call_with_keywords,
        pickle.BUILD[0]: _build,
        pickle.POP[0]: _pop,
        pickle.FRAME[0]: _skip_frame,
        pickle.BINBYTES[0]: lambda self: self._bytes(4),
        pickle.BINBYTES8[0]: lambda self: self._bytes(8),
        pickle.BYTEARRAY8[0]: lambda self: self._bytes(8),
    }

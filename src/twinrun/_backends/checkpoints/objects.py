"""What the objects in a pickle stand for, as plain data."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from twinrun._backends.checkpoints import pickled_arrays
from twinrun._backends.checkpoints.failures import lazily
from twinrun._backends.checkpoints.pickled_tensors import Storage, Tensors, sizes
from twinrun._backends.checkpoints.spans import WORTH_MAPPING, Span
from twinrun._backends.checkpoints.tree import Label, Node, Pairs, Scalar, keyed, plain
from twinrun._backends.checkpoints.unpickling import Call, Global, as_span
from twinrun._weights import Entry, Role

_BYTES = ("_codecs.encode", "builtins.bytes", "builtins.bytearray")
_SETS = ("builtins.set", "builtins.frozenset")
_COLLECTIONS = (
    *("builtins.dict", "builtins.list", "builtins.tuple", "torch.Size"),
    *("collections.OrderedDict", "collections.Counter"),
)
# Each gives back its first argument, with a type, a device, a flag or a compiler around it.
_SAME_VALUES = re.compile(
    r"torch\._utils\._rebuild_(parameter|device_tensor_from_\w+|xla_tensor)"
    r"|torch\._dynamo\.eval_frame\.OptimizedModule"
    r"|torch\.jit\._pickle\.(build_\w+list|restore_type_tag)"
)
# Code that was pickled by value. Its bytes hold line numbers, paths and random identifiers.
_CODE = re.compile(
    r"(.*\.)?cloudpickle\..*|dill\._dill\._create_(code|function|type)|marshal\.loads"
)
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_SCRIPTED = "__torch__."


class Meanings:
    """Explains one file's objects to `add_tree`.

    Attributes:
        scripted: The TorchScript classes of the objects that it has met, in their order.
    """

    def __init__(
        self, path: Path, embedded: Callable[[Span], Storage], retyped: pickled_arrays.Retyped
    ) -> None:
        self._path, self._retyped = path, retyped
        self._tensors = Tensors(path, embedded)
        self.scripted: list[str] = []

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Global):
            return value.short  # its module changes with versions, and with how a script is run
        if isinstance(value, Span):
            return Entry(lazily(self._path, value.array))
        if isinstance(value, Storage):
            return self._tensors.whole(value)
        if not isinstance(value, Call):
            raise TypeError(f"it holds a {type(value).__name__}")
        if make := pickled_arrays.maker(value.name):
            return make(self._path, value, self._retyped)
        if rebuild := self._tensors.makers.get(value.name):
            return rebuild(*value.args)
        if _CODE.fullmatch(value.name):
            return self.code([value])
        return self._built_in(value) or self._tensor_subclass(value) or self._object(value)

    def code(self, calls: list[Call]) -> Entry:
        """Calls whose effect is known only by running them. Equal calls have equal effects."""
        why = "it is pickled code, which twinrun never runs"
        return Entry(lazily(self._path, _digest, calls), unread=why)

    def _built_in(self, call: Call) -> Node | None:
        name, args = call.name, call.args
        if name in _BYTES:
            span = as_span(self._path, call)
            return Node(span if span.size >= WORTH_MAPPING else span.head(span.size))
        if name in _SETS:
            return Node(frozenset([*(args[0] if args else ()), *call.items]))
        if name == "torch.device":
            return Node(Label(":".join(map(str, args))))
        if name in ("datetime.date", "datetime.datetime"):
            return Node(_date(as_span(self._path, args[0]).head(10)))
        if name.startswith("pathlib.") and all(isinstance(part, str) for part in args):
            return Node("/".join(args).replace("//", "/"))
        if name.startswith("omegaconf.") and isinstance(call.state, dict):
            return Node(call.state.get("_content", call.state.get("_val")))
        if _SAME_VALUES.fullmatch(name):
            return Node(args[0])
        if name == "copyreg._reconstructor":  # how protocols 0 and 1 make an object
            return Node(replace(call, callee=args[0], args=() if args[2] is None else args[2:]))
        if name in ("copyreg.__newobj__", "copyreg.__newobj_ex__"):
            return Node(replace(call, callee=args[0], args=args[1:]))
        if isinstance(call.callee, Call) and call.callee.name == "dill._dill._load_type":
            return Node(replace(call, callee=Global(f"builtins.{call.callee.args[0]}")))
        match name, args:
            # Paddle writes these two for a tensor that is not in a state dict.
            case ("builtins.tuple", [[str(), tensor]]) | (
                "builtins.eval",
                ["data", {"data": tensor}],
            ):
                return Node(tensor)
        return None

    def _tensor_subclass(self, call: Call) -> Node | None:
        if call.name == "torch._utils._rebuild_parameter_with_state":
            return Node(call.args[0], settings=_attributes(call.args[3]), family="Parameter")
        if not re.fullmatch(r"torch\._?tensor\._rebuild_from_type(_v2)?", call.name):
            return None
        rebuild, kind, args, state = call.args
        tensor: Any = Call(rebuild, args)
        attributes, name = _attributes(state), getattr(kind, "short", "tensor")
        if tensor.name == "torch._utils._rebuild_wrapper_subclass":
            tensor = self._tensors.wrapper(Global(name), *args[1:3])
            local = dict(attributes).get("_local_tensor")
            if name == "DTensor" and _is_whole(local, args[2], dict(attributes)["_spec"]):
                return Node(local)
        return Node(tensor, settings=attributes, family=name)

    def _object(self, call: Call) -> Node:
        kind = Global(call.name).short or "object"
        attributes = _attributes(call.state)
        if call.name.startswith(_SCRIPTED):
            self.scripted.append(call.name)
            return _scripted_module(attributes)
        if call.name == "torch.fx.graph_module.reduce_graph_module":
            return Node(_module(kind, dict(call.args[0])), is_model=True)
        own_class = [("__class__", self._class(call.callee))]
        if (content := _content(call)) is not None:
            # Some dicts keep each item as an attribute too. A state dict's _metadata are versions.
            known = {"_metadata", *(key for key, _ in getattr(content, "children", ()))}
            others = [(key, value) for key, value in attributes if key not in known]
            if call.name == "collections.deque":
                others += [("maxlen", length) for length in call.args[1:]]
            elif call.name == "collections.defaultdict":
                others += [("default_factory", factory) for factory in call.args]
            elif call.name not in _COLLECTIONS:
                has_more = call.args and (call.pairs or call.items)
                others += [*own_class, ("__args__", call.args if has_more else None)]
            return Node(content, settings=others, family=kind)
        if isinstance(call.callee, Global) and not attributes and not call.args:
            return Node(f"{kind}()")
        if not attributes and len(call.args) == 1 and isinstance(call.args[0], Scalar):
            return Node(call.args[0], own_class)  # a member of an enum, or a kind of text
        if all(_is_mapping(dict(attributes).get(part)) for part in _MODULE_PARTS):
            return Node(_module(kind, dict(attributes)), own_class, is_model=True)
        return Node(children=[*keyed(enumerate(call.args)), *attributes, *own_class])

    def _class(self, callee: Any) -> Any:
        """Two classes of different names may well do the same."""
        if not isinstance(callee, Global):
            is_code = isinstance(callee, Call) and _CODE.fullmatch(callee.name)
            return replace(self.code([callee]), role=Role.SETTING) if is_code else callee
        why = f"it is the class {callee.short}, whose code is not in the file"
        return Entry(plain(self._path, callee.short), Role.SETTING, unread=why)


def items_of(mapping: Any) -> list[tuple[Any, Any]]:
    """Give the items of a dict, or of a call that makes one."""
    if not isinstance(mapping, Call):
        return [*mapping.items()]
    given = mapping.args[0] if mapping.args else ()
    if mapping.name == "copyreg._reconstructor":
        given = mapping.args[2]
    start = given.items() if isinstance(given, Mapping) else given
    return [*map(tuple, start if isinstance(given, Mapping | list) else ()), *mapping.pairs]


def _is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) or getattr(value, "name", "") == "collections.OrderedDict"


def _content(call: Call) -> Any:
    """What a collection holds, or None if the object is no collection."""
    if call.name in ("collections.OrderedDict", "collections.defaultdict"):
        return Node(children=keyed(items_of(call)))
    if call.pairs:
        return Node(call.items or None, keyed(call.pairs))
    if call.name == "collections.deque":
        return [*(call.args[0] if call.args else ()), *call.items]
    if call.items:
        return call.items
    if len(call.args) == 1 and isinstance(call.args[0], Mapping):
        return Node(children=keyed(call.args[0].items()))
    if len(call.args) == 1 and (call.name in _COLLECTIONS or isinstance(call.args[0], list)):
        return call.args[0]
    return None


def _attributes(state: Any) -> Pairs:
    """An object's state is its dict, or that and its slots, or whatever it chose."""
    parts = state if isinstance(state, tuple) and len(state) == 2 else (state,)
    if all(part is None or _is_mapping(part) for part in parts):
        pairs = (pair for part in parts if part is not None for pair in items_of(part))
        return keyed(pair for pair in pairs if pair[0] != "_hash")  # it changes with the process
    return [("state", state)]


def _module(kind: str, state: dict[str, Any]) -> Node:
    """A whole `nn.Module`. Its values are what its state dict would hold, under the same names."""
    parts = {part: items_of(state.pop(part)) for part in _MODULE_PARTS}
    unsaved = state.pop("_non_persistent_buffers_set", ())
    unsaved = unsaved.args[0] if isinstance(unsaved, Call) else unsaved
    settings = [pair for pair in parts["_buffers"] if pair[0] in unsaved]
    if kind == "Sequential":
        settings.append(("_modules", " ".join(name for name, _ in parts["_modules"])))
    for key, value in state.items():
        # Hooks are filed under a number that counts all the hooks of the process.
        if "_hooks" in key and _is_mapping(value):
            value = {number: hook for number, (_, hook) in enumerate(items_of(value))}
        settings.append((key, value))
    saved = [pair for part in parts.values() for pair in part if pair[0] not in unsaved]
    return Node(children=keyed(saved), settings=settings, family="Module")


def _scripted_module(attributes: Pairs) -> Node:
    def is_saved(value: Any) -> bool:
        return isinstance(value, Call) and value.name.startswith((_SCRIPTED, "torch._utils."))

    return Node(
        children=[pair for pair in attributes if is_saved(pair[1])],
        settings=[pair for pair in attributes if not is_saved(pair[1])],
        family="TorchScript",
        is_model=True,
    )


def _date(packed: bytes) -> str:
    """A date, with its time of day if it has one, from the bytes that `datetime` pickles."""
    day = f"{int.from_bytes(packed[:2], 'big'):04}-{packed[2] & 127:02}-{packed[3]:02}"
    hour = ":".join(f"{part:02}" for part in packed[4:7])
    return f"{day} {hour}.{int.from_bytes(packed[7:], 'big'):06}" if hour else day


def _is_whole(local: Any, shape: Any, spec: Call) -> bool:
    """Whether a DTensor's local part is all of it."""
    placements = dict(_attributes(spec.state)).get("placements", ())
    is_dense = getattr(local, "name", "").startswith("torch._utils._rebuild_tensor")
    is_partial = any("Partial" in placement.name for placement in placements)
    return is_dense and not is_partial and sizes(local.args[2]) == sizes(shape)


def _digest(root: Any) -> str:
    """A hash of all that can be reached from inert data."""
    digest, numbers, waiting = xxhash.xxh3_128(), dict[int, int](), [root]
    while waiting:
        value = waiting.pop()
        if isinstance(value, Span | Storage):
            digest.update((value if isinstance(value, Span) else value.span()).array().data)
        elif not isinstance(value, Call | dict | list | tuple | set | frozenset):
            digest.update(f"{value!r},".encode())
        elif id(value) in numbers:
            digest.update(f"@{numbers[id(value)]},".encode())
        else:
            numbers[id(value)] = len(numbers)
            held = vars(value) if isinstance(value, Call) else value
            parts = [*held, *held.values()] if isinstance(held, dict) else [*held]
            digest.update(f"{type(value).__name__}{len(parts)},".encode())
            waiting += parts
    return digest.hexdigest()

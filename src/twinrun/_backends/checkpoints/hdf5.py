"""HDF5 files, with their attributes and with every kind of link followed."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from twinrun._backends.checkpoints import settings
from twinrun._backends.checkpoints.elements import of_bytes, with_lost_type
from twinrun._backends.checkpoints.failures import lazily
from twinrun._backends.checkpoints.spans import Span, is_inside
from twinrun._backends.checkpoints.tree import Label, Node, add_tree, plain
from twinrun._side import Array
from twinrun._weights import Entry, Weights

# A whole model has these beside its weights.
_KERAS_CONFIGS = ("model_config", "training_config")


def open_hdf5(span: Span, stack: ExitStack) -> Weights:
    """Open HDF5 from `span`, which is a whole file or a member of an archive."""
    is_file = span == Span.whole(span.path)
    file = stack.enter_context(h5py.File(span.path if is_file else span.open(), "r"))
    weights = Weights()
    if "vars" in file:
        weights.layout = "Keras 3"
    elif "layer_names" in file.attrs or "model_config" in file.attrs:
        weights.layout = "Keras 2"
    walk = _Walk(span, weights, stack)
    add_tree(weights, span.path, walk.once(file["/"]), walk.meaning, "/")
    return weights


class _Walk:
    def __init__(self, span: Span, weights: Weights, stack: ExitStack) -> None:
        self._span, self._weights, self._stack = span, weights, stack
        self._known: dict[Any, Any] = {}

    def once(self, item: Any) -> Any:
        """One Python object for all the links to an item, by which a cycle shows."""
        return self._known.setdefault(item.id, item)

    def meaning(self, item: Any) -> Node:
        attributes = [(f"@{key}", self._attribute(item, key)) for key in item.attrs]
        if isinstance(item, h5py.Group):
            linked = [(str(key), self._linked(item, key)) for key in item]
            return Node(children=linked, settings=attributes, family="HDF5")
        value = self._dataset(item) if isinstance(item, h5py.Dataset) else str(item.dtype)
        return Node(value, settings=attributes, family="HDF5")

    def _folder(self, item: Any) -> Path:
        is_file = item.file.driver != "fileobj"
        return (Path(item.file.filename) if is_file else self._span.path).parent

    def _other_file(self, item: Any, name: str, inner: str) -> Any:
        """What another file holds, if it does. HDF5 itself would try the working folder too."""
        path = self._folder(item) / name
        path = path if path.exists() else self._folder(item) / Path(name).name
        if not path.is_file() or not h5py.is_hdf5(path):
            return None
        self._weights.companions.add(path)
        return self._stack.enter_context(h5py.File(path, "r")).get(inner)

    def _linked(self, group: Any, key: str) -> Any:
        link = group.get(key, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            if (item := self._other_file(group, link.filename, link.path)) is None:
                return _missing(link.path, link.filename)
            return self.once(item)
        if not isinstance(link, h5py.SoftLink):
            return self.once(group[key])
        try:
            return self.once(group[key])
        except (KeyError, RuntimeError):  # the second for links that lead to each other
            target = plain(self._span.path, link.path)
            return Entry(target, unread=f"it is a link to {link.path}, where nothing is")

    def _attribute(self, item: Any, key: str) -> Any:
        # The name of a layer in Keras 3 is not used in loading, and counts the process's layers.
        is_layer_name = key == "name" and item.name.endswith("/vars")
        value = _plain(item, item.attrs[key])
        if isinstance(value, np.ndarray):
            value = Entry(lazily(self._span.path, np.asarray, value))
        elif isinstance(value, str) and value.startswith("{"):
            value = settings.of_text(value)
        if key in _KERAS_CONFIGS and isinstance(value, dict):
            return Node(settings=[*value.items()], family="Keras")
        is_label = is_layer_name or (self._weights.layout and key in ("backend", "dtype"))
        return Label(value) if is_label else value

    def _dataset(self, item: Any) -> Any:
        path, properties = self._span.path, item.id.get_create_plist()
        for number in range(properties.get_nfilters()):
            if not h5py.h5z.filter_avail(code := properties.get_filter(number)[0]):
                why = f"it is compressed by the filter {code}, which this h5py lacks"
                return Entry(lazily(path, _chunks, item), unread=why)
        for source in item.virtual_sources() if item.is_virtual else ():
            name, inner = source.file_name, source.dset_name
            found = item.file.get(inner) if name == "." else self._other_file(item, name, inner)
            if found is None:  # HDF5 would fill in zeros
                return _missing(inner, name)
        if item.external:
            return self._external(item)
        if item.shape:
            return Entry(lazily(path, lambda: _array(item, item[()])))
        return _plain(item, item[()])

    def _external(self, item: Any) -> Entry:
        """Bare bytes in other files, which HDF5 would look for in the working folder."""
        folder, spans, left = self._folder(item), [], item.nbytes
        for name, start, size in item.external:
            name = os.path.relpath(folder / name, folder)
            if not is_inside(name) or not (folder / name).is_file():
                return Entry(
                    None, unread=f"it is kept in {name}, which is not in the file's folder"
                )
            self._weights.companions.add(folder / name)
            spans.append(Span.whole(folder / name).part(start, min(size, left)))
            left -= spans[-1].size

        def read() -> Array:
            raw = np.concatenate([span.array() for span in spans])
            return _array(item, of_bytes(raw, item.dtype, item.shape))

        return Entry(lazily(self._span.path, read))


def _missing(inner: str, file: str) -> Entry:
    return Entry(None, unread=f"it is {inner} of {file}, which is missing")


def _chunks(item: Any) -> Array:
    places = (item.id.get_chunk_info(n).chunk_offset for n in range(item.id.get_num_chunks()))
    return np.frombuffer(b"".join(item.id.read_direct_chunk(at)[1] for at in places), np.uint8)


def _plain(item: Any, value: Any) -> Any:
    """An attribute or a scalar: None, text, a number or an array."""
    if isinstance(value, h5py.Empty):
        return None
    if isinstance(value, str | bytes | h5py.Reference):
        return _element(item, value)
    array = _array(item, np.asarray(value))
    return array if array.ndim or array.dtype == object else array[()]


def _array(item: Any, array: Array) -> Array:
    if not array.dtype.hasobject:
        return with_lost_type(array)
    found = np.empty(array.size, object)
    for number, element in enumerate(array.flat):
        found[number] = _element(item, element)
    return found.reshape(array.shape)


def _element(item: Any, value: Any) -> Any:
    """Text, a reference, or a record or a row of any length, in a form that `==` compares."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, h5py.RegionReference) and value:
        return item.file[value].name, h5py.h5r.get_region(value, item.id).encode()
    if isinstance(value, h5py.Reference):
        return item.file[value].name if value else ""
    if isinstance(value, np.ndarray | np.void):
        return repr([_element(item, inner) for inner in value.tolist()])
    return value

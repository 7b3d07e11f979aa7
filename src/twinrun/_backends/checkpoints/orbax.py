"""The folders of Orbax, whose arrays TensorStore reads. Neither Orbax nor JAX is needed."""

import json
from functools import reduce
from pathlib import Path
from typing import Any

from twinrun._backends.checkpoints.failures import lazily, reading, require
from twinrun._backends.checkpoints.spans import inside
from twinrun._backends.checkpoints.tree import add_tree
from twinrun._side import Array
from twinrun._weights import Entry, Weights

METADATA = "_METADATA"
_OWN = ("manifest.ocdbt", "d", "array_metadatas", "_sharding", "_strings.json", METADATA)


def is_part(path: Path, folder: Path) -> bool:
    """Whether Orbax has written a file, as a part of the checkpoint in this folder."""
    if not path.is_relative_to(folder):
        return False
    first = path.relative_to(folder).parts[0]
    is_array = any((folder / first / name).is_file() for name in (".zarray", "zarr.json"))
    return first in _OWN or first.startswith("ocdbt.process_") or is_array


def open_orbax(path: Path) -> Weights:
    """Open a checkpoint by its `_METADATA`."""
    require(path, "tensorstore")
    with reading(path):
        about, tree = json.loads(path.read_bytes()), dict[str, Any]()
        for leaf in about["tree_metadata"].values():
            keys, kind = [key["key"] for key in leaf["key_metadata"]], leaf["value_metadata"]
            if kind["value_type"] == "string":
                value = json.loads(path.with_name("_strings.json").read_bytes())[".".join(keys)]
            elif kind["skip_deserialize"]:
                continue
            else:
                value = Entry(lazily(path.parent, _array, path, ".".join(keys), about))
            reduce(lambda node, key: node.setdefault(key, {}), keys[:-1], tree)[keys[-1]] = value
        tree |= {name: about[name] for name in ["custom_metadata"] if about.get(name)}
        add_tree(weights := Weights(layout="Flax"), path, _unboxed(tree), lambda value: value)
    return weights


def _unboxed(tree: dict[str, Any]) -> dict[str, Any]:
    """Leave out the box around each of NNX's variables."""
    inner = {k: _unboxed(node) if isinstance(node, dict) else node for k, node in tree.items()}
    return {
        k: n["value"] if isinstance(n, dict) and [*n] == ["value"] else n for k, n in inner.items()
    }


def is_json(path: Path) -> bool:
    """Whether it is what `JsonSave` writes."""
    return path.name == "metadata" and (path.parent.parent / "_CHECKPOINT_METADATA").is_file()


def _array(path: Path, name: str, about: dict[str, Any]) -> Array:
    import tensorstore

    store: dict[str, Any] = {"driver": "file", "path": f"{path.parent.resolve()}/"}
    if about.get("use_ocdbt", path.with_name("manifest.ocdbt").exists()):
        store = {"driver": "ocdbt", "base": store, "path": name}
    else:
        header = "zarr.json" if about.get("use_zarr3") else ".zarray"
        store["path"] = str(inside(path, f"{name}/{header}").parent.absolute())
    spec: dict[str, Any] = {
        "driver": "zarr3" if about.get("use_zarr3") else "zarr",
        "kvstore": store,
    }
    # Where every chunk is stored, one that is missing is damage, and no block of zeros.
    spec["fill_missing_data_reads"] = not about.get("store_array_data_equal_to_fill_value")
    array: Array = tensorstore.open(spec, open=True, read=True).result().read().result()
    return array

"""The folders of Orbax, whose arrays TensorStore reads. Neither Orbax nor JAX is needed."""

import json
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
        about, weights = json.loads(path.read_bytes()), Weights(layout="Flax")
        for leaf in about["tree_metadata"].values():
            stored, kind = (
                ".".join(key["key"] for key in leaf["key_metadata"]),
                leaf["value_metadata"],
            )
            name = stored.removesuffix(".value")  # the box around each of NNX's variables
            if kind["value_type"] == "string":
                texts = json.loads(path.with_name("_strings.json").read_bytes())
                add_tree(weights, path, {name: texts[stored]}, lambda value: value)
            elif not kind["skip_deserialize"]:
                weights.add(name, Entry(lazily(path.parent, _array, path, stored, about)))
        if custom := about.get("custom_metadata"):
            add_tree(weights, path, {"custom_metadata": custom}, lambda value: value)
    return weights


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

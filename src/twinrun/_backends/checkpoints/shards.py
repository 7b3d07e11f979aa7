"""Sets of shards, with an index or without."""

from collections.abc import Callable, Sequence
from pathlib import Path

from twinrun._backends.checkpoints import settings
from twinrun._errors import UsageError
from twinrun._weights import Role, Unsupported, Weights


def read_index(index: Path) -> dict[str, list[str]] | None:
    """The names that each shard holds, or None if the file is no index."""
    try:
        places = settings.read_json(index)["weight_map"].items()
    except (Unsupported, KeyError, TypeError, AttributeError):
        return None
    shards: dict[str, list[str]] = {}
    for name, place in places:
        for shard in place if isinstance(place, list) else [place]:  # Keras may list several
            shards.setdefault(str(shard), []).append(name)
    return shards


def open_shards(paths: Sequence[Path], open_file: Callable[[Path], Weights]) -> Weights:
    """Open all that the shards hold, whether an index lists it or not."""
    weights = Weights(companions={*paths})
    for path in paths:
        shard = open_file(path)
        for name, entry in shard.entries.items():
            # Each shard repeats the metadata, and how they are split is no part of the model.
            if name not in weights.entries or entry.role is Role.VALUE:
                weights.add(name, entry)
        weights.families |= shard.families
        weights.companions |= shard.companions
        weights.layout = weights.layout or shard.layout
    return weights


def check_index(index: Path, shard: Path, names: Sequence[str], weights: Weights) -> Weights:
    """Give back the shard's weights, if they are all that the index says."""
    groups = {"/" + name.rpartition("/")[0] for name in weights.entries}  # Keras lists these
    if lost := [name for name in names if name not in weights.entries and name not in groups]:
        raise UsageError(
            f"{index} says that {shard.name} holds {lost[0]}, and it does not. "
            "Copy the index and its shards from one checkpoint."
        )
    return weights

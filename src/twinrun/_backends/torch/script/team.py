"""A script's ranks. They agree through the group's store, and add nothing to its collectives."""

import os

from torch import distributed

from twinrun._backends.torch.sharding import group_store


def has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _from_launcher(name: str, default: int) -> int:
    """A cluster may set RANK for a whole host, and only a launcher sets LOCAL_RANK."""
    text = os.environ.get(name, "") if "LOCAL_RANK" in os.environ else ""
    return int(text) if text.isascii() and text.isdigit() else default


class Team:
    """A script that forgot to make its group still has the ranks that its launcher gave it."""

    @property
    def rank(self) -> int:
        return distributed.get_rank() if has_group() else _from_launcher("RANK", 0)

    @property
    def size(self) -> int:
        return distributed.get_world_size() if has_group() else _from_launcher("WORLD_SIZE", 1)

    @property
    def has_group(self) -> bool:
        return has_group()

    def first_offer(self, name: str, offer: str) -> str:
        if not has_group():
            return offer
        return str(group_store().compare_set(f"twinrun/{name}", "", offer).decode())

    def of_rank_zero(self, name: str, offer: str) -> str:
        if not (has_group() and self.rank):
            return self.first_offer(name, offer)
        return str(group_store().get(f"twinrun/{name}").decode())

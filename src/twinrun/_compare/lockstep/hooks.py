"""Hooks that record a run, or feed it from a recording."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from twinrun._compare.lockstep.finite import is_bad, matters
from twinrun._side import Array, Call, Draw, Key, Role, Seen, Site, Stored
from twinrun._trace.store import Keeper, Store, digest
from twinrun._trace.trace import Source, Trace


class _Digests(Mapping[str, bytes]):
    """The digests of some arrays, each taken when it is first asked for."""

    def __init__(self, arrays: Mapping[str, Array | None]) -> None:
        self._arrays = {slot: array for slot, array in arrays.items() if array is not None}
        self._known: dict[str, bytes] = {}

    def __getitem__(self, slot: str) -> bytes:
        if slot not in self._known:
            self._known[slot] = digest(self._arrays[slot])
        return self._known[slot]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


class Listener:
    """Notes the calls and draws of a run, and leaves it alone."""

    def __init__(self, draws: dict[int, Draw] | None = None, recalls: bool = True) -> None:
        """Unless it `recalls`, the run is known to recompute nothing, so inputs need no digest."""
        self.trace, self._recalls = Trace(), recalls
        self.draws = {} if draws is None else draws  # by the seed that the side would have used
        self._inputs: dict[str, dict[Call, list[bytes]]] = defaultdict(dict)
        self._recalled: set[Call] = set()

    def see(self, site: Site, seen: Seen) -> Mapping[str, Array | None]:
        digests = _Digests(seen.arrays)
        self.trace.tracked.update(Key(site, slot) for slot in seen.tracked)
        self.trace.fixed.update(Key(site, slot) for slot in seen.fixed)
        if site.role is Role.INPUT:
            # Reentrant checkpointing switches gradients on only when it recomputes.
            off = self.trace.without_gradients
            (off.discard if seen.gradients_on else off.add)(site.call)
        if not seen.again:
            self.trace.twins[site] = seen.twins
            if seen.optimizer:
                self.trace.optimizers[site] = seen.optimizer
            if site.role is Role.INPUT:
                self.trace.callers[site.call] = seen.caller
                self._inputs[site.path][site.call] = [*digests.values()] if self._recalls else []
        return self._answer(site, seen, digests)

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        return {}

    def recall(self, path: str, inputs: Mapping[str, Array]) -> Call | None:
        calls, self.trace.recomputes = self._inputs[path], True
        wanted = [digest(array) for array in inputs.values()]
        alike = [call for call, digests in calls.items() if digests == wanted] or list(calls)
        # Backward recomputes the latest calls first.
        waiting = [call for call in alike if call not in self._recalled] or alike
        self._recalled.update(waiting[-1:])
        return waiting[-1] if waiting else None

    def draw(self, call: Call | None, requested: Draw, fresh: bool) -> Draw:
        if fresh:
            self.trace.draws.append((call, requested))
        return self.draws.get(requested.seed, requested)


class Recorder(Listener):
    """Keeps every tensor.

    Args:
        store: Where they go.
        inner: Takes those inside the model. It may drop values, so results are screened for NaN.
        after: Takes what the step leaves, for the next snapshot to find.
    """

    def __init__(
        self, store: Keeper, inner: Keeper | None = None, after: Keeper | None = None
    ) -> None:
        super().__init__()
        self._store, self._inner, self._after = store, inner, after or store

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        if seen.again:
            return {}
        self.trace.sites.setdefault(site, {})  # also a call with no tensor for an input
        if seen.partial:
            return {}
        store = self._inner if self._inner and self.trace.is_inner(site) else self._store
        store = self._after if site.role in (Role.AFTER_UPDATE, Role.FINAL) else store
        for slot, array in seen.arrays.items():
            stored = None if array is None else store.keep(array, digests[slot])
            self.trace.put(Key(site, slot), stored)
            if self._inner and array is not None and matters(self.trace, site, slot):
                self.trace.not_finite |= is_bad(site, array)
        return {}


class Feeder(Listener):
    """Replaces the tensors that have a source in a recording, and keeps the wanted ones."""

    def __init__(
        self,
        recording: Trace,
        sources: Mapping[Key, Source],
        wanted: Collection[Key],
        store: Store,
        draws: dict[int, Draw] | None = None,
        recalls: bool = True,
    ) -> None:
        super().__init__(draws, recalls)
        self._latest: tuple[bytes, Array] | None = None
        self._recording, self.sources, self.wanted = recording, sources, wanted
        self._store = store

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        replacements: dict[str, Array | None] = {}
        for slot, array in seen.arrays.items():
            key = Key(site, slot)
            if key in self.wanted and array is not None and not (seen.again or seen.partial):
                self.trace.put(key, self._keep(key, array))
            if key not in self.sources:
                continue
            stored = self.sources[key].read(self._recording)
            if stored is None:
                replacements[slot] = None
            elif array is None or array.shape == stored.shape:
                # One tensor often passes several boundaries in a row. A side that is given the
                # very same array again need not copy it again.
                if not self._latest or self._latest[0] != stored.digest:
                    self._latest = stored.digest, stored.load()
                replacements[slot] = self._latest[1]
        return replacements

    def _keep(self, key: Key, array: Array) -> Stored:
        return self._store.keep(array)

"""Taps that record a run, or feed it from a recording."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from twinrun._drivers.tapped.finite import is_bad, matters
from twinrun._side import Array, Call, Draw, Key, Role, Seen, Site
from twinrun._trace.store import Keeper, Store, digest
from twinrun._trace.trace import Source, Trace


class Listener:
    """Notes the calls and draws of a run, and leaves it alone."""

    def __init__(self, draws: dict[int, Draw] | None = None) -> None:
        self.trace = Trace()
        self.draws = {} if draws is None else draws  # by the seed that the side would have used
        self._inputs: dict[str, dict[Call, list[bytes]]] = defaultdict(dict)
        self._recalled: set[Call] = set()

    def see(self, site: Site, seen: Seen) -> Mapping[str, Array | None]:
        digests = {slot: digest(a) for slot, a in seen.arrays.items() if a is not None}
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
                self._inputs[site.path][site.call] = list(digests.values())
        return self._answer(site, seen, digests)

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        return {}

    def recall(self, path: str, inputs: Mapping[str, Array]) -> Call | None:
        calls = self._inputs[path]
        wanted = [digest(array) for array in inputs.values()]
        alike = [call for call, digests in calls.items() if digests == wanted] or list(calls)
        # Backward recomputes the latest calls first.
        waiting = [call for call in alike if call not in self._recalled] or alike
        self._recalled.update(waiting[-1:])
        return waiting[-1] if waiting else None

    def draw(self, call: Call | None, own: Draw, fresh: bool) -> Draw:
        if fresh:
            self.trace.draws.append((call, own))
        return self.draws.get(own.seed, own)


class Recorder(Listener):
    """Keeps every tensor. If its store drops the values, it `screens` them for NaN at once."""

    def __init__(self, store: Keeper, screens: bool = False) -> None:
        super().__init__()
        self._store, self._screens = store, screens

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        if not seen.again:
            self.trace.sites.setdefault(site, {})  # also a call with no tensor for an input
        for slot, array in () if seen.again else seen.arrays.items():
            stored = None if array is None else self._store.keep(array, digests[slot])
            self.trace.put(Key(site, slot), stored)
            if self._screens and array is not None and matters(self.trace, site, slot):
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
    ) -> None:
        super().__init__(draws)
        self._recording, self._sources, self._wanted = recording, sources, wanted
        self._store = store

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        replacements: dict[str, Array | None] = {}
        for slot, array in seen.arrays.items():
            key = Key(site, slot)
            if key in self._wanted and array is not None and not seen.again:
                self.trace.put(key, self._store.keep(array, digests[slot]))
            if key not in self._sources:
                continue
            stored = self._sources[key].read(self._recording)
            if stored is None:
                replacements[slot] = None
            elif array is None or array.shape == stored.shape:
                replacements[slot] = stored.load()
        return replacements

"""The hook that holds the candidate in lockstep: compare each tensor, then replace it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twinrun._compare.lockstep.calls import Calls, MakeCalls
from twinrun._compare.lockstep.hooks import Listener
from twinrun._compare.lockstep.results import Results
from twinrun._compare.pairing import Pairing
from twinrun._compare.slots import pair_slots, same_kind
from twinrun._side import (
    AFTERWARDS,
    GRADIENT_OF,
    VALUE_OF,
    WEIGHT_GRADIENTS,
    Array,
    Call,
    Draw,
    Key,
    ModelStructure,
    Role,
    Seen,
    Site,
    Stored,
)
from twinrun._trace.store import Keeper
from twinrun._trace.trace import Source, Trace


@dataclass(frozen=True)
class Scope:
    """Where one trial compares and replaces."""

    depth: int | None = None
    opaque: frozenset[str] = frozenset()  # modules whose insides are left alone
    kept: frozenset[str] = frozenset()  # modules inside those that stay hooked
    watched: frozenset[Call] = frozenset()  # calls inside those whose outputs are only compared
    steered: bool = True  # backward passes are compared one by one, and replaced
    bridged: frozenset[Key] = frozenset()
    inputs_after: bool = False
    loss_moved: bool = False  # only one side takes its loss from the model's outputs
    untouched: bool = False  # nothing is replaced, and there is no update
    backward: bool = True  # False lets a side leave it out
    passive: bool = False  # nothing is replaced, and no hook enters the graph


UNTOUCHED = Scope(depth=0, untouched=True)
UNTOUCHED_FORWARD = Scope(depth=0, untouched=True, backward=False)


@dataclass(frozen=True)
class Comparison:
    """One of the candidate's tensors beside the reference's. None is one that is absent."""

    key: Key
    source: Source
    reference: Stored | None
    candidate: Stored | None
    order: int
    fixed: bool = False  # it could not be replaced, so its error may be inherited

    @property
    def identical(self) -> bool:
        return (self.reference and self.reference.digest) == (
            self.candidate and self.candidate.digest
        )


class Follower(Listener):
    def __init__(
        self,
        reference: Trace,
        structure: ModelStructure,
        pairing: Pairing,
        scope: Scope,
        store: Keeper,
        draws: dict[int, Draw],
        taped: bool,
        calls: MakeCalls = Calls,
    ) -> None:
        super().__init__(draws)
        self._taped, self._zeroed = taped, False
        self._reference, self._structure, self._pairing = reference, structure, pairing
        self._scope, self._store = scope, store
        self.calls = calls(reference, self.trace, pairing)
        self.shared: set[Call] = set()  # the reference's calls that are boundaries in this trial
        self.sources: dict[Key, Source] = {}
        self.forced: dict[Key, Source] = {}
        self.comparisons: list[Comparison] = []
        self.misfits: list[Comparison] = []  # outputs of another shape, or absent
        self.learning: set[str] = set()  # the candidate's weights that got a gradient
        self.lone_results: list[Key] = []  # of a part of the batch, with no rows to stand beside
        self.skipped = 0
        self.passes = 0
        self.loss_moved, self._results = scope.loss_moved, Results(reference)
        self._seen = 0
        self._input_slots: dict[Site, list[str]] = {}
        self._watched: set[Call] = set()
        self._partial: set[Site] = set()

    @property
    def steered(self) -> bool:
        return self._scope.steered and self.calls.in_step and not self._scope.untouched

    def draw(self, call: Call | None, requested: Draw, fresh: bool) -> Draw:
        if fresh and requested.seed not in self.draws:
            self.draws[requested.seed] = self.calls.draw(call, requested)
        return super().draw(call, requested, fresh)

    def _answer(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Mapping[str, Array | None]:
        self._seen += 1
        if not (seen.again or site in self._partial):
            self.sources.update((Key(site, slot), s) for slot, s in self._bind(site, seen, digests))
            self._note_lone_results(site, seen)
        if seen.partial:
            self._partial.add(site)
        replacements: dict[str, Array | None] = {}
        for slot, array in seen.arrays.items():
            key = Key(site, slot)
            if (source := self.sources.get(key)) is None:
                continue
            reference = source.read(self._reference)
            same = (reference and reference.digest) == digests.get(slot)
            if not (seen.again or seen.partial) and self._is_judged(site):
                candidate = None
                if array is not None and (reference or not self._is_our_zero(site, array)):
                    candidate = reference if same else self._store.keep(array, digests[slot])
                fixed = slot in seen.fixed
                self.comparisons.append(
                    Comparison(key, source, reference, candidate, self._seen, fixed)
                )
            idle = self._scope.untouched or self._scope.passive or self.calls.reference_is_split
            idle |= self.loss_moved and self._results.are_at(source.key.site)
            idle |= site.role is Role.OUTPUT and source.key.site.call in self._watched
            if idle or slot in seen.fixed or site.role in _NEVER_REPLACED:
                continue
            self.forced[key] = source
            if self._taped and site.role is Role.OUTPUT:
                self._spare_if_passed_on(key, source)
            if not same:
                replacements[slot] = reference.load() if reference else self._nothing(site, array)
        return replacements

    def _spare_if_passed_on(self, key: Key, source: Source) -> None:
        """A script keeps the very tensor that a module gives back, so its tape is not fed there."""
        cand_site, ref_site = (Site(Role.INPUT, *k.site.call) for k in (key, source.key))
        inputs = self._reference.sites.get(ref_site, {})
        output = self._reference.get(source.key)
        same = {
            slot
            for slot, stored in inputs.items()
            if stored and output and stored.digest == output.digest
        }
        for slot in self._input_slots.get(cand_site, ()) if same else ():
            if (fed := self.sources.get(Key(cand_site, slot))) and fed.key.slot in same:
                self.forced.pop(Key(cand_site, slot), None)
                self.forced.pop(key, None)

    def _note_lone_results(self, site: Site, seen: Seen) -> None:
        """One number beside other results is a part's own loss, and cannot be the whole's."""
        if site.role is not Role.OUTPUT or self.calls.in_step or self.trace.callers[site.call]:
            return
        lone = {s: a for s, a in seen.arrays.items() if Key(site, s) not in self.sources}
        others = len(lone) < len(seen.arrays)
        for slot, array in lone.items():
            if array is not None and array.size > others:
                self.lone_results.append(Key(site, slot))

    def _nothing(self, site: Site, gradient: Array | None) -> Array | None:
        """What takes the place of a gradient that the reference lacks.

        Backward skips what follows a None. A script's tape would then lack those operators, and
        when it is played with fewer hooks, the fault would be gone.
        """
        if not self._taped or gradient is None or site.role is Role.APPLIED_GRADIENT:
            return None
        self._zeroed |= bool(gradient.any())
        return np.zeros_like(gradient)

    def _is_our_zero(self, site: Site, gradient: Array) -> bool:
        return self._zeroed and site.role in WEIGHT_GRADIENTS and not gradient.any()

    def takes_another_output(self) -> bool:
        outputs = ((c.source.key, c.candidate) for c in self.comparisons)
        return self.steered and not self.loss_moved and self._results.are_used_otherwise(outputs)

    def _is_judged(self, site: Site) -> bool:
        link = self._pairing.tensors.get(site.path) if site.role in _OF_WEIGHTS else None
        return link is None or link.judged

    def _bind(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Iterator[tuple[str, Source]]:
        if site.role in GRADIENT_OF:
            return self._bind_boundary(site, seen, digests)
        if site.role in VALUE_OF:
            return self._bind_gradient(site, seen)
        if site.role in _OF_WEIGHTS:
            return self._bind_weight(site, seen)
        self.passes += site.role is Role.LOSS
        wanted = Role.LOSS if self.steered else Role.TOTAL_LOSS
        slots = self._reference.sites.get(site, {}) if site.role is wanted else {}
        return ((slot, Source((Key(site, slot),))) for slot in slots if slot in seen.arrays)

    def _bind_boundary(
        self, site: Site, seen: Seen, digests: Mapping[str, bytes]
    ) -> Iterator[tuple[str, Source]]:
        arrays = {slot: array for slot, array in seen.arrays.items() if array is not None}
        if site.role is Role.INPUT:
            self.calls.match(site.call, arrays, digests)
            self._input_slots[site] = [*arrays]
        twin = self.calls.matched.get(site.call)
        if twin and self._is_visible(twin):
            self.shared.add(twin)
        elif twin and twin in self._scope.watched and site.role is Role.OUTPUT:
            self._watched.add(twin)
        else:
            self.skipped += sum(twin is None and array.size > 0 for array in arrays.values())
            return
        ref_site = Site(site.role, *twin)
        reference = self._reference.sites.get(ref_site, {})
        whole = self.calls.is_whole(site.call)
        ends = whole and self._results.are_at(ref_site)
        pairable = self._results.less_lone_loss(ref_site, seen) if ends else (arrays, reference)
        slots = pair_slots(*pairable, self.calls.fits)
        lone = (slot for slot in arrays.keys() ^ reference.keys() if slot.endswith(AFTERWARDS))
        self.skipped += len(arrays) + len(reference) - len(slots) - len([*lone])
        ref_slots = {other: slot for slot, other in slots.items()}
        if ends:
            self.loss_moved |= self._results.has_lone_loss(
                (array for slot, array in arrays.items() if slot in seen.tracked - slots.keys()),
                (Key(ref_site, slot) for slot in reference.keys() - ref_slots.keys()),
            )
        for other, stored in reference.items():
            key, slot = Key(ref_site, other), ref_slots.get(other)
            source = None
            if slot is not None and stored and same_kind(arrays[slot], stored):
                source = self.calls.source(site.call, arrays[slot], key, stored)
            if slot is not None and source:
                self.skipped -= 1
                yield slot, source
            elif site.role is Role.OUTPUT and whole:
                candidate = None if slot is None else self._store.keep(arrays[slot], digests[slot])
                cand_key = Key(site, other if slot is None else slot)
                self.misfits.append(
                    Comparison(cand_key, Source((key,)), stored, candidate, self._seen)
                )

    def _is_visible(self, call: Call) -> bool:
        for outer in self._reference.lineage(call):
            if outer != call and outer.path in self._scope.opaque:
                return False
            if outer.path in self._scope.kept:
                return True
        return True

    def _bind_gradient(self, site: Site, seen: Seen) -> Iterator[tuple[str, Source]]:
        for slot in seen.arrays if self.steered else ():
            value = Key(Site(VALUE_OF[site.role], *site.call), slot)
            if twin := self._gradient_twin(value):
                key = twin._replace(site=twin.site._replace(turn=site.turn))
                yield slot, Source((key,), self.calls.layout_of(self.sources[value]))

    def _gradient_twin(self, value: Key) -> Key | None:
        """The reference's gradient at a boundary, if it stands for the same uses of the tensor."""
        if (source := self.sources.get(value)) is None or source.key not in self._reference.tracked:
            return None
        site = source.key.site
        if site.call in self._watched or (self.loss_moved and self._results.are_at(site)):
            return None
        uses = [Key(value.site, slot) for slot in _twins_of(self.trace, value)]
        ref_uses = _twins_of(self._reference, source.key)
        if {self.sources[use].key.slot if use in self.sources else None for use in uses} != {
            *ref_uses
        }:
            return None
        return Key(Site(GRADIENT_OF[site.role], *site.call), ref_uses[0])

    def _bind_weight(self, site: Site, seen: Seen) -> Iterator[tuple[str, Source]]:
        link = self._pairing.link(site.path, self._structure)
        if site.role in (Role.GRADIENT, Role.APPLIED_GRADIENT) and seen.arrays[""] is not None:
            self.learning.add(site.path)
        if link is None or site.role is Role.BEFORE_UPDATE:
            return
        if site.role in (Role.CARRIED_GRADIENT, Role.GRADIENT) and not self.steered:
            return
        sites = [self.calls.home(site)._replace(path=name) for name in link.names]
        optimizer = self._reference.optimizers.get(sites[0])
        related = bool(optimizer and seen.optimizer and optimizer.kind == seen.optimizer.kind)
        for slot, array in seen.arrays.items():
            if all(slot in self._reference.sites.get(s, ()) for s in sites) and (
                related or not slot
            ):
                source = Source(tuple(Key(s, slot) for s in sites), link.arrange)
                reference = source.read(self._reference)
                if array is None or reference is None or array.shape == reference.shape:
                    yield slot, source

    def expects_gradient(self, key: Key, in_pass: int | None) -> bool:
        twin = self._gradient_twin(key) if self.steered else None
        for site in self._gradient_sites.get(twin.site, ()) if twin else ():
            stored = self._reference.sites[site].get(twin.slot) if twin else None
            if in_pass in (None, site.turn[0]) and stored and stored.load().any():
                return True
        return False

    @cached_property
    def _gradient_sites(self) -> dict[Site, list[Site]]:
        found: dict[Site, list[Site]] = {}
        for site in (site for site in self._reference.sites if site.role in VALUE_OF):
            found.setdefault(site._replace(turn=(0, 0)), []).append(site)
        return found

    def missing_gradients(self) -> frozenset[Key]:
        """Boundaries that a gradient passed in the reference, and none did in the candidate."""
        reached = {c.source.key for c in self.comparisons}
        unreached = {
            Key(site._replace(turn=(0, 0)), slot)
            for site, slots in self._reference.sites.items()
            for slot, stored in slots.items()
            if site.role in VALUE_OF and Key(site, slot) not in reached
            if self.steered and stored and stored.load().any()
        }
        boundaries = (key for key in self.sources if key.site.role in GRADIENT_OF)
        return frozenset(key for key in boundaries if self._gradient_twin(key) in unreached)


_OF_WEIGHTS = (*WEIGHT_GRADIENTS, Role.BEFORE_UPDATE, Role.AFTER_UPDATE, Role.FINAL)
_NEVER_REPLACED = (Role.LOSS, Role.TOTAL_LOSS, Role.FINAL)


def _twins_of(trace: Trace, key: Key) -> list[str]:
    twins = trace.twins.get(key.site, {})
    first = twins.get(key.slot, key.slot)
    return [first, *(slot for slot in twins if twins[slot] == first)]

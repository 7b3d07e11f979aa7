"""One trial of one step: the candidate's run in lockstep with a recording of the reference's."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from twinrun._compare import paths
from twinrun._compare.lockstep.follower import Comparison, Follower, Scope
from twinrun._compare.lockstep.owners import Owners
from twinrun._compare.lockstep.runner import Recording
from twinrun._compare.lockstep.stage import Stage
from twinrun._judge import limits
from twinrun._judge.distance import Norms, is_float, size
from twinrun._judge.ruling import Context, Outcome, Ruling
from twinrun._judge.update import changed_settings, cost_of_rounding
from twinrun._report import Phase
from twinrun._side import VALUE_OF, Array, Entry, Failure, Key, OperatorStats, Role, Run, Stored
from twinrun._trace.store import Store
from twinrun._trace.trace import Source, arranged


@dataclass(frozen=True, eq=False)
class Tensor:
    """A comparison with its place, and once it is judged, its ruling."""

    comparison: Comparison
    phase: Phase
    owner: str | None
    ruling: Ruling = field(default=Ruling(Outcome.ROUNDING))
    wide: tuple[Stored | None, Stored | None] = (None, None)

    @property
    def key(self) -> Key:
        return self.comparison.source.key

    @property
    def group(self) -> tuple[bool, str | None]:
        """Tensors of one group are upcast together."""
        return (True, None) if self.phase is Phase.UPDATE else (False, self.owner)


class Trial:
    """The candidate's run beside a recording. `judge_trial` rules on the tensors that differ."""

    def __init__(
        self,
        stage: Stage,
        scope: Scope,
        recording: Recording,
        keep: Store | None = None,
        made: tuple[Follower, Run] | None = None,
    ) -> None:
        """Run the candidate, unless `made` holds its run already."""
        self.stage, self.scope, self.recording = stage, scope, recording
        self.structure = stage.reference.side.structure
        self.follower, self.run = made or self._follow(keep)
        self.owners = Owners(recording.trace, self.structure, self.follower)
        self.tensors = [Tensor(c, *self.owners.place(c)) for c in self.follower.comparisons]
        if scope.untouched and recording.trace.optimizers:
            self.tensors = [t for t in self.tensors if t.phase is not Phase.UPDATE]
        self.wide_failure: Failure | None = None
        self.by_segments = False  # they have settled every difference, with no run of the step
        self._scales: dict[tuple[Phase, str | None], Norms] = {}

    def _follow(self, keep: Store | None) -> tuple[Follower, Run]:
        stage, scope, runner = self.stage, self.scope, self.stage.candidate
        follower = stage.follower(scope, self.recording)
        stage.progress("the candidate")
        plan = replace(stage.plan(scope, keep), bridged=scope.bridged)
        return follower, runner.side.run(stage.step, runner.state, runner.batch, plan, follower)

    @cached_property
    def narrowed(self) -> bool:
        """Whether the candidate as a whole runs in a type that loses what the reference keeps."""
        return _is_narrower(self.run.precision, self.recording.run.precision) or self._adds_tf32

    def precision_at(self, owner: str | None) -> tuple[float, bool]:
        """Give one module's `precision` and `narrowed`. Its model may be wider than another."""
        runs = self.recording.run, self.run
        reference, candidate = (
            w[owner].precision or r.precision for w, r in zip(self.stats, runs, strict=True)
        )
        narrowed = _is_narrower(candidate, reference) or self._adds_tf32 or self._has_tf32(owner)
        return max(limits.UNITS[reference], limits.UNITS[candidate]), narrowed

    def _has_tf32(self, owner: str | None) -> bool:
        """Whether the candidate's TF32 may reach a module's tensors.

        That the reference is allowed it too gives no floor: cuDNN may pick a kernel without it.
        """
        if not self.uses_tf32 or self.run.precision != "tf32":
            return False
        travels = self.follower.calls.on_ranks or not self.follower.steered
        return travels or "tf32" in self.stats[1][owner].types

    @cached_property
    def _adds_tf32(self) -> bool:
        """Whether the candidate may use TF32 in a module where the reference does not."""
        if not self.uses_tf32 or self.run.precision != "tf32":
            return False
        reference, candidate = (
            {o for o, w in side.items() if "tf32" in w.types} for side in self.stats
        )
        return self.scope.untouched or not candidate <= reference

    @cached_property
    def precision(self) -> float:
        return max(limits.UNITS[run.precision] for run in (self.run, self.recording.run))

    @cached_property
    def uses_tf32(self) -> bool:
        """Whether TF32 is the narrowest type of either side."""
        names = {run.precision for run in (self.run, self.recording.run)}
        return "tf32" in names and names <= {"tf32", "float32", "float64"}

    @cached_property
    def stats(self) -> tuple[dict[str | None, OperatorStats], dict[str | None, OperatorStats]]:
        owners = self.owners
        return owners.reference_stats(self.recording.run.stats), owners.candidate_stats(
            self.run.stats
        )

    @cached_property
    def fed(self) -> dict[Key, Source]:
        """The reference's tensors that the candidate was given, each as its own source."""
        keys = (key for fed in self.follower.forced.values() for key in fed.keys)
        return {
            each: Source((each,)) for key in keys for each in self.follower.calls.on_every_rank(key)
        }

    @cached_property
    def types_to_upcast(self) -> frozenset[str]:
        stats = {**self.recording.run.stats, **self.stage.stats}
        types = {self.run.precision, self.recording.run.precision}
        # In a model that is float64 throughout, a cast to float32 is part of the function.
        if types.union(*(stats[path].types for path in stats if path is not None)) != {"float64"}:
            types = types.union(["float32"], *(module.types for module in stats.values()))
        return frozenset(types)

    @cached_property
    def changed_buffers(self) -> list[str]:
        """The reference's buffers that this step changed."""
        start = self.stage.reference.state.arrays
        return [
            site.path
            for site, slots in self.recording.trace.sites.items()
            if site.role is Role.FINAL
            and (info := self.structure.tensors.get(site.path))
            and not info.is_weight
            and (slots[""] and slots[""].digest) != start[Entry(site.path)].digest
        ]

    def is_wide(self, owner: str | None) -> bool:
        """Whether no type narrower than float32 has a part in a module, on either side."""
        types = {name for side in self.stats for name in side[owner].types}
        return self.precision <= limits.FLOAT32 and types <= {"float32", "float64"}

    def has_travelled(self, tensor: Tensor) -> bool:
        """Whether it is a gradient in which code outside its own module has had a part."""
        reduced = self.follower.calls.on_ranks and tensor.key.site.role is Role.APPLIED_GRADIENT
        return tensor.phase is Phase.BACKWARD and (reduced or not self.follower.steered)

    def drew_unshared(self, tensor: Tensor) -> bool:
        travels = self.has_travelled(tensor) or self.scope.untouched
        all_stats = (
            w for side in self.stats for o, w in side.items() if travels or o == tensor.owner
        )
        return any(stats.drew_unshared for stats in all_stats) or (
            self.stage.repacked and any(w.drew for side in self.stats for w in side.values())
        )

    def module_settings(self, path: str | None) -> tuple[str, ...]:
        twin = self._twins.get(path)
        if path is None or twin is None:
            return ()
        info = self.stage.candidate.side.structure.modules[twin]
        return changed_settings(self.structure.modules[path].settings, info.settings)

    def has_other_constants(self, path: str | None) -> bool:
        """Whether two modules of one kind differ in a setting such as eps, that no bit may show."""
        twin = self._twins.get(path)
        if path is None or twin is None:
            return False
        reference, candidate = (
            self.structure.modules[path],
            self.stage.candidate.side.structure.modules[twin],
        )
        numbers = {name: v for name, v in reference.settings.items() if isinstance(v, float)}
        return reference.kind == candidate.kind and bool(
            changed_settings(numbers, candidate.settings)
        )

    @cached_property
    def _twins(self) -> dict[str | None, str]:
        return {reference: candidate for candidate, reference in self.stage.pairing.modules.items()}

    def optimizer_settings(self, comparison: Comparison) -> tuple[str, ...]:
        reference = self.recording.trace.optimizers.get(comparison.source.key.site)
        candidate = self.follower.trace.optimizers.get(comparison.key.site)
        return (
            changed_settings(reference.settings, candidate.settings)
            if reference and candidate
            else ()
        )

    def _is_suspect(self, tensor: Tensor) -> bool:
        """A change too small to move a bit can still be another formula."""
        if not tensor.comparison.identical:
            return True
        if tensor.phase is not Phase.UPDATE:
            return tensor.key.site.role is Role.OUTPUT and bool(self.module_settings(tensor.owner))
        reference = self.recording.trace.optimizers.get(tensor.key.site)
        return reference != self.follower.trace.optimizers.get(tensor.comparison.key.site)

    @property
    def has_suspects(self) -> bool:
        return any(map(self._is_suspect, self.tensors))

    def suspects(self, only: Collection[tuple[bool, str | None]] | None = None) -> list[Tensor]:
        """Every tensor of the groups in which something differs."""
        groups = {t.group for t in self.tensors if self._is_suspect(t)}
        groups &= groups if only is None else set(only)
        return [t for t in self.tensors if t.group in groups]

    def has_other_settings(self, tensor: Tensor) -> bool:
        reference = self.recording.trace.optimizers.get(tensor.key.site)
        candidate = self.follower.trace.optimizers.get(tensor.comparison.key.site)
        related = reference and candidate and reference.kind == candidate.kind
        return bool(related and self.optimizer_settings(tensor.comparison))

    def before_update(self, comparison: Comparison) -> Array | None:
        source = comparison.source
        if source.key.site.role is Role.FINAL:
            start = self.stage.reference.state.arrays
            parts = [start.get(Entry(key.site.path)) for key in source.keys]
        else:
            keys = (k._replace(site=k.site._replace(role=Role.BEFORE_UPDATE)) for k in source.keys)
            parts = [self.recording.trace.get(key) for key in keys]
        stored = arranged(parts, source.arrange)
        return stored.load() if stored else None

    @cached_property
    def with_converted_weights(self) -> set[str | None]:
        """The modules that use a weight with no twin. It may be made of others, and so rounded."""
        pairing, candidate = self.stage.pairing, self.stage.candidate.side.structure
        linked = {name for link in pairing.tensors.values() for name in link.names}
        found: list[set[str | None]] = []
        for structure, known, trace, twin in (
            (self.structure, linked, self.recording.trace, str),
            (candidate, pairing.tensors, self.follower.trace, pairing.nearest),
        ):
            weights = (
                n for n, info in structure.tensors.items() if info.is_weight and n not in known
            )
            holders = {*map(paths.parent, weights)}
            if self.scope.depth is None:
                holders &= {call.path for call in trace.callers}
            found.append({*map(self.owners.of_module, map(twin, holders))})
        # In 16 bits that allowance would hide an adapter that only one side applies.
        return found[0] & found[1] if self.precision > limits.FLOAT32 else found[0] | found[1]

    def plain_context(self, tensor: Tensor, floors: float) -> Context:
        """What is known without a run in float64."""
        role = tensor.key.site.role
        maker = self.owners.of_weight(tensor.key.site.path) if role is Role.FINAL else tensor.owner
        terms = max(side[maker].forward_terms for side in self.stats)
        if tensor.phase is Phase.BACKWARD:
            terms = max(terms, *(side[maker].backward_terms for side in self.stats))
        if self.has_travelled(tensor):
            floors = max(floors, limits.UNHOOKED_FLOORS)
        constants, update_units = False, 0.0
        if tensor.phase is Phase.UPDATE:
            # State that could not be replaced, or a rate held in a tensor, has its own rounding.
            optimizers = self.recording.trace.optimizers, self.follower.trace.optimizers
            a, b = optimizers[0].get(tensor.key.site), optimizers[1].get(tensor.comparison.key.site)
            constants = bool(a and b and (a.kind, a.settings) != (b.kind, b.settings))
            constants |= self.stats[0][None].readings != self.stats[1][None].readings
            sides = self.stage.reference.side, self.stage.candidate.side
            both = zip(sides, (a, b), strict=True)
            rounds = {s.traits.rounds_settings or bool(o and o.rounds_settings) for s, o in both}
            if a and len(rounds) > 1:
                update_units = cost_of_rounding(a.settings)
        precision, narrowed = self.precision_at(maker)
        is_statistic = tensor.phase is Phase.STATE and tensor.key.site.path in self.changed_buffers
        return Context(
            precision=precision,
            narrowed=narrowed,
            terms=terms,
            floors=floors,
            rounded_constants=constants,
            update_units=update_units,
            terms_size=partial(self.scale, Phase.FORWARD, maker) if is_statistic else Norms,
            swept=self.stage.reference.side.traits.function,
            scale=partial(self.scale, tensor.phase, tensor.owner),
        )

    def scale(self, phase: Phase, owner: str | None) -> Norms:
        """The size of the largest tensor that this module took or made in this phase."""
        if (phase, owner) not in self._scales:
            scale = Norms()
            for stored in self._neighbours[phase, owner]:
                scale = scale.at_least(size(stored.load())) if is_float(stored.dtype) else scale
            self._scales[phase, owner] = scale
        return self._scales[phase, owner]

    @cached_property
    def _neighbours(self) -> dict[tuple[Phase, str | None], list[Stored]]:
        found: dict[tuple[Phase, str | None], list[Stored]] = defaultdict(list)
        for tensor in self.tensors:
            site, stored = tensor.key.site, tensor.comparison.reference
            users = {tensor.owner}
            if site.role in (Role.INPUT, Role.OUTPUT, *VALUE_OF):
                users |= {
                    site.path,
                    self.owners.of_call(self.recording.trace.callers.get(site.call)),
                }
            for user in users if stored else ():
                found[tensor.phase, user] += [stored] if stored else []
        return found


def _is_narrower(candidate: str, reference: str) -> bool:
    return candidate != reference and limits.UNITS[candidate] > min(
        limits.UNITS[reference], limits.FLOAT32 * 2
    )

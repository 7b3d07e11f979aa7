"""Judge a blamed module whole, since a refactor may move a factor across its children (rule 6)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from twinrun._compare.lockstep import scores
from twinrun._compare.lockstep.faults import Fault
from twinrun._compare.lockstep.follower import Scope
from twinrun._compare.lockstep.trial import Trial
from twinrun._report import Phase, module_name
from twinrun._side import Key, Role

_IN_MODEL = (Phase.FORWARD, Phase.BACKWARD)


@dataclass(frozen=True)
class WholeModules:
    """Reviews the faults of a step's main trial.

    Attributes:
        main: That trial.
        retry: Gives the faults of a trial with fewer hooks, or None if that fails.
        cleared: Gains the modules of which only the insides differ.
    """

    main: Trial
    retry: Callable[[Scope], list[Fault] | None]
    cleared: list[str | None]

    def review(self, faults: list[Fault], known: set[str | None]) -> list[Fault]:
        """Run each blamed module with its insides unhooked, from the innermost outwards."""
        main = self.main
        enclosing = {call.path: main.owners.enclosing(call.path) for call in main.follower.shared}
        containers = {outer for outers in enclosing.values() for outer in outers}
        examined = known | {f.owner for f in faults if f.is_faint}
        while True:
            blamed = {f.owner for f in faults if f.phase in _IN_MODEL and f.owner is not None}
            waiting = (blamed & containers) - examined
            now = waiting - {outer for path in waiting for outer in enclosing[path]}
            if not now:
                return faults
            examined |= now
            # A child whose only fault is its weights' gradient may owe that to its caller's code.
            hooked = {
                f.owner
                for f in faults
                if f.owner and f.phase in _IN_MODEL and now.intersection(enclosing.get(f.owner, ()))
                if any(t.key.site.role is not Role.GRADIENT for t in f.tensors)
            }
            cleared = {path for path in self.cleared if path is not None}
            scope = _unhooked(main, main.scope.opaque | now | cleared)
            # First with the faulty modules inside still replaced, to tell its faults from theirs.
            apart = self.retry(replace(scope, kept=frozenset(hooked)))
            if apart is None:
                continue
            whole = None
            if hooked and any(f.owner in now for f in apart):
                whole = self.retry(scope)
            for path in now:
                inside = [
                    f
                    for f in faults
                    if f.phase in _IN_MODEL and path in enclosing.get(f.owner or "", ())
                ]
                if whole is not None and not _at(whole, path) and _at(apart, path):
                    self.cleared.append(path)  # it makes up for what changed inside it
                    faults = [f for f in faults if f not in (*inside, *_at(faults, path))]
                else:
                    faults = self._weigh(path, faults, inside, hooked, _at(apart, path))

    def _weigh(
        self,
        path: str,
        faults: list[Fault],
        inside: list[Fault],
        hooked: set[str],
        apart: list[Fault],
    ) -> list[Fault]:
        """Decide which faults of the module at `path`, and inside it, stand.

        `apart` are the faults that `path` has as a whole, with those in `hooked` replaced.
        """
        at_path = _at(faults, path)
        others = [f for f in faults if f not in at_path]
        of_weights = [f for f in inside if f.owner not in hooked]
        if not any(f.phase is Phase.FORWARD for f in apart):
            wrong = {t.key for f in apart for t in f.tensors}
            others = [f for f in others if f not in of_weights or wrong & _keys(f)]
            apart = [f for f in apart if _keys(f) - set().union(*map(_keys, of_weights))]
        inner = {f.owner for f in inside if f.owner and f in others}
        if not apart:
            self.cleared.extend([] if inner else [path])
            return others
        kept = []
        for fault in apart:
            first = next((f for f in at_path if f.phase is fault.phase), None)
            later = replace(fault, order=max(f.order for f in at_path))
            kept.append(first or later)
        if inner & hooked and len(kept[0].tensors) > 1:
            # Several of its tensors differ, as when a refactor moves a factor past a faulty child.
            after = max(f.order for f in others if f.owner in inner) + 0.1
            text = f"this may be a harmless change around the fault in {module_name(min(inner))}"
            kept = [replace(f.remark(text), order=max(f.order, after)) for f in kept]
        return sorted([*others, *kept], key=lambda fault: fault.order)


def _unhooked(main: Trial, modules: frozenset[str]) -> Scope:
    trace, shared = main.recording.trace, main.follower.shared
    calls = (call for call in shared if call.path in modules)
    watched = frozenset(inner for call in calls for inner in scores.behind(trace, call, shared))
    return replace(main.scope, opaque=modules, watched=watched)


def _at(faults: list[Fault], path: str) -> list[Fault]:
    return [fault for fault in faults if fault.owner == path and fault.phase in _IN_MODEL]


def _keys(fault: Fault) -> set[Key]:
    return {tensor.key for tensor in fault.tensors}

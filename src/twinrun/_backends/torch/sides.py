"""The two PyTorch sides of one comparison."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinrun._backends.registry import TORCH
from twinrun._backends.torch import flags, on_device, variants
from twinrun._backends.torch.building import Loaded
from twinrun._backends.torch.engines import choice
from twinrun._backends.torch.side import TorchSide
from twinrun._backends.torch.variants.schedule import Inference
from twinrun._case import Case, has_backward
from twinrun._errors import NothingCompared, UsageError
from twinrun._messages import Reason
from twinrun._opening import Opening, Unbuilt
from twinrun._side import Failed, Learner, Side
from twinrun._spec import Spec

_INFERENCE = Spec("inference", "inference")


@dataclass
class Kept:
    """A reference that stays open from one candidate to the next."""

    loaded: Loaded | None = None
    side: TorchSide | None = None


@contextmanager
def open_sides(
    case: Case | Path,
    other: Case | Path | None,
    reference_specs: Sequence[Spec],
    candidate_specs: Sequence[Spec],
    seed: int,
    sweeping: bool = False,
    kept: Kept | None = None,
) -> Iterator[tuple[Side, Side]]:
    """Open both sides, of one case if there is no `other`. A sweep declines what must fail."""
    ref, cand = ([variants.make(s) for s in specs] for specs in (reference_specs, candidate_specs))
    others = {variant.text for variant in cand} ^ {variant.text for variant in ref}
    exact = other is None and others == {"repeat"}
    with ExitStack() as stack:
        stack.enter_context(flags.generators_kept())
        until_closed = stack.enter_context(ExitStack())
        helpers = [
            helper for variant in cand if variant.text in others for helper in variant.helpers()
        ]
        kept = None if helpers else kept
        loaded = (kept and kept.loaded) or Loaded(case, "the case", seed)
        loaded.check_machine([*ref, *cand])
        twin = _function_beside(loaded, other) if loaded.function and other else None
        if kept and not loaded.function:
            reference = kept.side or _built(True, loaded, ref, hooks_beside=True)
            kept.loaded, kept.side = loaded, reference
            stack.callback(reference.rewind)
        else:
            reference = _opened(stack, True, loaded, ref, helpers, hooks_beside=True)
        twin = twin or (loaded if other is None else Loaded(other, "the candidate", seed))
        if bool(twin.function) != bool(loaded.function):
            raise UsageError(
                "Only one of the two cases is a function. Make both with Case.from_function, "
                "which takes a module too, or neither."
            )
        for variant in cand:
            variant.sweeping = sweeping
        twin.may_be_unsteered = twin is not loaded and not (cand or loaded.is_quantized)
        candidate = _opened(stack, False, twin, cand, exact=exact, hooks_beside=True)
        if has_backward(twin.case) != has_backward(loaded.case):
            has, lacks = (loaded, twin) if has_backward(loaded.case) else (twin, loaded)
            raise NothingCompared(
                Reason.NOTHING_COMPARED(
                    f"{has.name} has a loss or a step and {lacks.name} has neither. Give both one"
                )
            )
        until_closed.enter_context(on_device.staying(reference.device))
        yield reference, candidate


def _built(is_reference: bool, *args: Any, **kwargs: Any) -> TorchSide:
    try:
        return TorchSide(*args, **kwargs)
    except Failed as error:
        raise Unbuilt(error.failure, is_reference) from None


def _opened(stack: ExitStack, is_reference: bool, *args: Any, **kwargs: Any) -> TorchSide:
    side = _built(is_reference, *args, **kwargs)
    stack.callback(side.close)
    return side


def _function_beside(loaded: Loaded, other: Case | Path) -> Loaded:
    """Two functions run backward only if both can."""
    twin = Loaded(other, "the candidate", loaded.seed, like=loaded.function)
    if twin.function and not twin.function.backward:
        loaded.without_backward()
    return twin


@contextmanager
def open_side(
    case: Case | Path, specs: Sequence[Spec], seed: int, infers: bool = False
) -> Iterator[Learner]:
    with ExitStack() as stack:
        stack.enter_context(flags.generators_kept())
        loaded, made = Loaded(case, "the case", seed), [variants.make(spec) for spec in specs]
        loaded.check_machine(made)
        yield _opened(stack, True, loaded, made, [Inference(_INFERENCE)] if infers else [])


@contextmanager
def open_model(case: Case | Path, seed: int) -> Iterator[tuple[Any, Any]]:
    """Give a case's model in eval mode, and the inputs of its first batch, for a converter."""
    with flags.generators_kept():
        loaded = Loaded(case, "the case", seed)
        job = loaded.build([Inference(_INFERENCE)])[0]
        with loaded.active(job.copied):
            yield job.model, loaded.batch(0)[0]


@contextmanager
def open_one(opening: Opening) -> Iterator[TorchSide]:
    """Beside a side of another framework, or in another process."""
    with flags.generators_kept():
        loaded = Loaded(opening.source, opening.role, opening.seed)
        made = [variants.make(spec) for spec in opening.specs]
        loaded.check_machine(made)
        shared = (spec for spec in opening.beside if spec.name in TORCH.variant_names)
        helpers = [helper for spec in shared for helper in variants.make(spec).helpers()]
        with closing(TorchSide(loaded, made, helpers, opening.exact)) as side:
            yield side


@contextmanager
def open_engine(
    case: Case | Path,
    specs: Sequence[Spec],
    engine_specs: Sequence[Spec],
    seed: int,
    file: Path | None = None,
) -> Iterator[tuple[Side, Side]]:
    """One case under `specs` twice: plainly, and through an engine."""
    with ExitStack() as stack:
        stack.enter_context(flags.generators_kept())
        loaded = Loaded(case, "the case", seed)
        engine, sides = choice.make(engine_specs, loaded, file), []
        for through in (None, engine):
            made = [variants.make(spec) for spec in specs]
            loaded.check_machine(made)
            helpers = [Inference(_INFERENCE)] if engine.for_inference else []
            shown = engine.sets_attributes
            sides.append(
                _opened(stack, True, loaded, made, helpers, engine=through, shows_attributes=shown)
            )
        yield sides[0], sides[1]

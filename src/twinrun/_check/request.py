"""The arguments of a comparison, checked before anything runs."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from twinrun._backends.detection import backend_of
from twinrun._backends.dumps import DumpSettings
from twinrun._backends.openvino import OpenVinoSettings
from twinrun._backends.registry import BUILTIN, TORCH, Backend
from twinrun._backends.settings import Settings
from twinrun._backends.torch.engines import choice
from twinrun._case import (
    Case,
    check_file,
    function_of,
    is_engine_file,
    is_model_file,
    is_network_file,
)
from twinrun._check.remote.python import interpreter
from twinrun._errors import UsageError, suggest
from twinrun._spec import HUB, Spec, parse

if TYPE_CHECKING:
    from twinrun._check.sharing import Shared

MOST_STEPS = 100_000
# The variants that the reference follows.
FOLLOWED: dict[str, type[Settings]] = {"dump": DumpSettings, "openvino": OpenVinoSettings}


@dataclass(frozen=True)
class Candidate:
    name: str
    case: Case | Path | None  # None is the reference's own
    specs: tuple[Spec, ...] = ()


@dataclass(frozen=True)
class Request:
    """Everything about a comparison but its candidate, checked."""

    case: Case | Path
    reference: tuple[Spec, ...] = ()
    steps: int = 3
    seed: int = 0
    ignore: tuple[str, ...] = ()
    mapping: Mapping[str, str] = field(default_factory=dict)
    inputs: Path | Mapping[str, Any] | None = None
    dot: Path | None = None
    repro: Path | None = None
    python: Path | None = None  # runs the candidate
    shared: "Shared | None" = None  # with the other candidates of one check


def make_request(
    case: Any,
    steps: Any,
    seed: Any,
    reference: Any,
    ignore: Any,
    mapping: Any,
    inputs: Any = None,
    python: Any = None,
) -> Request:
    if not isinstance(case, Case | str | os.PathLike):
        raise UsageError(
            f"The case is a {type(case).__name__}. Pass twinrun.Case(model=..., batch=...), "
            "or the path of a case file."
        )
    for name, value, least, most in (("steps", steps, 1, MOST_STEPS), ("seed", seed, 0, 2**63 - 2)):
        if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
            raise UsageError(f"{name} is {value!r}. Give a whole number from {least} to {most:,}.")
    globs = (
        (ignore,) if isinstance(ignore, str) or not isinstance(ignore, Iterable) else tuple(ignore)
    )
    if not all(isinstance(glob, str) for glob in globs):
        raise UsageError(f'ignore is {ignore!r}. Give globs of paths, such as ["blocks.*.drop"].')
    mapping = {} if mapping is None else mapping
    if not isinstance(mapping, Mapping) or not all(
        isinstance(p, str) for pair in mapping.items() for p in pair
    ):
        raise UsageError(f'mapping is {mapping!r}. Give module paths, such as {{"ln1": "norm1"}}.')
    case = case if isinstance(case, Case) else _case_at(os.fspath(case))
    if isinstance(case, Path):
        check_file(case)
    if is_engine_file(case):
        raise UsageError(f"{case} can only be a candidate. Give it to --against, beside a case.")
    specs: tuple[Spec, ...] = ()
    if reference is not None:
        way = make_candidate(reference, case)
        if way.case is not None:
            raise UsageError(
                f"The reference is {way.name}, not a variant. The reference's case is the first "
                "argument."
            )
        specs = way.specs
    if not isinstance(python, str | os.PathLike | None):
        raise UsageError(f"python is {python!r}. Give the path of another Python.")
    request = Request(case, specs, int(steps), int(seed), globs, dict(mapping))
    return replace(
        request,
        inputs=_inputs(case, inputs),
        python=None if python is None else interpreter(python),
    )


def _case_at(name: str) -> Case | Path:
    if not name.startswith(HUB):
        return Path(name)
    model, specs = parse(name)
    if specs:
        raise UsageError(f"{name}: the case takes no variant. Give {specs[0].text} to --reference.")
    assert isinstance(model, Spec)
    return _from_hub(model)


def _from_hub(model: Spec) -> Case:
    TORCH.require()
    from twinrun._backends.torch.hub.case import hub_case

    return hub_case(model)


def _inputs(case: Case | Path, inputs: Any) -> Path | Mapping[str, Any] | None:
    if inputs is not None and not (is_model_file(case) or is_network_file(case)):
        raise UsageError("Inputs are for a model file. A Python case gives its own in batch(step).")
    if inputs is None or isinstance(inputs, Mapping):
        return inputs
    if not isinstance(inputs, str | os.PathLike):
        raise UsageError(
            f"inputs is a {type(inputs).__name__}. Give a dict of arrays by name, or a file."
        )
    return Path(inputs)


def make_candidate(candidate: Any, reference: Case | Path | None = None) -> Candidate:
    if callable(candidate) and (function := function_of(reference)):
        lent = function.lent_to(candidate)
        candidate = Case(model=lent, batch=lent.batch)
    if isinstance(candidate, Case):
        return Candidate("the candidate", candidate)
    if isinstance(candidate, os.PathLike):
        return Candidate(os.fspath(candidate), Path(candidate))
    if isinstance(candidate, list | tuple):
        return _with_passes(candidate)
    if not isinstance(candidate, str):
        raise UsageError(
            f"The candidate is a {type(candidate).__name__}. Pass a variant such as "
            '"channels-last", a twinrun.Case, the path of a case file, or a list of passes. '
            "A function can be the candidate of a case from Case.from_function."
        )
    named, specs = parse(candidate)
    path = _from_hub(named) if isinstance(named, Spec) else named
    source = path or reference
    framework = TORCH if source is None else backend_of(source)
    if framework == TORCH:
        choice.check([spec for spec in specs if spec.name in choice.NAMES])
    for spec in specs:
        settings_of(framework, spec)
    return Candidate(candidate, path, specs)


def settings_of(framework: Backend, spec: Spec) -> Settings:
    if spec.name in FOLLOWED:
        return FOLLOWED[spec.name](spec)
    if framework != TORCH:
        return framework.variant(spec)
    if spec.name in choice.NAMES:
        return choice.NAMES[spec.name](spec)
    if (fix := suggest(spec.name, choice.NAMES)) and not TORCH.is_installed:
        raise UsageError(f"There is no variant {spec.name!r}.{fix}")
    TORCH.require()
    from twinrun._backends.torch import variants

    return variants.make(spec)


def is_another_backends(variant: object, case: Case | Path) -> bool:
    """Whether a test of every variant has come to one that only another framework has."""
    own = backend_of(case)
    others = (each for each in BUILTIN.values() if each != own and each.name in sys.modules)
    return any(
        variant in swept_variants(each) for each in others
    ) and variant not in swept_variants(own)


def _with_passes(items: Sequence[Any]) -> Candidate:
    """Functions are passes, and texts are variants to join them with."""
    texts = [item for item in items if isinstance(item, str)]
    functions = tuple(item for item in items if not isinstance(item, str))
    if wrong := [item for item in functions if not callable(item)]:
        raise UsageError(
            f"The list of passes holds a {type(wrong[0]).__name__}. "
            'Give functions of a graph, and variants such as "export".'
        )
    made = make_candidate("+".join([*texts, "passes"]))
    return replace(made, specs=(*made.specs[:-1], replace(made.specs[-1], functions=functions)))


def variants_of(backend: Backend) -> list[type[Settings]]:
    """List a backend's variants. PyTorch's engines are apart, since ONNX files take some too."""
    return [*backend.variants, *((*choice.ALL, *FOLLOWED.values()) if backend == TORCH else ())]


def swept_variants(backend: Backend) -> dict[str, str]:
    """How a check of every variant writes each, and what it does."""
    if backend == TORCH:
        TORCH.require()  # its variants import it
    kinds = (kind for kind in variants_of(backend) if kind.name() not in ("passes", *FOLLOWED))
    return {kind.sweep or kind.name(): kind.summary for kind in kinds}

"""Variants that change what is computed when: again, in parts, or not at all."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from twinrun._backends import settings
from twinrun._backends.settings import Observed
from twinrun._backends.shared import parts
from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import private
from twinrun._backends.torch.job import Job
from twinrun._backends.torch.variants.base import Variant
from twinrun._case import has_backward
from twinrun._errors import CannotRun, NoEffect, UsageError, suggest
from twinrun._messages import Note
from twinrun._report import some
from twinrun._spec import Spec

_DROPOUTS = (
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
)


def _require_backward(job: Job) -> None:
    if not has_backward(job.case):
        raise NoEffect("the case has no backward pass")


class Repeat(settings.Repeat, Variant):
    pass


class Recompute(Variant):
    usage = "recompute[:PATH]"
    summary = "activation checkpointing of the modules at PATH, a glob; by default, of the blocks"
    options = ("reentrant",)

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._reentrant = self.flag("reentrant")

    def prepare(self, job: Job) -> None:
        blocks = self._named(job, self.spec.argument) if self.spec.argument else None
        _require_backward(job)
        if blocks is None:
            able: list[Any] = [
                m
                for m in job.model.modules()
                if getattr(m, "supports_gradient_checkpointing", False)
            ]
            if able and job.model.training:
                # A Hugging Face model must also be told not to fill its cache twice.
                enable = getattr(able[0], "activation_checkpointing_enable", None)
                (enable or able[0].gradient_checkpointing_enable)(
                    {"use_reentrant": self._reentrant}
                )
                return
            blocks = _blocks(job.model)
        for block in blocks:
            block.forward = partial(self._checkpointed, job, block.forward)

    def _named(self, job: Job, glob: str) -> list[nn.Module]:
        modules = dict(job.model.named_modules())
        found: list[str] = []
        for path in modules:
            if fnmatchcase(path, glob) and not any(path.startswith(f"{outer}.") for outer in found):
                found.append(path)
        if not found:
            raise UsageError(
                f"{self.text!r}: the model of {job.name} has no module {glob!r}."
                f"{suggest(glob, modules) or ' Use a path from named_modules().'}"
            )
        return [block for path in found for block in _callable(modules[path])]

    def _checkpointed(
        self, job: Job, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        def run(*args: Any) -> Any:
            if not torch.compiler.is_compiling() and private.in_backward():
                job.observed.add("recomputed")
            return forward(*args, **kwargs)

        return checkpoint(run, *args, use_reentrant=self._reentrant)

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        if "recomputed" not in observed:
            raise NoEffect("backward needed nothing that these modules compute")
        return "modules ran again during backward"


def _callable(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [block for child in module.children() for block in _callable(child)]
    return [module]


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that have weights, looking through lists of blocks."""
    found = []
    for child in model.children():
        for block in _callable(child):
            is_list = type(block) is nn.Sequential and all(list(c.children()) for c in block)
            found += _blocks(block) if is_list else [block]
    return [block for block in found if list(block.parameters())] or [model]


class Accumulate(parts.Accumulate, Variant):
    def prepare(self, job: Job) -> None:
        job.parts = self.parts_of(bool(job.function))
        if job.case.step:
            raise CannotRun(
                "the case has its own step(), which twinrun cannot split; "
                "write the accumulating step as a second case"
            )


class _WithoutGradients(Variant):
    def explains(self, error: BaseException) -> bool:
        return "does not require grad" in str(error)  # the model or its loss takes a gradient


class ForwardOnly(_WithoutGradients):
    usage = "forward-only"
    summary = "with backward and update pruned away, the loss is the same"

    def prepare(self, job: Job) -> None:
        _require_backward(job)
        job.pruned = True

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        return "it ran under no_grad, with no backward pass"


class Eval(_WithoutGradients):
    usage = "eval"
    summary = "the model in eval mode gives the training forward pass, dropout and statistics aside"
    differs_by_design = True

    def helpers(self) -> list[Variant]:
        return [WithoutNoise(Spec(self.text, self.spec.name))]

    def prepare(self, job: Job) -> None:
        if not any(module.training for module in job.model.modules()):
            raise NoEffect('the case runs in eval mode already; set mode = "train"')
        job.model.eval()
        job.pruned = True

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        return "it ran in eval mode, under no_grad"


class Inference(_WithoutGradients):
    """What both sides do when the candidate is an export or an engine, and cannot be trained."""

    usage = "inference"

    def prepare(self, job: Job) -> None:
        if has_backward(job.case) or any(module.training for module in job.model.modules()):
            job.notes.append(
                Note.FORWARD_ONLY(
                    "the candidate only infers, so the case ran forward, in eval mode"
                )
            )
        job.model.eval()
        job.pruned = job.infers = True


class WithoutNoise(Variant):
    """Trains with dropout off and BatchNorm frozen, so that the code around them is compared."""

    usage = "eval"

    def prepare(self, job: Job) -> None:
        layers = []
        for path, module in job.model.named_modules():
            is_dropout = type(module).__module__ == nn.Dropout.__module__ and module.p
            learns = private.keeps_running_statistics(module) or private.iterates_spectral_norm(
                module
            )
            if module.training and (is_dropout or learns):
                layers.append(path)
                module.training = False
        if layers:
            job.notes.append(
                Note.BY_DESIGN(
                    f"differ by design, and ran in eval mode on both sides: {some(layers)}"
                )
            )

    @contextmanager
    def running(self, job: Job, wide: bool) -> Iterator[None]:
        attend = functional.scaled_dot_product_attention

        def keep_all(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return input

        def attend_to_all(*args: Any, **kwargs: Any) -> Tensor:
            kwargs.pop("dropout_p", None)
            result: Tensor = attend(*args[:4], *([0.0, *args[5:]] if args[4:] else []), **kwargs)
            return result

        with ExitStack() as stack:
            for name in _DROPOUTS:
                stack.enter_context(patched(functional, name, keep_all))
            stack.enter_context(patched(functional, "scaled_dot_product_attention", attend_to_all))
            yield

"""The ways to run a Paddle case, as they are written. They can be checked without Paddle."""

from twinrun._backends.settings import FiniteDifferences, Observed, Repeat, Settings
from twinrun._backends.shared import saving
from twinrun._errors import NoEffect
from twinrun._spec import Spec

_MOST_THREADS = 1024
_MOST_RANKS = 16
_FORMATS = ("paddle", "own")


class Threads(Settings):
    usage = "threads:N"
    summary = "with N threads in the math library"
    sweep = "threads:1"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.threads = self.number(spec.argument, 1, _MOST_THREADS)

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        if not (counts := [sign for sign in other if sign.startswith("threads:")]):
            raise NoEffect("no operator uses the math library")
        if counts == [f"threads:{self.threads}"]:
            raise NoEffect(f"the other side has {self.threads} too")
        return f"the math library had {self.threads} in place of {counts[0][8:]} threads"


class Eval(Settings):
    usage = "eval"
    summary = "eval mode gives the training forward pass, and the program's test clone gives that"
    opaque = True
    took_effect = "it ran in eval mode, under no_grad"


class ForwardOnly(Settings):
    usage = "forward-only"
    summary = "the loss is the same with no backward pass, also from the pruned training program"
    opaque = True
    took_effect = "it ran under no_grad, with no backward pass"


class _Program(Settings):
    hooked, opaque = False, True


class ToStatic(_Program):
    usage = "to-static"
    summary = "under paddle.jit.to_static"
    options = ("full_graph",)

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.full_graph = self.flag("full_graph") if "full_graph" in spec.options else None


class GraphPasses(_Program):
    usage = "graph-passes"
    summary = "as a static program, with fusions such as that of an add with its activation"
    options = ("off",)


class Inference(_Program):
    usage = "inference"
    summary = "saved, and run by Paddle Inference with its passes and oneDNN"
    options = ("off", "onednn")

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.onednn = self.flag("onednn") if "onednn" in spec.options else True


class Reload(saving.Reload):
    formats = _FORMATS


class Resume(saving.Resume):
    formats = _FORMATS


class DDP(Settings):
    usage = "ddp:N"
    summary = "under DataParallel on N ranks, over gloo"
    sweep = "ddp:2"
    hooked = False

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.ranks = self.number(spec.argument, 2, _MOST_RANKS)

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        return f"it ran on {self.ranks} ranks under DataParallel"


ALL: tuple[type[Settings], ...] = (
    *(Repeat, Threads, Eval, ForwardOnly, FiniteDifferences, Reload, Resume, DDP),
    *(ToStatic, GraphPasses, Inference),
)

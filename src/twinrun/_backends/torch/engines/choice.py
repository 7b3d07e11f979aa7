"""The variants that are engines, as they are written."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from twinrun._backends.onnx.settings import RuntimeSettings, missing
from twinrun._backends.settings import Settings
from twinrun._backends.user_passes import PassesSettings, check_known
from twinrun._errors import CannotRun, UsageError
from twinrun._spec import Spec

if TYPE_CHECKING:
    from twinrun._backends.torch.building import Loaded
    from twinrun._backends.torch.engines.base import TorchEngine

# Stands for the calls of torch.compile that a case makes itself.
AS_WRITTEN = Spec("the case's own torch.compile", "compile")


class CompileSettings(Settings):
    usage = "compile[:BACKEND]"
    summary = "under torch.compile, by default with Inductor"
    options = ("mode", "dynamic", "optimizer", "only", "off")
    hooked, opaque = False, True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.dynamic = self.flag("dynamic") if "dynamic" in spec.options else None
        self.optimizer = self.flag("optimizer")


class ExportSettings(Settings):
    usage = "export"
    summary = "the graph that torch.export captures"
    options = ("dynamic",)
    hooked, opaque = False, True


ALL: tuple[type[Settings], ...] = (CompileSettings, ExportSettings, RuntimeSettings, PassesSettings)
NAMES = {kind.name(): kind for kind in ALL}


def check(specs: Sequence[Spec]) -> None:
    """Refuse what is misspelt, without loading a compiler."""
    if len(names := [spec.name for spec in specs if spec.name != "passes"]) > 1:
        raise UsageError(f"{' and '.join(names)} cannot be joined. Check each by itself.")
    for spec in specs:
        NAMES[spec.name](spec)


def make(specs: Sequence[Spec], loaded: "Loaded", file: Path | None = None) -> "TorchEngine":
    """Make the engine. `file` is an ONNX model that stands for the case's."""
    from twinrun._backends.torch.engines import base, export

    by_name = {spec.name: spec for spec in specs}
    functions, off = None, frozenset[str]()
    if spec := by_name.get("passes"):
        listed = PassesSettings(spec)
        with loaded.surroundings.active():
            functions, off = listed.functions(loaded.names), listed.off
        check_known(spec.text, off, base.fx_passes(functions).names)
    if file or "onnxruntime" in by_name:
        return _onnx(by_name.get("onnxruntime"), file, functions, off)
    user_passes = None if functions is None else base.fx_passes(functions)
    if spec := by_name.get("export"):
        return export.Export(off, user_passes, ExportSettings(spec).flag("dynamic"))
    if (spec := by_name.get("compile")) is None:
        return export.Trace(off, user_passes, dynamic=False)

    from twinrun._backends.torch.engines import compile, inductor

    if spec is AS_WRITTEN:
        return compile.AsWritten(loaded.compile_arguments)
    settings, mode = CompileSettings(spec), spec.options.get("mode")
    compiler = compile.Compiler(
        backend=settings.choice(spec.argument or "inductor", inductor.backends()),
        mode=mode and settings.choice(mode, inductor.modes()),
        dynamic=settings.dynamic,
        optimizer=settings.optimizer,
        only=tuple(filter(None, spec.options.get("only", "").split(","))),
    )
    return compile.Compile(off | settings.off, user_passes, compiler)


def _onnx(
    spec: Spec | None,
    file: Path | None,
    functions: Sequence[Callable[..., Any]] | None,
    off: frozenset[str],
) -> "TorchEngine":
    if fix := missing("onnx", "onnxruntime", *([] if file else ["onnxscript"])):
        raise CannotRun(f"ONNX support is missing; {fix}")
    from twinrun._backends.onnx.runtime import Runtime
    from twinrun._backends.onnx.side import onnx_passes
    from twinrun._backends.torch.engines import onnx

    settings = RuntimeSettings(spec) if spec else None
    runtime = (Runtime.of(settings) if settings else Runtime()).without(off)
    user_passes = None if functions is None else onnx_passes(functions)
    if file:
        return onnx.OnnxFile(file, runtime, user_passes)
    return onnx.OnnxExport(runtime, user_passes, dynamic=bool(settings and settings.dynamic))

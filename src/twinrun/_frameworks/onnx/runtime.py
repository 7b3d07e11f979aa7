"""Sessions of ONNX Runtime, and its optimizers, which only its log names."""

import os
import re
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnxruntime as ort

from twinrun._errors import Unavailable
from twinrun._frameworks.onnx.settings import RuntimeSettings
from twinrun._graph import Arrays, Pass
from twinrun._report import Phase
from twinrun._side import Array, Failed, Failure

CPU = "CPUExecutionProvider"
LEVELS = {
    "disable": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}
LAYOUT_PASSES = frozenset({"NchwcTransformer", "NhwcTransformer"})
# Two of its optimizers are lists of rules, which can be switched off by name but are never logged.
RULES = {
    "Level1_RuleBasedTransformer": (
        *("EliminateIdentity", "EliminateSlice", "UnsqueezeElimination", "EliminateDropout"),
        *("ExpandElimination", "CastElimination", "PreShapeNodeElimination", "NoopElimination"),
        *("DivMulFusion", "FuseReluClip", "GemmSumFusion", "GemmTransposeFusion", "NotWhereFusion"),
        *("ConvAddFusion", "ConvMulFusion", "ConvBNFusion", "Pad_Fusion", "LabelEncoderFusion"),
        "MatMul_BatchNormalization_Fusion",
    ),
    "Level2_RuleBasedTransformer": ("ClipQuantRewrite", "ReluQuantRewrite"),
}
_LOGGED = re.compile(rb"GraphTransformer (\S+) modified: (\d)")
_FOREIGN = re.compile(r"bfloat16|float[48]|int[24]\b")  # types that it cannot hand to NumPy
_INFO, _FATAL = 1, 4


@dataclass(frozen=True)
class Runtime:
    level: str = "disable"
    provider: str = CPU
    off: frozenset[str] = frozenset()

    @staticmethod
    def of(settings: RuntimeSettings) -> "Runtime":
        def short(name: str) -> str:
            return name.lower().removesuffix("executionprovider")

        present = {short(name): name for name in ort.get_available_providers()}
        wanted = short(settings.provider)
        settings.choice(wanted, [short(name) for name in ort.get_all_providers()])
        if wanted not in present:
            raise Unavailable(f"it cannot run here: this ONNX Runtime has no {wanted} provider")
        return Runtime(settings.level, present[wanted], settings.off)

    def without(self, off: Collection[str]) -> "Runtime":
        return Runtime(self.level, self.provider, self.off.union(off))

    def session(self, model: onnx.ModelProto, options: Any = None) -> "Session":
        options = options or _options(_FATAL)
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, LEVELS[self.level])
        with _as_failure(loading=True):
            made = ort.InferenceSession(
                model.SerializeToString(),
                options,
                providers=[self.provider],
                disabled_optimizers=set(self.off),
                enable_fallback=False,
            )
        if self.provider not in made.get_providers():
            raise Unavailable(f"it cannot run here: {self.provider} did not start")
        return Session(made)

    def optimize(self, model: onnx.ModelProto, passes: dict[str, Pass]) -> onnx.ModelProto:
        """The graph that a session really runs. `passes` is filled even if that fails."""
        with tempfile.TemporaryDirectory(prefix="twinrun-") as folder, _log() as log:
            options, path = _options(_INFO), Path(folder, "optimized.onnx")
            options.optimized_model_filepath = str(path)
            try:
                self.session(model, options)
            finally:
                log.seek(0)
                for raw, changed in _LOGGED.findall(log.read()):
                    name = raw.decode()
                    fired = changed == b"1" or (name in passes and passes[name].fired)
                    passes[name] = Pass(name, fired, "ONNX Runtime", RULES.get(name, ()))
            return onnx.load(path)


class Session:
    def __init__(self, session: Any) -> None:
        self._session = session
        self.inputs: list[str] = [value.name for value in session.get_inputs()]

    def run(self, inputs: Arrays) -> Arrays:
        """Its outputs that are tensors of numbers."""
        outputs = self._session.get_outputs()
        found = self._run([v.name for v in outputs if not _FOREIGN.search(v.type)], inputs)
        return {n: a for n, a in found.items() if isinstance(a, np.ndarray) and a.dtype != object}

    def results(self, inputs: Arrays) -> Arrays:
        """All of its outputs, with sequences, maps and text turned into tensors."""
        found = self._run([value.name for value in self._session.get_outputs()], inputs)
        return dict(pair for name, value in found.items() for pair in _as_arrays(name, value))

    def _run(self, names: list[str], inputs: Arrays) -> dict[str, Any]:
        given = {name: inputs[name] for name in self.inputs}
        with _as_failure(loading=False):
            return dict(zip(names, self._session.run(names, given) if names else (), strict=True))


def _as_arrays(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(value, list):
        yield f"{name}.length", np.array(len(value))
        for number, item in enumerate(value):
            yield from _as_arrays(f"{name}[{number}]", item)
    elif isinstance(value, dict):
        yield from _as_arrays(f"{name}.keys", np.array(list(value), object))
        yield f"{name}.values", np.array(list(value.values()), np.float32)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield name, value
    else:
        yield name, np.frombuffer(repr(np.asarray(value).tolist()).encode(), np.uint8)


def _options(severity: int) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = severity
    # Idle threads of one session would take the cores from the next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


@contextmanager
def _as_failure(loading: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        text = re.sub(r"\[ONNXRuntimeError\] : \d+ : |/\S*onnxruntime\S+:\d+ ", "", str(error))
        lacks = loading and "NOT_IMPLEMENTED" in text
        unsupported = lacks or bool(re.search("numpy.type", text, re.IGNORECASE))
        raise Failed(Failure(Phase.FORWARD, None, text.strip()[:600], unsupported)) from None


@contextmanager
def _log() -> Iterator[IO[bytes]]:
    """The runtime writes its log straight to the process's standard error."""
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile() as file:
        try:
            os.dup2(file.fileno(), 2)
            yield file
        finally:
            os.dup2(saved, 2)
            os.close(saved)

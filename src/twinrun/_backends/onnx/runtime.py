"""Sessions of ONNX Runtime, and its optimizers, which only its log names."""

import ctypes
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
from onnx import helper, numpy_helper

from twinrun._backends.onnx.settings import RuntimeSettings
from twinrun._errors import CannotRun
from twinrun._graph import Arrays, Pass
from twinrun._report import Phase
from twinrun._side import Array, Failed, Failure

CPU = "CPUExecutionProvider"
# TF32 is on by default there, which is a change of precision that no tensor's type shows.
_PROVIDER_OPTIONS = {"CUDAExecutionProvider": {"use_tf32": "0"}}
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
_FOREIGN = re.compile(r"^tensor.*(bfloat16|float[48]|int[24]\b)")  # it gives no array of these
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
            raise CannotRun(f"this ONNX Runtime has no {wanted} provider")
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
                providers=[(self.provider, _PROVIDER_OPTIONS.get(self.provider, {}))],
                disabled_optimizers=set(self.off),
                enable_fallback=False,
            )
        if self.provider not in made.get_providers():
            raise CannotRun(f"{self.provider} did not start")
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
        ends = (*session.get_inputs(), *session.get_outputs())
        self._foreign = {value.name for value in ends if _FOREIGN.search(value.type)}

    def run(self, inputs: Arrays, ends: Collection[str] = ()) -> Arrays:
        """Give the outputs that are tensors of numbers, in NumPy's own types unless among `ends`.

        The runtime has hardly a kernel for the others, so inside a graph they are a stray cast.
        """
        names = [v.name for v in self._session.get_outputs()]
        found = self._run([n for n in names if n in ends or n not in self._foreign], inputs)
        return {n: a for n, a in found.items() if isinstance(a, np.ndarray) and a.dtype != object}

    def results(self, inputs: Arrays) -> Arrays:
        """Give all outputs, with sequences, maps and text turned into tensors."""
        found = self._run([value.name for value in self._session.get_outputs()], inputs)
        return dict(pair for name, value in found.items() for pair in _as_arrays(name, value))

    def _run(self, names: list[str], inputs: Arrays) -> dict[str, Any]:
        foreign = [name for name in names if name in self._foreign]
        plain = [name for name in names if name not in self._foreign]
        with _as_failure(loading=False):
            given = {
                n: _as_value(inputs[n]) if n in self._foreign else inputs[n] for n in self.inputs
            }
            found = dict(zip(plain, self._session.run(plain, given) if plain else (), strict=True))
            if foreign:
                given = {name: _as_value(inputs[name]) for name in self.inputs}
                values = self._session.run_with_ort_values(foreign, given)
                found.update(zip(foreign, map(_from_value, values), strict=True))
        return {name: found[name] for name in names}


def _as_value(array: Array) -> Any:
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.array(array, order="C"), kind)


def _from_value(value: Any) -> Array:
    """A tensor of a type that NumPy lacks, from its bytes. Outputs are in the host's memory."""
    size = value.tensor_size_in_bytes()
    content = ctypes.string_at(value.data_ptr(), size) if size else b""
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=content)
    return numpy_helper.to_array(tensor)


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

"""OpenVINO as an engine that shows every tensor."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from twinrun._backends.settings import Settings
from twinrun._backends.shared.inputs import for_engine
from twinrun._dump import ROW, Dump, Grid, Quantization
from twinrun._errors import CannotRun, UsageError
from twinrun._report import Phase
from twinrun._side import Array, Failed, Failure
from twinrun._spec import Spec
from twinrun._trace.store import glance

_TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_BITS = {"i8": 8, "u8": 8, "i4": 4, "u4": 4, "nf4": 4}


class OpenVinoSettings(Settings):
    usage = "openvino"
    summary = "converted to OpenVINO, and run on the CPU in the precision that it chooses there"
    options = ("precision",)
    hooked = False

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        given = spec.options.get("precision")
        self.precision = given and self.choice(_TYPES.get(given, given), [*_TYPES.values()])


def require() -> Any:
    # Importing it reports home through this package, and uses a stub where that is absent.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        import openvino
    except ImportError:
        raise CannotRun("OpenVINO is missing; install it with `pip install openvino`") from None
    return openvino


def _last_words(error: Exception) -> str:
    lines = (line for line in str(error).splitlines() if line.strip())
    return " ".join(line for line in lines if not line.startswith("Exception from"))[:400]


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Failed(Failure(Phase.FORWARD, None, _last_words(error))) from None


def read(path: Path) -> Any:
    if not path.with_suffix(".bin").is_file():
        raise UsageError(f"{path} keeps its weights in {path.stem}.bin, which is missing. Copy it.")
    try:
        return require().Core().read_model(path)
    except RuntimeError as error:
        raise UsageError(
            f"{path} is no model of OpenVINO's, or is damaged or cut short ({_last_words(error)}). "
            "Save or copy it again."
        ) from None


def convert(model: Any, inputs: Any) -> Any:
    """Convert a PyTorch model, by tracing it on these inputs."""
    convert_model = require().convert_model
    try:
        return convert_model(model, example_input=inputs)
    except Exception as error:  # tracing runs the user's code
        raise CannotRun(f"OpenVINO cannot convert the model: {_last_words(error)}") from None


class OpenVinoDumper:
    """Runs a model twice: as it is, and with each activation among its outputs.

    Args:
        model: OpenVINO's own.
        label: What messages call it.
        precision: The type to ask for. The report has the one that OpenVINO really uses.
    """

    def __init__(self, model: Any, label: str, precision: str | None) -> None:
        if any(node.get_type_name() == "FakeQuantize" for node in model.get_ops()):
            raise CannotRun(
                "its activations are quantized by NNCF, which also rescales weights and corrects "
                "biases, so what it must lose is not known\nCheck it before nncf.quantize, or with "
                "nncf.compress_weights alone."
            )
        self._label, model = label, model.clone()
        short = {name: kind for kind, name in _TYPES.items()}
        hints = {"INFERENCE_PRECISION_HINT": short[precision]} if precision else {}
        core, constants = require().Core(), _constants(model)
        self._results = len(model.outputs)
        self._untouched = core.compile_model(model, "CPU", hints)
        ports = [*_activations(model)]
        model.add_outputs(ports)
        self._shown = core.compile_model(model, "CPU", hints)
        self._names = [_name(port, number) for number, port in enumerate(model.outputs)]
        self.runs_in = _TYPES[self._untouched.get_property("INFERENCE_PRECISION_HINT").to_string()]
        stored = (_TYPES[kind] for kind, _ in constants if kind in ("f16", "bf16"))
        self._precision = next(stored, None) if self.runs_in == "float32" else self.runs_in
        self._quantization, self._model = _quantization(constants), model

    def __call__(self, step: int, inputs: Mapping[str, Array]) -> Dump:
        ports = [_name(port, number) for number, port in enumerate(self._shown.inputs)]
        given = [*map(np.array, for_engine(ports, inputs, self._label).values())]
        for name, port, array in zip(ports, self._shown.inputs, given, strict=True):
            if not port.get_partial_shape().compatible(require().PartialShape([*array.shape])):
                raise UsageError(
                    f"The case's batch does not fit {self._label}: {name} has the shape "
                    f"{[*array.shape]}, and it takes {port.get_partial_shape()}."
                )
        with _as_failure():
            untouched, shown = (run(given).to_tuple() for run in (self._untouched, self._shown))
        tensors = [*zip(self._names, map(glance, shown), strict=True)]
        outputs = self._results
        return Dump(
            self._label,
            dict(tensors[outputs:] + tensors[:outputs]),
            self._precision,
            self._quantization,
            outputs=tuple(self._names[:outputs]),
            untouched=dict(zip(self._names, map(glance, untouched), strict=False)),
            is_complete=True,
            weights=partial(_weights, self._model),
            evidence=(f"OpenVINO ran it in {self.runs_in}",),
        )


def _name(port: Any, number: int) -> str:
    words = sorted(name for name in port.get_names() if not name.isdigit())
    return words[0] if words else str(number)


def _constants(model: Any) -> list[tuple[str, int]]:
    """List the type and the size of each matrix or kernel."""
    nodes = (node for node in model.get_ops() if node.get_type_name() == "Constant")
    return [
        (node.get_element_type().to_string(), int(np.prod([*node.get_output_shape(0)])))
        for node in nodes
        if sum(length > 1 for length in node.get_output_shape(0)) > 1
    ]


def _varying(model: Any) -> dict[str, Any]:
    """Give the nodes that depend on the inputs, by name and in order."""
    found: dict[str, Any] = {}
    for node in model.get_ordered_ops():
        makers = (value.get_node().get_name() for value in node.input_values())
        if node.get_type_name() == "Parameter" or any(map(found.__contains__, makers)):
            found[node.get_name()] = node
    return found


def _is_float(port: Any) -> bool:
    return bool(port.get_element_type().to_string() == "f32")


def _activations(model: Any) -> Iterator[Any]:
    """Give the floats that depend on the inputs, as the next nodes get them."""
    for name, node in _varying(model).items():
        for port in node.outputs() if node.get_type_name() not in ("Parameter", "Result") else ():
            readers = {target.get_node().get_type_name() for target in port.get_target_inputs()}
            if _is_float(port) and readers and "Result" not in readers:
                port.get_tensor().set_names({name + ":" * port.get_index()})
                yield port


def _weights(model: Any) -> Iterator[tuple[str, Array]]:
    """Compute the floats that do not depend on the inputs, as the nodes that do get them."""
    openvino, varying = require(), _varying(model)
    for node in varying.values():
        for port in filter(_is_float, node.input_values()):
            if port.get_node().get_name() not in varying and port.get_partial_shape().is_static:
                made = openvino.Tensor(port.get_element_type(), port.get_shape())
                if openvino.Model([port], []).evaluate([made], []):
                    yield port.get_node().get_friendly_name(), made.data


def _quantization(constants: list[tuple[str, int]]) -> Quantization | None:
    """NNCF groups weights by rows or more finely, and the CPU plugin quantizes their inputs."""
    weights = tuple((size, Grid(_BITS[kind], ROW)) for kind, size in constants if kind in _BITS)
    return Quantization(weights, Grid(8, ROW)) if weights else None

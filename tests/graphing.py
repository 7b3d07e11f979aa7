"""Small ONNX files, and backends for torch.compile."""

import itertools
import warnings

import numpy as np
import onnx
import torch
from onnx import numpy_helper, parser
from onnxruntime.transformers.float16 import convert_float_to_float16

_NUMBERS = itertools.count()


def small(path, body, inputs="float[N, 4] x", outputs="float[N, 4] y", more="", **weights):
    head = '<ir_version: 9, opset_import: ["": 20, "own": 1]>'
    model = parser.parse_model(f"{head} g ({inputs}) => ({outputs}) {{ {body} }} {more}")
    arrays = (numpy_helper.from_array(np.float32(value), name) for name, value in weights.items())
    model.graph.initializer.extend(arrays)
    onnx.save(model, path)
    return str(path)


def half(path, float32_ends=True):
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=float32_ends), path)
    return path


def exported(model, inputs, path, **options):
    """By the TorchScript exporter, which takes a hundredth of the other's time."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(), inputs, path, dynamo=False, **{"input_names": ["x"]} | options
        )
    return str(path)


def backend(lower):
    """The variant that compiles with this function."""
    name = f"graphing_{next(_NUMBERS)}"
    torch._dynamo.register_backend(lambda graph, inputs: lower(graph, inputs), name)
    return f"compile:{name}"

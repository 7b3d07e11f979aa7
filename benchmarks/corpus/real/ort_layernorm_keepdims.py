"""ONNX Runtime unoptimised vs optimised: a normalisation whose means drop their axis, and so broadcast the other way, is replaced by LayerNormalization."""
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def node(op, name, *inputs, **attributes):
    return helper.make_node(op, inputs, [name], name=name, **attributes)


def build(path):
    rng = np.random.default_rng(0)

    def weight(*shape):
        return (0.3 * rng.standard_normal(shape)).astype(np.float32)

    constants = {
        "w1": weight(6, 8),
        "b1": weight(8),
        "w3": weight(8, 5),
        "b3": weight(5),
        "eps": np.float32(1e-5),
        "gain": 1 + weight(8),
        "shift": weight(8),
        "two": np.float32(2),
    }
    nodes = [
        node("Gemm", "embed", "x", "w1", "b1"),
        node("Tanh", "act", "embed"),
        node("ReduceMean", "norm_mean", "act", axes=[-1], keepdims=0),
        node("Sub", "norm_centre", "act", "norm_mean"),
        node("Pow", "norm_power", "norm_centre", "two"),
        node("ReduceMean", "norm_var", "norm_power", axes=[-1], keepdims=0),
        node("Add", "norm_eps", "norm_var", "eps"),
        node("Sqrt", "norm_std", "norm_eps"),
        node("Div", "norm_div", "norm_centre", "norm_std"),
        node("Mul", "norm_scale", "norm_div", "gain"),
        node("Add", "norm", "norm_scale", "shift"),
        node("Gemm", "head", "norm", "w3", "b3"),
    ]
    graph = helper.make_graph(
        nodes, "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [8, 6])],
        [helper.make_tensor_value_info("head", TensorProto.FLOAT, [8, 5])],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, str(path))


if __name__ == "__main__":
    build(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_suffix(".onnx"))

"""Without VNNI, ONNX Runtime's x86 kernels add pairs of uint8 * int8 products in 16 bits."""

from functools import cache

import numpy as np
from onnx import helper, numpy_helper

from twinrun._backends.onnx.graph import OnnxGraph
from twinrun._backends.onnx.protos import value_info
from twinrun._backends.onnx.runtime import Runtime

_ADVICE = (
    "on this processor, which lacks VNNI, ONNX Runtime's sums of uint8 times int8 saturate: "
    "quantize with reduce_range=True, or with uint8 weights"
)
_SAFE = 64  # two products of 255 and this fit in an int16


@cache
def saturates(provider: str) -> bool:
    """Multiply the largest values of both types, and see."""
    x, weight = np.full((16, 16), 255, np.uint8), np.full((16, 16), 127, np.int8)
    exact = x.astype(np.int32) @ weight
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "weight"], ["y"])],
        "largest",
        [value_info("x", x)],
        [value_info("y", exact)],
        [numpy_helper.from_array(weight, "weight")],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 13)])
    return not np.array_equal(Runtime(provider=provider).session(model).run({"x": x})["y"], exact)


def advice(graph: OnnxGraph, provider: str) -> tuple[str, ...]:
    """Name this fault if it can strike a graph whose activations are quantized."""
    weights = (a for a in graph.constants.values() if a.dtype == np.int8 and a.ndim > 1)
    is_exposed = any(((a > _SAFE) | (a < -_SAFE)).any() for a in weights)
    return (_ADVICE,) if is_exposed and saturates(provider) else ()

"""distilgpt2 in inference.

twinrun check examples/distilgpt2_inference.py --against compile --against onnxruntime
"""

import distilgpt2
from distilgpt2 import model  # noqa: F401


def batch(step):
    inputs, _ = distilgpt2.batch(step)
    return {"input_ids": inputs["input_ids"]}, None

"""Export before.py's model to model.onnx, and quantize it to model.int8.onnx."""

import numpy as np
import torch
from before import batch, model
from onnxruntime.quantization import quantize_dynamic

x, _ = batch(0)
torch.onnx.export(model().eval(), (x,), "model.onnx", input_names=["x"], dynamo=False)
# Full int8 weights saturate on a processor without VNNI.
quantize_dynamic("model.onnx", "model.int8.onnx", reduce_range=True)
np.savez("batch.npz", x=x.numpy())

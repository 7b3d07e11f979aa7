"""ResNet-50 in inference.

twinrun check examples/resnet50_inference.py --against compile --against onnxruntime
"""

from resnet50 import batch, model  # noqa: F401

"""ONNX models, run by ONNX Runtime."""

import os

# ONNX Runtime reports home unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

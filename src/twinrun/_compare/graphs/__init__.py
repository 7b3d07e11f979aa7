"""The driver for two graphs of named tensors, such as model files."""

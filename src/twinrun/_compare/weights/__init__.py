"""The driver for two files of weights."""

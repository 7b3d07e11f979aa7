"""A function and its inputs, run as a case."""

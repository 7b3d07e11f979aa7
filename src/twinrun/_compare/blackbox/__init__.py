"""The driver for a candidate that cannot be hooked: compiled, exported or transformed."""

"""The driver for a candidate that cannot be tapped: compiled, exported or transformed."""

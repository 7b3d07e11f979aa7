"""Two sides of different frameworks."""

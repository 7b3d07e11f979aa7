"""Ways to run a PyTorch model that cannot be hooked: compiled, exported or transformed."""

"""Ways to run a PyTorch model that cannot be tapped: compiled, exported or transformed."""

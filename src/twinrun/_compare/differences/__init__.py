"""Check gradients against finite differences of the forward pass."""

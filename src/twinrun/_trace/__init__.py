"""Named tensors by step, in memory and on disk."""

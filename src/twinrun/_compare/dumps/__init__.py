"""Tensors that any engine wrote, judged by a reference that follows them."""

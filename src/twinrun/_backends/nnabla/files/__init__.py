"""`.nnp` and `.nntxt` files as cases."""

"""JAX: Flax NNX, Flax linen and Equinox, with Optax.

A step is traced to a jaxpr, with a mark at each module's inputs and outputs and at their gradients.
The jaxpr is then run one primitive at a time, and each mark shows its tensors to the hook.
"""

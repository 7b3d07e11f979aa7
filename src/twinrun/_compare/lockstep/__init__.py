"""The lockstep driver, for sides that can be looked into and steered at every module."""

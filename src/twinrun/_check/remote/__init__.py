"""A side, or a whole check, in another process, which may run another Python."""

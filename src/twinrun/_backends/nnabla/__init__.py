"""NNabla: Python cases and network files, compared function by function."""

"""Files of weights, opened by their content. Tensors are read one at a time, when asked for."""

"""Files of weights, opened by their content. No code that a file holds or names is ever run."""

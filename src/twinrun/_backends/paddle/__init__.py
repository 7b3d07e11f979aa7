"""PaddlePaddle cases, and the ways to run them."""

import warnings

# Paddle says the first as it is imported, and the second whenever a BatchNorm trains.
for _text in ("No ccache found", "When training, we now always track"):
    warnings.filterwarnings("ignore", _text, module="paddle")

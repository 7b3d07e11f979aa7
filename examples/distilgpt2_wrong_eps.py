"""distilgpt2 with sdpa attention, which is harmless, and one norm's eps changed, which is not.

twinrun check examples/distilgpt2.py --against examples/distilgpt2_wrong_eps.py
"""

import distilgpt2
from distilgpt2 import batch, loss, optimizer  # noqa: F401


def model():
    built = distilgpt2.model()
    built.set_attn_implementation("sdpa")
    built.transformer.h[3].ln_2.eps = 1e-6
    return built

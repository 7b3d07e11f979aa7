"""Fine-tune distilgpt2 with eager attention, on the language reference that ships with Python.

twinrun check examples/distilgpt2.py --against attention:sdpa
"""

from functools import cache
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
ROWS, TOKENS = 4, 128


@cache
def corpus():
    text = " ".join(" ".join(topics.values()).split())[:100_000]
    return torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids)


def model():
    return AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="eager")


def batch(step):
    starts = torch.randint(len(corpus()) - TOKENS, (ROWS, 1))
    ids = corpus()[starts + torch.arange(TOKENS)]
    return {"input_ids": ids, "labels": ids}, None


def loss(output, target):
    return output.loss


def optimizer(params):
    return torch.optim.AdamW(params, lr=5e-5)

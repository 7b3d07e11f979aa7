"""A check of a dump of each layer's output, as a multiple of a forward pass."""

import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import twinrun

load = partial(AutoModelForCausalLM.from_pretrained, "HuggingFaceTB/SmolLM2-135M-Instruct")
ids = torch.randint(49_000, (4, 128))
case = twinrun.Case(
    model=lambda: load(dtype=torch.float32, attn_implementation="eager", use_cache=False),
    batch=lambda step: (ids, None),
)


@torch.no_grad()
def forward(model):
    start = time.perf_counter()
    model(ids)
    return time.perf_counter() - start


def dumped(dtype, path):
    model, found = load(dtype=dtype), {}
    for name, module in model.named_modules():
        if name == "lm_head" or name.rpartition(".")[0] == "model.layers":
            module.register_forward_hook(lambda _, x, made, name=name: found.update({name: made}))
    forward(model)
    save_file(found, path)
    return f"dump:{path}"


bare = sorted(map(forward, [case.model()] * 3))[1]
for dtype in (torch.float32, torch.bfloat16):
    with tempfile.TemporaryDirectory() as folder:
        candidate = dumped(dtype, Path(folder, "dump.safetensors"))
        start = time.perf_counter()
        twinrun.assert_same(case, candidate)
        print(f"{dtype}: {(time.perf_counter() - start) / bare:.1f} forward passes of {bare:.2f} s")

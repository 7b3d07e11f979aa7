"""A check of a dump of each layer's output: its time in forward passes, and its float64."""

import tempfile
import time
import weakref
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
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


class Float64(TorchDispatchMode):
    """Counts the most bytes in float64 tensors that are alive at once."""

    peak = 0

    def __init__(self):
        super().__init__()
        self.alive = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        made = function(*args, **(kwargs or {}))
        if isinstance(made, torch.Tensor) and made.dtype == torch.float64:
            self.alive.add(made.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return made


def dumped(dtype, path, gain=1):
    model, found = load(dtype=dtype), {}
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data *= gain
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

# A fault in every layer sends them all to float64.
with tempfile.TemporaryDirectory() as folder:
    candidate = dumped(torch.float32, Path(folder, "dump.safetensors"), 1.01)
    with Float64() as counted:
        found = len(twinrun.compare(case, candidate).findings)
sizes = [8 * weight.numel() for weight in case.model().parameters()]
largest, whole = counted.peak / max(sizes), counted.peak / sum(sizes)
print(f"{found} findings: float64 peaks at {largest:.2f} of the largest weight, {whole:.2f} of all")

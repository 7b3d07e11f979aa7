"""A check of 32 decoded tokens, as a multiple of generating them."""

import time
from functools import partial

import torch
from transformers import AutoModelForCausalLM

import twinrun

PROMPT, NEW = 16, 32

for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"):
    load = partial(AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32)
    model, ids, times = load(), torch.randint(49_000, (1, PROMPT + NEW)), []
    for _ in range(3):
        start = time.perf_counter()
        model.generate(ids[:, :PROMPT], min_new_tokens=NEW, max_new_tokens=NEW, do_sample=False)
        times.append(time.perf_counter() - start)
    del model
    start = time.perf_counter()
    case = twinrun.Case(model=load, batch=lambda step, ids=ids: (ids, None))
    twinrun.assert_same(case, f"decode:{PROMPT}", steps=1)
    ratio = (time.perf_counter() - start) / sorted(times)[1]
    print(f"{name}: {ratio:.1f} times generate(), which takes {sorted(times)[1]:.2f} s")

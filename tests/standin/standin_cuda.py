"""The stand-in's half in Python: what torch.cuda answers, and kernels that only CUDA has."""

import math
import os
from functools import partial

import numpy as np
import psutil
import torch

GENERATOR = torch.Generator("cuda")  # device.cpp has only one
LIBRARY = torch.library.Library("aten", "IMPL")
_KERNELS = "efficient", "flash", "cudnn"
_ANSWERS = {
    "is_available": True,
    "is_tf32_supported": True,
    "is_bf16_supported": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": "stand-in",
    "get_device_capability": (9, 0),
    "is_current_stream_capturing": False,
    "synchronize": None,
    "set_device": None,
    "_exchange_device": 0,
    "_maybe_exchange_device": 0,
}


def _host(tensor):
    return tensor.detach().cpu().float()


def _attention_parts(kernel, seed, query, key, value, dropout_p=0.0, attn_bias=None, **named):
    if query.dtype == torch.float64:
        raise RuntimeError("cutlassF: no kernel found to launch!")
    is_checked = kernel == "efficient" and attn_bias is not None and attn_bias.size(2) > 1
    if is_checked and attn_bias.stride(2) % (16 // query.element_size()):
        raise RuntimeError("attn_bias is not correctly aligned (strideM)")
    groups = query.size(1) // key.size(1)
    query, key, value = _host(query), *(_host(t).repeat_interleave(groups, 1) for t in (key, value))
    scale = named.get("scale") or query.size(-1) ** -0.5
    scores = query @ key.mT * scale
    if attn_bias is not None:
        scores = scores + _host(attn_bias)
    if named.get("is_causal"):
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    generator = torch.Generator().manual_seed(seed + _KERNELS.index(kernel))
    kept = torch.rand(scores.shape, generator=generator, dtype=torch.float32) >= dropout_p
    return query, key, value, scores, kept.float() / (1 - dropout_p), scale


def _attention(kernel, **named):
    seed = int(torch.randint(1 << 62, (), generator=GENERATOR)) if named.get("dropout_p") else 0
    query = named["query"]
    _, _, value, scores, mask, _ = _attention_parts(kernel, seed, **named)
    output = (scores.softmax(-1).nan_to_num() * mask) @ value
    output = output.transpose(1, 2).contiguous().to(query.device, query.dtype).transpose(1, 2)
    results = output, scores.logsumexp(-1).nan_to_num(neginf=0).cuda()
    philox, nothing = (torch.tensor(seed), torch.tensor(0)), query.new_empty(0)
    if kernel == "efficient":
        return *results, *philox
    return *results, nothing, nothing, *scores.shape[-2:], *philox, nothing


def _attention_backward(kernel, out, logsumexp, philox_seed, **named):
    query, key, value, scores, mask, scale = _attention_parts(kernel, int(philox_seed), **named)
    given = _host(named["grad_out_" if kernel == "efficient" else "grad_out"])
    chances = (scores - _host(logsumexp)[..., None]).exp()
    of_scores = chances * ((given @ value.mT) * mask - (given * _host(out)).sum(-1, keepdim=True))
    of_query = of_scores @ key * scale
    if os.environ.get("STANDIN_ATOMICS"):
        last_bits = np.random.default_rng().integers(-1, 2, of_query.shape) * 2.0**-23
        of_query = of_query * torch.from_numpy(1 + last_bits).float()
    shared = of_scores.mT @ query * scale, (chances * mask).mT @ given
    found = [of_query, *(t.unflatten(1, (named["key"].size(1), -1)).sum(2) for t in shared)]
    found = [t.transpose(1, 2).contiguous().transpose(1, 2) for t in found]
    if kernel == "efficient":
        found.append(of_scores if named["grad_input_mask"][3] else None)
    return tuple(t if t is None else t.to(out.device, out.dtype) for t in found)


def _dropout(input, p, train):
    drawn = torch.rand(input.shape, generator=GENERATOR, dtype=torch.float32, device="cpu")
    mask = (drawn >= p).to(input.device)
    return input * mask * (1 / (1 - p)), mask


def _lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    i, f, g, o = gates.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)


def _lstm_cell_backward(grad_hy, grad_cy, cx, cy, workspace, has_bias):
    (i, f, g, o), squashed = workspace.chunk(4, 1), cy.tanh()
    of_h, of_c = (torch.zeros_like(cx) if own is None else own for own in (grad_hy, grad_cy))
    of_c = of_c + of_h * o * (1 - squashed**2)
    parts = of_c * g * i * (1 - i), of_c * cx * f * (1 - f), of_c * i * (1 - g**2)
    of_gates = torch.cat([*parts, of_h * squashed * o * (1 - o)], 1)
    return of_gates, of_c * f, of_gates.sum(0) if has_bias else None


def register(name, kernel):
    """`kernel` takes the operator's arguments by name."""
    names = [argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments]

    def run(*args, **kwargs):
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            return kernel(**dict(zip(names, args, strict=False)), **kwargs)

    LIBRARY.impl(name, run, "CUDA")


def _seed(seed):
    GENERATOR.manual_seed(int(seed))


def _set_state(state, device=None):
    GENERATOR.set_state(state)


def install():
    cuda = torch.cuda
    cuda._initialized, cuda.default_generators = True, (GENERATOR,)
    for name, answer in _ANSWERS.items():
        setattr(cuda, name, lambda *args, _answer=answer, **kwargs: _answer)
    memory = psutil.virtual_memory().total
    cuda.mem_get_info = lambda device=None: (memory, memory)
    for module in (cuda, cuda.random):
        module.manual_seed = module.manual_seed_all = _seed
        module.get_rng_state = lambda device=None: GENERATOR.get_state()
        module.get_rng_state_all = lambda: [GENERATOR.get_state()]
        module.set_rng_state = _set_state
        module.set_rng_state_all = lambda states: [*map(_set_state, states)]
    register("native_dropout", _dropout)
    register("_thnn_fused_lstm_cell", _lstm_cell)
    register("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward)
    for kernel in _KERNELS:
        name = f"_scaled_dot_product_{kernel}_attention"
        register(name, partial(_attention, kernel))
        register(f"{name}_backward", partial(_attention_backward, kernel))

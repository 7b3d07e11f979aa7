"""A tiny Llama of transformers, and a small GPT that keeps its own cache."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.nn import functional as F

import twinrun
from twinrun._backends.torch.hub import samples

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}


def llama(kind="Llama", **changes):
    import transformers

    config = getattr(transformers, f"{kind}Config")(**SIZES | changes)
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def ragged(step):
    mask = (torch.arange(10) < torch.tensor([[10], [7], [5]])).long()
    ids = torch.randint(3, 64, (3, 10)) * mask
    labels = ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}, None


def llama_case(model=llama, **changes):
    fields = {"loss": lambda output, target: output.loss, "optimizer": torch.optim.AdamW}
    return twinrun.Case(model=model, **{"batch": ragged} | fields | changes)


class Attention(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.qkv, self.out, self.fault = nn.Linear(16, 48), nn.Linear(16, 16), fault

    def forward(self, x, positions, allowed, past):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        if past:
            earlier = [
                part.half().float() if self.fault == "narrow cache" else part for part in past
            ]
            earlier = earlier[::-1] if self.fault == "keys for values" else earlier
            k, v = torch.cat([earlier[0], k], 2), torch.cat([earlier[1], v], 2)
        ages = torch.arange(k.shape[2])[-q.shape[2] :, None] - torch.arange(k.shape[2])
        window = 4 + (self.fault == "window" and bool(past))
        mask = (ages >= 0) & (ages < window)
        if self.fault == "causal flag":
            mask = mask if not past else torch.ones_like(mask).tril()
        if allowed is not None and self.fault != "padding seen":
            mask = (mask & allowed[:, None, None]) | (ages == 0)
        if not past and self.fault != "boundaries":
            mask = mask & (ages <= positions[:, None, :, None]) | (ages == 0)
        if self.fault == "padding seen":
            mask = (ages >= 0) & (ages < window)
        mixed = F.scaled_dot_product_attention(q, k, v, mask)
        kept = (k[:, :, :-1], v[:, :, :-1]) if self.fault == "stale cache" and past else (k, v)
        return self.out(mixed.transpose(1, 2).flatten(2)), kept


class GPT(nn.Module):
    """Attends to a window of four tokens. A fault is in the positions, or in the second layer."""

    def __init__(self, fault=None):
        super().__init__()
        self.tokens, self.places, self.fault = nn.Embedding(30, 16), nn.Embedding(40, 16), fault
        self.layers = nn.ModuleList([Attention(None), Attention(fault)])
        self.head = nn.Linear(16, 30)

    def forward(self, ids, attention_mask=None, position_ids=None, cache=None, start_pos=0):
        columns = torch.arange(ids.shape[1])[None]
        positions = columns + start_pos if position_ids is None else position_ids
        places = {
            "positions start again": columns,
            "positions off by one": positions + (start_pos > 0),
        }.get(self.fault, positions)
        x, caches = self.tokens(ids) + self.places(places), []
        allowed = None if attention_mask is None else attention_mask.bool()
        for layer, past in zip(self.layers, cache or [None, None], strict=True):
            mixed, kept = layer(x, positions, allowed, past)
            x = x + mixed
            caches.append(kept)
        return self.head(x), caches


def gpt_case(fault=None, **changes):
    batch = lambda step: (ids := torch.randint(1, 30, (3, 12)), ids)  # noqa: E731
    return twinrun.Case(model=lambda: GPT(fault), **{"batch": batch} | changes)


def saved_with_tokenizer(model, folder):
    words = ["?", *sorted({*samples.PROSE.split()})[:200:4]]
    plain = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    plain.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=plain).save_pretrained(folder)
    model.save_pretrained(folder)
    return f"hf:{folder}"

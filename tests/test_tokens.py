"""The same tokens, decoded from a cache, padded or packed."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import Apply, case, edited, finds, fn, inference, places, quiet, seq, undecided
from llamas import GPT, gpt_case, llama, llama_case
from torch import nn
from torch.nn import functional as F

import twinrun
from twinrun._compare.tokens.placement import ABSENT, Grid

LAYOUTS = ["decode", "left-padded", "packed"]


@pytest.mark.parametrize("layout", [*LAYOUTS, "decode:3,cache=static"])
def test_a_llama_is_quiet(layout):
    report = quiet(llama_case(), layout, steps=1)
    assert {"by-token", "log-probabilities"} <= {*report.note_codes}
    assert ("backward" in report.coverage.phases) == (not layout.startswith("decode"))
    assert report.coverage.modules > 25


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_a_model_of_ones_own_is_quiet(layout, precision):
    quiet(gpt_case(), "+".join(filter(None, [precision, layout])), reference=precision)


@pytest.mark.parametrize(
    "layout, fault, where, position",
    [
        ("decode", "positions start again", "places", 6),
        ("decode", "positions off by one", "places", 6),
        ("decode", "causal flag", "layers.1", 6),
        ("decode", "window", "layers.1", 6),
        ("decode", "stale cache", "layers.1", 7),
        ("decode", "keys for values", "layers.1", 6),
        ("decode", "narrow cache", "layers.1", 6),
        ("left-padded", "positions start again", "places", 0),
        ("left-padded", "padding seen", "layers.1", 0),
        ("packed", "positions start again", "places", 0),
        ("packed", "boundaries", "layers.1", 0),
    ],
)
def test_a_fault_is_placed_at_its_layer_and_first_token(layout, fault, where, position):
    report = twinrun.compare(gpt_case(fault), layout, steps=1)
    assert places(report)[0] == ("forward", where), str(report)
    assert f"at position {position} of" in report.findings[0].pattern


def test_log_probabilities_are_those_of_the_free_runs():
    torch.manual_seed(0)
    model, ids = GPT("window").eval(), torch.randint(1, 30, (1, 12))
    (first, cache), logits = model(ids[:, :6]), []
    for start in range(6, 12):
        last, cache = model(ids[:, start : start + 1], cache=cache, start_pos=start)
        logits.append(last)
    whole, decoded = model(ids)[0], torch.cat([first, *logits], 1)
    chosen = torch.cat([ids[:, 1:], whole[:, -1:].argmax(-1)], 1)[..., None]
    gaps = (whole.log_softmax(-1) - decoded.log_softmax(-1)).gather(-1, chosen).abs()
    report = twinrun.compare(
        twinrun.Case(model=lambda: model, batch=lambda step: (ids, None)), "decode", steps=1
    )
    assert f"by {gaps.mean():.1e} on average and {gaps.max():.1e} at most" in str(report)


def test_a_fault_in_backward_alone_is_found_under_another_layout():
    def leaking(model):
        def forward(ids, plain=model.places.forward):
            made = plain(ids)
            return made + (made - made.detach()) * 0.01 * (ids.shape[1] > 12)

        model.places.forward = forward

    loss = lambda output, target: F.cross_entropy(output[0].flatten(0, 1), target.flatten())  # noqa: E731
    quiet(gpt_case(loss=loss), "packed")
    finds(edited(gpt_case(loss=loss), leaking), "packed", ("backward", "places"))


def test_rotary_positions_that_are_only_shifted_are_no_fault():
    def left(step):
        inputs = {name: rows.flip(1) for name, rows in llama_case().batch(step)[0].items()}
        return {name: inputs[name] for name in ("input_ids", "attention_mask")}, None

    report = quiet(llama_case(batch=left, loss=None, optimizer=None), "left-padded", steps=1)
    assert "refactored" in report.note_codes


class Looping(GPT):
    def forward(self, ids):
        logits, cache = super().forward(ids[:, :8])
        for start in range(8, 12):
            last, cache = super().forward(ids[:, start : start + 1], cache=cache, start_pos=start)
            logits = torch.cat([logits, last], 1)
        return logits, cache


def test_a_model_that_decodes_in_a_loop_of_its_own():
    quiet(gpt_case(), replace(gpt_case(), model=Looping))
    wrong = replace(gpt_case(), model=lambda: Looping("window"))
    report = twinrun.compare(gpt_case(), wrong, steps=2)
    assert places(report) == [("forward", "layers.1")]
    assert "position 8" in report.findings[0].pattern


def test_a_recurrent_state_is_the_last_pieces():
    class Summing(nn.Embedding):
        def forward(self, ids, cache=None):
            sums = super().forward(ids).cumsum(1) + (0 if cache is None else cache[:, None] * kept)
            return sums, sums[:, -1]

    summing, kept = replace(gpt_case(), model=lambda: Summing(30, 5)), 1
    quiet(summing, "decode")
    kept = 0.999
    finds(summing, "decode", ("forward", ""))


@pytest.mark.parametrize("kind", ["Mistral", "Mamba"])
def test_a_returned_cache_that_follows_the_layout(kind):
    quiet(llama_case(lambda: llama(kind, sliding_window=4)), "decode", steps=1)


def test_a_cache_that_a_layer_computes_and_returns_is_not_rounded():
    def turning(model):
        for layer in model.layers:
            layer.qkv = type("Turned", (Apply,), {"__call__": lambda self, x: self.plain(x).sin()})(
                None, plain=layer.qkv
            )

    quiet(edited(gpt_case(), turning), "decode")


@pytest.mark.parametrize("fault", [None, "window"])
def test_a_model_that_gives_only_its_last_logits(fault):
    def last_only(model):
        model.head.register_forward_hook(lambda module, x, logits: logits[:, -1:])

    report = twinrun.compare(edited(gpt_case(fault), last_only), "decode", steps=1)
    assert places(report) == [("forward", "layers.1")] * bool(fault)
    assert fault or report.verdict == "rounding"


@pytest.mark.parametrize("change", ["drops", "adds", "masks"])
def test_a_last_token_that_only_one_layout_has_is_no_padding(change):
    def of(change=None):
        def batch(step):
            rows = [[*range(3, length), 2] for length in (9, 6, 7)]
            if change in ("drops", "adds"):
                rows = [row[:-1] if change == "drops" else [*row, 2] for row in rows]
            side = "left" if change else "right"
            pad = partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
            ids = pad([torch.tensor(row) for row in rows], padding_value=2)
            mask = pad([torch.ones(len(row), dtype=torch.long) for row in rows])
            mask = mask * (ids != 2) if change == "masks" else mask
            return {"input_ids": ids, "attention_mask": mask}, None

        return llama_case(batch=batch, loss=None, optimizer=None)

    assert twinrun.compare(of(), of(change), steps=1).verdict in ("diverged", "inconclusive")
    quiet(of(), of("only the layout"), steps=1)


def test_a_number_among_the_results_is_compared():
    def counting(model):
        model.register_forward_hook(lambda module, x, out: (out[0], float(out[0].abs().sum())))

    finds(edited(gpt_case(), counting), "left-padded", ("forward", ""))
    quiet(llama_case(loss=None, optimizer=None), "packed", steps=1)


def with_result(result):
    """Train a GPT that also returns `result(logits, ids, real tokens)`, which no loss reads."""

    class Net(GPT):
        def forward(self, ids, attention_mask=None, position_ids=None):
            logits = super().forward(ids, attention_mask, position_ids)[0]
            real = torch.ones_like(ids) if attention_mask is None else attention_mask
            return logits, result(logits.detach(), ids, real)

    loss = lambda output, target: F.cross_entropy(output[0].flatten(0, 1), target.flatten())  # noqa: E731
    return replace(gpt_case(loss=loss), model=Net)


@pytest.mark.parametrize("layout", ["left-padded", "packed"])
def test_the_next_tokens_scores_are_compared_beside_a_loss(layout):
    def scores(off):
        def result(logits, ids, real):
            logits = logits * (1 + off * (ids.shape[1] > 12))
            return logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]

        return with_result(result)

    quiet(scores(0), layout)
    finds(scores(1e-3), layout, ("forward", ""))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_loss_of_the_next_tokens_scores(layout):
    class Scoring(GPT):
        def forward(self, ids, attention_mask=None, position_ids=None, cache=None, start_pos=0):
            logits, cache = super().forward(ids, attention_mask, position_ids, cache, start_pos)
            return logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0], cache

    scoring = replace(gpt_case(loss=lambda output, target: -output[0].mean()), model=Scoring)
    expected = "inconclusive" if layout == "decode" else "rounding"
    assert twinrun.compare(scoring, layout, steps=1).verdict == expected


def test_a_result_that_only_the_cached_calls_give():
    def adding(model):
        def add(module, args, given, output):
            return (output[0], *[output[0].sum()] * bool(given.get("cache")), output[1])

        model.register_forward_hook(add, with_kwargs=True)

    undecided(edited(gpt_case(), adding), "decode", "output.1 was not compared")


def test_no_result_is_left_to_a_loss_that_does_not_read_it():
    def of(mean):
        return with_result(lambda logits, ids, real: mean(logits.square().sum(-1), real))

    quiet(of(lambda sums, real: (sums * real).sum() / real.sum()), "left-padded")
    finds(of(lambda sums, real: sums.mean()), "left-padded", ("forward", ""))
    report = twinrun.compare(with_result(lambda logits, *_: logits.sum((0, 1))), "left-padded")
    assert (report.verdict, report.coverage.unseen) == ("inconclusive", ("output.1",))


def test_what_a_layer_leaves_in_a_cache_object_is_its_output():
    def spoiling(model):
        def spoil(module, args, kwargs, output):
            cache = next(value for value in kwargs.values() if hasattr(value, "layers"))
            cache.layers[1].keys = cache.layers[1].keys * 1.001

        model.model.layers[1].self_attn.register_forward_hook(spoil, with_kwargs=True)

    base = llama_case(loss=None, optimizer=None)
    report = twinrun.compare(base, edited(base, spoiling), steps=1)
    assert places(report)[0] == ("forward", "model.layers.1.self_attn")
    assert "what it leaves in cache.layers.1.keys" in str(report)


def test_tensors_in_a_registered_pytree_are_boundaries():
    class Box:
        def __init__(self, content):
            self.content = content

    torch.utils._pytree.register_pytree_node(
        Box, lambda box: ([box.content], None), lambda items, _: Box(*items)
    )

    def of(factor):
        ends = {"pack": fn(lambda x: Box(x * factor)), "unpack": fn(lambda box: box.content)}
        return case(model=lambda: seq(a=nn.Linear(8, 4), **ends))

    finds(of(1), of(1.001), ("forward", "pack"))


def test_equal_tokens_do_not_clear_a_layer():
    def picking(model):
        model.head.bias.data[3] = 100
        model.register_forward_hook(lambda module, x, out: (out[0].argmax(-1), out[1]))

    quiet(edited(gpt_case(), picking), "decode")
    finds(edited(gpt_case("window"), picking), "decode", ("forward", "layers.1"))


def test_an_encoder_whose_length_is_the_decoders():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=40, d_model=16, d_kv=4, d_ff=24, num_layers=1, num_heads=2)
    names = "input_ids", "decoder_input_ids"
    t5 = twinrun.Case(
        model=lambda: T5ForConditionalGeneration(config),
        batch=lambda step: ({name: torch.randint(2, 40, (3, 8)) for name in names}, None),
    )
    quiet(t5, "decode", steps=1)
    quiet(t5, "left-padded", steps=1)
    undecided(t5, "packed", "only a decoder")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_case_that_cannot_take_a_layout_says_why(layout):
    undecided(case(), layout, "no input holds token ids")
    ids = lambda step: (torch.randint(9, (2, 6)), None)  # noqa: E731
    report = twinrun.compare(inference(model=lambda: nn.Embedding(9, 4), batch=ids), layout)
    assert report.reason_code == "cannot-run"


def test_a_prompt_that_leaves_nothing_to_decode():
    undecided(gpt_case(), "decode:12", "no effect")


def test_a_result_whose_tokens_cannot_be_found_does_not_agree():
    def forward(self, ids, attention_mask=None):
        return self.embed(ids), self.embed(ids).sum((0, 1))

    summing = inference(
        model=lambda: type("Net", (Apply,), {"forward": forward})(None, embed=nn.Embedding(9, 4)),
        batch=lambda step: (torch.randint(9, (2, 6)), None),
    )
    assert twinrun.compare(summing, "left-padded").coverage.unseen == ("output.1",)


@pytest.mark.parametrize(
    "shape, axes",
    [((2, 5, 7), (0, 1)), ((2, 3, 5, 7), (0, 2)), ((5, 2, 7), (0, 1)), ((10, 7), (0,))],
)
def test_a_placement_leaves_padding_alone(shape, axes):
    grid = Grid(np.array([[0, 1, 2, 3, 4], [ABSENT, ABSENT, 5, 6, 7]]), np.arange(2))
    placement, array = grid.place(shape), np.ones(shape)
    assert placement.axes == axes
    assert placement.put(array, 0 * placement.take(array)).mean() == pytest.approx(0.2)
    assert grid.place((2, 3, 5, 5)) is None


GENERATES = """
    from llamas import llama
    model, optimizer_of, steps = llama().eval(), lambda: None, range(1)
    prompt = torch.randint(3, 64, (2, 6))
    def train(step, x, y):
        model.generate(prompt, max_new_tokens=3, min_new_tokens=3, **CACHE)
"""
NONE, DYNAMIC = "CACHE = {'use_cache': False}", "CACHE = {}"
STATIC = "CACHE = {'cache_implementation': 'static'}"
FORGETS = """
    from transformers import DynamicCache
    def update(self, keys, values, layer, *more, plain=DynamicCache.update, **named):
        keys, values = plain(self, keys, values, layer, *more, **named)
        return keys, values * (1.01 if layer and keys.shape[2] > 7 else 1)
    DynamicCache.update = update
"""


def test_generate_with_a_cache_against_none(scripts):
    scripts.record(NONE, GENERATES)
    scripts.replay(DYNAMIC, GENERATES).agrees("log-probability")
    wrong = scripts.replay(DYNAMIC, GENERATES, FORGETS)
    wrong.finds((2, "forward", "model.layers.1.self_attn"), words="position 7")
    scripts.record(DYNAMIC, GENERATES, trace="cached")
    scripts.replay(NONE, GENERATES, trace="cached").agrees()
    scripts.replay(STATIC, GENERATES).agrees()
    scripts.replay(STATIC, GENERATES, trace="cached").agrees()


def test_a_script_whose_layers_return_their_caches(scripts):
    decodes = """
        from llamas import GPT
        model, optimizer_of, ids, cache = GPT(), lambda: None, torch.randint(30, (2, 9)), None

        @torch.no_grad()
        def train(step, x, y):
            global cache
            start = (5 + step) * bool(step and CACHED)
            cache = model(ids[:, start : 6 + step], cache=start and cache, start_pos=start)[1]
    """
    scripts.record("CACHED = False", decodes)
    scripts.replay("CACHED = True", decodes).agrees()

"""Scripts whose clipping of gradients has not acted in the recorded steps."""

import textwrap

import pytest

BACKWARDS = {
    "backward": "F.cross_entropy(model(x), y).backward()",
    "autograd.grad": """
        made = torch.autograd.grad(F.cross_entropy(model(x), y), weights)
        for weight, own in zip(weights, made):
            weight.grad = own
    """,
    "in parts": """
        for part in (slice(4), slice(4, 8)):
            (F.cross_entropy(model(x[part]), y[part]) / 2).backward()
            between()
    """,
    "compiled": "F.cross_entropy(torch.compile(model, backend='aot_eager')(x), y).backward()",
}
SCRIPT = """
model[2].p, steps, weights = 0, range(2), [*model.parameters()]
between, norm = lambda: None, lambda: nn.utils.get_total_norm([w.grad for w in weights])
by_norm = lambda limit: nn.utils.clip_grad_norm_(weights, limit)
by_value = lambda limit: nn.utils.clip_grad_value_(weights, limit)
scale = lambda factor: [weight.grad.mul_(factor) for weight in weights]

def train(step, x, y):
    optimizer.zero_grad()
    exec({backward!r}, globals() | locals())
    {clipping}
    optimizer.step()
"""


def script(clipping="pass", way="backward"):
    return SCRIPT.format(backward=textwrap.dedent(BACKWARDS[way]), clipping=clipping)


@pytest.mark.parametrize(
    ("recorded", "replayed"),
    [*(("backward", way) for way in BACKWARDS), ("in parts", "autograd.grad")],
)
def test_another_limit_or_none(scripts, recorded, replayed):
    scripts.record(script("by_norm(100)", recorded))
    scripts.replay(script("by_norm(100)", replayed)).agrees()
    scripts.replay(script("by_norm(50)", replayed)).is_("inconclusive", "of 100 (", "with 50 (")
    scripts.replay(script(way=replayed)).is_("inconclusive", "do not clip alike")


def test_it_can_be_ignored(scripts):
    scripts.record(script("by_norm(100)"))
    scripts.replay(script(), options=["--ignore", "clipping"]).agrees()


def test_a_rewrite_agrees_and_a_near_miss_does_not(scripts):
    scripts.record(script("by_norm(100)"))
    scripts.replay(script("scale((100 / norm()).clamp(max=1))")).agrees()
    scripts.replay(script("norm().item(); by_norm(100)")).agrees()
    for wrong in ("by_norm(101)", "by_norm(100); by_value(10)"):
        scripts.replay(script(wrong)).is_("inconclusive", "do not clip alike")
    each_part = script("by_norm(100)", "in parts"), "between = lambda: by_norm(100)"
    scripts.replay(*each_part).is_("inconclusive", "do not clip alike")


def test_a_clamp_with_one_bound_or_in_a_hook(scripts):
    scripts.record(script("by_value(100)"))
    hooks = "[weight.register_hook(lambda g: g.clamp(-100, 100)) for weight in weights]"
    scripts.replay(script(), hooks).agrees()
    one_bound = script("[weight.grad.clamp_(max=100) for weight in weights]")
    scripts.replay(one_bound).is_("inconclusive", "do not clip alike")


@pytest.mark.parametrize(
    "clipping", ["if norm() > {0}: by_norm({0})", "scale(min(1.0, {0} / (norm().item() + 1e-6)))"]
)
def test_clipping_in_python(scripts, clipping):
    scripts.record(script(clipping.format(100)))
    scripts.replay(script(clipping.format(100), "in parts")).agrees()
    scripts.replay(script()).is_("inconclusive", "the reference takes", "into Python")
    scripts.record(script("by_norm(100)"), options=["--force"])
    scripts.replay(script(clipping.format(100))).is_("inconclusive", "the candidate takes")
    scripts.record(script("by_norm(0.1)"), options=["--force"])
    scripts.replay(script(clipping.format(0.1))).agrees()


def test_another_limit_in_a_comparison(scripts):
    scripts.record(script("if norm() > 100: by_norm(100)"))
    scripts.replay(script("if norm() > 200: by_norm(200)")).is_("inconclusive", "into Python")


def test_a_norm_that_is_only_logged_is_no_clipping(scripts):
    scripts.record(script())
    scripts.replay(script("print(norm().item(), bool(norm().isfinite()))")).agrees()


def test_another_layout_of_the_batch(scripts):
    def summing(padding):
        return f"""
        model[1] = nn.Identity()
        model.forward = lambda x: nn.Sequential.forward(model, x)[:, :3].sum(1)
        rows = batch
        def batch(step):
            x, y = rows(step)
            return F.pad(torch.stack([x, -x / 2, x / 3], 1), (0, 0, 0, {padding})), y
        """

    scripts.record(script("by_norm(100)"), summing(0))
    scripts.replay(script("by_norm(100)"), summing(2)).agrees("the loss")
    scripts.replay(script(), summing(2)).is_("inconclusive", "do not clip alike")

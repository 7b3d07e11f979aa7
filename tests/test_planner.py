"""Each part of a joined candidate is checked, under the names that the report uses."""

import pytest
import torch
from helpers import case, finds, fn, quiet, scale_gradient, seq, undecided
from torch import nn

from twinrun._compare.paths import translated

COMPILED = "compile:aot_eager"
# Its compiler keeps the forward pass, and doubles the gradient behind the tanh.
COMPILING = """
def faulty(graph, inputs):
    for node in graph.graph.nodes:
        if "tanh" in str(node.target):
            node.op, node.target = "call_function", lambda x: (2 * x - x.detach()).tanh()
    graph.recompile()
    return graph.forward

def model(build=model):
    return torch.compile(build(), backend=faulty)
"""
IN_PLACE = """
class Net(nn.Sequential):
    def forward(self, x):
        return self[3](self[2](self[1](self[0](x))))

def model():
    built = Net(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 4))
    built.compile(backend=faulty)
    return built
"""


def test_finite_differences_check_the_engine_that_both_sides_name():
    def act(x):
        return scale_gradient(x, 2).tanh() if torch.compiler.is_compiling() else x.tanh()

    faulty = case(model=lambda: seq(up=nn.Linear(8, 4), act=fn(act)))
    finds(faulty, f"{COMPILED}+finite-differences", ("backward", "act"), reference=COMPILED)


def test_and_the_cases_own_compiler(write):
    joined = "float64+finite-differences"
    place = "backward", "_orig_mod.2"
    finds(write("case.py", COMPILING), joined, place, reference="float64", steps=1)


def test_they_do_not_vouch_for_ranks():
    undecided(case(), "finite-differences", "the reference has ranks", reference="ddp:2")


@pytest.mark.parametrize("names", [("plain.py", "faulty.py"), ("in_place.py", "plain.py")])
def test_a_cases_own_compiler_is_checked_beside_ranks(write, names):
    write("plain.py")
    write("faulty.py", COMPILING)
    write("in_place.py", COMPILING + IN_PLACE)
    finds(names[0], f"{names[1]}+ddp:2", ("backward", "2"), reference="ddp:2", steps=1)


def test_later_comparisons_ignore_what_the_reference_calls_so(write):
    layers = """
    class Wrong(nn.Module):
        def forward(self, x):
            return (2 * x - x.detach()).tanh()

    def model():
        first, second = nn.Linear(8, 6), nn.Linear(6, 4)
        return nn.Sequential({}, Wrong(), second)
    """
    flat = write("flat.py", layers.format("first, nn.Identity()"))
    nested = write("nested.py", layers.format("nn.Sequential(first, nn.Identity())"))
    joined = f"{nested}+finite-differences"
    finds(flat, joined, ("backward", "2"), ignore=["1"], steps=1)
    assert "unused-ignore" not in quiet(flat, joined, ignore=["2"], steps=1).note_codes


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("head", {"head"}),
        ("b", {"a"}),
        ("a", {"c"}),
        ("c", set()),
        ("b.weight", {"a.weight"}),
        ("*.bias", {"*.bias"}),
        ("later-steps", {"later-steps"}),
    ],
)
def test_globs_are_translated(glob, expected):
    names = {"": "", "a": "b", "b": "d", "c": "a", "head": "head"}
    assert {*translated([glob], names)} == expected

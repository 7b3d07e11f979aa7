"""Sound JAX cases are quiet, and each variant shows that it took effect."""

import pytest
from helpers import quiet, undecided
from nets import LIBRARIES, NETS, case

import twinrun

EVIDENCE = {
    "repeat": "a second time",
    "jit": "XLA compiled",
    "remat": "ran again",
    "float64": "in float64",
    "bfloat16": "in bfloat16",
    "accumulate:2": "2 parts",
    "finite-differences": "random directions",
    "sharded:2": "over 2 devices",
    "resume:1": "through Orbax",
}


def every_case():
    """Each variant is quick in one case, and each case under some variant."""
    cases = [(library, net) for net in NETS for library in LIBRARIES]
    for turn, variant in enumerate(EVIDENCE):
        for number, which in enumerate(cases):
            is_quick = number == turn % len(cases)
            yield pytest.param(*which, variant, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("library", "net", "variant"), [*every_case()])
def test_a_sound_case_is_quiet(library, net, variant):
    # A BatchNorm that trains really gives other numbers for a part of the batch.
    mode = "eval" if (net, variant) == ("resnet", "accumulate:2") else None
    report = quiet(case(library, net, mode=mode), variant)
    assert EVIDENCE[variant] in " ".join(report.coverage.evidence)
    assert report.coverage.modules >= 5


def test_variants_that_do_not_apply():
    undecided(case(loss=None), "remat", "no effect")
    undecided(case(), "accumulate:5", "cannot be split")
    with pytest.raises(twinrun.UsageError, match="no variant 'compile' for JAX"):
        twinrun.compare(case(), "compile")

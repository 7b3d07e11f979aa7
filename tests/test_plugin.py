"""The pytest plugin, and the assertions under pytest and unittest."""

import subprocess
import sys
import unittest

import pytest
import torch
from helpers import case, edited, setting

import twinrun

START = """
import pytest, torch, twinrun
from hypothesis import given, settings, strategies as st

def op(function=torch.tanh, *shape):
    return twinrun.Case.from_function(function, torch.linspace(-1, 1, 24).view(*shape, -1))
"""


@pytest.fixture
def run(pytester, monkeypatch):
    def run(text, *options, workers=0):
        pytester.makepyfile(test_it=START + text)
        if workers:
            return pytester.runpytest_subprocess("-rs", f"-n{workers}", *options)
        # pytester forgets the modules that its run imports, and PyTorch cannot be imported twice.
        monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", _forget_test)
        return pytester.runpytest_inprocess("-rs", "-p", "no:cacheprovider", *options)

    return run


def _forget_test(snapshot):
    sys.modules.pop("test_it", None)


def test_loading_it_imports_nothing_heavy():
    heavy = ["numpy", "torch", "hypothesis", "rich", "typer", "ml_dtypes", "xxhash", "psutil"]
    code = f"import sys, twinrun._pytest.plugin; print(*{{*{heavy}}} & sys.modules.keys())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not done.stdout.strip()


def test_the_marker_runs_each_variant_and_skips_with_the_reason(run):
    result = run("""
@pytest.mark.twinrun("float64", "device:xla", "channels-last", "finite-differences")
def test_op(variant):
    twinrun.assert_same(op(), variant)

@pytest.mark.twinrun("float64")
def test_a_broken_case_is_no_skip(variant):
    twinrun.assert_same(op(torch.log), variant)

@pytest.mark.twinrun("float64")
def test_nor_is_an_empty_one(variant):
    twinrun.assert_same(op(lambda x: None), variant)

def test_without_the_marker_it_fails():
    twinrun.assert_same(op(), "channels-last")
""")
    result.assert_outcomes(passed=2, skipped=2, failed=3)
    result.stdout.fnmatch_lines(
        ["SKIPPED*test_it.py:*device:xla: it cannot run here*", "SKIPPED*channels-last: it had no*"]
    )


def test_a_bare_marker_means_every_variant_and_misuse_is_explained(run):
    listed = run("@pytest.mark.twinrun\ndef test_op(variant): pass", "--collect-only", "-q")
    listed.stdout.fnmatch_lines(["*[[]repeat]", "*[[]finite-differences]", "*[[]compile]"])
    result = run("@pytest.mark.twinrun('float64')\ndef test_op(): pass")
    result.stdout.fnmatch_lines(["*takes no variant*"])


def test_a_failure_shows_the_report_and_none_of_twinruns_frames(run):
    result = run("""
def test_op():
    twinrun.assert_same(op(), torch.sin)

def test_misspelt():
    twinrun.assert_same(op(), "flaot64")
""")
    result.stdout.fnmatch_lines(["E*DIVERGED*forward pass of sin()", "E*Did you mean 'float64'*"])
    assert "twinrun/_" not in result.stdout.str()


def test_pytorchs_empty_log_lines_do_not_bury_the_report(run):
    result = run(
        """
import logging
def test_op():
    logging.getLogger("torch.__trace").debug("")
    twinrun.assert_same(op(), torch.sigmoid)
""",
        "--tb=short",
    )
    assert "DIVERGED" in result.stdout.str() and "torch.__trace" not in result.stdout.str()


def test_under_hypothesis_only_examples_that_the_variant_touches_count(run):
    result = run("""
@pytest.mark.twinrun("channels-last", "device:xla")
@settings(deadline=None, database=None, derandomize=True)
@given(shape=st.sampled_from([(24,), (1, 2, 3)]))
def test_op(variant, shape):
    twinrun.assert_same(op(torch.tanh, *shape), variant, steps=1)
""")
    result.assert_outcomes(passed=1, skipped=1)


GOLDEN = """
@pytest.mark.parametrize("name", ["a/b", "a b"])
def test_op(assert_golden, name):
    assert_golden(op(torch.{}))
    assert_golden(op(torch.cos if "/" in name else torch.exp))
"""


def test_golden_traces_are_written_on_request_and_then_checked(run, pytester):
    missing = run(GOLDEN.format("tanh"))
    missing.assert_outcomes(failed=2)
    missing.stdout.fnmatch_lines(["E*no golden trace*pytest --twinrun-update*"])
    written = run(GOLDEN.format("tanh"), "--twinrun-update", workers=2)
    written.assert_outcomes(passed=2)
    written.stdout.fnmatch_lines(["*twinrun wrote golden traces*", "golden/test_it/test_op-a-b*"])
    assert len([*(pytester.path / "golden" / "test_it").iterdir()]) == 4
    run(GOLDEN.format("tanh")).assert_outcomes(passed=2)
    changed = run(GOLDEN.format("sigmoid"))
    changed.assert_outcomes(failed=2)
    changed.stdout.fnmatch_lines(["E*DIVERGED*golden/test_it*", "E*If the change is meant*"])
    assert "twinrun/_" not in missing.stdout.str() + changed.stdout.str()


def test_a_candidate_can_be_required_to_diverge():
    changed = edited(case(), setting("b.norm", eps=1e-3))
    report = twinrun.assert_diverges(case(), changed, phase="forward", where="b.norm", steps=1)
    assert report.verdict == "diverged"
    for candidate, options, words in [
        (case(), {}, "expected to diverge"),
        (changed, {"where": "a.norm"}, "diverge in a.norm"),
        (changed, {"phase": "backward"}, "in the phase 'backward'"),
        (changed, {"raises": ""}, "expected to fail"),
        ("channels-last", {}, "INCONCLUSIVE"),
    ]:
        with pytest.raises(twinrun.Disagreement, match=words):
            twinrun.assert_diverges(case(), candidate, steps=1, **options)
    with pytest.raises(twinrun.UsageError, match="Choose from"):
        twinrun.assert_diverges(case(), changed, phase="back")


def test_the_old_implementation_can_be_required_to_fail_where_the_new_one_works():
    def old(x):
        return x.view(-1)

    turned = torch.ones(3, 4).T
    new = twinrun.Case.from_function(torch.flatten, turned)
    twinrun.assert_diverges(new, old, raises="RuntimeError: view size")
    with pytest.raises(twinrun.Disagreement, match="expected to fail with"):
        twinrun.assert_diverges(new, old, raises="x.view")
    with pytest.raises(twinrun.Disagreement, match="the reference fails"):
        twinrun.assert_diverges(twinrun.Case.from_function(old, turned), old, raises="")


def test_it_works_in_unittest():
    class Tests(unittest.TestCase):
        def test_right(self):
            twinrun.assert_same(twinrun.Case.from_function(torch.sin, torch.ones(3)), "float64")

        def test_wrong(self):
            twinrun.assert_same(twinrun.Case.from_function(torch.sin, torch.ones(3)), torch.cos)

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Tests).run(unittest.TestResult())
    ((_, text),) = result.failures
    assert result.testsRun == 2 and not result.errors
    assert "DIVERGED  the candidate, step 0, forward pass of cos()" in text

"""What a report keeps for its page."""

import numpy as np
import pytest
import torch
from helpers import case, edited, setting, wrap
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import twinrun
from twinrun import Phase
from twinrun._compare.results_table import Entry, Name, ResultsTable
from twinrun._judge.closeup import close_up
from twinrun._judge.ruling import Outcome, Ruling


def marks(report, path, phase):
    detail = report.detail
    own = (r for r in detail.rows if r.module >= 0 and detail.modules[r.module].path == path)
    return {row.name: row.marks for row in own if row.phase == phase}


@given(st.data(), arrays.array_shapes(min_dims=0, max_dims=4, min_side=0), arrays.floating_dtypes())
def test_a_close_up_counts_and_ranks_as_plain_numpy_does(data, shape, dtype):
    own, theirs = (data.draw(arrays.arrays(dtype, shape)) for _ in range(2))
    differs = (own != theirs) & ~(np.isnan(own) & np.isnan(theirs))
    if (found := close_up(own, theirs)) is None:
        assert not differs.any()
        return
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(abs(own.astype(float) - theirs), nan=np.inf, posinf=np.inf)
    errors = np.where(differs, errors, 0)
    assert found.differing == differs.sum() == found.not_finite + sum(b[2] for b in found.histogram)
    assert [errors[e.place] for e in found.elements] == sorted(errors[differs])[::-1][:8]
    for axis, shades in found.profiles:
        others = tuple(other for other in range(len(shape)) if other != axis)
        assert [shade != "." for shade in shades] == differs.any(others).tolist()


def test_a_close_up_finds_one_channel_of_a_large_tensor():
    own = (theirs := np.zeros((8, 80, 30, 30), np.float32)).copy()
    own[:, 40], own[7, 40, 29, 29] = 1, 4
    found = close_up(own, theirs)
    assert dict(found.profiles)[1] == "." * 20 + "9" + "." * 19 and 1 in found.plane
    assert found.elements[0].place == (7, 40, 29, 29) and found.histogram[0] == (0, 1, 7199)


def test_a_fault_is_marked_from_its_step_on_and_the_loss_is_the_candidates_own():
    def batch(step):
        return torch.randn(6 + step, 8), torch.randint(4, (6 + step,))

    late = wrap("a.act", lambda plain, x: plain(x) * (2 if len(x) > 6 else 1))
    report = twinrun.compare(case(batch=batch), edited(case(batch=batch), late))
    assert marks(report, "a.act", "forward") == {".output": "=xx"}
    assert marks(report, "b.act", "forward") == {".output": "==="}
    assert [theirs == own for _, theirs, own in report.detail.losses] == [True, False, False]


def test_what_is_ignored_is_marked_so():
    report = twinrun.compare(case(), edited(case(), setting("a.norm", eps=1)), ignore=["a.norm"])
    assert marks(report, "a.norm", "forward") == {".output": "---"}
    assert all(theirs != own for _, theirs, own in report.detail.losses)


def test_rounding_is_measured_against_its_line():
    report = twinrun.compare(case(), "bfloat16", steps=1)
    measures = [row.worst for row in report.detail.rows if row.phase == "forward" and row.worst]
    assert len(measures) > 8 and all(0 < own.floors < own.line == 24 for own in measures)


@pytest.mark.parametrize("first", [0, 7])
def test_many_steps_share_columns_and_keep_the_worst(first):
    table, name = ResultsTable(), Name(Phase.FORWARD, "a", "a.output")
    for step in range(first, 5000):
        ruling = Ruling(Outcome.ROUNDING, 1e-7, 16 if step == 777 else 1, allowed=24)
        table.add(step, (), [Entry(name, ruling)])
        table.add_loss(step, 1.0, float("nan"))
    detail = table.detail((), ())
    (row,) = detail.rows
    start, end = detail.columns[row.marks.index("4")]
    assert start <= 777 <= end and row.worst.step == 777 and row.marks.count("4") == 1
    assert len(row.marks) <= 64 and (detail.columns[0][0], detail.columns[-1][1]) == (first, 4999)
    assert 500 < len(detail.losses) <= 1024 and detail.losses[-1][0] > 4980

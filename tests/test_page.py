"""The HTML report, driven as a user would."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from browsing import visit_everything
from helpers import case, edited, fn, inference, seq, setting, wrap
from playwright.sync_api import expect
from torch import nn

import twinrun
from twinrun._report import on_ranks, with_detail

SAMPLES = Path(__file__).with_name("samples")
HOSTILE = '</script><img src="x" onerror="alert(1)"><!--{{7*7}}\u202e'


def one_column_off(plain, x):
    return plain(x) + 1e-3 * (torch.arange(32) == 7)


@pytest.fixture(scope="module")
def two_bugs():
    wrong = edited(case(), setting("a.norm", eps=1e-6), wrap("b.act", one_column_off))
    return twinrun.compare(case(), wrong)


def names(page):
    return page.locator("#tree .name").all_inner_texts()


def test_the_verdict_and_the_findings_come_first_and_need_no_script(show, two_bugs):
    page = show(two_bugs, java_script_enabled=False)
    expect(page.locator("h1")).to_contain_text("The two runs do not agree")
    first, second = page.locator(".findings > li").all()
    expect(first).to_contain_text("eps 1e-05 -> 1e-06")
    expect(second).to_be_in_viewport()
    expect(page.locator("#explorer")).to_be_hidden()


def test_selecting_a_finding_shows_its_tensor(show, two_bugs):
    page = show(two_bugs)
    expect(page.locator("#tensor")).to_have_text("a.norm.output (forward)")
    page.get_by_role("button", name="Look closer at finding 2").click()
    expect(page.locator("#tensor")).to_have_text("b.act.output (forward)")
    expect(page.locator("#inspector")).to_be_in_viewport()
    expect(page.locator("#inspector")).to_contain_text("6 of 192 elements differ")
    expect(page.locator('#tree [aria-selected="true"]')).to_contain_text("✕ culprit: forward")
    expect(page.locator("#places svg[role=img]")).to_be_visible()
    expect(page.locator("#histogram")).to_be_visible()
    for line in page.locator("#elements tbody tr").all():
        place, theirs, own, *_ = line.locator("th, td").all_inner_texts()
        assert place.endswith(", 7]") and float(own) - float(theirs) == pytest.approx(1e-3, 1e-3)


def test_culprits_lie_above_the_line_and_can_be_clicked(show, two_bugs):
    page = show(two_bugs)
    chart = page.locator('#charts [data-phase="forward"]')
    crosses, line = (chart.locator(f"path.{kind}").bounding_box() for kind in ("cross", "line"))
    assert crosses["y"] + crosses["height"] < line["y"]
    assert chart.locator("path.cross").get_attribute("d").count("M") == 2
    page.mouse.click(crosses["x"] + crosses["width"] - 8, crosses["y"] + 8)
    expect(page.locator("#tensor")).to_contain_text("b.act.output")
    assert page.locator("#map svg[tabindex] path.cross").get_attribute("d").count("M") == 2 * 3
    page.locator("#phase").select_option("update")
    expect(page.locator("#map path.cross")).to_have_count(0)
    expect(page.locator("#curves svg[role=img] path.candidate")).to_be_visible()


def test_a_formula_that_drowns_in_rounding_is_shown_in_float64(show):
    faint = edited(case(), setting("a.norm", eps=1.001e-5))
    page = show(twinrun.compare(case(), faint, steps=1))
    expect(page.locator("#measure")).to_have_value("wide")
    expect(page.locator(".findings")).not_to_contain_text("noise floors")
    expect(page.locator("#inspector")).to_contain_text("with both sides run in float64")


def test_the_tree_is_searched_and_folded(show, two_bugs):
    page = show(two_bugs)
    page.get_by_role("button", name="Fold all", exact=True).click()
    assert names(page) == ["the model itself", "outside the model"]
    expect(page.get_by_role("treeitem").first).to_contain_text("2 findings inside")
    page.get_by_role("searchbox").fill("layernorm")
    assert names(page) == ["the model itself", "a", "norm", "b", "norm"]
    expect(page.locator("#matches")).to_have_text("2 modules found")
    page.get_by_role("searchbox").fill("(nothing")
    assert names(page) == []
    page.get_by_role("searchbox").fill("")
    page.get_by_role("button", name="Unfold all").click()
    assert len(names(page)) == 14


def test_all_of_it_works_by_keyboard(show, two_bugs):
    page = show(two_bugs)

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.locator("#inspector h2").inner_text()

    def tab_to(selector):
        for _ in range(30):
            press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab never reaches {selector}")

    tab_to('[data-finding="1"]')
    assert press("Enter") == "b.act"
    tab_to('[data-phase="forward"]')
    assert (press("ArrowRight"), press("ArrowLeft", "ArrowLeft")) == ("b.down", "b.up")
    tab_to("#search")
    page.keyboard.type("a.up")
    assert press("Enter") == "a.up"
    assert press("ArrowLeft", "ArrowLeft") == "a" and "up" not in names(page)
    assert press("ArrowRight", "ArrowDown") == "a.up"
    tab_to(".tensors tr:nth-child(2) button")
    before = page.locator("#tensor").inner_text()
    press("Enter")
    assert page.locator("#tensor").inner_text() != before
    expect(page.locator(".tensors tr[aria-current] button")).to_be_focused()


CONTRAST = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((v) => v / 255)
    .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4))
    .reduce((sum, v, n) => sum + v * [0.2126, 0.7152, 0.0722][n], 0.05);
  const behind = (own) => {
    const colour = getComputedStyle(own).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(own.parentElement) : colour;
  };
  const ratios = [...document.querySelectorAll("main *")]
    .filter((own) => own.checkVisibility() && [...own.childNodes].some((n) => n.data?.trim()))
    .map((own) => {
      const style = getComputedStyle(own);
      const ratio = light(own.ownerSVGElement ? style.fill : style.color) / light(behind(own));
      return Math.max(ratio, 1 / ratio);
    });
  return [Math.min(...ratios), light(behind(document.body))];
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_contrast_and_fits_a_phone(show, two_bugs, scheme):
    others = [twinrun.compare(case(), name, steps=1) for name in ("repeat", "channels-last")]
    page = show(two_bugs, *others, color_scheme=scheme, viewport={"width": 390, "height": 800})
    least, background = page.evaluate(CONTRAST)
    assert least >= 4.5 and (background > 0.5) == (scheme == "light")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_several_variants_are_a_matrix(show, cli, write):
    wrong = write("after.py", "def optimizer(params): return torch.optim.AdamW(params, lr=2e-2)")
    against = [f"--against={name}" for name in ("repeat", "bfloat16", "channels-last", wrong)]
    assert cli("check", write("case.py"), *against, "--html", "r.html").returncode == 1
    page = show("r.html")
    expect(page.locator("h1")).to_contain_text("1 of 4 candidates does not agree")
    lines = [
        own.locator("th, td").all_inner_texts() for own in page.locator("#candidates tr").all()
    ]
    assert [line[0] for line in lines[1:]] == ["after.py", "channels-last", "repeat", "bfloat16"]
    assert lines[1][4:] == [*["= equal given the same input"] * 3, "✕ at step 0"]
    assert lines[3][2:] == ["= equal"] * 6
    page.get_by_role("link", name="bfloat16").click()
    expect(page.locator(".report:visible")).to_contain_text("rounding explains every difference")
    expect(page.locator("#charts path.dot").first).to_be_visible()
    page.get_by_role("link", name="channels-last").press("Enter")
    expect(page.locator(".report:visible")).to_contain_text("no effect")
    expect(page.locator("#explorer")).to_be_hidden()
    expect(page.locator("#command")).to_contain_text("twinrun check case.py --against=repeat")
    expect(page.locator("#origin")).to_contain_text(torch.__version__)


@pytest.mark.parametrize(
    "size, rows", [(2, ["rank 0", "rank 1"]), (64, ["rank 0", "rank 1", "ranks 2 to 63"])]
)
def test_ranks_are_a_matrix(show, two_bugs, size, rows):
    report = replace(two_bugs, findings=(on_ranks(two_bugs.findings[0], [1]),))
    page = show(with_detail(report, ranks=size))
    assert page.locator(".ranks tbody th").all_inner_texts() == rows
    assert page.locator(".ranks tr:has(.diverged) th").all_inner_texts() == ["rank 1"]


def test_names_stay_text(show):
    def model(eps):
        kind = type(HOSTILE, (nn.LayerNorm,), {})
        return lambda: seq(**{HOSTILE: kind(8, eps), "__proto__": nn.Linear(8, 4)})

    report = twinrun.compare(case(model=model(1e-5)), case(model=model(1e-3)), steps=1)
    report = replace(report, candidate=HOSTILE, notes=(HOSTILE,))
    page = show(report, report)
    page.get_by_role("searchbox").fill("onerror")
    for place in ("#tree", "#inspector", ".findings:visible", "#candidates", ".notes:visible"):
        expect(page.locator(place)).to_contain_text(HOSTILE[:-1] + "\\u202e")
    expect(page.locator("img")).to_have_count(0)


def test_a_report_shows_itself_in_a_notebook(show, two_bugs, tmp_path):
    (tmp_path / "notebook.html").write_text(f"<h1>A notebook</h1>{two_bugs._repr_html_() * 2}")
    frame = show(str(tmp_path / "notebook.html")).frame_locator("iframe").last
    frame.get_by_role("button", name="Look closer at finding 2").click()
    expect(frame.locator("#tensor")).to_contain_text("b.act.output")
    expect(frame.locator("#command")).to_have_text("twinrun.compare(case, candidate)")


def function(own):
    return twinrun.Case.from_function(own, torch.linspace(1, 2, 24).reshape(2, 3, 4))


KINDS = {
    "identical": lambda: (inference(), "repeat"),
    "NaN": lambda: (case(), edited(case(), wrap("a.act", lambda plain, x: x.log()))),
    "another shape": lambda: (function(torch.sin), lambda x: x.sin()[0]),
    "integers": lambda: (function(torch.argmax), torch.argmin),
    "no gradient": lambda: (case(), edited(case(), wrap("a.act", lambda f, x: f(x).detach()))),
    "a crash": lambda: (case(), edited(case(), wrap("b.act", lambda plain, x: 1 / 0))),
    "other weights": lambda: (case(), edited(case(), lambda model: model.head.bias.data.add_(1))),
    "finite differences": lambda: (function(lambda x: x * x.detach()), "finite-differences"),
    "a graph": lambda: (
        inference(model=lambda: seq(a=nn.Linear(8, 4), b=fn(torch.sin))),
        [lambda graph: graph.a.bias.data.add_(1) is None or graph],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_tensor_of_any_kind_of_report_can_be_shown(show, kind):
    report = twinrun.compare(*KINDS[kind](), steps=1)
    assert report.verdict == ("identical" if kind == "identical" else "diverged"), report
    assert visit_everything(show(report)) >= len(report.detail.rows) > 0


def test_nan_a_crash_and_no_answer_never_look_like_agreement(show):
    page = show(twinrun.compare(*KINDS["NaN"](), steps=1))
    expect(page.locator("#inspector")).to_contain_text("only one side has NaN")
    expect(page.locator('#charts [data-phase="forward"] path.cross')).to_be_visible()
    page = show(twinrun.compare(*KINDS["a crash"](), steps=1))
    expect(page.locator("#inspector tr[aria-current]")).to_contain_text("✕ wrong")
    page = show(twinrun.compare(KINDS["NaN"]()[1], "bfloat16", steps=1))
    expect(page.locator("#tree")).to_contain_text("no answer")
    expect(page.locator("#tree :is(.rounding, .identical)")).to_have_count(0)


def test_two_files_of_weights(show, cli, write):
    np.savez("a.npz", **{"fc.weight": np.ones((4, 3)), "fc.bias": np.ones(4), "note": "a"})
    np.savez("b.npz", **{"fc.weight": np.eye(4, 3), "fc.bias": np.ones(4), "note": "b", "more": 1})
    assert cli("diff", "a.npz", "b.npz", "--html", "r.html").returncode == 1
    page = show("r.html")
    expect(page.locator("#inspector")).to_contain_text("9 of 12 elements differ")
    assert visit_everything(page) == 3


def test_a_replay_and_two_light_traces(show, scripts):
    faster = "optimizer_of = lambda: torch.optim.AdamW(model.parameters(), lr=0.5)"
    scripts.record()
    scripts.replay(faster, options=("--html", "replay.html")).is_("diverged")
    page = show("replay.html")
    expect(page.locator("#origin")).to_contain_text("The environment of the trace")
    expect(page.locator('#charts [data-phase="update"] path.cross')).to_be_visible()
    scripts.record(trace="a", options=("--light",))
    scripts.record(faster, trace="b", options=("--light",))
    scripts.cli("diff", "a", "b", "--html", "light.html")
    page = show("light.html")
    expect(page.locator("#loss-about")).to_contain_text("trained freely")
    expect(page.locator("#loss-about")).to_contain_text("farthest apart")
    assert visit_everything(page)


@pytest.mark.parametrize(
    "name", [f"{kind}report_format_1.json" for kind in ("", "detailed_", "coded_")]
)
def test_the_samples_of_format_1_render(show, cli, write, name):
    assert cli("report", str(SAMPLES / name), "--html", "r.html").returncode == 0
    page, saved = show("r.html"), json.loads((SAMPLES / name).read_text())
    expect(page.locator(".findings:visible")).to_contain_text("eps 1e-05 -> 1e-06")
    if detail := saved["reports"][0].get("detail"):
        assert visit_everything(page) == len(detail["rows"])
        for skipped in saved["skipped"]:
            expect(page.locator("#skipped")).to_contain_text(skipped["reason"])

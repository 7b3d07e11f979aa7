"""The page says no more than was found, and shows what a finding is about."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from browsing import visit_everything
from helpers import adam, body, case, edited, inference, setting, split_matmuls, wrap
from llamas import gpt_case
from playwright.sync_api import expect

import twinrun

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(scope="module")
def other_eps():
    return twinrun.compare(case(), edited(case(), setting("a.norm", eps=1e-3)))


def module(page, name):
    """Select it in the tree, and give its entry there."""
    page.get_by_role("searchbox").fill(name)
    page.get_by_role("searchbox").press("Enter")
    return page.locator('#tree [aria-selected="true"]')


def tensor(page, name):
    return page.locator(".tensors tbody tr", has=page.get_by_role("button", name=name, exact=True))


@pytest.mark.parametrize("fault", ["eps", "NaN"])
def test_what_follows_a_fault_is_equal_only_given_the_same_input(show, other_eps, fault):
    nan = edited(case(), wrap("a.act", lambda plain, x: x.log()))
    report = other_eps if fault == "eps" else twinrun.compare(case(), nan, steps=1)
    page = show(report)
    expect(module(page, "head")).to_contain_text("equal given the same input")
    page.get_by_role("searchbox").fill("")
    expect(page.locator("#tree .identical")).to_have_count(0)
    tensor(page, "output").get_by_role("button").click()
    said = re.search(r"is (\S+) in the reference and (.+) in the", page.inner_text("#inspector"))
    losses = [(str(a), str(b or "not finite")) for _, a, b in report.detail.losses]
    assert said.groups() in losses and said[1] != said[2]
    assert (said[2] == "not finite") == (fault == "NaN")


def test_a_layer_behind_a_crash_has_not_run(show):
    page = show(twinrun.compare(case(), edited(case(), wrap("a.act", lambda plain, x: 1 / 0))))
    expect(module(page, "b.up")).to_contain_text("not run")
    expect(page.locator("#tree")).not_to_contain_text("equal")


def test_weights_are_equal_only_at_the_step_that_compared_them(show, other_eps):
    page = show(other_eps)
    module(page, "head")
    state = tensor(page, "weight").filter(has_text="state")
    expect(state).to_contain_text("at step 0 only")
    state.get_by_role("button").click()
    expect(page.locator("#inspector")).to_contain_text("At the others it was not compared")


def test_the_page_of_a_resume_that_lost_its_optimizer(show, cli, forked, monkeypatch):
    shutil.copy(EXAMPLES / "train.py", ".")
    script = sys.executable, "train.py"
    assert cli("record", "-o", "trace", "--", *script).returncode == 0
    losses, backward = [], torch.Tensor.backward
    with monkeypatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py", "--resume"])
        patch.setattr(torch.Tensor, "backward", lambda x: losses.append(x.item()) or backward(x))
        runpy.run_path("train.py")
    assert cli("replay", "trace", "--html", "r.html", "--", *script, "--resume").returncode == 1
    page = show("r.html")

    said = re.search(r"step 3: \S+ in the reference, and (\S+)", page.inner_text("#loss-about"))
    assert float(said[1]) == pytest.approx(losses[0])
    expect(page.locator("#curves")).to_contain_text("the reference's run")
    expect(page.locator("#curves")).to_contain_text("the candidate's code and batch")

    expect(page.locator("#missing")).to_contain_text("Missing in the candidate: 12 tensors")
    expect(page.locator("#missing")).to_contain_text("exp_avg_sq")

    recorded, replayed = page.inner_text("#command").splitlines()
    assert re.fullmatch(r"twinrun record -o trace -- \S+ train.py", recorded)
    assert replayed.startswith("twinrun replay trace") and replayed.endswith("train.py --resume")
    expect(page.locator("#origin .facts").first).to_contain_text(torch.__version__)


def test_a_doubled_learning_rate_doubles_the_update(show):
    page = show(twinrun.compare(case(), case(optimizer=lambda p: adam(p, lr=2e-2)), steps=1))
    expect(page.locator(".findings")).to_contain_text("is twice the reference's")
    expect(page.locator(".findings")).not_to_contain_text("of its size")
    expect(page.locator("#inspector")).to_contain_text("off by 1 of the reference's change")
    module(page, "head")
    expect(tensor(page, "weight.exp_avg")).to_contain_text("equal given the same input")


def test_a_files_weights_are_not_called_equal(show, tmp_path):
    torch.manual_seed(0)
    own = inference(model=lambda: torch.manual_seed(0) and inference().model())
    torch.onnx.export(own.model().eval(), (own.batch(0)[0],), tmp_path / "a.onnx", dynamo=False)
    report = twinrun.compare(own, tmp_path / "a.onnx", steps=1)
    assert report.verdict == "rounding" and "state" not in report.coverage.phases
    assert {row.phase for row in report.detail.rows} == {"data", "forward"}
    expect(module(show(report), "head")).to_contain_text("not compared")


def test_the_cause_comes_first_and_errors_have_one_scale(show, other_eps):
    page = show(other_eps)
    cause, size, *_ = page.locator(".findings li li").all_inner_texts()
    assert cause == "settings that differ (reference -> candidate): eps 1e-05 -> 0.001"
    for place in (size, page.inner_text("#inspector")):
        assert "noise floors, where rounding gives up to 24" in place
    assert page.inner_text("main").count("A noise floor is") == 1


@pytest.mark.parametrize("size", [(1360, 700), (390, 800)])
def test_a_findings_worst_elements_come_into_view(show, other_eps, size):
    page = show(other_eps, viewport=dict(zip(("width", "height"), size, strict=True)))
    page.get_by_role("button", name="Look closer at finding 1").click()
    expect(page.locator("#elements tbody tr").first).to_be_in_viewport()


def test_the_address_keeps_the_candidate_and_the_tensor(show, other_eps):
    page = show(other_eps, twinrun.compare(case(), "bfloat16", steps=1))
    page.get_by_role("link", name="bfloat16").click()
    module(page, "b.down")
    chosen = page.inner_text("#tensor")
    page.reload()
    expect(page.locator(".report:visible h2")).to_contain_text("bfloat16")
    expect(page.locator("#tensor")).to_have_text(chosen)
    assert chosen.startswith("b.down")


def click_the_last_cross(page):
    crosses = page.locator("#map svg[tabindex] path.cross")
    crosses.scroll_into_view_if_needed()
    box = crosses.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] - 2)


def test_a_cell_of_the_map_says_whose_values_it_shows(show, other_eps):
    page = show(other_eps)
    click_the_last_cross(page)
    said = "Step 2: wrong. The values below are of step 0."
    expect(page.locator("#chosen-step")).to_have_text(said)


def test_a_long_command_keeps_the_scripts_name(show, scripts):
    scripts.record("steps = range(1)")
    dashes, python, name = scripts.write("model[1].eps = 1e-2")
    flags = [word for n in range(9) for word in ("-W", f"ignore:a warning, number {n}")]
    words = python, *flags, name, *(f"--option-{n}=value" for n in range(20))
    done = scripts.cli("replay", "trace", "--html", "r.html", dashes, *words)
    assert name in done.stdout.partition(", step 0")[0]
    expect(show("r.html").locator(".report h2")).to_contain_text(name)


def test_a_chart_with_nothing_to_show_is_a_sentence_or_is_left_out(show, other_eps):
    expect(show(twinrun.compare(inference(), "repeat", steps=1)).locator("#layers")).to_be_hidden()
    page = show(other_eps)
    expect(page.locator('#charts [data-phase="update"]')).to_have_count(0)
    expect(page.locator("#charts")).to_contain_text("all that was compared is equal")


def test_over_64_steps_share_rows(show):
    def model(eps):
        return lambda: torch.nn.LayerNorm(8, eps)

    pair = inference(model=model(1e-5)), inference(model=model(1e-3))
    page = show(twinrun.compare(*pair, steps=70))
    click_the_last_cross(page)
    expect(page.locator("#chosen-step")).to_contain_text(re.compile(r"Steps \d\d.69: wrong"))
    assert visit_everything(page)


def test_decoding_is_shown_by_token_and_layer(show):
    report = twinrun.compare(gpt_case("window"), "decode", steps=1)
    shades = dict(report.detail.tokens.layers)[report.findings[0].where]
    assert max(shades[:6]) < "5" < shades[6]
    page = show(report)
    expect(page.get_by_role("img", name="each layer at each position")).to_be_visible()
    expect(page.locator("#token-map")).to_contain_text(report.findings[0].where)
    assert visit_everything(page)


def test_quantized_layers_are_ranked_by_their_loss(show):
    def model():
        return torch.ao.quantization.quantize_dynamic(inference().model().eval())

    page = show(twinrun.compare(inference(), inference(model=model), steps=1))
    expect(page.locator("h1")).to_contain_text("rounding")
    losses = [float(own) for own in page.locator(".lost th + td").all_inner_texts()]
    assert losses == sorted(losses, reverse=True) and 1e-3 < losses[0] < 0.1
    assert page.locator(".lost th").first.inner_text().endswith(("up", "down", "head"))
    assert visit_everything(page)


@pytest.mark.parametrize("way, held", [("fsdp:2", "cut along axis 0"), ("pp:2", "rank 1")])
def test_the_page_of_ranks_has_their_shards_and_stages(show, way, held):
    page = show(twinrun.compare(case(), way, steps=1))
    assert page.locator(".ranks tbody th").all_inner_texts() == ["rank 0", "rank 1"]
    expect(page.locator(".holdings")).to_contain_text(held)
    assert visit_everything(page)


def test_a_module_that_agrees_as_a_whole_shows_no_error_of_lockstep(show):
    def scaled(model):
        wrap("a.up", lambda plain, x: plain(x) * 2)(model)
        wrap("a.down", lambda plain, x: plain(x) * 4)(model)
        body("a", lambda self, x: x + self.down(self.act(self.up(self.norm(x)) / 2)) / 4)(model)

    report = twinrun.compare(inference(), edited(inference(), split_matmuls, scaled), steps=1)
    assert report.verdict == "rounding"
    page = show(report)
    page.locator("[role=treeitem]", has=page.get_by_text("a", exact=True)).click()
    expect(tensor(page, "output")).to_contain_text("rounding")


def test_the_worst_elements_fit_a_phone(show, other_eps):
    page = show(other_eps, viewport={"width": 390, "height": 800})
    assert page.locator("#elements").evaluate("e => e.offsetWidth <= e.parentElement.clientWidth")

"""No format calls a tensor equal unless it was compared and found so."""

import json
import re
from contextlib import suppress

import torch
from browsing import opened
from helpers import adam, case, edited, scale_gradient, wrap
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import twinrun
from twinrun._render.document import Document
from twinrun._render.html import to_html
from twinrun._render.json import to_json
from twinrun._render.junit import to_junit
from twinrun._render.markdown import to_markdown

LAYERS = [f"{block}.{layer}" for block in "ab" for layer in ("norm", "up", "act", "down")]
FAULTS = {
    "none": lambda plain, x: plain(x),
    "a last bit": lambda plain, x: plain(x) / 3 * 3,
    "a factor": lambda plain, x: plain(x) * 1.01,
    "NaN": lambda plain, x: plain(x) * torch.nan,
    "a gradient": lambda plain, x: scale_gradient(plain(x), 2),
    "a crash": lambda plain, x: 1 / 0,
}
SEEN = """() => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const seen = [];
  all("#unfold")[0].click();
  for (let n = 0; n < all("[role=treeitem]").length; n += 1) {
    all("[role=treeitem]")[n].click();
    for (let m = 0; m < all(".tensors button").length; m += 1) {
      all(".tensors button")[m].click();
      seen.push([all("#tensor")[0].textContent, all(".tensors tr[aria-current]")[0].textContent]);
    }
  }
  return seen;
}"""


def outputs_of(own, step):
    """What each layer gives in the first step, with no twinrun. A crash ends the list."""
    torch.manual_seed(0)
    model, found = own.model(), {}
    for name in LAYERS:
        keep = lambda _, args, output, name=name: found.update({name: output.detach()})  # noqa: E731
        model.get_submodule(name).register_forward_hook(keep)
    with suppress(ZeroDivisionError):
        model(own.batch(step)[0])
    return found


@settings(max_examples=12, phases=[Phase.generate])
@given(st.sampled_from(LAYERS), st.sampled_from([*FAULTS]), st.sampled_from([1, 2]), st.booleans())
def test_only_what_was_compared_and_found_equal_is_called_so(
    browser, tmp_path_factory, layer, fault, steps, faster
):
    rate = {"optimizer": lambda params: adam(params, lr=2e-2)} if faster else {}
    candidate = edited(case(**rate), wrap(layer, FAULTS[fault]))
    report = twinrun.compare(case(), candidate, steps=steps)
    theirs, own = outputs_of(case(), 0), outputs_of(candidate, 0)
    equal = {name for name in own if torch.equal(own[name], theirs[name])}
    document, is_same = Document(reports=(report,)), fault == "none" and not faster

    for text in (str(report), to_markdown(document), to_junit(document)):
        claims = re.findall(r"bit is equal|IDENTICAL|others agree(?!, given the same inputs)", text)
        assert bool(claims) == is_same, text

    detail = json.loads(to_json(document))["reports"][0]["detail"]
    marks = {
        (detail["modules"][at][0] * name.startswith(".") + name, phase): own_marks
        for at, phase, name, own_marks, _ in detail["rows"]
    }
    for name in LAYERS:
        if "=" in marks.get((f"{name}.output", "forward"), "")[:1]:
            assert name in equal or (name in own and name != layer), name
    for (name, phase), own_marks in marks.items():
        assert not (faster and phase == "update" and name.endswith("weight") and "=" in own_marks)

    path = tmp_path_factory.mktemp("claims") / "page.html"
    path.write_text(to_html(document), encoding="utf-8")
    with opened(browser, path) as page:
        seen = page.evaluate(SEEN)
    assert seen
    for title, words in seen:
        name, phase = re.fullmatch(r"(.*) \((\w+)\)", title).groups()
        if "equal" in words and (name, phase) in marks:
            assert {*marks[name, phase]} <= {"=", " "}, (title, words)
            assert (" " in marks[name, phase]) == ("only" in words)
        if "equal bits" in words and name.removesuffix(".output") in LAYERS and phase == "forward":
            assert name.removesuffix(".output") in equal

"""The size and load time of the HTML report, as a model grows.

python benchmarks/page.py [--modules 250 2000] [--steps 10]
python benchmarks/page.py --picture report.html    # writes the README's picture of that page
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import twinrun
from twinrun._render.document import Document
from twinrun._render.html import to_html

sys.path.insert(0, str((ROOT := Path(__file__).resolve().parents[1]) / "tests"))
from browsing import chromium, opened

# From the start of navigation until a frame has been drawn; then the time to unfold every module.
TIMES = """async () => {
  const drawn = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  await drawn();
  const loaded = performance.now();
  document.getElementById("unfold").click();
  await drawn();
  return [loaded, performance.now() - loaded];
}"""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.post_attention_layernorm = nn.LayerNorm(8)
        self.up_projection, self.down_projection = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.up_projection(self.post_attention_layernorm(x)).tanh()
        return x + 0.05 * self.down_projection(hidden)


def case(modules):
    """Three modules in four have weights. Under float64 nearly every tensor has other bits."""
    return twinrun.Case(
        model=lambda: nn.Sequential(*(Block() for _ in range(modules // 4))),
        batch=lambda step: (torch.randn(4, 8), torch.randn(4, 8)),
        loss=nn.functional.mse_loss,
        optimizer=torch.optim.AdamW,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", type=int, nargs="+", default=[250, 2000])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--picture", type=Path)
    args = parser.parse_args()
    if args.picture:
        size = {"width": 1300, "height": 1080}
        with chromium() as browser, opened(browser, args.picture, viewport=size) as page:
            page.screenshot(path=ROOT / "docs" / "report.png")
        return
    reports = [twinrun.compare(case(n), "float64", steps=args.steps) for n in args.modules]
    first = None
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        for report in reports:
            path = Path(folder, "report.html")
            path.write_text(to_html(Document(reports=(report,))), encoding="utf-8")
            times = []
            for _ in range(5):
                with opened(browser, path) as page:
                    times.append(page.evaluate(TIMES))
            load, unfold = map(statistics.median, zip(*times, strict=True))
            own = report.coverage.tensors, path.stat().st_size, load
            first = first or own
            tensors, size, time = (a / b for a, b in zip(own, first, strict=True))
            print(
                f"{report.coverage.modules:,} modules, {report.verdict}: {own[0]:,} tensors "
                f"({tensors:.1f}x), {own[1] / 1e6:.2f} MB ({size:.1f}x), loads in {load:.0f} ms "
                f"({time:.1f}x), unfolds in {unfold:.0f} ms"
            )


if __name__ == "__main__":
    main()

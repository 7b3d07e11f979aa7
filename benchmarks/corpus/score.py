"""Score a judge on the pairs: false alarms, bugs caught, bugs placed.

python score.py                       # twinrun, through its public API
python score.py --judge assert_close  # what people use today
"""

import argparse
import importlib
import sys
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from edits import on
from pairs import Pair
from zoo import Recipe

STEPS = 3


class Answer(NamedTuple):
    verdict: str
    phase: str | None = None
    where: str | None = None


def ask_twinrun(reference: Recipe, candidate: Recipe, seed: int) -> Answer:
    import twinrun

    cases = (twinrun.Case(**vars(recipe)) for recipe in (reference, candidate))
    report = twinrun.compare(*cases, steps=STEPS, seed=seed)
    if not report.findings:
        return Answer(report.verdict)
    return Answer(report.verdict, report.findings[0].phase, report.findings[0].where)


def train(recipe: Recipe, seed: int, dtype: torch.dtype = torch.float32) -> Iterator[dict]:
    """Yield each step's loss, output, gradients, weights and buffers."""
    torch.manual_seed(seed)
    model = recipe.model().to(dtype)
    optimizer = recipe.optimizer(model.parameters())
    for step in range(STEPS):
        torch.manual_seed(100 * seed + step)
        x, target = recipe.batch(step)
        optimizer.zero_grad()
        output = model(x.to(dtype) if x.is_floating_point() else x)
        loss = recipe.loss(output, target)
        loss.backward()
        grads = {f"grad {n}": p.grad for n, p in model.named_parameters() if p.grad is not None}
        optimizer.step()
        seen = {"loss": loss, "output": output} | grads | model.state_dict()
        yield {name: tensor.detach().clone() for name, tensor in seen.items()}


def fixed(rtol: float, atol: float, only: str = ""):
    def ask(reference: Recipe, candidate: Recipe, seed: int) -> Answer:
        for a, b in zip(list(train(reference, seed)), train(candidate, seed), strict=True):
            try:
                torch.testing.assert_close(b.get(only, b), a.get(only, a), rtol=rtol, atol=atol)
            except AssertionError:
                return Answer("diverged")
        return Answer("rounding")

    return ask


def ask_dynamo(reference: Recipe, candidate: Recipe, seed: int) -> Answer:
    from torch._dynamo.utils import same

    runs = [list(train(reference, seed)), list(train(candidate, seed))]
    for a, b, exact in zip(*runs, train(reference, seed, torch.float64), strict=True):
        if a.keys() != b.keys() or not same(a, b, exact, log_error=lambda *_: None):
            return Answer("diverged")
    return Answer("rounding")


JUDGES = {
    "twinrun": ask_twinrun,
    "assert_close": fixed(1.3e-6, 1e-5),
    "dynamo_same": ask_dynamo,
    "loss_1e-5": fixed(0, 1e-5, only="loss"),
    "all_1e-2": fixed(1e-2, 1e-2),
}


def grade(pair: Pair, answer: Answer) -> str:
    if pair.phase is None:
        return "quiet" if answer.verdict in ("identical", "rounding") else "false alarm"
    if answer.verdict != "diverged":
        return "missed"
    right_place = pair.where is None or answer.where == pair.where
    return "placed" if answer.phase == pair.phase and right_place else "misplaced"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--judge", choices=JUDGES, default="twinrun")
    parser.add_argument("--seeds", type=int, default=1, help="run every pair with this many seeds")
    parser.add_argument("--only", default="", help="pairs whose network/name contains this")
    parser.add_argument("--pairs", default="pairs", help="module that holds PAIRS and ZOO")
    parser.add_argument(
        "--devices", nargs=2, help="the reference's and the candidate's, such as cpu cuda"
    )
    args = parser.parse_args()
    corpus = importlib.import_module(args.pairs)

    tally: Counter[str] = Counter()
    for seed in range(args.seeds):
        for pair in corpus.PAIRS:
            if args.only not in (label := f"{pair.network}/{pair.name}"):
                continue
            reference = corpus.ZOO[pair.network]
            recipes = reference, pair.edit(reference)
            try:
                answer = JUDGES[args.judge](
                    *(map(on, args.devices, recipes) if args.devices else recipes), seed
                )
            except Exception as error:
                answer = Answer(f"raised {error!r}")
            tally[outcome := grade(pair, answer)] += 1
            if outcome not in ("quiet", "placed") and args.judge == "twinrun":
                print(
                    f"{outcome}: {label} seed {seed}: want {pair.phase} {pair.where}, got {answer}"
                )

    caught = tally["placed"] + tally["misplaced"]
    bugs, harmless = caught + tally["missed"], tally["quiet"] + tally["false alarm"]
    print(
        f"{args.judge}: false alarms {tally['false alarm']}/{harmless}, "
        f"caught {caught}/{bugs}, placed {tally['placed']}/{bugs}"
    )
    return int(not tally or tally["quiet"] + tally["placed"] < tally.total())


if __name__ == "__main__":
    sys.exit(main())

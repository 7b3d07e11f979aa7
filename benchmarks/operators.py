"""`finite-differences` on PyTorch's own operator samples, and its cost beside gradcheck's.

python benchmarks/operators.py samples [--only NAME] [--most N] [--jobs N] [--plant]
python benchmarks/operators.py cost
"""

import argparse
import itertools
import multiprocessing
import time
import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import twinrun

_GRADIENT_TESTS = (None, "TestBwdGradients"), (None, "test_fn_grad")


def has_skip(op):
    """Whether PyTorch skips its gradient check of this operator on the CPU, or lets it fail."""
    for mark in op.decorators:
        place = getattr(mark, "cls_name", ""), getattr(mark, "test_name", "")
        if not all(name in names for name, names in zip(place, _GRADIENT_TESTS, strict=True)):
            continue
        on_floats = mark.dtypes is None or {torch.float32, torch.float64} & {*mark.dtypes}
        active = (
            mark.active_if({"dtype": torch.float64}) if callable(mark.active_if) else mark.active_if
        )
        names = (getattr(d, "__qualname__", "") for d in mark.decorators)
        skips = any(name.startswith(("skip.", "expectedFailure")) for name in names)
        if skips and on_floats and active and mark.device_type in (None, "cpu"):
            return True
    return False


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    able = (op for op in op_db if op.supports_autograd)
    return [op for op in able if torch.float32 in op.supported_backward_dtypes("cpu")]


def name_of(op):
    return ".".join(filter(None, [op.name, op.variant_test_name]))


def as_case(op, sample, plant):
    """As PyTorch's own test does it, with the operator's wrapper and its choice of outputs."""
    given = (sample.input, *sample.args), sample.kwargs
    flat, shape = tree_flatten(given, is_leaf=lambda value: isinstance(value, torch.Size))
    places = [n for n, value in enumerate(flat) if isinstance(value, torch.Tensor)]

    def function(*tensors):
        values = [*flat]
        for place, tensor in zip(places, tensors, strict=True):
            planted = plant and tensor.requires_grad and tensor.layout is torch.strided
            values[place] = _OffByAThousandth.apply(tensor) if planted else tensor
        args, kwargs = tree_unflatten(values, shape)
        return sample.output_process_fn_grad(op.gradcheck_wrapper(op.get_op(), *args, **kwargs))

    tensors = [flat[place] for place in places]
    if not any(tensor.requires_grad and tensor.numel() for tensor in tensors):
        return None
    return twinrun.Case.from_function(function, *tensors)


class _OffByAThousandth(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 1.001


def samples_of(op, most):
    torch.manual_seed(0)
    found = list(op.sample_inputs("cpu", torch.float32, requires_grad=True))
    return [*enumerate(found)][:: -(-len(found) // most) if most and found else 1]


def check(job):
    """The verdicts on one operator's samples, and the first report of each kind."""
    number, most, plant = job
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    op, verdicts, first = operators()[number], Counter(), {}
    for index, sample in samples_of(op, most):
        if case := as_case(op, sample, plant):
            report = twinrun.compare(case, "finite-differences")
            verdicts[report.verdict] += 1
            first.setdefault(report.verdict, f"sample {index}: {report}")
    return name_of(op), verdicts, first


def samples(options):
    every = operators()
    skipped = [name_of(op) for op in every if has_skip(op)]
    print(f"{len(every)} operators support autograd in float32, and {len(skipped)} have a skip:")
    print(f"  {', '.join(skipped)}")
    wanted = (n for n, op in enumerate(every) if not has_skip(op))
    wanted = [n for n in wanted if not options.only or name_of(every[n]) in options.only]
    jobs, right, total = [(n, options.most, options.plant) for n in wanted], 0, Counter()
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for name, verdicts, first in pool.imap(check, jobs):
            total += verdicts
            if "diverged" in verdicts if options.plant else set(verdicts) == {"rounding"}:
                right += 1
                continue
            print(f"\n{name}: {dict(verdicts) or 'no sample has an input with a gradient'}")
            for text in (text for verdict, text in first.items() if verdict != "rounding"):
                print("  " + text.replace("\n", "\n  "), flush=True)
    done = "have the fault found" if options.plant else "are cleared in every sample"
    print(f"\n{right} of {len(jobs)} operators ({right / len(jobs):.1%}) {done}: {dict(total)}")


def cost(options):
    """An operator with 100,000 inputs. With more outputs, gradcheck's Jacobian would not fit."""
    torch.manual_seed(0)
    x, calls = torch.randn(100, 1000), itertools.count()

    def operator(x):
        next(calls)  # twinrun would put a plain counter back before each run
        return torch.nn.functional.silu(x).logsumexp(1)

    def ours(function):
        case = twinrun.Case.from_function(function, x)
        return twinrun.compare(case, "finite-differences").verdict == "rounding"

    def gradcheck(dtype, fast):
        def run(function):
            given = x.to(dtype, copy=True).requires_grad_()
            return torch.autograd.gradcheck(function, given, fast_mode=fast, raise_exception=False)

        return run

    judges = {
        "twinrun, float32": ours,
        "gradcheck, fast, float64": gradcheck(torch.float64, True),
        "gradcheck, slow, float64": gradcheck(torch.float64, False),
    }
    warnings.simplefilter("ignore")
    ours(operator)  # PyTorch imports much at its first dispatch mode
    print(f"{'':26}{'agrees':>8}{'evaluations':>13}{'time':>9}{'ratio':>9}  finds 0.1%")
    base = None
    for name, judge in judges.items():
        start, before = time.perf_counter(), next(calls)
        agrees = judge(operator)
        seconds, evaluations = time.perf_counter() - start, next(calls) - before - 1
        base = base or seconds
        finds = not judge(lambda x: operator(_OffByAThousandth.apply(x)))
        times = f"{seconds:>8.2f}s{seconds / base:>9.2f}"
        print(f"{name:26}{agrees!s:>8}{evaluations:>13,}{times}  {finds}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["samples", "cost"])
    parser.add_argument("--only", action="append", help="an operator's name; may be repeated")
    parser.add_argument("--most", type=int, help="about so many samples of each, evenly spread")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--plant", action="store_true", help="put every gradient off by 0.1%%")
    options = parser.parse_args()
    {"samples": samples, "cost": cost}[options.what](options)


if __name__ == "__main__":
    main()

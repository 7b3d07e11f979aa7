"""What one batch's outputs do not show of a graph: bodies, other sizes, names and scores."""

from collections import namedtuple
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest
import torch
from graphing import backend, exported, half, small
from helpers import Apply, finds, fn, inference, quiet, seq, undecided
from torch import nn
from torch.nn import functional as F

import twinrun

W = np.random.default_rng(0).standard_normal((4, 4))
NORM = "m = LayerNormalization<epsilon={}>(a, g)"
HEALTHY = "m = Tanh(a)"
SAME = "n = Neg(a)  t = Tanh(n)  m = Neg(t)"
WRONG = "m = Softsign(a)"


def branching(path, taken=HEALTHY, other=HEALTHY, test="Greater", **options):
    """No input makes the sum of its squares negative."""
    body = f"""q = Mul(x, x)  s = ReduceSum<keepdims=0>(q)  c = {test}(s, edge)  a = MatMul(x, w)
        y = If(c) <then_branch = t () => (float[N,4] p) {{ {taken}  p = Sin(m) }},
                   else_branch = e () => (float[N,4] r) {{ {other}  r = Cos(m) }}>"""
    return small(path, body, **{"w": W, "g": np.ones(4), "edge": -1} | options)


@pytest.mark.parametrize(("role", "branch"), [("taken", "then_branch"), ("other", "else_branch")])
def test_both_branches_of_an_if_are_compared(tmp_path, role, branch):
    def file(name, body):
        return branching(tmp_path / f"{name}.onnx", **{role: body})

    good, place = file("a", HEALTHY), ("forward", f"y/{branch}/m")
    assert quiet(good, good).verdict == "identical"
    quiet(good, file("b", SAME))
    quiet(good, half(file("c", HEALTHY)))
    report = finds(good, file("d", WRONG), place)
    assert ("no batch runs this body" in str(report)) == (role == "other")
    quiet(good, file("d", WRONG), ignore=[f"y/{branch}"])
    report = finds(file("e", NORM.format(1e-12)), file("f", NORM.format(1.1e-12)), place)
    assert report.findings[0].settings == ("epsilon 1e-12 -> 1.1e-12",)


def test_a_reproducer_and_a_drawing_of_a_fault_in_a_branch(cli, write, tmp_path):
    files = branching("a.onnx"), branching("b.onnx", taken=WRONG)
    done = cli("check", files[0], "--against", files[1], "--dot", "g.dot", "--repro", "out")
    assert "was run and fails" in done.stdout and "CULPRIT\\nIf" in (tmp_path / "g.dot").read_text()


def test_a_pass_that_spoils_the_other_branch_is_named(tmp_path):
    def spoil(model):
        model.graph.node[-1].attribute[1].g.node[0].op_type = "Erf"

    report = finds(branching(tmp_path / "a.onnx"), [spoil], ("forward", "y/else_branch/m"))
    assert report.findings[0].passes == ("spoil",)


def test_a_branch_that_cannot_be_run_is_named(tmp_path):
    def file(name, last):
        body = f"k = Constant<value_ints=[97, -1]>()  b = Reshape(a, k)  m = {last}(b)"
        return branching(tmp_path / f"{name}.onnx", other=body)

    files = file("a", "Tanh"), file("b", "Erf")
    quiet(files[0], file("c", "Tanh"))
    report = undecided(*files, "y/else_branch was not compared")
    assert report.coverage.unseen == ("y/else_branch",)
    quiet(*files, ignore=["y/else_branch"])


CHOICE = """s = ReduceMin<keepdims=0>(x)  c = Greater(s, edge)
    y = If(c) <then_branch = t () => (float[N,4] p) {{ p = {}(x) }},
               else_branch = e () => (float[N,4] r) {{ r = Neg(x) }}>"""


def test_a_branch_is_tried_on_values_that_take_it(tmp_path):
    good, inputs = small(tmp_path / "a.onnx", CHOICE.format("Abs"), edge=0), {"x": W}
    quiet(good, small(tmp_path / "b.onnx", CHOICE.format("Identity"), edge=0), inputs=inputs)
    report = finds(good, small(tmp_path / "c.onnx", "y = Neg(x)"), ("forward", "y"), inputs=inputs)
    assert "take another branch" in str(report)
    never = small(tmp_path / "d.onnx", CHOICE.format("Abs"), edge=1e9)
    undecided(never, tmp_path / "c.onnx", "y/then_branch was not compared")


def test_a_files_branches_against_a_case(tmp_path):
    base = inference(
        model=lambda: fn(lambda x: x.abs() if x.min() > 0 else -x),
        batch=lambda step: (torch.randn(5, 4), None),
    )
    quiet(base, small(tmp_path / "a.onnx", CHOICE.format("Abs"), edge=0))
    finds(base, small(tmp_path / "b.onnx", CHOICE.format("Sin"), edge=0), ("forward", None))
    never = small(tmp_path / "c.onnx", CHOICE.format("Sin"), edge=1e9)
    undecided(base, never, "y/then_branch was not compared")


def test_a_branch_that_no_input_can_reach_is_left_alone(tmp_path):
    body = """s = Shape(x)  i = Constant<value = int64 {1}>()  n = Gather(s, i)  c = Less(i, n)
        y = If(c) <then_branch = t () => (float[N,4] p) { p = Sin(x) },
                   else_branch = e () => (float[N,4] r) { r = Cos(x) }>"""
    quiet(small(tmp_path / "a.onnx", body), small(tmp_path / "b.onnx", "y = Sin(x)"))


LOOPS = {
    "Loop": """n = Constant<value = int64 {{3}}>()  go = Constant<value = bool {{1}}>()
        y = Loop(n, go, x) <body = b (int64 i, bool on, float[N,4] h) => (bool still, float[N,4] m)
        {{ still = Identity(on)  a = MatMul(h, w)  {} }}>""",
    "Scan": """y, all = Scan(x, w) <num_scan_inputs = 1, scan_input_directions = [1],
        body = b (float[N,4] h, float[4] row) => (float[N,4] m, float[N,4] each)
        {{ a = Add(h, row)  {}  each = Identity(m) }}>""",
}


@pytest.mark.parametrize("kind", LOOPS)
def test_the_body_of_a_loop(tmp_path, kind):
    def file(name, body):
        return small(tmp_path / f"{name}.onnx", LOOPS[kind].format(body), w=W, g=np.ones(4))

    good = file("a", HEALTHY)
    faint = "b = Tanh(a)  k = Constant<value_float=3.0>()  c = Mul(b, k)  m = Div(c, k)"
    assert "same mathematics" in quiet(good, file("b", faint)).reason
    quiet(good, half(file("c", HEALTHY)))
    finds(good, file("d", WRONG), ("forward", "y/body/m"))
    finds(file("e", NORM.format(1e-12)), file("f", NORM.format(2e-12)), ("forward", "y/body/m"))


def test_a_branch_that_only_a_later_round_takes(tmp_path):
    def model(x):
        return x.tanh().sin().sin()

    body = """one = Constant<value_int=1>()  first = Less(i, one)
        m = If(first) <then_branch = t () => (float[N,4] p) { p = Tanh(h) },
                       else_branch = e () => (float[N,4] r) { r = Sin(h) }>"""
    file = small(tmp_path / "a.onnx", LOOPS["Loop"].format(body), w=W)
    quiet(inference(model=lambda: fn(model), batch=lambda step: (torch.randn(3, 4), None)), file)


@pytest.mark.parametrize("opset", [17, 20])
def test_a_functions_default_attribute(tmp_path, opset):
    def file(eps):
        more = f"""<domain: "own", opset_import: ["": {opset}]> norm <eps: float = {eps}> (a, g)
            => (m) {{ m = LayerNormalization<epsilon: float = @eps>(a, g) }}"""
        return small(tmp_path / f"{eps}.onnx", "y = own.norm(x, g)", more=more, g=np.ones(4))

    (finding,) = twinrun.compare(file(1e-12), file(1e-11)).findings
    assert finding.settings == ("epsilon 1e-12 -> 1e-11",)


@pytest.mark.parametrize(
    ("baked", "fine"),
    [
        (lambda x: x.sum(0) / len(x), lambda x: x.mean(0)),
        (lambda x: x.sum(2) / len(x[0, 0]), lambda x: x.mean(2)),
        (lambda x: x.reshape(len(x), len(x[0]), -1).sum(2), lambda x: x.sum(2)),
    ],
)
def test_a_length_that_is_baked_in(tmp_path, baked, fine):
    x, free = torch.randn(2, 16, 16), {"dynamic_axes": {"x": {0: "b", 1: "h", 2: "w"}}}
    good, bad = (exported(fn(f), x, tmp_path / f"{id(f)}.onnx", **free) for f in (fine, baked))
    base = inference(model=lambda: fn(baked), batch=lambda step: (torch.randn(2, 16, 16), None))
    assert "also tried at b = 1, 5; h = 1, 8, 9, 25; w = 1, 8, 9, 25" in str(quiet(base, good))
    for reference, inputs in ((base, None), (good, None), (good, {"x": x.numpy()})):
        report = twinrun.compare(reference, bad, inputs=inputs)
        assert report.verdict == "diverged" and "and not with" in str(report)


def test_a_table_that_is_cut_to_one_length_and_an_axis_that_is_ignored(tmp_path):
    body = """s = Shape<end=1>(x)  n = Squeeze(s)  zero = Constant<value_int=0>()
        one = Constant<value_int=1>()  i = Range(zero, n, one)  y = Gather(w, i)"""
    file = small(tmp_path / "a.onnx", body, w=np.ones((3, 4)))
    base = inference(
        model=lambda: fn(torch.ones_like), batch=lambda step: (torch.randn(3, 4), None)
    )
    assert "it shows with inputs [5, 4]" in str(finds(base, file, ("forward", None)))
    assert "nothing matches" not in str(quiet(base, file, ignore=["N"]))


def test_axes_that_must_move_together(tmp_path):
    def file(name, body, inputs="float[A, 4] x, float[B, 4] z"):
        return small(tmp_path / f"{name}.onnx", body, inputs, "float[4] y", two=2)

    mean = "s = Add(x, z)  i = Constant<value_ints=[0]>()  y = ReduceMean<keepdims=0>(s, i)"
    baked = mean.replace("y = ReduceMean", "t = ReduceSum") + "  y = Div(t, two)"
    assert twinrun.compare(file("a", mean), file("b", baked)).verdict == "diverged"
    fixed = file("c", mean, "float[3, 4] x, float[3, 4] z")
    assert "x [3, 4], z [3, 4]" in str(quiet(file("a", mean), fixed))
    undecided(fixed, file("d", mean, "float[1, 4] x, float[1, 4] z"), "no input fits both")


def test_an_axis_that_is_a_formula_of_others(tmp_path):
    inputs = 'float[past, 4] x, float[new, 4] z, float["past + new", 4] w'
    path = small(tmp_path / "a.onnx", "c = Concat<axis=0>(x, z)  y = Mul(c, w)", inputs)
    report = quiet(path, path)
    assert "w [4, 4]" in str(report) and "no other size" not in str(report)


def test_a_size_that_the_reference_refuses_is_no_finding(tmp_path):
    model = Apply(lambda self, x: x + self.table, table=nn.Parameter(torch.randn(6, 8)))
    model.register_forward_pre_hook(lambda _, given: given[0].view(6, 8))
    file = exported(model, torch.randn(6, 8), tmp_path / "a.onnx", dynamic_axes={"x": {0: "n"}})
    assert "no other size could be run for n" in str(quiet(inference(model=lambda: model), file))


def test_a_pass_that_bakes_a_length_into_an_export():
    def bake(graph):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.mean.dim):
            node.target = lambda x, axes: x.sum(axes) / 6

    base = inference(model=lambda: seq(fc=nn.Linear(8, 4), pool=fn(lambda x: x.mean(0))))
    report = finds(base, ["export,dynamic=true", bake], ("forward", "pool"), steps=1)
    assert report.findings[0].passes == ("bake",)
    branching = inference(model=lambda: fn(lambda x: x * 2 if x.shape[0] > 4 else x))
    assert "axis 0 of inputs = 11;" in str(quiet(branching, "export,dynamic=true", steps=1))
    shrinking = replace(branching, batch=lambda step: (torch.randn(6 - 3 * step, 8), None))
    quiet(shrinking, "export,dynamic=true")


def test_an_axis_that_is_fixed_at_zero(tmp_path):
    inputs = "float[N, 4] x, float[0, 4] past"
    path = small(tmp_path / "a.onnx", "y = Concat<axis=0>(past, x)", inputs)
    assert "past [0, 4]" in str(quiet(path, path))


def test_bfloat16_inputs_and_outputs(tmp_path):
    def file(kind):
        body = f"f = Cast<to=1>(x)  a = {kind}(f)  y = Cast<to=16>(a)"
        return small(tmp_path / f"{kind}.onnx", body, "bfloat16[N, 4] x", "bfloat16[N, 4] y")

    quiet(file("Tanh"), file("Tanh"), inputs={"x": W.astype(ml_dtypes.bfloat16)})
    finds(file("Tanh"), file("Erf"), ("forward", "a"))
    base = inference(model=nn.Tanh, batch=lambda step: (torch.randn(3, 4).bfloat16(), None))
    quiet(base, file("Tanh"))
    finds(base, file("Cos"), ("forward", None))


@dataclass
class Span:
    start: torch.Tensor
    end: torch.Tensor


@pytest.mark.parametrize(
    "holder", [dict, Span, namedtuple("Span", ["start", "end"]), lambda **both: {"span": both}]
)
def test_outputs_are_paired_by_name(tmp_path, holder):
    def file(body, *names):
        outputs = ", ".join(f"float[N, 4] {name}" for name in names)
        return small(tmp_path / "a.onnx", body, outputs=outputs)

    base = inference(
        model=lambda: fn(lambda x: holder(start=x.sin(), end=x.cos())),
        batch=lambda step: (torch.randn(3, 4), None),
    )
    quiet(base, file("start = Sin(x)  end = Cos(x)", "end", "start"))
    quiet(base, file("a = Sin(x)  b = Cos(x)", "a", "b"))
    finds(base, file("end = Sin(x)  start = Cos(x)", "end", "start"), ("forward", None))
    fewer = file("end = Cos(x)", "end")
    assert "has no output" in str(finds(base, fewer, ("forward", None)))
    assert "nothing matches" not in str(quiet(base, fewer, ignore=["start"]))


def test_an_ignored_output_of_two_files(tmp_path):
    outputs = "float[N,4] y, float[N,4] z"
    both = small(tmp_path / "a.onnx", "y = Sin(x)  z = Cos(x)", outputs=outputs)
    quiet(both, small(tmp_path / "b.onnx", "v = Cos(x)", outputs="float[N,4] v"), ignore=["y"])


def classifier(factor=1, last=lambda scores: scores.softmax(-1).argmax(-1)):
    torch.manual_seed(0)
    layers = {"fc": nn.Linear(8, 8), "act": nn.SiLU(), "head": nn.Linear(8, 4)}
    return seq(**layers, scale=fn(lambda x: x * factor), pick=fn(last))


def scaling_silu(factor):
    def lower(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=F.silu):
            node.target = lambda x, inplace=False: F.silu(x) * factor
        graph.recompile()
        return graph

    return backend(lower)


def into_columns(scores):
    tokens = torch.zeros(len(scores), 2, dtype=torch.long)
    tokens[:, 1] = scores.topk(2).indices[:, 0]
    return tokens


@pytest.mark.parametrize(
    "last",
    [
        lambda x: x.argmax(-1),
        lambda x: x.sigmoid() > 0.5,
        into_columns,
        lambda x: F.embedding(x.argmax(-1), torch.eye(4)),
    ],
)
def test_equal_integers_do_not_clear_a_backend(last):
    base = inference(model=lambda: classifier(last=last))
    quiet(base, "compile:aot_eager", steps=1)
    report = finds(base, scaling_silu(1.0001), ("forward", "act"), steps=1)
    assert "integers are equal" in str(report)


@pytest.mark.slow
def test_inductor_is_made_to_show_its_scores():
    base = inference(model=lambda: seq(fc=nn.Linear(8, 4), pick=fn(lambda x: x.argmax(-1))))
    assert not quiet(base, "compile", steps=1).coverage.unseen


def test_a_backend_that_shows_no_scores_is_not_vouched_for():
    def lower(graph, inputs):
        def run(*given):
            with torch._C._DisableTorchDispatch():
                return graph(*given)

        return run

    base = inference(model=classifier)
    undecided(base, backend(lower), "output.scores was not compared")
    quiet(base, backend(lower), ignore=["output.scores"])


@pytest.mark.parametrize("factor", [1.001, pytest.param(1.5, marks=pytest.mark.slow)])
def test_equal_integers_do_not_clear_a_file(tmp_path, factor):
    def file(name, *given):
        return exported(classifier(*given), torch.randn(6, 8), tmp_path / f"{name}.onnx")

    base, good = inference(model=classifier), file("a")
    bare, bad = file("b", 1, lambda scores: scores.argmax(-1)), file("c", factor)
    for reference in (base, good):
        quiet(reference, bare)
        assert twinrun.compare(reference, bad).verdict == "diverged"
    quiet(base, half(file("d")))


def test_scores_that_share_neither_name_nor_operator(tmp_path):
    def file(name, body, k):
        body += "  y = ArgMax<axis=1, keepdims=0>(s)"
        return small(tmp_path / f"{name}.onnx", body, outputs="int64[N] y", w=W, k=k)

    good = file("a", "s = MatMul(x, w)", 1)
    other = "t = Gemm(x, w)  u = Mul(t, k)  s = Softmax(u)"
    quiet(good, file("b", other, 1))
    assert twinrun.compare(good, file("c", other, 1.1)).verdict == "diverged"


def test_equal_integers_do_not_clear_a_folded_model():
    def model(eps=None):
        norm, fc = nn.BatchNorm1d(4).eval(), nn.Linear(8, 4).eval()
        norm.running_mean.normal_()
        norm.eps = eps or norm.eps
        layers = {"fc": nn.utils.fuse_linear_bn_eval(fc, norm)} if eps else {"fc": fc, "norm": norm}
        return seq(**layers, pick=fn(lambda x: x.argmax(-1)))

    quiet(inference(model=model), inference(model=lambda: model(1e-5)))
    assert twinrun.compare(inference(model=model), inference(model=lambda: model(1e-2))).findings


def test_what_a_compiled_model_keeps_in_an_attribute_is_compared():
    class Routed(nn.Linear):
        def forward(self, x):
            self.kept = {"load": x.cos().mean(0)}
            return super().forward(x)

    def mistaken(graph, inputs):
        for node in graph.graph.find_nodes(op="call_method", target="cos"):
            node.target = "sin"
        graph.recompile()
        return graph

    routed = inference(model=lambda: seq(router=Routed(8, 4)))
    quiet(routed, "compile:aot_eager")
    report = finds(routed, backend(mistaken), ("forward", "router"))
    assert "attribute router.kept.load" in str(report)


def test_what_quantization_loses_is_no_finding_and_hides_no_other(tmp_path):
    rounded = "q = QuantizeLinear(a, s)  b = DequantizeLinear(q, s)"

    def file(name, middle, last="Tanh"):
        body = f"a = Sigmoid(x)  {middle}  c = Sin(b)  y = {last}(c)"
        return small(tmp_path / f"{name}.onnx", body, s=1 / 255)

    plain, lossy = file("a", "b = Identity(a)"), file("b", rounded)
    assert "quantization-loss" in quiet(plain, lossy).note_codes
    finds(plain, file("c", rounded, "Softsign"), ("forward", "y"))
    model = inference(
        model=lambda: fn(lambda x: x.sigmoid().sin().tanh()),
        batch=lambda _: (torch.randn(5, 4), None),
    )
    quiet(model, lossy)

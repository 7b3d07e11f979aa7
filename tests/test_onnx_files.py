"""ONNX files as cases."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import zoo
from graphing import half, small
from helpers import finds, quiet, undecided
from onnx import helper
from safetensors.numpy import save_file

import twinrun
from twinrun._backends.onnx.graph import OnnxGraph
from twinrun._backends.onnx.runtime import Runtime


@pytest.fixture(scope="session")
def transformer(tmp_path_factory):
    """With a free batch axis, integer inputs and external data."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("onnx") / "gpt.onnx"
    model, ids = zoo.GPT(depth=2).eval(), torch.randint(128, (2, 16))
    torch.onnx.export(model, (ids,), path, dynamic_shapes=({0: "batch"},), verbose=False)
    assert path.with_suffix(".onnx.data").exists()
    return path


def changed(source, target, *changes):
    model = onnx.load(source)
    for change in changes:
        change(model)
    onnx.save(model, target)
    return target


def nodes(model, kind):
    return [node for node in model.graph.node if node.op_type == kind]


def smaller_epsilon(model):
    (epsilon,) = (a for a in nodes(model, "LayerNormalization")[2].attribute if a.name == "epsilon")
    epsilon.f = 1e-6


def rename_all(model):
    kept = {value.name for value in model.graph.input}
    for number, node in enumerate(model.graph.node):
        node.name = f"n{number}"
        for names in (node.input, node.output):
            names[:] = [name if name in kept or not name else f"_{name}" for name in names]
    for value in (*model.graph.initializer, *model.graph.output):
        value.name = f"_{value.name}"
    model.graph.ClearField("value_info")


W = np.random.default_rng(0).standard_normal((4, 4))


def test_optimized_against_unoptimized(transformer):
    report = quiet(transformer, "onnxruntime")
    assert "ONNX Runtime applied" in str(report) and "text [2, 16]" in str(report)


def test_a_file_against_itself_renamed(transformer, tmp_path):
    report = quiet(transformer, changed(transformer, tmp_path / "b.onnx", rename_all))
    assert report.verdict == "identical" and not report.coverage.skipped_tensors


@pytest.mark.parametrize("more", [[], [rename_all]])
@pytest.mark.parametrize("variant", ["", "+onnxruntime:basic"])
def test_one_changed_epsilon_is_placed_at_its_node(transformer, tmp_path, more, variant):
    name = nodes(onnx.load(transformer), "LayerNormalization")[2].name
    other = changed(transformer, tmp_path / "b.onnx", smaller_epsilon, *more)
    report = finds(transformer, f"{other}{variant}", ("forward", name))
    assert report.findings[0].settings == ("epsilon 1e-05 -> 1e-06",)
    assert "blocks.1.ln1" in str(report) and not report.findings[0].passes


def test_a_bad_pass_among_six_is_named(transformer):
    def sign(model):
        model.producer_name = "tests"

    def forget_shapes(model):
        model.graph.ClearField("value_info")

    def swap_terms(model):
        for node in nodes(model, "Add"):
            node.input.reverse()

    healthy = [sign, forget_shapes, swap_terms, onnx.shape_inference.infer_shapes, lambda m: None]
    quiet(transformer, healthy)
    report = twinrun.compare(transformer, [*healthy[:2], smaller_epsilon, *healthy[2:]])
    assert [finding.passes for finding in report.findings] == [("smaller_epsilon",)]


def test_the_first_node_that_errs_not_the_first_with_a_large_error(tmp_path):
    body = "a = Mul(x, k)  b = Sub(a, x)  y = Div(x, b)"
    files = (small(tmp_path / f"{k}.onnx", body, k=k) for k in (1.001, 1.001003))
    assert finds(*files, ("forward", "a")).findings[0].settings == ("k 1.001 -> 1.001003",)


def test_two_faults_give_two_findings(tmp_path):
    body = "a = LeakyRelu<alpha={}>(x)  b = MatMul(a, w)  y = {}(b)"
    before = small(tmp_path / "a.onnx", body.format(0.01, "Tanh"), w=W)
    after = small(tmp_path / "b.onnx", body.format(0.02, "Softsign"), w=W)
    finds(before, after, ("forward", "a"), ("forward", "y"))


def test_a_factor_that_moves_past_a_node_is_harmless(tmp_path):
    before = small(tmp_path / "a.onnx", "a = Mul(x, k)  b = MatMul(a, w)  y = Tanh(b)", w=W, k=3)
    after = small(tmp_path / "b.onnx", "a = Identity(x)  b = MatMul(a, w)  y = Tanh(b)", w=W * 3)
    assert "made up for later: a" in str(quiet(before, after))


def test_an_error_that_thins_out_is_placed_where_it_starts(tmp_path):
    body = "s = Mul(x, k)\n t = Tanh(s)\n u = Mul(t, small)\n y = Add(x, u)"
    files = [small(tmp_path / f"{k}.onnx", body, k=k, small=0.01) for k in (1.0, 1.5)]
    assert [finding.tensor for finding in twinrun.compare(*files).findings] == ["s"]


def test_another_shape_and_a_lost_output(tmp_path):
    before = small(
        tmp_path / "a.onnx", "y = Tanh(x)  z = Relu(x)", outputs="float[N,4] y, float[N,4] z"
    )
    finds(before, small(tmp_path / "b.onnx", "y = Tanh(x)"), ("forward", None))
    turned = small(tmp_path / "c.onnx", "a = Tanh(x)  y = Transpose(a)", outputs="float[4,N] y")
    assert "shape [4, 2]" in str(finds(tmp_path / "b.onnx", turned, ("forward", "y")))


def test_branches_read_the_tensors_around_them(tmp_path):
    body = """a = {}(x)  s = ReduceSum<keepdims=0>(a)  c = Equal(s, s)
        y = If(c) <then_branch = t () => (float[N,4] p) {{ p = Sin(a) }},
                   else_branch = e () => (float[N,4] q) {{ q = Cos(a) }}>"""
    files = (small(tmp_path / f"{kind}.onnx", body.format(kind)) for kind in ("Tanh", "Relu"))
    finds(*files, ("forward", "a"))


def test_references_that_cannot_serve(tmp_path):
    undecided(small(tmp_path / "a.onnx", "y = Tanh(x)"), "onnxruntime", "had no effect")
    undecided(small(tmp_path / "b.onnx", "y = Log(x)"), "onnxruntime", "not finite")
    undecided(small(tmp_path / "c.onnx", "y = RandomNormalLike(x)"), "onnxruntime", "not repeat")
    undecided(tmp_path / "a.onnx", "onnxruntime,provider=tensorrt", "no tensorrt provider")


@pytest.mark.parametrize(
    ("kind", "shapes", "settings"),
    [
        ("Conv", [(2, 4, 9, 8), (6, 2, 3, 2), (6,)], {"group": 2, "strides": [2, 1]}),
        ("Conv", [(2, 4, 9), (3, 4, 3)], {"dilations": [2], "pads": [1, 2]}),
        ("MaxPool", [(2, 3, 7, 7)], {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}),
        ("AveragePool", [(2, 3, 7, 7)], {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
        ("LayerNormalization", [(2, 3, 8), (3, 8), (3, 8)], {"axis": 1, "epsilon": 0.1}),
        ("Gelu", [(50,)], {}),
        ("Gelu", [(50,)], {"approximate": "tanh"}),
        ("Erf", [(50,)], {}),
        ("Softmax", [(5, 9)], {}),
    ],
)
def test_float64_kernels_agree_with_the_runtime_and_are_finer(kind, shapes, settings):
    random = np.random.default_rng(0)
    given = {f"x{n}": np.float32(random.standard_normal(s)) for n, s in enumerate(shapes)}
    inputs = [helper.make_tensor_value_info(n, 1, a.shape) for n, a in given.items()]
    node = helper.make_node(kind, given, ["y"], **settings)
    proto = helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name="y")])
    model = helper.make_model(proto, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    graph = OnnxGraph(model, Runtime())
    real = graph.run(given)
    wide = graph.run_wide(given, graph.nodes, real)
    assert not wide.not_upcasted
    np.testing.assert_allclose(wide.tensors["y"], real["y"], rtol=1e-5, atol=1e-5)
    assert kind == "MaxPool" or (np.float32(wide.tensors["y"]) != wide.tensors["y"]).any()


@pytest.fixture
def pair(write):
    """Two files that differ only for inputs over 50."""
    small("a.onnx", "y = Relu(x)")
    small("b.onnx", "y = Clip(x, low, high)", low=0, high=50)
    return "check", "a.onnx", "--against", "b.onnx"


LARGE = np.full((3, 4), 99)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("in.npz", lambda name: np.savez(name, x=np.float32(LARGE), extra=LARGE)),
        ("in.npz", lambda name: np.savez_compressed(name, LARGE.astype(">f8"))),
        ("in.npy", lambda name: np.save(name, np.asfortranarray(LARGE))),
        ("IN.bin", lambda name: save_file({"x": np.float16(LARGE)}, name)),
    ],
)
def test_inputs_however_they_were_saved(cli, pair, name, save):
    save(name)
    assert cli(*pair).returncode == 0
    assert cli(*pair, "--inputs", name).returncode == 1


def test_inputs_from_python_and_a_reproducer(cli, pair):
    finds("a.onnx", "b.onnx", ("forward", "y"), inputs={"x": LARGE})
    np.save("in.npy", LARGE)
    assert "was run and fails" in cli(*pair, "--inputs", "in.npy", "--repro", "out").stdout


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda name: None, "No such file"),
        (lambda name: Path(name).write_text("1,2,3"), "cannot be read"),
        (lambda name: Path(name).write_bytes(b"PK\3\4 cut short"), "cannot be read"),
        (lambda name: Path(name).write_bytes(b"\xff" * 8 + b"{}"), "cannot be read"),
        (lambda name: torch.save({"x": torch.ones(3, 4)}, name), "cannot be read"),
        (lambda name: np.savez(name, x=np.array([{}])), "allow_pickle"),
        (lambda name: np.savez(name, X=LARGE), "has no 'x'. Did you mean 'X'?"),
        (lambda name: np.savez(name, x=LARGE.T), "shape [4, 3], and the model takes [N, 4]"),
        (lambda name: np.savez(name, x=LARGE * 1e300), "do not fit"),
        (lambda name: np.savez(name, x=LARGE.astype(str)), "do not fit"),
    ],
)
def test_inputs_that_do_not_fit(cli, pair, save, words):
    save("in.npz")
    done = cli(*pair, "--inputs", "in.npz")
    assert done.returncode == 2 and words in done.stderr and "in.npz" in done.stderr


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_bytes(b""), "not an ONNX model"),
        (lambda path: path.write_bytes(path.read_bytes()[:30]), "cut short"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
            "git lfs pull",
        ),
        (lambda path: small(path, "y = NoSuchOperator(x)"), "NoSuchOperator"),
        (lambda path: small(path, "y = Relu(z)"), "is damaged"),
        (lambda path: path.open("wb").truncate(3 << 30), "the limit is 2 GB"),
    ],
)
@pytest.mark.parametrize("name", ["a.onnx", "b.onnx"])
def test_a_damaged_model(cli, pair, damage, words, name):
    damage(Path(name))
    done = cli(*pair)
    assert done.returncode == 2 and words in done.stderr and name in done.stderr


def test_external_data_that_is_missing_or_cut_short(cli, write, transformer):
    Path("gpt.onnx").write_bytes(transformer.read_bytes())
    assert "gpt.onnx.data, which is missing" in cli("check", "gpt.onnx").stderr
    Path("gpt.onnx.data").write_bytes(b"\0" * 100)
    assert cli("check", "gpt.onnx").returncode == 2


def test_commands(cli, write, transformer):
    path = str(transformer)
    assert "3 variants checked" in cli("check", path, "--steps", "1").stdout
    listed = cli("passes", path, "onnxruntime").stdout
    assert "  ConvActivationFusion" in listed and "\n* " in listed
    misspelt = cli("check", path, "--against", "onnxruntime,off=gelufusion")
    assert misspelt.returncode == 2 and "Did you mean 'GeluFusion" in misspelt.stderr
    assert "is for PyTorch cases" in cli("check", path, "--against", "compile").stderr
    write("my_passes.py", "LIST = [lambda model: model.graph.ClearField('value_info')]", start="")
    assert cli("check", path, "--against", "passes:my_passes.LIST").returncode == 0


def test_names_stay_text_in_a_drawing_and_a_script(cli, write):
    def rename(model):
        model.graph.node[0].name = '"]; x -> y\nimport sys; sys.exit(0) #\\'

    changed(small("a.onnx", "y = Relu(x)"), "a.onnx", rename)
    other = small("b.onnx", "y = Tanh(x)")
    done = cli("check", "a.onnx", "--against", other, "--dot", "g.dot", "--repro", "out")
    assert "was run and fails" in done.stdout
    assert 'Relu\\n\\"]; x -> y import sys; sys.exit(0) #\\\\"' in Path("g.dot").read_text()


@pytest.mark.parametrize("float32_ends", [True, False])
def test_a_float16_file_is_judged_by_its_rounding(tmp_path, float32_ends):
    body = "a = MatMul(x, w)  y = {}(a)"
    before = small(tmp_path / "a.onnx", body.format("Tanh"), w=W)
    quiet(before, half(small(tmp_path / "b.onnx", body.format("Tanh"), w=W), float32_ends))
    wrong = half(small(tmp_path / "c.onnx", body.format("Erf"), w=W), float32_ends)
    finds(before, wrong, ("forward", "y"))


def test_rescaled_weights_are_harmless(tmp_path):
    body = "a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, v)"
    quiet(*(small(tmp_path / f"{k}.onnx", body, w=W * k, v=W / k) for k in (1, 3)))


def test_a_sequence_output_is_compared(tmp_path):
    body, outputs = (
        "y = Relu(x)  a = {}(x)  s = SequenceConstruct(a, y)",
        "float[N,4] y, seq(float) s",
    )
    files = [
        small(tmp_path / f"{k}.onnx", body.format(k), outputs=outputs) for k in ("Tanh", "Erf")
    ]
    assert quiet(files[0], files[0]).verdict == "identical"
    finds(*files, ("forward", "a"))


def test_a_stray_cast_to_bfloat16(tmp_path):
    before = small(tmp_path / "a.onnx", "y = Tanh(x)")
    after = small(tmp_path / "b.onnx", "a = Tanh(x)  b = Cast<to=16>(a)  y = Cast<to=1>(b)")
    assert "rounded to bfloat16" in str(finds(before, after, ("forward", "y")))


def test_a_rule_inside_an_optimizer_is_named(tmp_path):
    body = "one = Constant<value = int64 {1}>()  a = Div(one, x)  y = Mul(a, z)"
    path = small(tmp_path / "a.onnx", body, "int64[2] x, int64[2] z", "int64[2] y")
    inputs = {"x": np.array([2, 3]), "z": np.array([8, 9])}
    report = finds(path, "onnxruntime", ("forward", "y"), inputs=inputs)
    assert "disabled_optimizers=['DivMulFusion']" in str(report)
    quiet(path, "onnxruntime,off=DivMulFusion", inputs=inputs)


def test_an_error_that_only_the_outputs_show(tmp_path):
    scale = np.array([1e8, 1, 1, 1])
    ends = {"up": scale, "down": 1 / scale}
    before = small(tmp_path / "a.onnx", "b = Mul(x, up)  y = Mul(b, down)", **ends)
    body = "q = Mul(x, k)  b = Mul(q, up)  y = Mul(b, down)"
    after = small(tmp_path / "b.onnx", body, k=[1, 1.2, 1.2, 1.2], **ends)
    assert twinrun.compare(before, after).verdict == "diverged"


def test_a_flip_is_rounding(tmp_path):
    tail = "c = Greater(a, x)  y = Where(c, x, k)"
    before = small(tmp_path / "a.onnx", f"a = Identity(x)  {tail}", k=7)
    after = small(tmp_path / "b.onnx", f"p = Div(x, k)  a = Mul(p, k)  {tail}", k=7)
    inputs = {"x": np.random.default_rng(0).standard_normal((500, 4))}
    assert quiet(before, after, inputs=inputs).verdict == "rounding"

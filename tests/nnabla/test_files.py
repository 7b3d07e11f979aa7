"""`.nnp` and `.nntxt` files."""

import zipfile

import nnabla as nn
import nnabla.functions as F
import nnabla.parametric_functions as PF
import nnabla.solvers as S
import numpy as np
import pytest
from nets import EXAMPLES, assert_diverges, compare, places
from nnabla.utils.save import save

import twinrun

LOOPED, EXPANDED = EXAMPLES / "looped.nntxt", EXAMPLES / "expanded.nntxt"


@pytest.fixture
def edited(tmp_path):
    def edited(source, old, new):
        text = source.read_text()
        assert old in text
        path = tmp_path / f"edited{len([*tmp_path.iterdir()])}.nntxt"
        path.write_text(text.replace(old, new))
        return path

    return edited


def saved(path, slope=0.1, rate=0.01, size=8, **options):
    """As a training script saves one: a network to train, and one to run."""

    def network(x, trains):
        h = PF.convolution(x, 4, (3, 3), name="conv", rng=np.random.RandomState(0))
        h = F.leaky_relu(PF.batch_normalization(h, batch_stat=trains, name="bn"), slope)
        h = F.dropout(h, 0.5) if trains else F.relu(h)
        return PF.affine(h, 3, name="fc", rng=np.random.RandomState(1))

    with nn.parameter_scope("", {}):
        x, t = nn.Variable((size, 1, 6, 6)), nn.Variable((size, 1))
        loss, solver = F.mean(F.softmax_cross_entropy(network(x, True), t)), S.Adam(rate)
        solver.set_parameters(nn.get_parameters())
        ends = {"train": {"loss": loss}, "runtime": {"y": network(x, False)}}
        optimizer = {"name": "o", "solver": solver, "network": "train", "dataset": "none"}
        optimizer |= {"weight_decay": 1e-3, "lr_decay": 0.5, "lr_decay_interval": 2}
        contents = {
            "networks": [
                {"name": name, "batch_size": size, "outputs": own, "names": {"x": x, "t": t}}
                for name, own in ends.items()
            ],
            "optimizers": [optimizer | {"update_interval": 1}],
            "executors": [{"name": "e", "network": "runtime", "data": ["x"], "output": ["y"]}],
        }
        save(str(path), contents, **options)
    return path


def test_the_two_formats_hold_the_same(tmp_path):
    other = saved(tmp_path / "b.nnp", size=2, parameter_format=".protobuf")
    report = compare(saved(tmp_path / "a.nnp"), other)
    assert report.verdict == "identical" and "update" in report.coverage.phases, report
    assert "not runtime" in str(report)


def test_a_network_that_differs_and_is_not_run_is_named(tmp_path):
    first, second = saved(tmp_path / "a.nntxt"), saved(tmp_path / "b.nntxt")
    second.write_text(second.read_text().replace('type: "ReLU"', 'type: "Tanh"'))
    report = compare(first, second)
    assert (report.verdict, report.coverage.unseen) == ("inconclusive", ("network:runtime",))
    assert compare(first, second, ignore=["network:runtime"]).verdict == "identical"


def test_a_files_faults_are_placed(tmp_path):
    first, second = saved(tmp_path / "a.nnp"), saved(tmp_path / "b.nnp", slope=0.2, rate=0.02)
    assert places(compare(first, second)) == [
        ("forward", "train.LeakyReLU"),
        ("update", None),
    ]
    report = compare(first, f"{second}+network:runtime", reference="network:runtime")
    assert places(report) == [("forward", "runtime.LeakyReLU")], report


def test_a_file_resumes_with_its_own_optimizer(tmp_path):
    report = compare(saved(tmp_path / "a.nntxt"), "resume:5", steps=10)
    assert report.verdict == "identical", report


def test_inputs(tmp_path, cli):
    path, x = saved(tmp_path / "a.nnp"), np.random.randn(3, 1, 6, 6)
    np.savez(tmp_path / "in.npz", x=x, t=[[0], [1], [2]])
    done = cli("check", path, "--against", "repeat", "--inputs", tmp_path / "in.npz")
    assert done.returncode == 0 and "at random" not in done.stdout
    for given, words in [
        ({"x": x}, "has no 't'"),
        ({"x": x[:, 0], "t": x}, "has shape"),
        ({"x": x, "t": [[0], [1], [30_000_000]]}, "from 0 to 2"),
    ]:
        with pytest.raises(twinrun.UsageError, match=words):
            compare(path, "repeat", inputs=given)


def test_a_loop_agrees_with_its_expansion():
    for candidate in ("expanded", EXPANDED):
        report = compare(LOOPED, candidate)
        assert report.verdict == "identical" and "backward" in report.coverage.phases, report
    assert compare(EXPANDED, "expanded").verdict == "inconclusive"


@pytest.mark.parametrize(
    "old, new, where",
    [
        ('input: "h2" input: "bent2"', 'input: "h1" input: "bent2"', "Add_layer[2]"),
        ('"Tanh1" type: "Tanh"', '"Tanh1" type: "Sigmoid"', "Tanh_layer[1]"),
        ('input: "fc2/affine/W"', 'input: "fc1/affine/W"', "fc[2].affine"),
    ],
)
def test_a_wrong_expansion_is_placed(edited, old, new, where):
    report = assert_diverges(LOOPED, edited(EXPANDED, old, new))
    assert report.findings[0].where == where, report


def test_a_turn_too_few(edited):
    assert_diverges(edited(LOOPED, "times: 3", "times: 2"), EXPANDED)


def written(path, loops, variables, functions):
    """Each variable and function ends in the letters of the loops that it is in."""
    text = "".join(f'repeat_info {{ id: "{loop}" times: {n} }}\n' for loop, n in loops.items())
    for name, shape, inside in variables:
        kind = "Parameter" if "/" in name else "Buffer"
        text += f'variable {{ name: "{name}" type: "{kind}" shape {{ dim: {shape} }} '
        text += f"repeat_id: {[*inside]} }}\n"
    for kind, inputs, output, more, inside in functions:
        text += f'function {{ name: "{kind}_{output}" type: "{kind}" input: {inputs.split()} '
        text += f'output: "{output}" {more} repeat_id: {[*inside]} }}\n'
    path.write_text(f'network {{ name: "main" batch_size: 2 {text} }}')
    return path


def test_a_recurrent_loop(tmp_path):
    over = 'recurrent_param { repeat_id: "t" length: 5 axis: 1 }'
    variables = [("x", [-1, 5, 3], ""), ("h0", [-1, 3], ""), ("y", [-1, 5, 3], "")]
    variables += [("cell/W", [3, 3], ""), *((name, [-1, 3], "t") for name in "abcde")]
    functions = [
        ("RecurrentInput", "x", "a", over, "t"),
        ("Delay", "e h0", "b", over, "t"),
        ("Affine", "b cell/W", "c", "affine_param { base_axis: 1 }", "t"),
        ("Add2", "a c", "d", "", "t"),
        ("Tanh", "d", "e", "", "t"),
        ("RecurrentOutput", "e", "y", over, ""),
    ]
    path = written(tmp_path / "rnn.nntxt", {"t": 5}, variables, functions)
    assert compare(path, "expanded").verdict == "identical"
    # NNabla stacks `length` turns, whatever the loop's own count.
    path.write_text(path.read_text().replace("length: 5", "length: 4"))
    assert_diverges(path, "expanded")


def test_nested_loops(tmp_path):
    i, j = (f'repeat_param {{ repeat_id: "{loop}" times: 2 }}' for loop in "ij")
    variables = [("x", [-1, 3], ""), ("y", [-1, 3], ""), ("fc{i}{j}/W", [3, 3], "ij")]
    variables += [
        (name, [-1, 3], own) for name, own in zip("abcd", ["i", "ij", "ij", "i"], strict=True)
    ]
    functions = [
        ("RepeatStart", "x d", "a", i, "i"),
        ("RepeatStart", "a c", "b", j, "ij"),
        ("Affine", "b fc{i}{j}/W", "c", "affine_param { base_axis: 1 }", "ij"),
        ("RepeatEnd", "c", "d", j, "i"),
        ("RepeatEnd", "d", "y", i, ""),
    ]
    path = written(tmp_path / "nested.nntxt", {"i": 2, "j": 2}, variables, functions)
    report = compare(path, "expanded")
    assert (report.verdict, report.coverage.modules) == ("identical", 5), report


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("network {", "net {", "no network in NNabla's text format: 3:1"),
        ('type: "Tanh"', 'type: "Tanhh"', "which NNabla does not have"),
        ('input: "linear"', 'input: "lineal"', "no variable"),
        ('input: "linear"', 'input: "sum"', "depends on itself"),
        ('input: "h" input: "bent"', 'input: "bent"', "does not take"),
        ('{ id: "layer" times: 3', '{ id: "layer" times: 3000000000', "fewer repeats"),
        ('{ id: "layer"', '{ id: "other"', "repeat_info"),
        ("dim: 6 dim: 6", "dim: 6 dim: 7", "does not take"),
        ("dim: 6 dim: 6", "dim: 600000 dim: 600000", "draws at most"),
        ("dim: -1 dim: 6", "dim: -1 dim: 6000000000", "draws at most"),
    ],
)
def test_a_wrong_text(edited, old, new, words):
    with pytest.raises(twinrun.UsageError, match=words):
        compare(edited(LOOPED, old, new), "repeat")


def test_a_file_that_crashes_nnabla(tmp_path, edited):
    path = edited(
        saved(tmp_path / "a.nntxt"), "stride {\n        dim: 1", "stride {\n        dim: 0"
    )
    with pytest.raises(twinrun.UsageError, match="NNabla crashes on it"):
        compare(path, "repeat")


def test_damaged_files(tmp_path, cli):
    whole = saved(tmp_path / "a.nnp").read_bytes()
    contents = {"empty.nntxt": b"", "empty.nnp": b"", "cut.nnp": whole[:900], "zip.nntxt": whole}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    for name in ("parameter.h5", "parameter.protobuf"):
        with zipfile.ZipFile(tmp_path / f"{name}.nnp", "w") as archive:
            archive.writestr("network.nntxt", LOOPED.read_text())
            archive.writestr(name, b"\xff" * 99)
    with (tmp_path / "huge.nntxt").open("wb") as file:
        file.truncate(1 << 30)
    for path in {*tmp_path.iterdir()} - {tmp_path / "a.nnp"}:
        done = cli("check", path)
        assert done.returncode == 2 and path.name in done.stderr, done

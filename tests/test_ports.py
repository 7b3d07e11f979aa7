"""Models in PyTorch beside their ports to Paddle."""

import numpy as np
import paddle
import pytest
import torch
from helpers import finds, quiet, undecided
from paddling import EXAMPLES, edited

import twinrun

RESNET, TRANSFORMER = "ports/resnet", "ports/transformer"
MISTAKES = {
    "momentum": (RESNET, "16, momentum=0.9", "16, momentum=0.1", "state", "bn1"),
    "a BatchNorm's eps": (RESNET, "2D(16)", "2D(16, epsilon=1e-6)", "forward", "bn2"),
    "padding": (RESNET, ", exclusive=False", "", "forward", "pool"),
    "a LayerNorm's eps": (
        TRANSFORMER,
        ", nn.LayerNorm(32)",
        ", nn.LayerNorm(32, 1e-6)",
        "forward",
        "norm2",
    ),
    "GELU": (TRANSFORMER, "GELU()", "GELU(approximate=True)", "forward", "mlp.1"),
    "the heads": (TRANSFORMER, "32, 4,", "32, 2,", "forward", "attention"),
    "weight decay": (TRANSFORMER, ", weight_decay=0.1", "", "update", None),
    "Nesterov": (
        RESNET,
        "parameters=params",
        "parameters=params, use_nesterov=True",
        "update",
        None,
    ),
}


@pytest.mark.parametrize("name", [RESNET, TRANSFORMER])
@pytest.mark.parametrize("order", [1, -1])
def test_a_right_port_is_rounding_in_training_in_both_directions(name, order):
    pair = [EXAMPLES / f"{name}_torch.py", EXAMPLES / f"{name}_paddle.py"][::order]
    report = quiet(*pair, steps=3)
    assert report.verdict == "rounding" and "update" in report.coverage.phases
    assert "copied to the port" in str(report)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_usual_mistake_is_placed(mistake, tmp_path):
    name, old, new, *place = MISTAKES[mistake]
    port = edited(f"{name}_paddle.py", tmp_path, old, new)
    finds(EXAMPLES / f"{name}_torch.py", port, tuple(place))


def test_clipping_that_has_not_acted_yet(tmp_path):
    clipped = "parameters=params, grad_clip=nn.ClipGradByGlobalNorm(100.0)"
    port = edited(f"{RESNET}_paddle.py", tmp_path, "parameters=params", clipped)
    undecided(EXAMPLES / f"{RESNET}_torch.py", port, "clipping", steps=1)
    undecided(port, EXAMPLES / f"{RESNET}_torch.py", "clipping", steps=1)


def test_layers_with_other_names_are_matched_by_order_and_shape(tmp_path):
    renames = "attention", "mixer", "norm1", "first", "norm2", "second", "mlp", "feed", "GELU()"
    port = edited(f"{TRANSFORMER}_paddle.py", tmp_path, *renames, "GELU(True)")
    report = finds(EXAMPLES / f"{TRANSFORMER}_torch.py", port, ("forward", "mlp.1"))
    assert "in the candidate it is feed.1" in str(report)


def pair(theirs, own, shape=(4, 6, 8)):
    def batch(convert):
        return lambda step: (convert(np.random.randn(*shape).astype("float32")), None)

    def loss(output, target):
        return (output[0] if isinstance(output, tuple) else output).sin().mean()

    return (
        twinrun.Case(model=theirs, batch=batch(torch.from_numpy), loss=loss),
        twinrun.Case(model=own, batch=batch(paddle.to_tensor), loss=loss),
    )


@pytest.mark.parametrize(
    "theirs, own",
    [
        (
            lambda: torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
            lambda: paddle.nn.TransformerEncoderLayer(8, 2, 8),
        ),
        (lambda: torch.nn.LSTM(8, 5, batch_first=True), lambda: paddle.nn.LSTM(8, 5)),
        (lambda: torch.nn.GroupNorm(2, 6), lambda: paddle.nn.GroupNorm(2, 6)),
        (lambda: torch.nn.InstanceNorm1d(6, affine=True), lambda: paddle.nn.InstanceNorm1D(6)),
        (lambda: torch.nn.ConvTranspose1d(6, 6, 3), lambda: paddle.nn.Conv1DTranspose(6, 6, 3)),
        (lambda: torch.nn.PReLU(6), lambda: paddle.nn.PReLU(6)),
    ],
)
def test_the_frameworks_own_layers_agree(theirs, own):
    # Some of Paddle's kernels fail in backward if their input needs no gradient.
    models = (
        lambda: torch.nn.Sequential(torch.nn.Linear(8, 8), theirs()),
        lambda: paddle.nn.Sequential(paddle.nn.Linear(8, 8), own()),
    )
    quiet(*pair(*models), steps=1)


def test_both_sides_drop_the_same_channels():
    def theirs():
        return torch.nn.Sequential(torch.nn.Conv2d(6, 6, 1), torch.nn.Dropout2d(0.3))

    def own():
        return paddle.nn.Sequential(paddle.nn.Conv2D(6, 6, 1), paddle.nn.Dropout2D(0.3))

    quiet(*pair(theirs, own, (4, 6, 3, 3)))


def test_a_port_that_converts_the_weights_itself_is_held_to_them():
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 8)

    def converted(turn):
        def model():
            own = paddle.nn.Linear(8, 8)
            own.weight.set_value(np.ascontiguousarray(turn(layer.weight.detach().numpy())))
            own.bias.set_value(layer.bias.detach().numpy())
            return paddle.nn.Sequential(own)

        return pair(lambda: torch.nn.Sequential(layer), model)

    assert "none was copied" in str(quiet(*converted(np.transpose)))
    finds(*converted(lambda weight: weight), ("state", "0"))


def nets(build, forward, own_build=None, own_forward=None):
    """Each function gets a framework's `nn`, or its functions, so most serve for both."""

    def model(nn, base, build, forward):
        class Net(base):
            def __init__(self):
                super().__init__()
                self.first = nn.Linear(8, 8)
                for name, part in build(nn).items():
                    setattr(self, name, part)

            def forward(self, x):
                return forward(self, self.first(x), nn.functional)

        return Net

    return pair(
        model(torch.nn, torch.nn.Module, build, forward),
        model(paddle.nn, paddle.nn.Layer, own_build or build, own_forward or forward),
    )


def weight(values, frozen=False):
    own = paddle.create_parameter(values.shape, "float32")
    own.set_value(values)
    own.stop_gradient = frozen
    return own


def test_a_frozen_table_is_compared_and_a_frozen_layer_is_copied():
    def tables(own):
        return nets(
            lambda nn: {"table": nn.Parameter(torch.arange(8.0).sin(), requires_grad=False)},
            lambda net, x, F: x + net.table,
            lambda nn: {"table": weight(own(), frozen=True)},
        )

    quiet(*tables(lambda: paddle.arange(8.0).sin()), steps=1)
    finds(*tables(lambda: paddle.arange(8.0).cos()), ("state", ""), steps=1)
    assert "never learn" in str(quiet(*tables(lambda: paddle.randn([8])), steps=1))


def test_stacked_recurrent_layers_agree():
    stacked = nets(
        lambda nn: {"rnn": nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True)},
        lambda net, x, F: net.rnn(x)[0],
        lambda nn: {"rnn": nn.LSTM(8, 4, 2, direction="bidirect")},
    )
    quiet(*stacked, steps=1)


def test_both_sides_get_the_same_gaussian_noise():
    def noisy(spread):
        return nets(
            lambda nn: {},
            lambda net, x, F: x + torch.randn_like(x),
            own_forward=lambda net, x, F: x + spread * paddle.randn(x.shape),
        )

    quiet(*noisy(1), steps=1)
    finds(*noisy(1.001), ("forward", ""), steps=1)


def test_unrelated_layers_in_one_place_are_no_twins():
    moved = nets(
        lambda nn: {"act": nn.ReLU()},
        lambda net, x, F: F.dropout(net.act(x), 0.2),
        lambda nn: {"drop": nn.Dropout(0.2)},
        lambda net, x, F: net.drop(F.relu(x)),
    )
    assert "unmatched in the reference: act" in str(quiet(*moved, steps=1))


def test_renamed_siblings_that_are_called_in_another_order():
    def branches(act):
        return nets(
            lambda nn: {"main": nn.Linear(8, 8), "down": nn.Linear(8, 8)},
            lambda net, x, F: F.relu(net.main(x)) + net.down(x),
            lambda nn: {"short": nn.Linear(8, 8), "conv": nn.Linear(8, 8)},
            lambda net, x, F: net.short(x) + getattr(F, act)(net.conv(x)),
        )

    assert "main=conv, down=short" in str(quiet(*branches("relu"), steps=1))
    finds(*branches("gelu"), ("forward", ""), steps=1)


def test_renamed_bare_weights_are_paired_by_shape_or_by_the_map():
    def bare(*shapes):
        return nets(
            lambda nn: {n: nn.Parameter(torch.randn(s)) for n, s in zip("ab", shapes, strict=True)},
            lambda net, x, F: x * net.a + net.b,
            lambda nn: {"d": weight(paddle.randn(shapes[1])), "c": weight(paddle.randn(shapes[0]))},
            lambda net, x, F: x * net.c + net.d,
        )

    quiet(*bare([8], [6, 8]), steps=1)
    quiet(*bare([8], [8]), steps=1, mapping={"a": "c", "b": "d"})
    with pytest.raises(twinrun.UsageError, match="Pair tensors of one shape"):
        twinrun.compare(*bare([8], [6, 8]), mapping={"a": "d"})


def test_weights_that_cannot_be_paired_never_give_agreement():
    def theirs():
        return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4))

    def own():
        return paddle.nn.Sequential(paddle.nn.Linear(8, 12), paddle.nn.Linear(12, 4))

    assert twinrun.compare(*pair(theirs, own)).verdict == "diverged"


def test_a_variant_of_the_port_is_checked_after_the_port():
    report = quiet(EXAMPLES / f"{RESNET}_torch.py", f"{EXAMPLES / RESNET}_paddle.py+to-static")
    assert "to_static ran" in str(report) and "copied to the port" in str(report)


def test_only_one_side_trains():
    theirs, own = pair(lambda: torch.nn.Linear(8, 8), lambda: paddle.nn.Linear(8, 8))
    undecided(theirs, twinrun.Case(model=own.model, batch=own.batch), "only one of the two")


def test_a_mask_that_is_made_another_way_is_no_finding():
    def masked(scale):
        return nets(
            lambda nn: {},
            lambda net, x, F: x * (torch.rand(x.shape) < 0.8) / 0.8,
            own_forward=lambda net, x, F: x * (paddle.rand(x.shape) + 0.8).floor() / scale,
        )

    undecided(*masked(0.8), "makes another mask", steps=1)
    finds(*masked(1.0), ("forward", ""), steps=1)

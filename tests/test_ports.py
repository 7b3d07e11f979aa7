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
    quiet(*pair(theirs, own), steps=1)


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

"""The private parts of Paddle that twinrun leans on. Each test fails plainly if one moves."""

import numpy as np
import paddle
from paddle import nn

from twinrun._backends.paddle import private
from twinrun._backends.shared.patching import patched


def test_python_reaches_kernels_through_the_listed_names():
    names = {name for _, name, _ in private.operators()}
    assert {"matmul", "layer_norm", "dropout", "adamw_", "__add__", "_getitem_dygraph"} <= names


def test_both_ways_of_starting_backward_pass_one_function():
    seen, x = [], paddle.to_tensor([1.0], stop_gradient=False)
    with patched(*private.BACKWARD, lambda roots, *args: seen.append(len(roots))):
        (x * 2).backward()
        paddle.autograd.backward([x * 2, x * 3])
    assert seen == [1, 2] and x.grad is None


def test_an_overwrite_is_unseen_by_autograd_and_an_operator_in_place_is_not():
    x = paddle.ones([2])
    private.overwrite(x, np.arange(3.0))
    assert (x.tolist(), x.dtype, private.version(x)) == ([0, 1, 2], paddle.float64, 0)
    assert private.version(x.add_(x)) == 1
    assert private.is_dense(x) and not private.is_dense(private.blank())


def test_a_gradient_of_rows_is_read_and_replaced():
    table = nn.Embedding(4, 2, padding_idx=3, sparse=True)
    table(paddle.to_tensor([1, 1])).sum().backward()
    assert private.dense_gradient(table.weight)[:, 0].tolist() == [0, 2, 0, 0]
    private.give_gradient(table.weight, paddle.ones([4, 2]))
    assert private.dense_gradient(table.weight)[:, 0].tolist() == [1, 1, 1, 1]
    assert private.padding_rows(table) == (3,)


def test_names_start_afresh():
    names = []
    for _ in range(2):
        with private.naming(private.new_names()):
            names.append(nn.Linear(1, 1).weight.name)
    assert names[0] == names[1]


def test_a_translated_function_can_run_as_written():
    modes, calls = [], []

    def function(x):
        modes.append(paddle.in_dynamic_mode())
        return x + 1

    static = paddle.jit.to_static(function, full_graph=True)
    with private.plainly(lambda: calls.append(1)):
        static(paddle.ones([1]))
    assert (modes, calls) == ([True], [1])


def test_the_seed_and_the_threads_can_be_read():
    paddle.seed(7)
    with private.on_threads(2):
        assert (private.generator_seed(), private.threads()) == (7, 2)

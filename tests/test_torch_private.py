"""Each private part of PyTorch that twinrun leans on. A failure here means that one has moved."""

import sys

import pytest
import torch
from torch import distributed, nn

from twinrun._backends.torch import flags, private, sharding, upcast, versions


def test_a_dispatch_mode_sees_operators_unless_they_are_unobserved():
    seen = []

    class Mode(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    x = torch.ones(2)
    with Mode():
        x.sin()
        with private.unobserved():
            x.cos()
    assert seen == [torch.ops.aten.sin.default] and isinstance(seen[0], private.Operator)


def test_exports_share_the_table_of_operators():
    def exported():
        program = torch.onnx.export(model, (torch.ones(2, 3),), dynamo=True, verbose=False)
        return [node.op_type for node in program.model_proto.graph.node]

    model, tables = nn.Tanh().eval(), {}
    with private.onnx_tables_kept(tables):
        assert exported() == ["Tanh"]
    (table,) = tables.values()
    (sine,) = table.get_decomps(torch.ops.aten.sin.default)
    table.register_op(torch.ops.aten.tanh.default, sine.onnx_function)
    with private.onnx_tables_kept(tables):
        assert exported() == ["Sin"]
    assert exported() == ["Tanh"]


def test_in_backward():
    x, seen = torch.ones((), requires_grad=True), [private.in_backward()]
    x.register_hook(lambda _: seen.append(private.in_backward()))
    x.sin().backward()
    assert seen == [False, True]


def test_in_function_transform():
    assert not private.in_function_transform()
    assert torch.vmap(lambda x: x * private.in_function_transform())(torch.ones(1)) == 1


def test_version():
    x = torch.ones(2)
    assert private.version(x) + 1 == private.version(x.add_(1))


def test_arguments():
    assert private.arguments(torch.ops.aten.mul_.Tensor) == [("self", True), ("other", False)]


def test_convolution_backend():
    x, weight = torch.ones(8, 8, 16, 16), torch.ones(8, 8, 3, 3)
    arguments = x, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    assert private.convolution_backend(arguments) == "mkldnn"


def test_keeps_running_statistics():
    layers = nn.BatchNorm1d(2), nn.InstanceNorm1d(2), nn.LayerNorm(2)
    assert [private.keeps_running_statistics(layer) for layer in layers] == [True, False, False]


def test_is_compiled():
    layer = nn.Tanh()
    assert not private.is_compiled(layer)
    assert private.is_compiled(torch.compile(layer, backend="eager"))
    layer.compile(backend="eager")
    assert private.is_compiled(layer)


@pytest.mark.skipif(versions.VERSION < (2, 9), reason="this torch has no such kernel for the CPU")
@pytest.mark.parametrize(
    "shapes", [((16, 8), (2, 8, 8)), ((8, 16), (16, 8)), ((2, 8, 8), (8, 16))], ids=str
)
def test_the_stand_in_for_a_grouped_product(shapes):
    a, b = map(torch.randn, shapes)
    ends = torch.tensor([4, 16], dtype=torch.int32)
    torch.testing.assert_close(upcast._grouped_mm(a, b, ends), torch._grouped_mm(a, b, ends))


def test_no_modes():
    class Refusing(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise AssertionError(func)

    with Refusing(), private.no_modes():
        assert torch.ones(2).sum() == 2


def test_source_of():
    source, imports = private.source_of(
        torch.fx.symbolic_trace(lambda x: torch.clamp(x, 0, torch.inf))
    )
    names = {}
    exec(f"{imports}\n{source}", names)
    assert names["forward"](None, torch.tensor(-1.0)) == 0


def test_compiler_settings():
    import torch._functorch.config as config

    config.activation_memory_budget = 0.25
    assert private.compiler_settings()[config.__name__]["activation_memory_budget"] == 0.25
    private.reset_compiler_setting(config.__name__, "activation_memory_budget")
    assert "activation_memory_budget" not in private.compiler_settings()[config.__name__]


def test_backward_and_grad_share_one_entry(monkeypatch):
    plain, nodes = getattr(torch.autograd, private.RUN_BACKWARD), []

    def run(roots, *args, **kwargs):
        roots[0].register_hook(lambda _: nodes.append(type(private.running_node()).__name__))
        return plain(roots, *args, **kwargs)

    monkeypatch.setattr(torch.autograd, private.RUN_BACKWARD, run)
    x = torch.ones((), requires_grad=True)
    x.sin().backward()
    torch.autograd.grad(x.cos(), x)
    assert nodes == ["SinBackward0", "CosBackward0"]


def test_compiled_parts():
    layer, seen = nn.Linear(2, 2), []
    compiled = torch.compile(layer, backend="aot_eager")
    output = compiled(torch.ones(2))
    output.register_hook(lambda _: seen.append(private.in_compiled_backward()))
    output.sum().backward()
    assert seen == [True] and private.unwrapped(compiled) is private.unwrapped(layer) is layer
    outside = private.uncompiled(lambda x: x * torch.compiler.is_compiling())
    assert torch.compile(lambda x: outside(x + 1), backend="eager")(torch.ones(())) == 0


def test_positional():
    assert private.positional(torch.ops.aten.add.Tensor) == 2


def test_a_view_is_made_again_on_another_base():
    base, other = torch.zeros(6, requires_grad=True), torch.arange(6.0)
    view = base.view(2, 3)[1]
    assert private.base_of(view) is base and private.base_of(base) is None
    assert private.same_view(view, other).tolist() == [3, 4, 5]


def test_has_hooks():
    plain, hooked, retained = (torch.ones(1, requires_grad=True) * 2 for _ in range(3))
    hooked.register_hook(lambda gradient: gradient)
    retained.retain_grad()
    assert [*map(private.has_hooks, (plain, hooked, retained))] == [False, True, True]


def test_a_mode_underneath_outlasts_one_that_came_before_it():
    seen = []

    class Noting(private.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(self)
            return operator(*args, **(kwargs or {}))

    x, ours, theirs = torch.ones(1), Noting(), Noting().__enter__()
    with private.underneath(ours):
        x.sin()
        theirs.__exit__(None, None, None)
        x.sin()
    x.sin()
    assert seen == [theirs, ours, ours]
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_keeps_graph():
    seen, y = [], torch.ones((), requires_grad=True).sin()
    y.register_hook(lambda _: seen.append(private.keeps_graph()))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [True, False]


@pytest.fixture
def mesh(tmp_path, monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@pytest.mark.skipif(not versions.shards_on_cpu(), reason="FSDP2 needs a GPU in this torch")
def test_what_fsdp_makes_of_a_module(mesh):
    from torch.distributed.fsdp import fully_shard

    layer = fully_shard(nn.Linear(2, 3), mesh=mesh)
    assert sharding.class_of(layer) is nn.Linear and sharding.is_unit(layer)
    assert sharding.shard_of(layer.weight).whole == sharding.local(layer.weight).shape == (3, 2)
    assert sharding.sharded_like(layer.weight, torch.ones(3, 2)).sum().full_tensor() == 6
    layer(torch.ones(2))
    assert not sharding.is_sharded(layer.weight)
    sharding.reshard(layer)
    assert sharding.is_sharded(layer.weight)
    given = {"out": torch.empty(1, 2)}
    sharding.expanded(torch.ops.fsdp.chunk_cat.default, ([torch.ones(2)], 0, 1), given)
    assert given["out"].tolist() == [[1, 1]]


def test_zero_and_the_group(mesh):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    zero = ZeroRedundancyOptimizer(nn.Linear(2, 3).parameters(), torch.optim.Adam)
    assert type(sharding.worker_of(zero)) is torch.optim.Adam
    assert sharding.group_named(distributed.group.WORLD.group_name).size() == 1
    assert sharding.group_store().compare_set("a", "", "b") == b"b"


def test_is_faking():
    with torch._subclasses.FakeTensorMode():
        assert sharding.is_faking()
    assert not sharding.is_faking()


def test_graphs_compiled_and_their_draws():
    before = private.graphs_compiled()
    torch.compile(lambda x: x.cos().sin(), backend="eager")(torch.ones(1))
    assert private.graphs_compiled() == before + 1
    from torch._inductor import config

    with config.patch(fallback_random=False):
        private.draw_as_eager()
        assert config.fallback_random


def test_a_prepacked_transposed_convolution_gives_the_plain_one():
    layer, x = nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), torch.randn(2, 4, 5, 5)
    with torch.no_grad():
        torch.testing.assert_close(private.prepacked_transposed(layer)(x), layer(x))


def test_an_operator_can_be_faked_and_a_compiled_function_is_known():
    made = private.faked(torch.ops.aten.sum.dim_IntList, (torch.ones(2, 3), [1]), {})
    assert made.shape == (2,) and type(made).__name__ == "FakeTensor"
    assert private.is_compiled_function(torch.compile(lambda x: x))
    assert not private.is_compiled_function(torch.sin)


def test_switches_can_be_set_after_pytorchs_test_utilities_have_frozen_them():
    with versions.switches_thawed():
        torch.backends.disable_global_flags()
        with flags.using({"mkldnn.enabled": False}):
            assert not torch.backends.mkldnn.enabled
    assert torch.backends.mkldnn.enabled and not torch.backends.flags_frozen()


def test_the_arguments_of_an_autograd_function_can_be_swapped():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    twice = Twice.apply
    with versions.function_arguments_mapped(lambda args: (args[0] + 1,)):
        assert Twice.apply(torch.ones(())) == 4
        assert twice(torch.ones(())) == (4 if versions.VERSION < (2, 14) else 2)
    assert twice(torch.ones(())) == 2


def test_nnpack_and_the_global_hooks_can_be_read():
    with torch.backends.nnpack.flags(enabled=False):
        assert not private.nnpack_enabled()
    with nn.modules.module.register_module_forward_hook(print):
        assert any(print in hooks.values() for hooks in private.global_hooks().values())


def test_what_a_pipeline_and_a_pytree_are_known_by():
    pipelining = pytest.importorskip("torch.distributed.pipelining")
    for name in ("_prepare_forward_infra", "_prepare_backward_infra", "forward_one_chunk"):
        assert hasattr(pipelining.PipelineStage, name)
    assert torch.distributed._functional_collectives.AsyncCollectiveTensor.trigger_wait
    assert tuple in private.PYTREE_NODES

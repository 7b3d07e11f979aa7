"""Quantized candidates, from ONNX Runtime and torch.ao."""

import numpy as np
import onnx
import pytest
import torch
from following import of
from helpers import Apply, edited, finds, places, quiet, seq, undecided
from onnx import numpy_helper
from onnxruntime import quantization as ort
from torch import nn
from torch.ao import quantization as ao

import twinrun
from twinrun._backends.onnx.runtime import CPU
from twinrun._backends.onnx.saturation import saturates
from twinrun._dump import ROW, Grid
from twinrun._judge.quantized import factors, on_grid, quantizations

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.randn(4, 16, 32, generator=torch.Generator().manual_seed(0))


def layers():
    model = seq(a=nn.Linear(32, 64), act=nn.Tanh(), b=nn.Linear(64, 64), relu=nn.ReLU())
    model.b.weight.data *= torch.rand(64, 1) + 0.5
    model.head = nn.Linear(64, 10)
    return model


CASE = of(layers, X)


@pytest.fixture(autouse=True)
def exported(tmp_path, monkeypatch, request):
    if saturates(CPU) and "saturate" not in request.node.name:
        pytest.skip("ONNX Runtime's int8 is not sound on this processor")
    monkeypatch.chdir(tmp_path)
    torch.onnx.export(CASE.model().eval(), (X,), "f.onnx", dynamo=False, input_names=["x"])


def static(spread=1.0, x=X, **options):
    class Reader(ort.CalibrationDataReader):
        def __init__(self):
            self.batches = iter([{"x": spread * x.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    return lambda: ort.quantize_static("f.onnx", "q.onnx", Reader(), **options)


def in_four_bits():
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load("f.onnx"), block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, "q.onnx")


def dynamic(**options):
    return lambda: ort.quantize_dynamic("f.onnx", "q.onnx", **options)


SOUND = {
    "QDQ": static(),
    "QDQ by channel": static(per_channel=True),
    "a wide calibration": static(3),
    "a calibration that clips": static(0.6),
    "seven bits": static(reduce_range=True),
    "integer operators": static(quant_format=ort.QuantFormat.QOperator),
    "dynamic": dynamic(),
    "dynamic by channel": dynamic(per_channel=True, reduce_range=True),
    "four bits": in_four_bits,
}


def both(candidate="q.onnx"):
    """Check the quantized file against the float one, and against the PyTorch model."""
    return (
        twinrun.compare("f.onnx", candidate, inputs={"x": X.numpy()}),
        twinrun.compare(CASE, candidate, steps=1),
    )


@pytest.mark.parametrize("name", SOUND)
def test_sound_quantization_is_rounding(name):
    SOUND[name]()
    for report in (*both(), both("q.onnx+onnxruntime")[0]):
        assert report.verdict == "rounding" and "quantization-loss" in report.note_codes, str(
            report
        )


@pytest.mark.parametrize("name", ["dynamic", "QDQ"])
def test_sums_that_saturate_on_this_processor_are_named(name):
    SOUND[name]()
    report = both("q.onnx+onnxruntime")[0]
    assert (report.verdict == "diverged") == ("VNNI" in str(report)) == saturates(CPU), str(report)


@pytest.mark.parametrize("options", [{"reduce_range": True}, {"weight_type": ort.QuantType.QUInt8}])
def test_the_advice_against_sums_that_saturate_works(options):
    dynamic(**options)()
    assert [report.verdict for report in both()] == ["rounding"] * 2


def constant(ending, change):
    """Change one of the constants with which the layer `b` is quantized."""

    def edit(graph):
        found = [t for t in graph.initializer if "MatMul" in t.name and t.name.endswith(ending)]
        tensor = [t for t in found if not t.name.startswith("/")][1]
        tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), tensor.name))

    return edit


def other_axis(graph):
    nodes = [n for n in graph.node if n.op_type == "DequantizeLinear" and "::" in n.input[0]]
    nodes[1].attribute[0].i = 0


def coarse_output(graph):
    scale = next(t for t in graph.initializer if t.name == "/b/MatMul_output_0_scale")
    scale.CopyFrom(numpy_helper.from_array(40 * numpy_helper.to_array(scale), scale.name))


FAULTS = {
    "the axis": ("QDQ by channel", other_axis),
    "a scale": ("QDQ", constant("_scale", lambda scale: scale * np.float32(1.1))),
    "a zero point": ("dynamic", constant("_zero_point", lambda zero: zero + np.int8(8))),
    "the scales' order": ("dynamic by channel", constant("_scale", lambda scale: scale[::-1])),
    "an activation's scale": ("QDQ", coarse_output),
    "the packing order": ("four bits", constant("_Q4", lambda q: q >> 4 | q << 4)),
    "an integer operator's weights": ("integer operators", constant("_quantized", np.transpose)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_of_quantization_is_placed(name):
    SOUND[FAULTS[name][0]]()
    FAULTS[name][1]((model := onnx.load("q.onnx")).graph)
    onnx.save(model, "q.onnx")
    of_file, of_case = both()
    assert places(of_file) and places(of_file)[0][1].startswith(("/b/", "/relu/")), str(of_file)
    assert places(of_case) and places(of_case)[0][1] in ("b", "relu"), str(of_case)


def test_an_operators_settings_are_no_weights():
    image = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    model = seq(conv=nn.Conv2d(3, 8, 3), up=nn.Upsample(scale_factor=2, mode="bilinear"))
    torch.onnx.export(model, (image,), "f.onnx", dynamo=False, input_names=["x"])
    static(x=image)()
    quiet("f.onnx", "q.onnx", inputs={"x": image.numpy()})


IMAGE = torch.randn(4, 3, 12, 12, generator=torch.Generator().manual_seed(0))


def convolutions():
    model = seq(conv=nn.Conv2d(3, 16, 3), norm=nn.BatchNorm2d(16, momentum=1), relu=nn.ReLU())
    model.last = nn.Conv2d(16, 16, 3)
    model(torch.randn(4, 3, 12, 12) + 1)
    return model


@pytest.mark.parametrize(
    "quantize",
    [static(x=IMAGE), static(x=IMAGE, quant_format=ort.QuantFormat.QOperator), dynamic()],
    ids=["QDQ", "integer operators", "dynamic"],
)
def test_a_faintly_wrong_scale_is_placed_though_the_weight_is_renamed_and_folded(quantize):
    base = of(convolutions, IMAGE)
    torch.onnx.export(base.model().eval(), (IMAGE,), "f.onnx", dynamo=False, input_names=["x"])
    quantize()
    quiet(base, "q.onnx", steps=1)
    held = (model := onnx.load("q.onnx")).graph.initializer
    scale = next(t for t in held if t.name.startswith("onnx::Conv") and t.name.endswith("_scale"))
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * 1.03, scale.name))
    onnx.save(model, "q.onnx")
    assert places(twinrun.compare(base, "q.onnx", steps=1))[0][1] in ("conv", "norm", "relu")


@pytest.mark.parametrize("name", ["QDQ", "integer operators", "dynamic", "four bits"])
@pytest.mark.parametrize("lacks", ["bias", "column"])
def test_what_a_quantized_file_lacks_is_named_though_noise_hides_it(name, lacks):
    def faint(model):
        model.b.bias.data *= 0.02
        model.a.weight.data[0], model.a.bias.data[0] = 0, 0

    def lose(model):
        model.b.bias = None if lacks == "bias" else model.b.bias
        model.b.weight.data[:, 0] *= lacks != "column"

    base = edited(CASE, faint)
    torch.onnx.export(edited(base, lose).model(), (X,), "f.onnx", dynamo=False, input_names=["x"])
    SOUND[name]()
    undecided(base, "q.onnx", "b.bias" if lacks == "bias" else "b.weight", steps=1)


def test_a_faint_factor_in_four_bits():
    in_four_bits()
    constant("_scales", lambda scale: scale * np.float32(1.05))(
        (model := onnx.load("q.onnx")).graph
    )
    onnx.save(model, "q.onnx")
    assert [places(report) for report in both()] == [[("forward", "/b/MatMul")], [("forward", "b")]]


@pytest.mark.parametrize("name", ["four bits", "QDQ by channel", "dynamic"])
def test_a_matrix_of_another_checkpoint_that_is_nearer_than_the_noise(name):
    def drift(model):
        model.b.weight.data *= 1 + (0.03 if name == "four bits" else 0.01) * torch.randn(64, 64)

    torch.onnx.export(edited(CASE, drift).model(), (X,), "f.onnx", dynamo=False, input_names=["x"])
    SOUND[name]()
    undecided(CASE, "q.onnx", "b.weight", steps=1)


@pytest.mark.parametrize("name", ["QDQ", "integer operators"])
@pytest.mark.parametrize("offset", [1, 2], ids=["scale", "zero point"])
def test_an_activation_that_is_read_on_another_grid(name, offset):
    SOUND[name]()
    graph = (model := onnx.load("q.onnx")).graph
    held = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    written = "/b/MatMul_output_0_" + ("QuantizeLinear_Output" if name == "QDQ" else "quantized")
    reader = next(node for node in graph.node if written in node.input)
    at = [*reader.input].index(written) + offset
    old = held[reader.input[at]]
    new = np.asarray(old * 1.01 if offset == 1 else old + 1, old.dtype)
    graph.initializer.append(numpy_helper.from_array(new, "edited"))
    reader.input[at] = "edited"
    onnx.save(model, "q.onnx")
    of_file, of_case = both()
    assert places(of_file)[0][1].startswith(("/b/", "/relu/")), str(of_file)
    assert places(of_case)[0][1] in ("b", "relu"), str(of_case)
    assert offset == 2 or "read with" in str(of_case)


def test_another_eps_is_read_off_a_quantized_file():
    def normed(eps):
        return of(lambda: seq(a=nn.Linear(32, 32), norm=nn.LayerNorm(32, eps)), X)

    for eps, name in ((1e-5, "right.onnx"), (1e-6, "f.onnx")):
        torch.onnx.export(normed(eps).model(), (X,), name, dynamo=False, input_names=["x"])
    dynamic()()
    for reference in (normed(1e-5), "right.onnx"):
        assert twinrun.compare(reference, "q.onnx").findings[0].settings == ("eps 1e-05 -> 1e-06",)


def test_a_faint_bias_that_is_fused_into_the_product():
    def faint(model):
        model.b.bias.data *= 0.1

    torch.onnx.export(edited(CASE, faint).model(), (X,), "g.onnx", dynamo=False, input_names=["x"])
    ort.quant_pre_process("g.onnx", "f.onnx", skip_symbolic_shape=True)
    static()()
    quiet("g.onnx", "q.onnx", inputs={"x": X.numpy()})


def test_a_relu_that_a_clamp_has_taken_in():
    def layers():
        children = {"a": nn.Conv2d(3, 8, 3, padding=1), "b": nn.Conv2d(8, 8, 3)}
        return Apply(lambda self, x: self.b(self.a(x).relu() + x[:, :1]), **children)

    base = of(layers, IMAGE)
    torch.onnx.export(base.model(), (IMAGE,), "f.onnx", dynamo=False, input_names=["x"])
    static(x=IMAGE)()
    quiet(base, "q.onnx", steps=1)


def test_weights_that_cannot_be_paired_are_not_vouched_for():
    base = of(lambda: Apply(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(32, 16)), X)
    torch.onnx.export(base.model(), (X,), "f.onnx", dynamo=False, input_names=["x"])
    dynamic()()
    undecided(base, "q.onnx", "rnn", steps=1)


def by_torch(convert, *changes, base=CASE):
    return edited(of(lambda: convert(base.model().eval()), base.batch(0)[0]), *changes)


def test_dynamic_quantization_in_pytorch():
    def doubled(model):
        weight = model.b.weight()
        wrong = torch._make_per_tensor_quantized_tensor(
            weight.int_repr(), 1.2 * weight.q_scale(), 0
        )
        model.b.set_weight_bias(wrong, model.b.bias())

    assert "8-bit weights" in str(quiet(CASE, by_torch(ao.quantize_dynamic)))
    finds(CASE, by_torch(ao.quantize_dynamic, doubled), ("forward", "b"))


def test_static_quantization_of_fused_layers():
    def convert(model):
        model = ao.QuantWrapper(ao.fuse_modules(model, [["conv", "norm", "relu"]]))
        model.qconfig = ao.get_default_qconfig("x86")
        ao.prepare(model, inplace=True)(base.batch(0)[0])
        return ao.convert(model)

    def shifted(model):
        last = model.module.last
        last.set_weight_bias(last.weight(), last.bias() + 0.1)

    base = of(convolutions, IMAGE)
    quiet(base, by_torch(convert, base=base))
    finds(base, by_torch(convert, shifted, base=base), ("forward", "last"))
    faint = edited(base, lambda model: model.conv.weight.data.mul_(1.02))
    assert twinrun.compare(base, by_torch(convert, base=faint), steps=1).verdict != "rounding"


def test_a_quantized_model_that_trains_is_not_vouched_for():
    loss, quantized = lambda output, target: output.sum(), by_torch(ao.quantize_dynamic).model
    trains = of(quantized, X, loss=loss, optimizer=torch.optim.SGD)
    undecided(CASE, trains, "only infers")
    quiet(CASE, trains, ignore=["training"])


def test_an_outliers_rounding_is_no_factor_on_its_column():
    weight = np.random.default_rng(0).normal(0, 0.04, (384, 1536)).astype(np.float32)
    weight[7, :40] = np.linspace(1, 1.75, 40)
    rounded = on_grid(weight, Grid(7, ROW))
    rounded[7, :40] = weight[7, :40] + weight[7].max() / 63 / 2
    assert not factors(weight, rounded, on_grid(weight, Grid(7, ROW)), 0).size
    rounded[:, 99] *= 1.05
    assert factors(weight, rounded, on_grid(weight, Grid(7, ROW)), 0).size == 1


def test_a_file_may_lack_the_layer_behind_an_ignored_result():
    def model():
        def forward(self, x):
            return {"logits": (y := self.body(x)), "pooled": self.pooler(y)}

        return Apply(forward, body=layers(), pooler=nn.Linear(10, 10))

    torch.onnx.export(
        of(model, X).model().body.eval(), (X,), "f.onnx", dynamo=False, output_names=["logits"]
    )
    dynamic()()
    quiet(of(model, X), "q.onnx", steps=1, ignore=["output.pooled"])


def test_a_kernels_row_is_an_output_channel():
    kernel = np.random.default_rng(0).standard_normal((4, 16, 1, 1), np.float32)
    (made,) = quantizations(kernel, Grid(8, ROW))
    assert np.array_equal(made[..., 0, 0], on_grid(kernel[..., 0, 0], Grid(8, ROW)))

"""Model files whose weights differ where no batch reads them."""

import onnx
import pytest
import torch
from following import of
from helpers import Apply, edited, finds, places, quiet, seq, undecided
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import twinrun

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.randint(50, (4, 7), generator=torch.Generator().manual_seed(0))


def tagger():
    model = seq(table=nn.Embedding(100, 16), up=nn.Linear(16, 32), act=nn.ReLU())
    model.down = nn.Linear(32, 24)
    model.up.bias.data[:20] = -100
    return model


CASE = of(tagger, IDS)


@pytest.fixture
def export(tmp_path):
    def export(*changes, base=CASE, name="file.onnx", dtype=torch.float32):
        model = edited(base, *changes).model().eval().to(dtype)
        torch.onnx.export(model, (IDS,), tmp_path / name, dynamo=False, input_names=["x"])
        return tmp_path / name

    return export


def rows(start, end=None, factor=0.0):
    return lambda model: model.table.weight.data[start:end].mul_(factor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("change", "words"), [(rows(50), "rows 50 to 99"), (rows(77, 78, 1.01), "row 77")]
)
def test_the_rows_of_tokens_that_no_batch_has(export, dtype, change, words):
    quiet(CASE, export(dtype=dtype))
    report = finds(CASE, export(change, dtype=dtype), ("state", "table"))
    assert words in str(report)


def test_the_table_can_be_ignored(export):
    assert quiet(CASE, export(rows(50)), ignore=["table"]).note_codes == ("ignored",)


def test_two_files(export):
    right, inputs = export(name="right.onnx"), {"x": IDS.numpy()}
    quiet(right, export(), inputs=inputs)
    assert places(twinrun.compare(right, export(rows(50)), inputs=inputs)) == [
        ("state", "/table/Gather")
    ]
    quiet(right, export(rows(50)), inputs=inputs, ignore=["/table/Gather"])


def test_a_renamed_matrix_behind_dead_units(export):
    finds(CASE, export(lambda model: model.down.weight.data[:, 3].neg_()), ("state", "down"))
    finds(CASE, export(lambda model: model.down.weight.data[:, :20].neg_()), ("state", "down"))
    dead = edited(CASE, lambda model: model.up.bias.data.fill_(-100))
    undecided(dead, export(lambda model: model.down.weight.data.neg_(), base=dead), "down.weight")


def test_a_conversion_that_is_made_up_for_is_no_fault(export):
    def rescale(model):
        model.table.weight.data *= 1.25
        model.up.weight.data /= 1.25

    quiet(CASE, export(rescale))


def test_a_mask_may_be_clamped(export):
    def masked():
        model = Apply(lambda self, x: (self.net(x) + self.mask).softmax(-1), net=tagger())
        model.register_buffer("mask", torch.full((7, 24), -1e9).triu(1))
        return model

    model = onnx.load(path := export(base=(base := of(masked, IDS))))
    mask = next(tensor for tensor in model.graph.initializer if tensor.name == "mask")
    mask.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(mask).clip(-1e4), "mask"))
    onnx.save(model, path)
    quiet(base, path)


@pytest.mark.parametrize("length", [1, 7])
def test_the_order_of_an_lstms_gates_is_no_fault(tmp_path, length):
    x = torch.randn(length, 2, 16, generator=torch.Generator().manual_seed(0))
    base = of(lambda: Apply(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(16, 16)), x)
    torch.onnx.export(base.model(), (x,), tmp_path / "file.onnx", dynamo=False)
    quiet(base, tmp_path / "file.onnx")


def test_a_table_that_is_cut_short(export):
    def cut(model):
        model.table = nn.Embedding.from_pretrained(model.table.weight[:90])

    undecided(CASE, export(cut), "only 90 of its 100 rows")
    undecided(export(name="right.onnx"), export(cut), "only 90", inputs={"x": IDS.numpy()})


def test_positions_that_are_folded_for_one_length_are_no_short_table(export):
    def forward(self, x):
        return (self.net(x) + self.places.weight[:7])[:, 0]

    base = of(lambda: Apply(forward, net=tagger(), places=nn.Embedding(32, 24)), IDS)
    quiet(base, export(base=base))


def test_one_copy_of_a_tied_weight(export):
    def tied():
        model = seq(table=nn.Embedding(100, 16), head=nn.Linear(16, 100))
        model.head.weight = model.table.weight
        return model

    def untie(model):
        model.table.weight = nn.Parameter(model.table.weight.detach().clone())

    quiet(base := of(tied, IDS), export(untie, base=base))
    finds(base, export(untie, rows(90), base=base), ("state", "table"))
    files = export(base=base, name="right.onnx"), export(untie, rows(90, factor=50), base=base)
    assert twinrun.compare(*files, inputs={"x": IDS.numpy()}).verdict == "diverged"


def test_a_table_with_a_factor_folded_in(export):
    def forward(self, x):
        return nn.functional.embedding(x, self.table.weight * 4)

    base = of(lambda: Apply(forward, table=nn.Embedding(100, 16)), IDS)
    quiet(base, export(base=base))
    finds(base, export(rows(90), base=base), ("state", "table"))


CHOICES = {
    "a mask": lambda first, second, chosen: first + second * chosen,
    "where": lambda first, second, chosen: torch.where(chosen, second, first),
    "gather": lambda first, second, chosen: torch.stack([first, second]).gather(
        0, chosen.long().expand(1, *first.shape)
    ),
}


@pytest.mark.parametrize("choose", CHOICES.values(), ids=CHOICES)
def test_an_unchosen_expert_that_holds_anothers_weights(export, choose):
    def forward(self, x):
        x = self.table(x)
        self.unused(x)
        return choose(self.first(x), self.second(x), x[..., :1] > 100)

    def experts():
        layers = {name: nn.Linear(16, 16) for name in ("first", "second", "unused")}
        return Apply(forward, table=nn.Embedding(100, 16), **layers)

    def copy(model):
        model.second.load_state_dict(model.first.state_dict())

    quiet(base := of(experts, IDS), right := export(base=base, name="right.onnx"))
    undecided(base, export(copy, base=base), "second.weight")
    of_files = twinrun.compare(right, export(copy, base=base), inputs={"x": IDS.numpy()})
    assert of_files.verdict in ("diverged", "inconclusive") and "/second/MatMul" in str(of_files)


@pytest.mark.parametrize("choose", ["a mask", "where"])
def test_another_mask_value_that_no_batch_uses(export, choose):
    def masked(value):
        def forward(self, x):
            x = self.table(x)
            return CHOICES[choose](x, (x * 0 + 1) * value, x[..., :1] > 100).softmax(-1)

        return of(lambda: Apply(forward, table=nn.Embedding(100, 16)), IDS)

    right = export(base=masked(-1e9), name="right.onnx")
    quiet(right, export(base=masked(-1e4)), inputs={"x": IDS.numpy()})


def routed():
    def forward(self, x):
        x = self.table(x).flatten(0, 1)
        chosen, result = x[:, :2].argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = (chosen == number).nonzero()[:, 0]
            if torch.onnx.is_in_onnx_export() or len(rows):
                result = result.index_put((rows,), expert(x[rows]))
        return result

    experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
    return Apply(forward, table=nn.Embedding(100, 16), experts=experts)


def test_an_expert_that_is_never_called(export):
    def copy(model):
        model.experts[2].load_state_dict(model.experts[1].state_dict())

    quiet(base := of(routed, IDS), export(base=base))
    undecided(base, export(copy, base=base), "experts.2.weight")


def test_an_expert_that_is_never_called_in_a_quantized_file(export, tmp_path):
    def quantized(*changes):
        quantize_dynamic(export(*changes, base=base), tmp_path / "q.onnx", reduce_range=True)
        return tmp_path / "q.onnx"

    quiet(base := of(routed, IDS), quantized())
    other = quantized(lambda model: model.experts[2].weight.data.normal_())
    undecided(base, other, "experts.2.weight")


@pytest.mark.parametrize("choose", ["a mask", "where"])
def test_a_mask_makes_up_for_no_wrong_node_in_an_unchosen_expert(export, choose):
    def forward(self, x):
        x = self.table(x)
        return CHOICES[choose](x, self.second(x), x[..., :1] > 100)

    def experts():
        second = seq(up=nn.Linear(16, 16), act=nn.ReLU(), down=nn.Linear(16, 16))
        return Apply(forward, table=nn.Embedding(100, 16), second=second)

    right = export(base=(base := of(experts, IDS)), name="right.onnx")
    wrong = export(lambda model: setattr(model.second, "act", nn.Tanh()), base=base)
    (finding,) = twinrun.compare(right, wrong, inputs={"x": IDS.numpy()}).findings
    assert finding.where.startswith("/second/")

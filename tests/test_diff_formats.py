"""`twinrun diff` on narrow types, HDF5, Keras, Flax, GGUF and ONNX."""

import shutil
import sys
import zipfile
from pathlib import Path

import gguf
import h5py
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from diffing import SAMPLES, WEIGHT, answer, refusals, report
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import save_file
from torch import nn

pytestmark = [pytest.mark.usefixtures("write"), pytest.mark.filterwarnings("ignore")]
IDENTICAL = ("identical",)


@pytest.mark.parametrize(
    ("dtype", "codes", "values"),
    [
        (torch.float4_e2m1fn_x2, [0x21, 0xF4], [0.5, 1, 2, -6]),
        (torch.float8_e8m0fnu, [126, 130], [0.5, 8]),
    ],
)
def test_types_with_few_values(cli, dtype, codes, values):
    tensor = torch.tensor([codes], dtype=torch.uint8)
    save_file({"w": tensor.view(dtype)}, "a.safetensors")
    torch.save({"w": tensor.view(dtype)}, "a.pt")
    assert answer(cli, "a.safetensors", "a.pt") == IDENTICAL
    torch.save({"w": (tensor + torch.tensor([1, 0], dtype=torch.uint8)).view(dtype)}, "next.pt")
    assert answer(cli, "a.safetensors", "next.pt") == ("diverged", "")
    for factor, verdict in ((1, "rounding"), (1.1, "rounding"), (4, "diverged"), (0.2, "diverged")):
        np.savez("wide.npz", w=np.float32([values]) * factor)
        assert answer(cli, "wide.npz", "a.pt")[0] == answer(cli, "a.pt", "wide.npz")[0] == verdict


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_numpy_files_of_types_that_numpy_lacks(cli, name):
    array = WEIGHT.astype(getattr(ml_dtypes, name))
    save_file({"w": torch.tensor(WEIGHT).to(getattr(torch, name))}, "a.safetensors")
    np.savez_compressed("a.npz", w=array), np.save("a.npy", array), np.savez("b.npz", w=array[::-1])
    assert answer(cli, "a.safetensors", "a.npz") == answer(cli, "a.npy", "a.npz") == IDENTICAL
    assert (
        answer(cli, "a.safetensors", "b.npz") == answer(cli, "a.npz", "b.npz") == ("diverged", "")
    )
    np.save("wide.npy", WEIGHT)
    is_lost = name == "float8_e4m3fn"
    assert answer(cli, "a.npz", "wide.npy") == (("inconclusive", "w") if is_lost else ("rounding",))


def test_a_dict_that_numpy_saved(cli):
    np.save("a.npy", {"fc": {"w": WEIGHT}})
    np.savez("a.npz", **{"fc.w": WEIGHT}), np.savez("b.npz", fc={"w": WEIGHT + 1})
    assert answer(cli, "a.npy", "a.npz") == IDENTICAL
    assert answer(cli, "a.npy", "b.npz") == ("diverged", "fc")


def test_the_metadata_of_safetensors(cli):
    def against(metadata):
        save_file({"w": torch.ones(2)}, "b", metadata)
        return answer(cli, "a", "b")

    usual = {"format": "pt", "note": "first", "lora": '{"alpha": 8, "rank": 4}'}
    save_file({"w": torch.ones(2)}, "a", usual)
    assert against(None) == against({"format": "np"}) == IDENTICAL
    assert against({"format": "np", "note": "second", "lora": '{"rank":4,"alpha":8}'}) == IDENTICAL
    assert against(usual | {"lora": '{"alpha": 9, "rank": 4}'}) == ("diverged", "__metadata__.lora")
    assert against(usual | {"scale": "2"}) == ("inconclusive", "__metadata__.scale")


def soft(file, d):
    file["link"] = h5py.SoftLink(f"/w{d}")


def hard(file, d):
    file["x/link"] = file[f"w{d}"]


def external(file, d):
    with h5py.File(Path(file.filename).with_name("data"), "w") as other:
        other["group/w"] = WEIGHT + d
    file["link"] = h5py.ExternalLink("data", "/group")


def virtual(file, d):
    external(file, d)
    del file["link"]
    layout = h5py.VirtualLayout(WEIGHT.shape, "f4")
    layout[:] = h5py.VirtualSource("data", "group/w", WEIGHT.shape)
    file.create_virtual_dataset("link/w", layout)


def raw(file, d):
    (WEIGHT + d).tofile(Path(file.filename).with_name("data"))
    file.create_dataset("link/w", WEIGHT.shape, "f4", external=[("data", 0, WEIGHT.nbytes)])


def circle(file, d):
    group = file.create_group("x")
    group["up"] = group if d else file["/"]


def ragged(file, d):
    file.create_dataset("x/rows", (2,), h5py.vlen_dtype("i4"))[1] = [1, 2, d]


def scales(file, d):
    file[f"w{d}"].make_scale()
    file[f"w{1 - d}"].make_scale()
    file.create_dataset("x/y", data=WEIGHT).dims[0].attach_scale(file[f"w{d}"])


CHANGES = {
    soft: "",
    hard: "x",
    external: "link",
    virtual: "link",
    raw: "link",
    circle: "x",
    ragged: "x",
    scales: "x.y",
    lambda file, d: file["w0"].attrs.create("scale", 1.0 + d): "w0",
    lambda file, d: file.attrs.create("names", ["a", str(d)]): "",
    lambda file, d: file.create_dataset("x/text", data=f"text {d}"): "x",
    lambda file, d: file.create_dataset("x/to", data=file[f"w{d}"].ref): "x",
}


def hdf5(folder, change, d):
    Path(folder).mkdir(exist_ok=True)
    with h5py.File(f"{folder}/m.h5", "w") as file:
        file["w0"], file["w1"] = WEIGHT, WEIGHT + 1
        file.attrs["created"] = f"2025-01-0{len(folder)}"
        change(file, d)
    return f"{folder}/m.h5"


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_all_of_an_hdf5_file(cli, change):
    first = hdf5("a", change, 0)
    assert answer(cli, first, hdf5("same", change, 0)) == answer(cli, "a", "same") == IDENTICAL
    verdict, *places = answer(cli, first, hdf5("b", change, 1))
    assert verdict == "diverged" and CHANGES[change] in places


@pytest.mark.parametrize("change", [external, virtual, raw])
def test_a_missing_file_is_not_sought_in_the_working_folder(cli, change):
    first, second = hdf5("a", change, 0), hdf5("b", change, 1)
    assert "would overwrite" in cli("diff", first, second, "--json", "b/data").stderr
    Path("a/data").rename("data"), Path("b/data").unlink()
    verdict, name = answer(cli, first, second)
    assert verdict == "inconclusive" and name.startswith("link")
    assert answer(cli, first, second, "--ignore", name) == IDENTICAL


def test_what_only_one_hdf5_file_has(cli):
    bare = hdf5("a", lambda file, d: None, 0)
    np.savez("a.npz", w0=WEIGHT, w1=WEIGHT + 1)
    scaled = hdf5("b", lambda file, d: file["w0"].attrs.create("scale", 2), 0)
    assert answer(cli, bare, scaled) == ("inconclusive", "w0/@scale")
    assert answer(cli, "a.npz", scaled) == IDENTICAL
    broken = hdf5("c", soft, 7)
    assert answer(cli, bare, broken) == ("inconclusive", "link")
    assert answer(cli, broken, broken) == IDENTICAL


def test_a_filter_that_h5py_lacks(cli):
    def packed(file, d):
        options = {"chunks": (2,), "compression": 32015, "allow_unknown_filter": True}
        file.create_dataset("z", (2,), "f4", **options).id.write_direct_chunk((0,), bytes([d] * 5))

    assert answer(cli, hdf5("a", packed, 0), hdf5("same", packed, 0)) == IDENTICAL
    assert answer(cli, "a", hdf5("b", packed, 1)) == ("inconclusive", "z")


def test_keras(cli):
    first = SAMPLES / "first.keras"
    assert answer(cli, first, SAMPLES / "second.keras") == IDENTICAL
    assert answer(cli, first, SAMPLES / "keras_shards") == IDENTICAL
    (finding,) = report(cli, first, SAMPLES / "gelu.keras")["findings"]
    assert "activation is gelu, and the reference's relu" in finding["details"][0]
    with zipfile.ZipFile(first) as archive:
        archive.extractall("unzipped")
    with h5py.File("unzipped/model.weights.h5", "r+") as file:
        np.savez("plain.npz", kernel=file["layers/dense/vars/0"])
        file["layers/dense/vars/0"][0, 0] = 1
    shutil.make_archive("changed", "zip", "unzipped")
    assert answer(cli, first, "changed.zip") == ("diverged", "layers.dense.vars")
    assert answer(cli, first, "plain.npz")[0] == "inconclusive"


@pytest.mark.parametrize("name", ["flax.msgpack", "flax_chunked"])
def test_flax(cli, name):
    weight = torch.tensor(WEIGHT).bfloat16()
    for d, expected in ((0, IDENTICAL), (1, ("diverged", "params", ""))):
        torch.save({"params": {"w": weight + d}, "step": 3 + d, "lr": np.float32(0.5)}, "b.pt")
        assert answer(cli, SAMPLES / name, "b.pt") == expected


ROWS = np.random.default_rng(0).standard_normal((4, 64), np.float32)
KINDS = gguf.GGMLQuantizationType


def gguf_file(name, kind=KINDS.Q8_0, d=0, eps=1e-5, token="b", **options):
    writer = gguf.GGUFWriter(name, "llama", **options)
    writer.add_name(name)
    writer.add_layer_norm_rms_eps(eps)
    writer.add_token_list(["a", token, b"\xff"])
    writer.add_tensor("norm.weight", WEIGHT)
    writer.add_tensor("blk.0.weight", gguf.quantize(ROWS + d, kind), raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return name


def test_gguf(cli):
    first = gguf_file("a.gguf")
    assert answer(cli, first, gguf_file("same.gguf")) == IDENTICAL
    found = report(cli, first, gguf_file("b.gguf", d=1))
    assert "plus a constant" in found["findings"][0]["pattern"]
    assert answer(cli, first, gguf_file("b.gguf", eps=1e-6)) == ("diverged", "llama.attention")
    assert answer(cli, first, gguf_file("b.gguf", token="c")) == ("diverged", "tokenizer.ggml")
    wide = gguf_file("wide.gguf", KINDS.F32)
    assert answer(cli, wide, first) == ("inconclusive", "blk.0.weight")
    for kind in (KINDS.F16, KINDS.BF16):
        assert answer(cli, wide, gguf_file("b.gguf", kind)) == ("rounding",)
    assert (
        answer(cli, wide, gguf_file("b.gguf", KINDS.F32, endianess=gguf.GGUFEndian.BIG))
        == IDENTICAL
    )
    values = gguf.dequantize(gguf.quantize(ROWS, KINDS.Q8_0), KINDS.Q8_0)
    np.savez("a.npz", **{"norm.weight": WEIGHT, "blk.0.weight": values})
    assert answer(cli, "a.npz", first) == IDENTICAL
    np.savez("a.npz", **{"norm.weight": WEIGHT, "layers.0.weight": values})
    assert answer(cli, "a.npz", first) == ("inconclusive", "layers.0.weight", "blk.0.weight")


def test_gguf_in_shards(cli):
    Path("split").mkdir()
    gguf_file("split/model.gguf", split_max_tensors=1)
    assert len([*Path("split").iterdir()]) == 2
    assert answer(cli, gguf_file("a.gguf"), "split") == IDENTICAL
    first, second = sorted(Path("split").iterdir())
    assert answer(cli, gguf_file("b.gguf", d=1), first) == ("diverged", "blk.0")
    second.unlink()
    assert "one of 2 shards" in cli("diff", "a.gguf", str(first)).stderr


def onnx_file(
    name, *, weight=0, constant=0, inner=0, alpha=0.1, operator="Add", hidden="h", **saving
):
    def tensor(key, d):
        return numpy_helper.from_array(WEIGHT + d, key)

    def value(key, kind=TensorProto.FLOAT, shape=WEIGHT.shape):
        return helper.make_tensor_value_info(key, kind, shape)

    def branch(key, d):
        node = helper.make_node("Mul", [hidden, f"{key}.w"], [key])
        return helper.make_graph([node], key, [], [value(key)], [tensor(f"{key}.w", d)])

    nodes = [
        helper.make_node("Constant", [], ["table.c"], value=tensor("", constant)),
        helper.make_node("Sum", ["x", "fc.w", "table.c"], ["sum"], name=hidden),
        helper.make_node("LeakyRelu", ["sum"], ["relu"], alpha=alpha),
        helper.make_node(operator, ["relu", "x"], [hidden]),
        helper.make_node(
            "If", ["flag"], ["y"], then_branch=branch("then", inner), else_branch=branch("else", 0)
        ),
    ]
    codes = numpy_helper.from_array(np.arange(5).astype(ml_dtypes.int4), "codes")
    inputs = [value("x"), value("flag", TensorProto.BOOL, ())]
    graph = helper.make_graph(nodes, name, inputs, [value("y")], [tensor("fc.w", weight), codes])
    onnx.checker.check_model(built := helper.make_model(graph, producer_name=name))
    Path(name).parent.mkdir(exist_ok=True)
    onnx.save(built, name, **saving)
    return name


OUTSIDE = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}


@pytest.mark.parametrize("saving", [{}, OUTSIDE], ids=["inside", "external data"])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"hidden": "renamed"}, IDENTICAL),
        ({"weight": 1}, ("diverged", "fc")),
        ({"constant": 1}, ("diverged", "table")),
        ({"inner": 1}, ("diverged", "then")),
        ({"alpha": 0.2}, ("diverged", "graph.LeakyRelu_0")),
        ({"operator": "Sub"}, ("inconclusive", "graph")),
        ({"operator": "Sub", "weight": 1}, ("diverged", "fc")),
    ],
)
def test_onnx(cli, saving, change, expected):
    first, second = onnx_file("a/m.onnx"), onnx_file("b/m.onnx", **change, **saving)
    assert answer(cli, first, second) == answer(cli, "a", "b") == expected


def test_the_external_data_of_onnx(cli):
    first, second = onnx_file("a/m.onnx"), onnx_file("b/m.onnx", location="weights", **OUTSIDE)
    before = Path("b/weights").read_bytes()
    assert "would overwrite" in cli("diff", first, second, "--json", "b/weights").stderr
    assert Path("b/weights").read_bytes() == before
    Path("b/weights").rename("blob")
    assert "b/weights, which is missing" in cli("diff", first, second).stderr
    Path("b/weights").symlink_to("../blob")  # as in a hub's cache
    assert answer(cli, first, second) == IDENTICAL
    Path(second).write_bytes(Path(second).read_bytes().replace(b"weights", b"../blob"))
    assert "no file in its own folder" in cli("diff", first, second).stderr


def test_an_export_against_its_state_dict(cli):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)).eval()
    model[1].running_var += 1
    for name, part in (("conv", model[:1]), ("folded", model)):
        torch.onnx.export(part, (torch.ones(1, 2, 3),), f"{name}.onnx", dynamo=False)
        torch.save(part.state_dict(), f"{name}.pt")
    assert answer(cli, "conv.pt", "conv.onnx") == IDENTICAL
    assert answer(cli, "folded.pt", "folded.onnx")[0] == "inconclusive"
    model[0].bias.data += 1
    torch.save(model[:1].state_dict(), "conv.pt")
    assert answer(cli, "conv.pt", "conv.onnx") == ("diverged", "0")


FILES = {
    "gguf": gguf_file,
    "onnx": onnx_file,
    "msgpack": lambda name: shutil.copy(SAMPLES / "flax_chunked", name),
    "h5py": lambda name: shutil.copy(SAMPLES / "first.keras", name),
}


@pytest.mark.parametrize("package", FILES)
def test_a_missing_library(cli, monkeypatch, package):
    for folder in "ab":
        Path(folder).mkdir()
        np.savez(f"{folder}/model.npz", w=WEIGHT)
    shutil.copy(FILES[package]("a/extra"), "b/extra")
    monkeypatch.setitem(sys.modules, package, None)
    done = cli("diff", "a/extra", "b/extra")
    assert done.returncode == 2 and f"`pip install {package}`" in done.stderr
    assert answer(cli, "a", "b") == IDENTICAL
    with open("b/extra", "ab") as file:
        file.write(b"\0")
    found = report(cli, "a", "b")
    assert found["verdict"] == "inconclusive" and f"`pip install {package}`" in found["reason"]


@pytest.mark.parametrize("package", ["gguf", "onnx", "msgpack"])
def test_fuzzed_files_are_read_or_refused(cli, package):
    shutil.copy(FILES[package]("a.data"), "b.data")
    assert refusals(cli, Path("b.data"), "a.data", "b.data")


def test_an_npz_whose_checksum_is_wrong(cli):
    np.savez("a.npz", w=np.full(1 << 15, 7, "u8"))
    content = bytearray(Path("a.npz").read_bytes())
    content[-1000] ^= 1
    Path("b.npz").write_bytes(content)
    assert "the checksum of w.npy is wrong" in cli("diff", "a.npz", "b.npz").stderr

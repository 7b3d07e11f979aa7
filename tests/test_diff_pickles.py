"""`twinrun diff` on all that is pickled: it reads each as data, and runs none."""

import argparse
import collections
import dataclasses
import datetime
import enum
import io
import pickle
import pickletools
import shutil
import tracemalloc
import zipfile
from functools import partial
from pathlib import Path

import cloudpickle
import ml_dtypes
import numpy as np
import pytest
import torch
from diffing import SAMPLES, WEIGHT, answer, refusals, report
from safetensors.torch import save_file
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.testing._internal.two_tensor import TwoTensor

pytestmark = [pytest.mark.usefixtures("write"), pytest.mark.filterwarnings("ignore")]
IDENTICAL = ("identical",)


class Config(dict):
    pass


class History(list):
    pass


class Tagged(torch.Tensor):
    pass


class Mode(enum.Enum):
    A, B = "a", "b"


@dataclasses.dataclass(slots=True)
class Slots:
    lr: float

    def __getstate__(self):
        return None, {"lr": self.lr}


Pair = collections.namedtuple("Pair", "first second")


def with_attribute(value, **attributes):
    vars(value).update(attributes)
    return value


def ones(d, dtype=None):
    return (torch.ones(2, 4) + d).to(dtype)


def cycle(d):
    first, second = argparse.Namespace(), argparse.Namespace(lr=d)
    first.next, second.next = second, first
    return [first, second]


def per_channel(d):
    scales = torch.tensor([0.5, 0.25 + d / 8])
    return torch.quantize_per_channel(ones(0) / 3, scales, torch.tensor([0, 1]), 0, torch.qint8)


# Each gives a value for d = 0, and another for d = 1.
KINDS = {
    "defaultdict": lambda d: collections.defaultdict(list, loss=[1.0 + d]),
    "dict subclass": lambda d: Config(lr=d),
    "its attribute": lambda d: with_attribute(Config(lr=1), scale=d),
    "list subclass": lambda d: History([1, d]),
    "counter": lambda d: collections.Counter(a=1 + d),
    "deque": lambda d: collections.deque([1.0, d]),
    "its length": lambda d: collections.deque([1.0], 4 + d),
    "set": lambda d: {"a", "b", str(d)},
    "named tuple": lambda d: Pair(1, ones(d)),
    "namespace": lambda d: argparse.Namespace(lr=d),
    "slots": lambda d: Slots(d),
    "enum": lambda d: [*Mode][d],
    "key that is an object": lambda d: {[*Mode][d]: 1},
    "function": lambda d: (torch.relu, torch.tanh)[d],
    "partial": lambda d: partial(torch.add, alpha=d),
    "type": lambda d: (torch.float16, torch.bfloat16)[d],
    "path": lambda d: Path(f"data/{d}"),
    "day": lambda d: datetime.date(2020, 1, 1 + d),
    "cycle": cycle,
    "bytes": lambda d: b"\0" * (1 + d),
    "long bytes": lambda d: bytes(1 << 16) + bytes([d]),
    "buffer": lambda d: io.BytesIO(bytes([d])),
    "long integer": lambda d: [2**80 + d, 0.5],
    "complex": lambda d: 1j + d,
    "text array": lambda d: np.array(["cat", "dog" + "s" * d]),
    "text of any length": lambda d: np.array(["a", str(d)], np.dtypes.StringDType()),
    "object array": lambda d: np.array([{"a": d}, None], object),
    "records": lambda d: np.array([(1, (2.0, d))], [("a", "i4"), ("b", "f4", 2)]),
    "dates": lambda d: np.array([d], "M8[s]"),
    "masked array": lambda d: np.ma.array([1, 2], mask=[0, d]),
    "numpy scalars": lambda d: [np.float32(1), np.int64(d)],
    "numpy generator": np.random.default_rng,
    "torch generator": lambda d: torch.Generator().manual_seed(d),
    "tensor subclass": lambda d: ones(d).as_subclass(Tagged),
    "tensor's attribute": lambda d: with_attribute(ones(0), scale=d),
    "parameter's attribute": lambda d: with_attribute(nn.Parameter(ones(0)), scale=d),
    "wrapper subclass": lambda d: TwoTensor(ones(0), ones(d)),
    "conjugate": lambda d: (ones(0) * 1j).conj() if d else ones(0) * 1j,
    "quantized": per_channel,
    "sparse": lambda d: ones(d).to_sparse(),
    "huge sparse": lambda d: torch.sparse_coo_tensor([[0], [d]], [1.0], (10**6, 10**6)),
    "nested": lambda d: torch.nested.nested_tensor([ones(0), ones(d)[:1]]),
}


def dump(value, name, protocol=None):
    Path(name).write_bytes(pickle.dumps(value, protocol))


WRITERS = {
    "zip": torch.save,
    "legacy": partial(torch.save, _use_new_zipfile_serialization=False),
    "protocol 5": partial(torch.save, pickle_protocol=5),
    "plain": dump,
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_object_is_compared(cli, kind):
    for name, save in WRITERS.items():
        save({"w": ones(0), "x": KINDS[kind](0)}, name)
    torch.save({"w": ones(0), "x": KINDS[kind](1)}, "other")
    for name in [*WRITERS][1:]:
        assert answer(cli, "zip", name) == IDENTICAL, name
    findings = report(cli, "plain", "other")["findings"]
    assert findings and {own["tensor"].partition(".")[0] for own in findings} == {"x"}


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("writer", ["zip", "legacy", "plain"])
def test_any_protocol(cli, protocol, writer):
    option = {"protocol" if writer == "plain" else "pickle_protocol": protocol}
    kinds = ("dict subclass", "namespace", "set", "text array", "bytes", "list subclass")
    for name, d in (("a", 0), ("b", 1)):
        content = {"w": ones(d), "x": [KINDS[kind](0) for kind in kinds]}
        WRITERS[writer](content, name, **option)
    torch.save(content, "usual")
    assert answer(cli, "b", "usual") == IDENTICAL
    assert answer(cli, "a", "usual") == ("diverged", "")


@pytest.mark.parametrize("writer", WRITERS)
def test_values_are_those_that_the_library_loads(cli, writer):
    base = torch.randn(6, 8, generator=torch.manual_seed(0))
    types = "bool int8 int16 int32 uint16 uint64 float64 bfloat16 float8_e5m2 complex64"
    tensors = {
        "slice": base[1:5:2, 3:],
        "transposed": base.T,
        "broadcast": base[0].expand(3, 8),
        "scalar": base[2, 3],
        "negated": base._neg_view(),
        "large": base.repeat(80, 10),
        "sparse": base.relu().to_sparse_csr(),
        "blocks": base.relu().to_sparse_bsc((2, 2)),
        "per tensor": torch.quantize_per_tensor(base, 0.125, 3, torch.quint8),
        "per channel": per_channel(1),
        **{name: base.abs().to(getattr(torch, name)) for name in types.split()},
    }
    arrays = {
        "fortran": np.asfortranarray(WEIGHT),
        "permuted": WEIGHT.reshape(5, 2, 2).transpose(1, 0, 2),
        "swapped": WEIGHT.astype(">f4"),
        "large array": np.tile(WEIGHT, (100, 20)),
    }
    WRITERS[writer](tensors | arrays | {"narrow": WEIGHT.astype(ml_dtypes.bfloat16)}, "b")
    plain = {k: t.dequantize() if t.is_quantized else t.to_dense() for k, t in tensors.items()}
    plain |= {key: torch.tensor(array.astype("f4")) for key, array in arrays.items()}
    plain["narrow"] = torch.tensor(WEIGHT).bfloat16()
    save_file({key: t.resolve_neg().contiguous().clone() for key, t in plain.items()}, "a")
    found = report(cli, "a", "b")
    assert (found["verdict"], found["coverage"]["tensors"]) == ("identical", len(plain))


def test_an_archive_that_was_zipped_again(cli):
    torch.save({"w": ones(0)}, "a.pt")
    with zipfile.ZipFile("a.pt") as old, zipfile.ZipFile("b.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert answer(cli, "a.pt", "b.pt") == IDENTICAL


def test_several_saves_in_one_file(cli):
    for writer in ("legacy", "zip"):
        for name, d in (("a", 0), ("b", 1)):
            with open(f"{name}.{writer}", "wb") as file:
                for own in (0, d, 0):
                    WRITERS[writer]({"w": ones(own)}, file)
    assert answer(cli, "a.legacy", "b.legacy") == ("diverged", "1")
    done = cli("diff", "a.zip", "b.zip")
    assert done.returncode == 2 and "several archives" in done.stderr


def test_a_plain_pickle_stays_out_of_memory(cli):
    for protocol in (4, 5):
        dump({str(n): np.ones(1 << 19) for n in range(8)}, f"{protocol}.pkl", protocol)
    assert answer(cli, "4.pkl", "5.pkl") == IDENTICAL
    tracemalloc.start()
    cli("diff", "4.pkl", "5.pkl")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


def test_other_libraries_objects(cli):
    torch.save({"config": {"lr": 0.5, "net": {"sizes": [5, 4]}}}, "plain.pt")
    assert answer(cli, "plain.pt", SAMPLES / "omegaconf.pt") == IDENTICAL
    assert answer(cli, SAMPLES / "flax.msgpack", SAMPLES / "jax.pkl") == IDENTICAL


class Touch:
    def __reduce__(self):
        return shutil.copy, (__file__, "touched")


def replace_member(name, ending, content):
    with zipfile.ZipFile(name) as archive:
        members = {own: archive.read(own) for own in archive.namelist()}
    with zipfile.ZipFile(name, "w") as archive:
        for own, old in members.items():
            archive.writestr(own, content if own.endswith(ending) else old)


def trap_in_torchscript(member, name):
    torch.jit.script(nn.Linear(1, 1)).save(name)
    replace_member(name, member, pickle.dumps((Touch(),), 2))


def trap_in_metadata(name):
    dcp.save({"w": ones(0)}, checkpoint_id=name)
    metadata = dcp.FileSystemReader(name).read_metadata()
    metadata.storage_meta = Touch()
    dump(metadata, f"{name}/.metadata")


class StorageWithTrap:
    def __reduce__(self):
        return torch.storage._load_from_bytes, (pickle.dumps(Touch()),)


TRAPS = {
    **{name: partial(save, {"w": ones(0), "trap": Touch()}) for name, save in WRITERS.items()},
    "protocol 0": partial(dump, Touch(), protocol=0),
    "old instruction": lambda name: Path(name).write_bytes(b"(S'touched'\nios\nmkdir\n."),
    "embedded": partial(dump, StorageWithTrap()),
    "b.pdparams": partial(dump, {"StructuredToParameterName@@": {}, "w": Touch()}),
    "b.npy": lambda name: np.save(name, np.array(Touch())),
    "b.npz": lambda name: np.savez(name, trap=np.array([Touch()])),
    "torchscript": partial(trap_in_torchscript, "/data.pkl"),
    "its constants": partial(trap_in_torchscript, "/constants.pkl"),
    "distributed": lambda name: dcp.save({"trap": Touch()}, checkpoint_id=name),
    "its metadata": trap_in_metadata,
}


@pytest.mark.parametrize("name", TRAPS)
def test_no_code_in_a_file_is_run(cli, name):
    TRAPS[name](name)
    assert answer(cli, name, name) == IDENTICAL
    assert not Path("touched").exists()


def test_the_trap_is_live_and_no_module_is_imported(cli):
    Path("planted.py").write_text("open('imported', 'w').close()")
    Path("b.pkl").write_bytes(b"cplanted\nthing\n(tR.")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(".")
        assert answer(cli, "b.pkl", "b.pkl") == IDENTICAL
    assert not Path("imported").exists()
    pickle.loads(pickle.dumps(Touch()))
    assert Path("touched").exists()


def test_stored_bytes_are_never_taken_for_pointers(cli):
    torch.save({"w": ones(0).to(torch.uint64)}, "a", _use_new_zipfile_serialization=False)
    Path("b").write_bytes(Path("a").read_bytes().replace(b"uint64", b"object"))
    assert answer(cli, "a", "b") == ("inconclusive", "w")


def test_the_unpickler_has_no_instruction_that_was_not_thought_of():
    """One that a later Python adds might call something."""
    assert len(pickletools.opcodes) == len(pickle._Unpickler.dispatch) == 68


class Hostile(nn.Module):
    def forward(self, x):
        return x

    @torch.jit.export
    def __getstate__(self) -> tuple[torch.Tensor, bool]:
        return torch.ones(2), self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]):
        self.training = state[1]
        raise RuntimeError("it ran")


def test_the_setstate_of_torchscript_is_not_run(cli):
    torch.jit.script(Hostile()).save("a.pt")
    with pytest.raises(Exception, match="it ran"):
        torch.jit.load("a.pt")
    assert answer(cli, "a.pt", "a.pt") == IDENTICAL


def test_pickled_code_is_equal_or_unseen(cli):
    def save(name, factor):
        torch.save({"w": ones(0), "schedule": lambda step: step * factor}, name, cloudpickle)

    save("a", 1), save("same", 1), save("b", 2)
    assert answer(cli, "a", "same") == IDENTICAL
    assert answer(cli, "a", "b") == ("inconclusive", "__calls__")
    assert "--ignore __calls__" in report(cli, "a", "b")["reason"]
    assert answer(cli, "a", "b", "--ignore", "__calls__") == IDENTICAL


def test_tensors_whose_values_the_file_lacks(cli):
    torch.save({"v": ones(0), "w": ones(0)}, "plain")
    torch.save({"v": ones(0), "w": ones(0).to("meta")}, "meta")
    torch.save({"v": ones(0), "w": TwoTensor(ones(0), ones(0))}, "wrapped")
    coarse = torch.quantize_per_tensor(ones(0), 0.3, 0, torch.qint8)
    torch.save({"v": ones(0), "w": coarse}, "quantized")
    for pair in ("meta meta", "plain meta", "plain wrapped", "plain quantized"):
        assert answer(cli, *pair.split()) == ("inconclusive", "w")
    torch.save({"v": ones(1), "w": ones(0)}, "other")
    found = report(cli, "meta", "other")
    assert found["verdict"] == "diverged" and found["coverage"]["unseen"] == ["w"]


def model(eps=1e-5, activation=nn.Tanh, d=0):
    torch.manual_seed(0)
    built = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4, eps), activation(), nn.LayerNorm(4))
    built[0].weight.data[0, 0] += d
    return built.eval()


def test_a_whole_model_is_more_than_its_weights(cli):
    def against(other):
        torch.save(other, "b.pt")
        return answer(cli, "a.pt", "b.pt")

    def hooked(**options):
        built = model(**options)
        built[0].register_forward_hook(print)
        built[0].register_buffer("table", ones(0), persistent=False)
        return built

    torch.save(hooked(), "a.pt")
    assert against(hooked()) == against(hooked().state_dict()) == IDENTICAL
    assert against(hooked(eps=1e-6)) == ("diverged", "1")
    assert against(hooked(activation=nn.Sigmoid)) == ("inconclusive", "2.__class__")
    assert against(model())[0] == "inconclusive"
    assert against(hooked()[0].state_dict()) == ("diverged", "0", "1", "3", "")
    assert against(torch.fx.symbolic_trace(model(d=1))) == ("diverged", "0")


def test_torchscript(cli):
    def script(name, *, traced=False, frozen=False, **options):
        built = model(**options)
        built = torch.jit.trace(built, ones(0)) if traced else torch.jit.script(built)
        (torch.jit.freeze(built) if frozen else built).save(name)
        return name

    torch.save(model().state_dict(), "state.pt")
    for way in ({}, {"traced": True}):
        first = script("a.pt", **way)
        assert answer(cli, first, script("b.pt", **way)) == IDENTICAL
        assert answer(cli, first, "state.pt") == IDENTICAL
        assert answer(cli, first, script("b.pt", d=1, **way)) == ("diverged", "0")
        assert answer(cli, first, script("b.pt", eps=1e-6, **way)) == ("inconclusive", "code")
    frozen = script("a.pt", frozen=True)
    assert answer(cli, frozen, script("b.pt", frozen=True, d=1)) == ("diverged", "CONSTANTS")
    assert answer(cli, frozen, "state.pt")[0] == "inconclusive"


def test_a_distributed_checkpoint(cli):
    for name, d in (("a", 0), ("b", 1)):
        state = {"model": model(d=d).state_dict(), "optimizer": {"lr": 0.1 + d}}
        dcp.save(state, checkpoint_id=name)
    torch.save(state, "b.pt")
    torch.save(state["model"], "bare.pt")
    assert answer(cli, "b", "b.pt") == answer(cli, "b", "bare.pt") == IDENTICAL
    for ending in ("", "/.metadata"):
        assert answer(cli, "a" + ending, "b" + ending) == ("diverged", "model.0", "optimizer")
    assert "name the folder" in cli("diff", "a/__0_0.distcp", "b/__0_0.distcp").stderr


@pytest.mark.parametrize("name", ["two_ranks", "two_ranks_apart"])
def test_shards_of_ranks_are_joined(cli, name):
    whole = {key: torch.tensor(WEIGHT) for key in ("rows", "columns", "copies")}
    torch.save({"model": whole, "step": 3}, "whole.pt")
    shutil.copytree(SAMPLES / name, name)
    assert answer(cli, name, "whole.pt") == answer(cli, name, SAMPLES / "two_ranks") == IDENTICAL
    Path(name, "__1.metadata" if "apart" in name else "__1_0.distcp").unlink()
    done = cli("diff", name, "whole.pt")
    assert done.returncode == 2 and "Copy" in done.stderr


def test_one_rank_of_dtensors(cli):
    torch.save({key: torch.tensor(WEIGHT) for key in ("rows", "columns", "copies")}, "whole.pt")
    first, second = SAMPLES / "dtensors_0.pt", SAMPLES / "dtensors_1.pt"
    assert answer(cli, "whole.pt", first) == ("inconclusive", "rows", "columns")
    assert {"rows", "columns"} <= {*answer(cli, first, second)[1:]}


def test_paddle(cli):
    paddle = pytest.importorskip("paddle")

    def save(name, d):
        layer = paddle.nn.Linear(5, 4, paddle.nn.initializer.Assign(WEIGHT + d))
        paddle.save(layer.state_dict(), f"{name}.pdparams")
        paddle.save({"model": layer.state_dict(), "epoch": 1}, f"{name}.nested", protocol=2)
        paddle.save({"weight": layer.weight.astype("bfloat16")}, f"{name}.narrow")
        paddle.save({"moment": layer.weight * 1, "LR_Scheduler": {"lr": d}}, f"{name}.pdopt")

    save("a", 0), save("same", 0), save("b", 1)
    for ending, places in (
        ("pdparams", [""]),
        ("nested", ["model"]),
        ("pdopt", ["", "LR_Scheduler"]),
    ):
        assert answer(cli, f"a.{ending}", f"same.{ending}") == IDENTICAL
        assert answer(cli, f"a.{ending}", f"b.{ending}") == ("diverged", *places)
    assert answer(cli, "a.pdparams", "a.nested") == IDENTICAL
    np.savez("wide.npz", weight=WEIGHT + 0.001 * WEIGHT)
    assert answer(cli, "wide.npz", "a.narrow") == ("rounding",)
    # Protocol 2 slices a weight of over 1 GB in this way.
    slices = {"weight@@.0": WEIGHT.ravel()[:9], "weight@@.1": WEIGHT.ravel()[9:]}
    facts = {"weight": {"OriginShape": WEIGHT.shape, "slices": [*slices]}}
    dump({**slices, "UnpackBigParamInfor@@": facts}, "big.pdparams", 2)
    np.save("loaded.npy", paddle.load("big.pdparams", return_numpy=True)["weight"])
    assert answer(cli, "loaded.npy", "big.pdparams") == IDENTICAL


def test_when_and_where_a_checkpoint_was_written_decides_nothing(cli):
    def save(name, n, **state):
        labels = {
            "timestamp": 1.7e9 + n,
            "when": datetime.datetime(2025, 1, 1 + n, 12),
            "torch_version": torch.torch_version.TorchVersion(f"2.{n}.0"),
            "args": argparse.Namespace(output_dir=Path(f"runs/{n}"), hub_token=f"hf_{n}"),
            "callbacks": {"best_k_models": {f"runs/{n}/best.ckpt": ones(0)}},
        }
        torch.save({"w": ones(0), **labels, **state}, name)

    save("a", 0), save("b", 1)
    found = report(cli, "a", "b")
    assert found["verdict"] == "identical" and "timestamp, when" in found["notes"][0]
    state = {
        "time": (0.5, 1.5),
        "version": (1, 2),
        "drop_path": (0.1, 0.2),
        "steps_elapsed": (1, 2),
        "decay_at": ("100,200", "100,300"),
        "note": ("a", "b"),
        "eos_token": ("<a>", "<b>"),
    }
    for key, values in state.items():
        save("a", 0, **{key: values[0]}), save("b", 0, **{key: values[1]})
        assert answer(cli, "a", "b") == ("diverged", ""), key


@pytest.mark.parametrize(
    "save",
    [
        lambda secret: {"password": secret},
        lambda secret: {"store": f"https://me:{secret}@example.com"},
        lambda secret: {"argv": ["--token", f"x9{secret}AbCdEfGh1234"]},
    ],
)
def test_a_secret_that_differs_is_not_shown(cli, save):
    torch.save(save("hunter2"), "a"), torch.save(save("hunter3"), "b")
    done = cli("diff", "a", "b", "--json", "r.json")
    assert done.returncode == 1 and "hunter" not in done.stdout + Path("r.json").read_text()


def test_parts_beside_a_prefix_are_compared_where_both_files_have_some(cli):
    state = model().state_dict()
    torch.save({"model": state, "optimizer": {"m": ones(0)}, "epoch": 1}, "a")
    for parts, expected in (
        ({"optimizer": {"m": ones(0)}, "epoch": 1}, IDENTICAL),
        ({"optimizer": {"m": ones(1)}, "epoch": 1}, ("diverged", "optimizer")),
        ({"adam": {"m": ones(1)}, "epoch": 1}, ("inconclusive", "optimizer.m", "adam.m")),
        ({}, IDENTICAL),
    ):
        torch.save({"state_dict": state, **parts}, "b")
        assert answer(cli, "a", "b") == expected


def test_a_tied_weight_that_one_file_keeps_once(cli):
    tied = ones(0)
    torch.save({"embed.weight": tied, "head.weight": tied.detach()}, "tied.pt")
    torch.save({"embed.weight": tied, "head.weight": tied.clone()}, "untied.pt")
    save_file({"embed.weight": tied}, "once")
    assert answer(cli, "tied.pt", "once") == ("inconclusive", "head.weight")
    assert answer(cli, "untied.pt", "once") == ("diverged", "head")


def test_objects_that_all_refer_to_each_other(cli):
    for name, d in (("a", 0), ("b", 1)):
        nodes = [argparse.Namespace(lr=n) for n in range(12)]
        for node in nodes:
            node.others = {str(n): other for n, other in enumerate(nodes)}
        nodes[-1].lr += d
        torch.save({"first": nodes[0]}, name)
    assert answer(cli, "a", "a") == IDENTICAL
    assert answer(cli, "a", "b")[0] == "diverged"


@pytest.mark.parametrize("name", ["torchscript", "its metadata", "b.npz"])
def test_fuzzed_files_are_read_or_refused(cli, name):
    TRAPS[name](name)
    path = Path(name, ".metadata") if Path(name).is_dir() else Path(name)
    assert refusals(cli, path, name, name)

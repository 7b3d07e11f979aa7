"""`twinrun diff` on files of weights."""

import argparse
import json
import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from diffing import places, refusals, report
from helpers import net
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

SHARED = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def state(write):
    torch.manual_seed(0)
    state = net().state_dict() | {"steps": torch.tensor(3), "nothing": torch.empty(0, 2)}
    save_file(state, "a.safetensors")
    return state


def hdf5(state, name):
    with h5py.File(name, "w") as file:
        for key, tensor in state.items():
            file[f"model_weights/{key.replace('.', '/')}:0"] = tensor.numpy()


def swapped_npz(state, name):
    arrays = {key: np.array(tensor.numpy(), order="F") for key, tensor in state.items()}
    with open(name, "wb") as file:
        np.savez(file, **{k: a.astype(a.dtype.newbyteorder(">")) for k, a in arrays.items()})


def sharded(state, name):
    Path(name).mkdir(exist_ok=True)
    places = {key: f"{number % 2}.safetensors" for number, key in enumerate(state)}
    for shard in set(places.values()):
        save_file({key: t for key, t in state.items() if places[key] == shard}, f"{name}/{shard}")
    Path(name, "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def checkpoint(state, name):
    average = {key: tensor + 1 for key, tensor in state.items()}
    extras = {"options": argparse.Namespace(lr=0.1), "generator": np.random.get_state(), "epoch": 2}
    wrapped = {f"module._orig_mod.{key}": tensor for key, tensor in state.items()}
    torch.save({"ema": average, "state_dict": wrapped, **extras}, name)


SAVERS = {
    "b.safetensors": save_file,
    "B.PT": torch.save,
    "old.bin": lambda state, name: torch.save(state, name, _use_new_zipfile_serialization=False),
    "b.ckpt": checkpoint,
    "b.NPZ": swapped_npz,
    "b.h5": hdf5,
    "b.pkl": lambda state, name: Path(name).write_bytes(pickle.dumps(state)),
    "folder": sharded,
}


@pytest.mark.parametrize("name", SAVERS)
def test_any_format_against_another(cli, state, name):
    SAVERS[name](state, name)
    for files in (("a.safetensors", name), (name, "a.safetensors")):
        found = report(cli, *files)
        assert (found["verdict"], found["coverage"]["tensors"]) == ("identical", len(state))
    state["a.up.weight"][3, 5] *= 1 + 1e-6
    del state["b.norm.bias"]
    SAVERS[name](state, name)
    done = cli("diff", "a.safetensors", name)
    assert done.returncode == 1 and "only element [3, 5]" in done.stdout and "drift" in done.stdout
    assert places(report(cli, "a.safetensors", name)) == ["a.up", "b.norm"]
    assert (
        cli("diff", "a.safetensors", name, "--ignore", "a.up", "--ignore", "*.bias").returncode == 0
    )


@pytest.mark.parametrize(
    "dtype", ["float64", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
)
@pytest.mark.parametrize("save", [save_file, torch.save])
def test_a_cast_is_rounding_and_no_more_is(cli, write, dtype, save):
    weight = torch.randn(200, generator=torch.manual_seed(0)) * torch.logspace(-12, 1, 200)
    save_file({"w": weight}, "a.safetensors")
    save({"w": weight.to(getattr(torch, dtype))}, "b.data")
    assert report(cli, "a.safetensors", "b.data")["verdict"] == "rounding"
    save({"w": (weight * 1.6).to(getattr(torch, dtype))}, "b.data")
    assert report(cli, "a.safetensors", "b.data")["verdict"] == "diverged"


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ([1.0, np.nan], [1.0, 2.0], "holds NaN"),
        ([np.inf], [1e38], "an infinity"),
        ([2**60], [2**60 + 1], "1 of 1 element"),
        ([1j], [-1j], "differs"),
        ([[1, 2, 3], [4, 5, 6]], [[1, 4], [2, 5], [3, 6]], "transpose"),
        ("adam", "sgd", "is sgd, and the reference's adam"),
    ],
)
def test_single_arrays(cli, write, first, second, words):
    np.save("a.npy", first)
    np.save("b.npy", second)
    assert cli("diff", "a.npy", "a.npy").returncode == 0
    done = cli("diff", "a.npy", "b.npy")
    assert done.returncode == 1 and words in done.stdout


def test_two_checkpoints_are_compared_whole(cli, state):
    for name, lr in (("a.pt", 0.1), ("b.pt", 0.2)):
        optimizer = torch.optim.Adam(net().parameters(), lr).state_dict()
        torch.save({"model": state, "optimizer": optimizer}, name)
    assert places(report(cli, "a.pt", "b.pt")) == ["optimizer.param_groups.0"]


def test_layers_of_other_names_are_not_taken_for_each_other(cli, write):
    weight = np.ones(3)
    np.savez("a.npz", **{"encoder.weight": weight, "encoder.bias": weight})
    np.savez("b.npz", **{"decoder.weight": weight, "decoder.bias": weight})
    assert places(report(cli, "a.npz", "b.npz")) == ["encoder", "decoder"]


def test_a_whole_saved_model(cli, write):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    torch.save(model, "whole.pt")
    torch.save(model.state_dict(), "state.pt")
    assert report(cli, "whole.pt", "state.pt")["verdict"] == "identical"


def test_a_head_beside_the_prefix_is_missing(cli, state):
    save_file({f"model.{k}": t for k, t in state.items()} | {"lm.weight": torch.ones(2)}, "b.st")
    assert places(report(cli, "a.safetensors", "b.st")) == ["lm"]


def nested(depth, width):
    value = torch.ones(1)
    for _ in range(depth):
        value = [value] * width
    return value


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.mkdir(), "Name the file"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
            "git lfs pull",
        ),
        (lambda path: path.write_text("epoch,loss"), "is not a .safetensors"),
        (lambda path: path.write_text("{}"), "no weight_map"),
        (lambda path: path.write_text('{"weight_map": {"w": "../w"}}'), "in its own folder"),
        (lambda path: path.write_text('{"weight_map": {"w": "a.safetensors"}}'), "it does not"),
        (lambda path: path.write_bytes(Path("a.safetensors").read_bytes()[:-9]), "cut short"),
        (lambda path: torch.save(nested(40, 1), path), "nested over 32"),
        (lambda path: torch.save(nested(3, 2000), path), "1,000,000 entries"),
    ],
)
def test_a_file_that_cannot_be_read(cli, state, save, words):
    save(Path("b.data"))
    done = cli("diff", "a.safetensors", "b.data")
    assert done.returncode == 2 and words in done.stderr and "b.data" in done.stderr


def test_the_report_never_overwrites_an_input(cli, state):
    sharded(state, "folder")
    for target in ("a.safetensors", "folder/model.safetensors.index.json"):
        assert "would overwrite" in cli("diff", "a.safetensors", "folder", "--json", target).stderr


@pytest.mark.parametrize("name", ["b.safetensors", "b.ckpt", "b.NPZ"])
@SHARED
@given(at=st.floats(0, 1, exclude_max=True), junk=st.binary(max_size=4), cut=st.booleans())
def test_damage_is_never_a_crash(cli, state, name, at, junk, cut):
    SAVERS[name](state, name)
    content = Path(name).read_bytes()
    start = int(at**3 * len(content))
    Path(name).write_bytes(content[:start] + junk + (b"" if cut else content[start + len(junk) :]))
    done = cli("diff", "a.safetensors", name)
    assert done.returncode in (0, 1, 2, 3), done.stderr


def test_a_checkpoint_needs_no_framework(state):
    checkpoint(state, "b.pt")
    code = "import sys; sys.modules['torch'] = None; from twinrun._cli import main; main()"
    command = [sys.executable, "-c", code, "diff", "a.safetensors", "b.pt"]
    assert "IDENTICAL" in subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.parametrize("name", SAVERS)
def test_fuzzed_files_are_read_or_refused(cli, state, name):
    SAVERS[name](state, name)
    path = next(Path(name).glob("*.json")) if Path(name).is_dir() else Path(name)
    assert refusals(cli, path, "a.safetensors", name)

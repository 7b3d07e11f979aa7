"""The format of a trace: round trips, damage, and the sample of each version."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from hypothesis import given
from hypothesis import strategies as st

from twinrun._backends.torch import arrays
from twinrun._dtypes import named_type
from twinrun._errors import UsageError
from twinrun._trace import files, shards
from twinrun._trace.folder import Reader

SAMPLES = Path(__file__).with_name("samples")
# The script that the samples were recorded from.
TINY = """
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5))
    steps = range(2)
    batch = lambda step: (torch.tensor([[1.0, 2], [3, step]]), torch.tensor([0, 1]))
    optimizer_of = lambda: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
"""
# And for the sample of two ranks, with `wrap = lambda model: fully_shard(model, mesh=...)`.
TINY_RANKS = """
    model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.5))
    steps = range(1)
    batch = lambda step: (torch.tensor([[1.0, 2], [3, step]]), torch.tensor([0, 1]))
    optimizer_of = lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9)
"""


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from([*map(named_type, shards.TYPES.values())]))
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    size = int(np.prod(shape)) * dtype.itemsize
    bits = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), np.uint8)
    array = (bits % 2 if dtype == np.bool_ else bits).view(dtype).reshape(shape)
    return array.T if draw(st.booleans()) else array


@given(st.lists(tensors(), min_size=1, max_size=8))
def test_every_type_comes_back_bit_for_bit(tmp_path_factory, originals):
    writer = shards.ShardWriter(folder := tmp_path_factory.mktemp("shards"))
    names = [writer.keep(array).digest.hex() for array in originals * 2]
    found = shards.read_shards(folder, listed := writer.flush())
    shards.verify(found.values())
    by_library = safetensors.torch.load_file(folder / listed[0].name)
    assert len(by_library) == len({(a.dtype, a.shape, a.tobytes()) for a in originals})
    for name, array in zip(names, originals, strict=False):
        for back in (found[name].load(), arrays.to_array(by_library[name])):
            assert (back.dtype, back.shape, back.tobytes()) == (
                array.dtype,
                array.shape,
                array.tobytes(),
            )


@pytest.mark.parametrize("name", ["trace_format_1", "trace_format_1_with_final_state"])
def test_the_samples_of_format_1_replay(scripts, name):
    trace = str(SAMPLES / name)
    scripts.replay(TINY, trace=trace).agrees()
    scripts.replay(TINY, "model[1].p = 0.51", trace=trace).finds(
        (0, "forward", "1"), words="stays in float64"
    )


def test_the_sample_of_two_ranks_replays(ranks):
    trace = str(SAMPLES / "ranks_trace_format_1")
    ranks.on(1).replay(TINY_RANKS, trace=trace).agrees()
    ranks.replay(TINY_RANKS, "model[1].p = 0.51", trace=trace).finds((0, "forward", "1"))


def test_the_light_sample_of_format_1_opens():
    steps = dict(Reader(SAMPLES / "light_trace_format_1").log())
    assert [*steps] == [0, 1] and steps[1]["data|input input|0|"].norm == pytest.approx(15**0.5)


@pytest.fixture
def trace(tmp_path):
    return Path(shutil.copytree(SAMPLES / "trace_format_1", tmp_path / "trace"))


def flip(content):
    return content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]


@pytest.mark.parametrize(
    "name", ["manifest.json", "step-000001.json", "tensors-000001.safetensors"]
)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda content: b"", "is empty"),
        (flip, "was altered"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=["truncated", "empty", "altered", "lfs"],
)
def test_damage_is_named(cli, trace, name, damage, cause):
    (trace / name).write_bytes(damage((trace / name).read_bytes()))
    for words in (["replay", str(trace), "--", "true"], ["diff", str(trace), str(trace)]):
        done = cli(*words)
        assert done.returncode == 2 and name in done.stderr and cause in done.stderr, done.stderr


def edit_manifest(trace, change):
    """As one who knows the format would, with the checksum made to fit."""
    data = json.loads((trace / "manifest.json").read_text())
    del data["checksum"]
    change(data)
    data["checksum"] = files.checksum(files.encoded(data))
    (trace / "manifest.json").write_text(json.dumps(data))


def test_a_newer_format_is_refused(trace):
    edit_manifest(trace, lambda data: data.update(format=2))
    with pytest.raises(UsageError, match=r"manifest\.json is in format 2.*Upgrade"):
        Reader(trace)


@pytest.mark.parametrize("name", ["../outside.json", "/etc/hostname", "..", "a/b", "a\\b", ""])
def test_a_manifest_cannot_point_outside(trace, name):
    edit_manifest(trace, lambda data: data["steps"][0]["index"].update(name=name))
    with pytest.raises(UsageError, match="outside it"):
        Reader(trace)


def test_links_that_leave_and_pipes_are_refused(trace):
    (trace / "step-000000.json").rename(trace.parent / "moved.json")
    (trace / "step-000000.json").symlink_to("../moved.json")
    with pytest.raises(UsageError, match="link that leaves"):
        Reader(trace).verify()
    (trace / "step-000000.json").unlink()
    os.mkfifo(trace / "step-000000.json")
    with pytest.raises(UsageError, match="no plain file"):
        Reader(trace).verify()


def test_other_line_ends_do_no_harm(trace):
    manifest = trace / "manifest.json"
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert Reader(trace).numbers == [0, 1]


def test_a_light_log_that_is_cut_short_is_named(cli, tmp_path):
    trace = Path(shutil.copytree(SAMPLES / "light_trace_format_1", tmp_path / "trace"))
    (trace / "steps.log").write_bytes((trace / "steps.log").read_bytes()[:-20])
    done = cli("diff", str(trace), str(trace))
    assert done.returncode == 2 and "steps.log is cut short" in done.stderr


ODD = [None, True, -1, 0, 1 << 70, 1.5, "", "x", "../x", [], [[]], {}, {"float": "x"}, [None] * 3]


def mutate(data, chance):
    """Change one value, somewhere in a JSON tree."""
    while True:
        key = chance.choice([*data] if isinstance(data, dict) else range(len(data)))
        if not (data[key] and isinstance(data[key], dict | list)) or chance.random() < 0.2:
            break
        data = data[key]
    if chance.random() < 0.2:
        del data[key]
    else:
        data[key] = chance.choice(ODD)


def damage_at_random(trace, chance):
    path = chance.choice(sorted(trace.rglob("*.*")))
    trace = path.parent
    content = bytearray(path.read_bytes())
    if path.name == "manifest.json" and chance.random() < 0.8:
        edit_manifest(trace, lambda data: mutate(data, chance))
    elif path.name.startswith("step-") and chance.random() < 0.8:
        mutate(data := json.loads(content), chance)
        path.write_bytes(content := files.encoded(data))
        entry = {"size": len(content), "checksum": files.checksum(content)}
        edit_manifest(trace, lambda data: data["steps"][int(path.stem[5:])]["index"].update(entry))
    else:
        at = chance.randrange(len(content))
        content[at : at + chance.choice([0, 1, 8, 1 << 30])] = chance.randbytes(chance.randrange(9))
        path.write_bytes(content)


@pytest.mark.parametrize(
    "sample", ["trace_format_1", "light_trace_format_1", "ranks_trace_format_1"]
)
def test_fuzzed_traces_are_read_or_refused(cli, tmp_path, sample):
    refused = 0
    for seed in range(int(os.environ.get("TWINRUN_FUZZ", 150))):
        trace = Path(shutil.copytree(SAMPLES / sample, tmp_path / "trace", dirs_exist_ok=True))
        damage_at_random(trace, random.Random(seed))
        done = cli("diff", str(SAMPLES / sample), str(trace))
        assert done.returncode in (0, 1, 2, 3), f"seed {seed}: {done.stderr}"
        refused += done.returncode == 2
    assert refused > 50

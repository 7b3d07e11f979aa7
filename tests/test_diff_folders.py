"""`twinrun diff` on folders: each file is compared, or is named as one that was not."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from diffing import answer, report
from safetensors.torch import save_file
from torch import nn

pytestmark = [pytest.mark.usefixtures("write"), pytest.mark.filterwarnings("ignore")]
IDENTICAL = ("identical",)


def weights(d=0, key="fc.weight"):
    return {key: torch.ones(3) + d}


def folder(name, files):
    """Tensors are saved as their file's name says, other dicts as JSON, and text as it is."""
    shutil.rmtree(name, ignore_errors=True)
    for file, content in files.items():
        (path := Path(name, file)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif path.suffix == ".json":
            path.write_text(json.dumps(content))
        else:
            (save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    return name


CONFIG = {"eps": 1e-5, "dtype": "float32", "transformers_version": "4.1.0", "_name_or_path": "a"}
USUAL = {
    "model.safetensors": weights(),
    "model_1.safetensors": weights(),
    "optimizer.bin": {"lr": 0.1},
    "unet/diffusion_pytorch_model.safetensors": weights(),
    "config.json": CONFIG,
    "adapter_config.json": {"target_modules": ["q", "v"]},
    "vocab.json": {"The": 0},
    "merges.txt": "a b",
    "README.md": "The first run.",
}
UNET = "unet/diffusion_pytorch_model.safetensors"
RESAVED = {"dtype": "bfloat16", "transformers_version": "5.0.0", "_name_or_path": "b"}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model.safetensors": weights(1)}, ("diverged", "fc")),
        ({"model_1.safetensors": weights(1)}, ("diverged", "model_1.safetensors:fc")),
        ({UNET: weights(1)}, ("diverged", f"{UNET}:fc")),
        ({"optimizer.bin": {"lr": 0.2}}, ("diverged", "optimizer.bin")),
        ({"config.json": CONFIG | {"eps": 1e-6}}, ("diverged", "config.json")),
        ({"config.json": CONFIG | {"window": 4}}, ("inconclusive", "config.json:window")),
        ({"config.json": "{ not JSON"}, ("inconclusive", "config.json")),
        ({"vocab.json": {"the": 0}}, ("inconclusive", "vocab.json:The", "vocab.json:the")),
        ({"merges.txt": "b a"}, ("inconclusive", "merges.txt")),
        ({"model_1.safetensors": None}, ("inconclusive", "model_1.safetensors")),
        ({"optimizer.bin": None}, ("inconclusive", "optimizer.bin")),
        ({"config.json": None}, ("inconclusive", "config.json")),
        ({"ema/[1].pt": weights()}, ("inconclusive", "ema/[1].pt")),
        ({"pytorch_model.bin": weights(1)}, ("diverged", "pytorch_model.bin:fc")),
        ({"pytorch_model.bin": weights()}, IDENTICAL),
        ({"model.safetensors": None, "pytorch_model.bin": weights()}, IDENTICAL),
        ({UNET: None, "unet/diffusion_pytorch_model.bin": weights()}, IDENTICAL),
        ({"config.json": CONFIG | RESAVED}, IDENTICAL),
        ({"adapter_config.json": {"target_modules": ["v", "q"]}}, IDENTICAL),
        ({"README.md": "Another.", "train.log": "", "runs/events.out.tfevents.1": "x"}, IDENTICAL),
        ({".git/HEAD": "x", ".gitattributes": "x", ".cache/huggingface/a": "x"}, IDENTICAL),
    ],
)
def test_every_file_of_a_folder(cli, changes, expected):
    folder("a", USUAL)
    folder("b", {name: own for name, own in (USUAL | changes).items() if own is not None})
    assert answer(cli, "a", "b") == expected
    assert answer(cli, "b", "a")[0] == expected[0]
    if expected[0] != "identical" and expected[1] != "fc":
        globs = [f"--ignore={name.replace('[', '[[]')}" for name in expected[1:]]
        assert answer(cli, "a", "b", *globs) == IDENTICAL


def test_what_a_glob_leaves_out(cli):
    both = weights(key="model.weight") | weights(key="head.weight")
    folder("a", {"model.safetensors": both, "old/x.pt": "damaged", "config.json": {"a": 1}})
    folder("b", {"model.safetensors": both | weights(1, "head.weight"), "old/x.pt": "cut"})
    assert answer(cli, "a", "b", "--ignore=old", "--ignore=model*") == ("diverged", "head")
    assert answer(cli, "a", "b", "--ignore=old/", "--ignore=head") == IDENTICAL
    Path("b/config.json").write_text('{"a": 1, "b": null}')
    found = report(cli, "a", "b", "--ignore=old", "--ignore=*.weight")
    assert found["verdict"] == "inconclusive" and "nothing was compared" in found["reason"]


def test_a_file_against_a_folder(cli):
    save_file(weights(), "bare.safetensors")
    state = {"optimizer.pt": {"lr": 1}, "config.json": CONFIG, "pytorch_model.bin": weights()}
    folder("a", {"model.safetensors": weights(), **state})
    assert answer(cli, "bare.safetensors", "a") == IDENTICAL
    unseen = "model.safetensors", "pytorch_model.bin"
    assert answer(cli, "a/optimizer.pt", "a") == ("inconclusive", *unseen)
    save_file(weights(), "a/model_1.safetensors")
    assert answer(cli, "a", "bare.safetensors") == ("inconclusive", "model_1.safetensors")
    folder("b", {"first.pt": weights(), "second.pt": weights()})
    assert "Name the file" in cli("diff", "bare.safetensors", "b").stderr


def test_folders_with_one_file_of_any_name(cli):
    folder("a", {"adapter_model.bin": weights(), "config.json": CONFIG})
    assert answer(cli, "a", folder("b", {"final.safetensors": weights()})) == IDENTICAL
    assert answer(cli, "a", folder("b", {"final.safetensors": weights(1)})) == ("diverged", "fc")


def test_folders_with_no_weights_do_not_agree(cli):
    for name in "ab":
        folder(name, {"config.json": CONFIG, "tokenizer.model": "pieces"})
    assert answer(cli, "a", "b") == ("inconclusive",)


def test_shards_and_their_index(cli):
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    index = {"model.safetensors.index.json": {"weight_map": {"a.w": first, "b.w": second}}}
    shards = {first: weights(key="a.w"), second: weights(key="b.w")}
    whole = {"model.safetensors": shards[first] | shards[second]}
    folder("a", whole)
    for files in (shards, shards | index, whole | index, whole | shards | index):
        assert answer(cli, "a", folder("b", files)) == IDENTICAL
    stale = {first: weights(1, "a.w")}
    assert answer(cli, "a", folder("b", whole | shards | stale | index))[0] == "diverged"
    unlisted = {second: shards[second] | weights(key="c.w")}
    assert answer(cli, "a", folder("b", shards | unlisted | index)) == ("diverged", "c")
    done = cli("diff", "a", folder("b", {first: shards[first]} | index))
    assert done.returncode == 2 and f"{second}, which is missing" in done.stderr


def test_a_damaged_file_is_an_error_and_a_broken_link_too(cli):
    folder("a", USUAL), folder("b", USUAL)
    path = Path("b/model_1.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    assert "model_1.safetensors is damaged" in cli("diff", "a", "b").stderr
    path.unlink(), path.symlink_to("nowhere")
    assert "model_1.safetensors cannot be read" in cli("diff", "a", "b").stderr


def test_links_are_followed_but_not_in_a_circle(cli):
    folder("a", USUAL), folder("b", USUAL | {UNET: weights(1)})
    Path("b/unet").rename("elsewhere")
    (
        Path("b/unet").symlink_to("../elsewhere"),
        Path("b/self").symlink_to("."),
        Path("b/up").symlink_to(".."),
    )
    assert answer(cli, "a", "b") == ("diverged", f"{UNET}:fc")


def test_bytes_that_only_look_like_a_format(cli):
    for name, d in (("a", 0), ("same", 0), ("b", 1)):
        folder(name, {"model.safetensors": weights()})
        Path(name, "engine.bin").write_bytes(b"\x80\x04" + np.full(9, 255 - d, "u1").tobytes())
    assert answer(cli, "a", "same") == IDENTICAL
    assert answer(cli, "a", "b") == ("inconclusive", "engine.bin")


@pytest.fixture
def accelerated():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_accelerate(cli, accelerated):
    transformers.set_seed(0)
    accelerator, first, second = Accelerator(cpu=True), nn.Linear(2, 2), nn.Linear(2, 2)
    optimizer = torch.optim.Adam(first.parameters())
    accelerator.prepare(first, second, optimizer)
    accelerator.save_state("a"), accelerator.save_state("same")
    second.bias.data += 1
    optimizer.param_groups[0]["lr"] *= 2
    torch.rand(1)
    accelerator.save_state("b")
    assert answer(cli, "a", "same") == IDENTICAL
    places = "model_1.safetensors", "optimizer.bin:param_groups.0", "random_states_0.pkl"
    assert answer(cli, "a", "b") == ("diverged", *places)


def test_the_checkpoints_of_a_trainer(cli, accelerated):
    def train(name):
        transformers.set_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8, n_positions=4)
        model = transformers.GPT2LMHeadModel(config)
        arguments = transformers.TrainingArguments(
            name, max_steps=1, eval_strategy="steps", eval_steps=1, report_to=[], use_cpu=True
        )
        data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 2
        transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data).train()
        return model

    train("a")
    train("b").bfloat16().save_pretrained("narrow", max_shard_size="1KB")
    assert answer(cli, "a", "b") == IDENTICAL
    verdict, *unseen = answer(cli, "a/checkpoint-1", "narrow")
    assert verdict == "inconclusive" and "optimizer.pt" in unseen
    globs = [f"--ignore={name}" for name in unseen]
    assert answer(cli, "a/checkpoint-1", "narrow", *globs) == ("rounding",)
    path = Path("b/checkpoint-1/trainer_state.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"global_step": 2}))
    assert answer(cli, "a", "b") == ("diverged", "checkpoint-1/trainer_state.json")


def test_names_and_text_that_are_not_unicode(cli):
    for name in "ab":
        folder(name, {"\udcff.pt": {"\udcfe": f"{name}\udcfd"}, "model.pt": weights()})
    (finding,) = report(cli, "a", "b", "--html=r.html", "--junit=r.xml")["findings"]
    assert finding["details"] == [r"\udcff.pt:\udcfe is b\udcfd, and the reference's a\udcfd"]

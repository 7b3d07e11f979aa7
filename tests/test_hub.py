"""`hf:NAME_OR_FOLDER`. Folders are made here, and only the slow tests use the hub."""

import json

import pytest
import torch
import transformers
from helpers import finds, quiet
from huggingface_hub import errors
from llamas import llama, saved_with_tokenizer

import twinrun
from twinrun._check.request import make_candidate


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    return saved_with_tokenizer(llama(), tmp_path / "my model")


def test_a_folder_is_a_case_and_a_candidate(folder, tmp_path, cli):
    assert cli("check", folder, "--against", "decode", "--steps", "1").returncode == 0
    torch.manual_seed(0)
    other = saved_with_tokenizer(llama(rms_norm_eps=1e-4), tmp_path / "other")
    report = twinrun.compare(f"{folder},layers=1", f"{other},layers=1+float64", steps=1)
    assert report.findings[0].where == "model.layers.0.input_layernorm"


def test_the_options(folder):
    case = make_candidate(f"{folder},layers=1,length=7,dtype=bfloat16").case
    model, (inputs, target) = case.model(), case.batch(0)
    assert (len(model.model.layers), model.dtype) == (1, torch.bfloat16)
    assert (inputs["input_ids"].shape, target) == ((2, 7), None)
    assert "update" in quiet(f"{folder},train=true", "repeat").coverage.phases


def test_an_image_model_and_a_speech_model(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[2])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "image")
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}
    (tmp_path / "image/preprocessor_config.json").write_text(json.dumps(settings))
    quiet(f"hf:{tmp_path}/image,train=true,layers=1", "channels-last", steps=1)
    sizes = {"d_model": 12, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "vocab_size": 64}
    ids = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(**sizes, **ids, max_source_positions=100)
    speech = saved_with_tokenizer(
        transformers.WhisperForConditionalGeneration(config), tmp_path / "speech"
    )
    transformers.WhisperFeatureExtractor(chunk_length=2).save_pretrained(tmp_path / "speech")
    quiet(f"{speech},layers=1,length=6", "decode", steps=1)


def test_remote_code_runs_only_if_asked_for(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    path, ran = tmp_path / "my model/config.json", tmp_path / "ran"
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"model_type": "own", "auto_map": classes})
    )
    path.with_name("own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    with pytest.raises(twinrun.UsageError, match="add ,trust_remote_code=true"):
        twinrun.compare(folder, "repeat")
    assert not ran.exists()
    quiet(f"{folder},trust_remote_code=true", "repeat", steps=1)
    assert ran.exists()


@pytest.mark.parametrize(
    "kind, words",
    [
        (errors.GatedRepoError, "gated"),
        (errors.RepositoryNotFoundError, "no such folder or model"),
        (errors.LocalEntryNotFoundError, "the network"),
    ],
)
def test_what_the_hub_refuses_is_named(monkeypatch, kind, words):
    def refuse(*args, **kwargs):
        raise kind.__new__(kind)

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", refuse)
    with pytest.raises(twinrun.UsageError, match=words):
        twinrun.compare("hf:someone/model", "repeat")


@pytest.mark.parametrize(
    "more, words",
    [(",layer=1", "layers"), (",layers=0", "whole number"), ("+bfloat16", "--reference")],
)
def test_a_wrong_option(folder, more, words):
    with pytest.raises(twinrun.UsageError, match=words):
        twinrun.compare(folder + more, "repeat")


@pytest.mark.parametrize(
    "name, words", [("model.safetensors", "weights"), ("tokenizer.json", "tokenizer")]
)
def test_a_damaged_file(folder, tmp_path, name, words):
    (tmp_path / "my model" / name).write_bytes(b"cut")
    with pytest.raises(twinrun.UsageError, match=f"its {words}"):
        twinrun.compare(folder, "repeat")


def test_a_checkpoint_that_differs_in_one_weight(folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "my model")
    model.model.layers[1].mlp.up_proj.weight.data[3] *= 1.001
    finds(
        folder,
        saved_with_tokenizer(model, tmp_path / "other"),
        ("state", "model.layers.1.mlp.up_proj"),
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "name, layouts",
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 3),
        ("openai-community/gpt2", 3),
        ("google-t5/t5-small", 2),
        ("openai/whisper-tiny", 2),
    ],
)
def test_pretrained_models_are_quiet_in_each_layout(name, layouts, dtype):
    for layout in ("decode", "left-padded", "packed")[:layouts]:
        quiet(f"hf:{name},dtype={dtype}", layout, steps=1)

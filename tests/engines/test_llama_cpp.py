"""GGUF files, run by llama.cpp."""

import pytest
from following import IDS, of
from ggufs import write
from helpers import places, quiet, undecided
from llamas import llama, ragged

import twinrun


def model(**changes):
    return llama(hidden_size=64, intermediate_size=96, **changes)


BASE = of(model, IDS)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0"])
def test_a_right_file_is_quiet_and_unpermuted_heads_are_placed(tmp_path, kind):
    assert (
        quiet(BASE, write(BASE.model(), tmp_path / "a.gguf", kind), steps=1).coverage.tensors > 15
    )
    wrong = twinrun.compare(BASE, write(BASE.model(), tmp_path / "b.gguf", kind, permutes=False))
    assert places(wrong)[0][1].startswith("model.layers.0.self_attn"), str(wrong)


def test_padded_rows(tmp_path):
    quiet(of(model, ragged(0)[0]), write(BASE.model(), tmp_path / "a.gguf"), steps=1)


def test_another_setting_is_placed(tmp_path):
    other = of(lambda: model(rms_norm_eps=1e-5), IDS).model()
    report = twinrun.compare(BASE, write(other, tmp_path / "a.gguf"))
    assert places(report)[0] == ("forward", "model.layers.0.input_layernorm")


def test_a_file_that_does_not_fit(tmp_path):
    path = write(model(vocab_size=32), tmp_path / "a.gguf")
    with pytest.raises(twinrun.UsageError, match="has 32 tokens"):
        twinrun.compare(BASE, path)
    with pytest.raises(twinrun.UsageError, match="takes token ids"):
        twinrun.compare(of(), path)
    with pytest.raises(twinrun.UsageError, match="can only be a candidate"):
        twinrun.compare(path, "repeat")
    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(twinrun.UsageError, match="cut short"):
        twinrun.compare(BASE, path)


def test_another_rotary_base_does_not_pass_for_quantization(tmp_path):
    other = BASE.model()
    other.config.rope_parameters["rope_theta"] *= 1.1
    undecided(BASE, write(other, tmp_path / "a.gguf", "Q4_0"), "inv_freq", steps=1)

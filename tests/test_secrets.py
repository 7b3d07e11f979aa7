"""Tokens, keys and passwords reach no report, terminal or trace."""

import sys
from pathlib import Path

import pytest
from helpers import case, edited, setting

import twinrun
from twinrun._secrets import masked, masked_words


@pytest.mark.parametrize(
    "text",
    [
        "train.py --token SECRET --lr 1",
        "--hf_token=SECRET",
        "--api-key 'SECRET too'",
        "env WANDB_API_KEY=SECRET python",
        "AWS_SECRET_ACCESS_KEY=SECRET PGPASSWORD=SECRET",
        "logger.wandb.apiKey=SECRET",
        "--db postgres://me:SECRET@host/db",
        "https://host/file?a=1&sig=SECRET&token=SECRET",
        "login(token='SECRET')",
        'os.environ["HF_TOKEN"] = "SECRET"',
        '--config={"password": "SECRET"}',
        "Authorization: Bearer SECRET.123",
        "Authorization: Bearer SECRET",
        "--opts WANDB.API_KEY SECRET1",
        "env HFTOKEN=SECRET python",
        "--db mysql://me:a/SECRET@host/db",
        "--slack https://hooks.slack.com/services/T01/B02/SECRET",
        "--opts=a=1,password=SECRET",
        "refused hf_SECRET" + "x" * 28,
    ],
)
def test_a_secret_is_masked(text):
    assert "SECRET" not in masked(text).replace("AWS_SECRET", "")
    assert "SECRET" not in masked(" ".join(masked_words(["sh", "-c", text]))).replace(
        "AWS_SECRET", ""
    )


def test_everyday_words_are_left():
    text = "--max-tokens 9 --tokenizer gpt2 --pad-token x attend(key=k) http://host:80/a --passes b"
    assert masked(text) == text and masked_words(text.split()) == text.split()


def test_no_file_of_a_replay_holds_one(scripts, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "of-the-environment")
    held = "model.hub_token = 'of-the-model'; model.note = os.environ['SERVICE_TOKEN']"
    fails = "model[3].forward = lambda x: int(sys.argv[2] + model.note)"
    secret = ["--token", "of the command"]
    assert not scripts.cli("record", "-o", "trace", *scripts.write(held), *secret).returncode
    reports = [f"--{kind}=report.{kind}" for kind in ("json", "html", "markdown", "junit")]
    done = scripts.cli("replay", "trace", *reports, *scripts.write(held, fails), *secret)
    assert done.returncode == 1 and "--token ***" in done.stdout and sys.argv[-1] == secret[1]
    files = [*Path().glob("report.*"), *Path("trace").iterdir()]
    for text in (done.stdout, done.stderr, *(path.read_text("latin-1") for path in files)):
        assert "of the command" not in text and "of-the-" not in text


def test_nor_does_a_report_in_python():
    def fail(self, x):
        raise OSError("cannot reach https://me:SECRET@hub/model")

    report = twinrun.compare(case(), edited(case(), setting("a", function=fail)))
    assert "https://me:***@hub" in str(report) and "SECRET" not in repr(report)

"""Wrong input gets one message with the file, the cause and the fix, and exit 2."""

from pathlib import Path

import pytest
import torch
from conftest import CASE
from helpers import case, inference, net, vectors

import twinrun


def refused(done, *words):
    assert (done.returncode, done.stdout) == (2, ""), done
    assert all(word in done.stderr for word in words), done.stderr
    assert "Traceback" not in done.stderr and "twinrun/_" not in done.stderr


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("import no_such_package", ["does not import", "no_such_package", "case.py:15"]),
        ("def broken(:", ["does not import", "SyntaxError", "line 15"]),
        ("raise SystemExit(0)", ["does not import", "__main__"]),
        ("del model", ["has no function model()"]),
        ("del batch\ndef get_batch(step): ...", ["Rename get_batch() to batch()"]),
        ("model = model()", ["model is a Sequential, not a function"]),
        ("def batch(): ...", ["Define it as batch(step)"]),
        ("def model(): pass", ["model() returned None", "Return the model"]),
        ("def batch(step): return torch.ones(6, 8)", ["a Tensor", "return (inputs, None)"]),
        ("def batch(step): return 1, 2, 3", ["3 values", "((a, b), target)"]),
        ("def batch(step): return torch.ones(6, 8).numpy(), None", ["ndarray as its inputs"]),
        ("def loss(output, target): return output.sum().item()", ["a float", "without .item()"]),
        ("def loss(output, target): return output", ["shape [6, 4]", ".mean()"]),
        ("def optimizer(params): return 'adam'", ["not a torch.optim.Optimizer"]),
        ("def optimizer(p): return torch.optim.SGD(model().parameters())", ["holds none"]),
        ("def optimizers(model): ...", ["Keep one"]),
        ("def scheduler(optimizer): return 3", ["no step()"]),
        ("del loss", ["nothing to optimize"]),
        ("mode = 'training'", ['"train" or "eval"']),
        ("def model(): return nn.Linear(8, 4, device='meta')", ["meta device"]),
    ],
)
def test_a_wrong_case_file(cli, write, more, words):
    refused(cli("check", write("case.py", more), "--against", "repeat"), "case.py", *words)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--against chanels-last", "Did you mean 'channels-last'?"),
        ("--against channels_last", "Did you mean 'channels-last'?"),
        ("--against threads", "as in threads:1"),
        ("--against threads:0", "from 1 to"),
        ("--against threads:two", "not a whole number"),
        ("--against repeat:2", "takes no argument"),
        ("--against accumulate:2,reduce=sum", "Did you mean 'reduction'?"),
        ("--against accumulate:2,sum", "not key=value"),
        ("--against attention:flesh", "Did you mean 'flash'?"),
        ("--against device:gpu", "is no device"),
        ("--against recompute:7", "has no module '7'"),
        ("--against repeat+repeat", "twice"),
        ("--against repeat+case.py", "The file comes first"),
        ("--against cas.py", "Did you mean 'case.py'?"),
        ("--against repeat --steps 0", "from 1 to"),
        ("--against repeat --seed -1", "from 0 to"),
        ("--against repeat --reference case.py", "not a variant"),
        ("--against case.py --map 1", "OLD=NEW"),
        ("--against case.py --map norm=1", "no module of the reference"),
        ("--against repeat --json case.py", "would overwrite"),
        ("--against repeat --json .", "is a folder"),
        ("--against repeat --json none/report.json", "no folder none"),
        ("--agianst repeat", "--against"),
    ],
)
def test_a_wrong_argument(cli, write, options, words):
    refused(cli("check", write("case.py"), *options.split()), words)
    assert Path("case.py").read_text() == CASE


def test_a_misspelt_variant_is_refused_before_any_other_runs(cli, write):
    refused(cli("check", write("case.py"), "--against", "repeat", "--against", "evl"), "'eval'")


def test_files_that_are_no_case(cli, write):
    refused(cli("check", "."), "is a folder")
    refused(cli("check", write("notes.txt")), "not a Python file")
    Path("wide.py").write_text(CASE, encoding="utf-16")
    refused(cli("check", "wide.py"), "Save it as UTF-8")
    refused(cli("check", write("huge.py", "#" * (17 << 20))), "over 16 MB")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.py", CASE.encode("utf-8-sig")),
        ("crlf.py", CASE.replace("\n", "\r\n").encode()),
        ("latin.py", f"# coding: latin-1\n# é\n{CASE}".encode("latin-1")),
        ("My Case+v2.PY", CASE.encode()),
        ("torch.py", CASE.encode()),
    ],
)
def test_a_case_file_however_it_was_saved(cli, write, name, content):
    Path(name).write_bytes(content)
    assert cli("check", name, "--against", name, "--steps", "1").returncode == 0


def test_an_error_in_the_users_code_shows_only_their_frames(cli, write):
    more = """
    def helper(output):
        return output[99]
    def loss(output, target):
        return helper(output)
    """
    done = cli("check", write("case.py", more), "--against", "repeat")
    assert done.returncode == 3
    assert "IndexError" in done.stdout and "case.py:17, in helper" in done.stdout
    assert "_backends" not in done.stdout and "torch/" not in done.stdout


def test_a_function_with_a_near_name_is_noted(cli, write):
    more = "del optimizer\ndef optimiser(params): ..."
    done = cli("check", write("case.py", more), "--against", "repeat")
    assert "optimiser(), which twinrun does not call" in done.stdout


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: twinrun.compare(net(), "repeat"), "twinrun.Case"),
        (lambda: twinrun.compare(case(), net()), "The candidate is a Sequential"),
        (lambda: twinrun.compare(case(), ""), "not a variant"),
        (lambda: twinrun.compare(case(), "repeat", steps=1.5), "whole number"),
        (lambda: twinrun.compare(case(), "repeat", ignore=[3]), "globs"),
        (lambda: twinrun.compare(case(), "repeat", mapping=["a"]), "module paths"),
        (lambda: twinrun.Case(model=net(), batch=vectors), "not a function"),
    ],
)
def test_misuse_from_python_is_a_value_error(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_nesting_has_a_limit():
    def batch(step):
        inputs = torch.ones(6, 8)
        for _ in range(40):
            inputs = [inputs]
        return inputs, None

    with pytest.raises(twinrun.UsageError, match="nested 32 deep"):
        twinrun.compare(inference(batch=batch), "repeat")

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from twinrun._compare.lockstep.driver import Lockstep

SAMPLES = Path(__file__).with_name("samples")
COMMAND = [sys.executable, "-m", "twinrun"]
WRONG_EPS = """
def model():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16, 1e-6), nn.Tanh(), nn.Linear(16, 4))
"""


def strict_json(path):
    return json.loads(Path(path).read_text(), parse_constant=pytest.fail)


def test_a_divergence_is_one_plain_screen(cli, write):
    done = cli("check", write("before.py"), "--against", write("after.py", WRONG_EPS))
    lines = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (1, "")
    assert lines[0] == "DIVERGED  after.py, step 0, forward pass of 1 (LayerNorm, after.py:17)"
    assert "  settings that differ (reference -> candidate): eps 1e-05 -> 1e-06" in lines
    assert len(lines) < 10 and "\x1b" not in done.stdout


def test_agreement_says_what_it_covered(cli, write):
    done = cli("check", write("case.py"), "--against", "fused-optimizer")
    assert done.returncode == 0
    assert all(
        words in done.stdout for words in ("3 training steps", "_fused_adamw_", "would have")
    )


@pytest.mark.parametrize(
    ("candidates", "code"),
    [(["repeat", "channels-last"], 3), (["channels-last", "after.py", "repeat"], 1)],
)
def test_the_worst_verdict_gives_the_exit_code(cli, write, candidates, code):
    write("after.py", WRONG_EPS)
    options = [word for name in candidates for word in ("--against", name)]
    assert cli("check", write("case.py"), *options, "--json", "r.json").returncode == code
    assert [report["candidate"] for report in strict_json("r.json")["reports"]] == candidates


def test_without_a_candidate_every_variant_is_tried_or_skipped(cli, write, forked):
    done = cli("check", write("case.py"), "--steps", "1", "--json", "r.json")
    document = strict_json("r.json")
    skipped = {entry["candidate"]: entry["reason"] for entry in document["skipped"]}
    assert done.returncode == 0, done.stdout
    assert {"repeat", "bfloat16", "recompute"} <= {r["candidate"] for r in document["reports"]}
    assert "no effect" in skipped["channels-last"] and skipped["channels-last"] in done.stdout


def test_json_holds_no_bare_nan(cli, write):
    after = write("after.py", "def loss(output, target): return (output - 9).log().mean()")
    assert cli("check", write("case.py"), "--against", after, "--json", "r.json").returncode == 1
    finding = strict_json("r.json")["reports"][0]["findings"][0]
    assert (finding["phase"], finding["where"]) == ("loss", None)


def test_json_keeps_every_field_of_format_1(cli, write):
    def assert_holds(new, old):
        if isinstance(old, dict):
            for key in old:
                assert_holds(new[key], old[key])
        elif isinstance(old, list):
            assert isinstance(new, list)
            for pair in zip(new, old, strict=False):
                assert_holds(*pair)
        else:
            assert type(new) is type(old)

    cli("check", write("before.py"), "--against", write("after.py", WRONG_EPS), "--json", "r.json")
    assert_holds(strict_json("r.json"), strict_json(SAMPLES / "report_format_1.json"))


def test_names_cannot_steer_the_terminal(cli, write):
    more = """
    def model():
        built = nn.Sequential()
        built.add_module("[red]\\x1b[2J", nn.Sequential(nn.LayerNorm(8, EPS), nn.Linear(8, 4)))
        return built
    EPS = 1e-5
    """
    after = write("b.py", more.replace("1e-5", "1e-3"))
    done = cli("check", write("a.py", more), "--against", after)
    assert "[red]\\x1b[2J.0" in done.stdout and "\x1b" not in done.stdout


def test_variants(cli, write, forked):
    assert "accumulate:N" in cli("variants").stdout
    applying, others = cli("variants", write("case.py")).stdout.split("These do not:")
    assert "fused-optimizer" in applying and "channels-last" in others


def test_demo(cli):
    done = cli("demo")
    assert done.returncode == 0
    assert done.stdout.count("ROUNDING") == 3 and "eps 1e-05 -> 2e-05" in done.stdout


def test_a_fault_of_twinruns_own_exits_4(cli, write, monkeypatch):
    monkeypatch.setattr(Lockstep, "report", lambda *args: 1 / 0)
    done = cli("check", write("case.py"), "--against", "repeat")
    assert done.returncode == 4 and "a fault in twinrun" in done.stderr


def test_help_imports_no_framework():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert "check" in done.stdout
    assert not [line for line in done.stderr.splitlines() if line.endswith((" torch", " onnx"))]


def test_ctrl_c_leaves_nothing(write, tmp_path):
    more = """
    import time
    def model():
        return nn.Sequential(nn.Linear(8, 6000), nn.Linear(6000, 6000))  # too large for memory
    def loss(output, target):
        print("waiting", flush=True)
        time.sleep(600)
    """
    (scratch := tmp_path / "scratch").mkdir()
    process = subprocess.Popen(
        [*COMMAND, "check", write("case.py", more), "--against", "repeat"],
        env=os.environ | {"TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert not [path for path in scratch.rglob("*") if path.is_file()]
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_a_terminal_gets_a_progress_bar_and_colour(write):
    leader, follower = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, "check", write("case.py"), "--against", "repeat"],
        env={k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"},
        stdout=follower,
        stderr=follower,
    )
    os.close(follower)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(leader, 4096):
            shown += chunk
    os.close(leader)
    assert process.wait() == 0
    assert b"repeat, step" in shown and b"\x1b[1;32mIDENTICAL" in shown

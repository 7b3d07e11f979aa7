"""`twinrun record` and light traces."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from scripting import Scripts

from twinrun._trace.folder import Reader

SAVE = "after = lambda: torch.save(model.state_dict(), OUT)"
# One tensor is used three times inside a block and once outside it, which hooks would regroup.
SHARED_INPUTS = """
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))
        def forward(self, x):
            return (self.q(x) @ self.k(x).T).softmax(-1) @ self.v(x) * x
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.same = nn.Sequential(Attend()), nn.Identity()
        def forward(self, x):
            return x.sin() + self.inner(x) + x * self.same(x)
    model.insert(2, Block())
    model.insert(4, nn.ReLU(inplace=True))
"""
ALIASES = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.same, self.flat = nn.Sequential(nn.Dropout(0)), nn.Flatten(0)
        def forward(self, x):
            h, k = x.sin(), x.cos()
            g, flat = self.same(h), self.flat(k)
            g += x
            k.mul_(3)
            return g * h + flat.view_as(x)
    model.insert(2, Block())
"""
INPUT_GRADIENTS = """
    model.register_forward_pre_hook(lambda _, args: args[0].requires_grad_())
    def train(step, x, y):
        optimizer.zero_grad()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().mean().backward()
        optimizer.step()
"""
TOOLS = """
    from torch.utils.flop_counter import FlopCounterMode
    def before():
        torch.jit.trace(model, batch(0)[0], check_trace=False)
        with FlopCounterMode(display=False):
            model(batch(0)[0])
        torch.jit.trace(model, batch(0)[0], check_trace=False)
"""
PRODUCTS = "model[3].forward = lambda x: (1 + x / 9).cumprod(1) * (1 + x / 7).prod(1, True)"


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (SHARED_INPUTS, ()),
        (SHARED_INPUTS, ("--light",)),
        *((model, ()) for model in (PRODUCTS, ALIASES, INPUT_GRADIENTS, TOOLS)),
    ],
    ids=["shared", "light", "products", "aliases", "input-gradients", "tools"],
)
def test_recording_changes_no_bit(scripts, model, options):
    # Steps that are not wanted go by unwatched.
    scripts.record(model, SAVE, "OUT = 'plain.pt'", options=("--steps", "8:9"), status=3)
    scripts.record(model, SAVE, "OUT = 'recorded.pt'", options=options)
    plain, recorded = torch.load("plain.pt"), torch.load("recorded.pt")
    assert all(torch.equal(plain[name], recorded[name]) for name in plain)


def test_a_real_command_with_workers_keeps_its_output_status_and_bits(cli, write):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('own start-up')")
    loader = """
        class Data(torch.utils.data.Dataset):
            noise = nn.Linear(8, 8)
            __len__ = lambda self: 3
            __getitem__ = lambda self, n: (self.noise(batch(n)[0]).detach(), batch(n)[1])
        def before():
            for x, y in torch.utils.data.DataLoader(Data(), None, num_workers=1):
                train(0, x, y)
            print(model[0].weight.sum().item().hex())
            print("to stderr", file=sys.stderr)
            sys.exit(7)
    """
    command = Scripts(cli).write(loader)
    options = {"capture_output": True, "text": True, "env": os.environ | {"PYTHONPATH": "site"}}
    plain = subprocess.run(command[1:], **options)
    twinrun = [sys.executable, "-m", "twinrun", "record", "-o", "trace", "--steps", "2"]
    done = subprocess.run([*twinrun, *command], **options)
    assert (done.returncode, done.stdout) == (7, f"own start-up\n{plain.stdout}")
    assert "to stderr" in done.stderr and "2 steps will take about" in done.stderr
    assert Reader(Path("trace")).numbers == [0, 1]


def test_a_trace_is_replaced_only_on_request_and_only_by_a_step(scripts):
    scripts.record()
    assert "--force" in scripts.record(status=2).stderr
    scripts.record("model[3].forward = None", options=["--force"], status=1)
    assert Reader(Path("trace")).numbers == [0, 1, 2]
    scripts.record("steps = range(1)", options=["--force"])
    assert sorted(path.name for path in Path("trace").iterdir()) == [
        "final-state.json",
        "manifest.json",
        "step-000000.json",
        "tensors-000003.safetensors",
    ]


def test_a_folder_of_other_files_is_never_replaced(scripts):
    Path("trace").mkdir()
    Path("trace/steps.log").write_text("mine")
    assert "is no trace" in scripts.record(options=["--force"], status=2).stderr


def test_what_a_script_puts_in_the_traces_folder_stays(scripts):
    scripts.record("steps = []; open('trace/step-3.json', 'w').close()", status=3)
    assert [*Path("trace").iterdir()] == [Path("trace/step-3.json")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["record", "-o", "t"], "There is no command"),
        (["record", "-o", "t", "--", "train.py"], "Write `python train.py`"),
        (["record", "-o", "t", "--steps", "3:3", "--", "true"], "names no step"),
        (["replay", "t", "--", "true"], "t does not exist"),
    ],
)
def test_wrong_usage(cli, write, words, message):
    done = cli(*words)
    assert done.returncode == 2 and message in done.stderr and not Path("t").exists()


def test_a_command_without_torch_records_nothing(cli, write):
    done = cli("record", "-o", "t", "--", sys.executable, "-c", "pass")
    assert done.returncode == 3 and "imported torch" in done.stderr and not Path("t").exists()


@pytest.mark.parametrize("light", [(), ("--light",)])
@pytest.mark.parametrize("moment", ["os.kill(os.getpid(), 9)", "raise KeyError"])
def test_a_recording_that_is_cut_off_keeps_its_finished_steps(scripts, moment, light):
    cut = f"""
        def forward(x):
            if step == 2:
                {moment}
            return x.tanh()
        model[3].forward = forward
    """
    scripts.record(cut, options=light, status=137 if "kill" in moment else 1)
    scripts.record(trace="whole", options=light)
    scripts.answer("diff", "whole", "trace").is_("inconclusive", "--ignore later-steps")
    accepted = scripts.answer("diff", "whole", "trace", "--ignore", "later-steps")
    accepted.is_("identical", "2 training steps")


def test_a_failed_write_ends_the_recording_and_not_the_script(scripts):
    full = """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        plain = batch
        def batch(step):
            if step == 2:
                resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
            return plain(step)
        after = lambda: print("went on")
    """
    scripts.record(full)
    assert "recording has stopped" in scripts.output and "went on" in scripts.output
    assert len([*Path("trace").iterdir()]) == 5
    scripts.replay().is_("identical", "2 training steps")


def test_a_disk_without_room_is_not_filled(scripts, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "the disk has 1.0 MB free" in scripts.record(status=3).stderr


@pytest.mark.parametrize("light", [(), ("--light",)])
def test_diff_gives_the_first_step_and_tensor(scripts, light):
    nudge = """
        plain = train
        def train(step, x, y):
            if step == 1:
                model[4].bias.register_hook(lambda g: g.nextafter(g + 1))
            plain(step, x, y)
    """
    scripts.record(trace="a", options=light)
    scripts.record(nudge, trace="b", options=light)
    answer = scripts.answer("diff", "a", "b").finds((1, "backward", "4"), words="--steps 1:2")
    assert answer.report["findings"][0]["tensor"] == "4.bias"
    scripts.record("model[4].bias.requires_grad_(False)", trace="c", options=light)
    scripts.answer("diff", "a", "c").finds((0, "backward", "4"), words="only the reference has")


def test_outputs_under_other_names_are_not_called_identical(scripts):
    infer = "optimizer_of = lambda: None; train = lambda step, x, y: model(x)"
    named = "model.register_forward_hook(lambda _, x, output: {'logits': 5 * output})"
    scripts.record(infer, trace="a", options=["--light"])
    scripts.record(infer, named, trace="b", options=["--light"])
    scripts.answer("diff", "a", "b").is_("inconclusive", "only one trace has the output")


def test_light_traces_are_lined_up_and_small(scripts):
    resume = """
        model[2].p, steps = 0, range(FIRST, 40)
        optimizer_of = lambda: torch.optim.SGD(model.parameters(), lr=0.1)
        before = lambda: FIRST and model.load_state_dict(torch.load("20.pt"))
        plain = train
        def train(step, x, y):
            torch.save(model.state_dict(), f"{step}.pt")
            plain(step, x, y)
    """
    scripts.record("FIRST = 0", resume, trace="a", options=["--light"])
    scripts.record("FIRST = 20", resume, trace="b", options=["--light"])
    scripts.answer("diff", "a", "b").is_("identical", "20 training steps", "reference's step 20")
    assert Path("a/steps.log").stat().st_size < 40 * 500
    done = scripts.cli("replay", "a", *scripts.write())
    assert done.returncode == 2 and "light trace" in done.stderr


def test_a_folder_in_use_is_refused(scripts):
    second = """
        import subprocess
        def after():
            words = [sys.executable, "-m", "twinrun", "record", "-o", "trace", "--force"]
            done = subprocess.run([*words, "--", "touch", "began"], capture_output=True, text=True)
            print(done.returncode, done.stderr)
    """
    scripts.record(second)
    assert "2 twinrun: trace is in use" in scripts.output and not Path("began").exists()
    assert Reader(Path("trace")).numbers == [0, 1, 2] and not [*Path("trace").glob(".*")]


def test_a_trace_that_another_host_has_filled_meanwhile_is_kept(scripts):
    scripts.record("steps = range(1)", trace="other")
    fill = "import shutil; shutil.copytree('other', 'trace', dirs_exist_ok=True)"
    assert "filled by another" in scripts.record(fill, status=3).stderr
    assert Reader(Path("trace")).numbers == [0]


def test_a_replayed_script_does_not_train_on(scripts):
    done = scripts.against("", "steps = range(9); after = lambda: print('finished')")
    done.is_("identical", "stopped the script")
    assert "finished" not in scripts.output

"""Scripts for record and replay, and a quick way to start them."""

import gc
import json
import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch._dynamo

from twinrun._check.ranks import worker, workers
from twinrun._check.scripts import launch, reaper
from twinrun._check.scripts.sandbox import copies

# A test redefines some of its names where it says CHANGES.
SCRIPT = """\
import os, sys
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 4)
)
optimizer_of = lambda: torch.optim.AdamW(model.parameters(), lr=1e-2)
steps = range(3)

def batch(step):
    own = torch.Generator().manual_seed(step)
    return torch.randn(8, 8, generator=own), torch.randint(4, (8,), generator=own)

def train(step, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()

def before():
    pass

def after():
    pass

CHANGES
optimizer = optimizer_of()
before()
for step in steps:
    train(step, *batch(step))
after()
"""


def forked_run(command, mailbox, reaped=None, **streams):
    """Stands in for starting Python, which takes seconds. All that follows is the real thing."""
    sys.stdout.flush()
    if pid := os.fork():
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except pytest.fail.Exception:  # the test's time is up
            os.kill(pid, signal.SIGKILL)
            raise
        return status if status >= 0 else 128 - status
    torch.set_num_threads(1)
    gc.freeze()  # or each step's search for copies of the weights walks all of pytest's objects
    # pytest loads a plugin's whole package with a loader of its own, which runpy cannot use.
    sys.meta_path[:] = [f for f in sys.meta_path if not type(f).__module__.startswith("_pytest")]
    sys.stdout = sys.stderr = open("output.txt", "a", buffering=1)  # noqa: SIM115
    if sandbox := reaper.sandbox_of(mailbox):
        sandbox.ways()[Scripts.way]()
        copies.of_this_process().install()
    worker.run_here(command, str(mailbox.folder))


class Scripts:
    """Writes scripts in the working folder, and runs twinrun's commands on them."""

    script = SCRIPT
    way = 0  # into a replay's sandbox

    def __init__(self, cli):
        self.cli, self._count = cli, 0

    def write(self, *changes):
        self._count += 1
        text = self.script.replace("CHANGES", "\n".join(map(textwrap.dedent, changes)))
        Path(name := f"script{self._count}.py").write_text(text)
        return ["--", sys.executable, name]

    @property
    def output(self):
        return Path("output.txt").read_text() if Path("output.txt").exists() else ""

    def record(self, *changes, trace="trace", options=(), status=0):
        done = self.cli("record", "-o", trace, *options, *self.write(*changes))
        assert done.returncode == status, done.stderr + self.output
        return done

    def answer(self, *words):
        Path("answer.json").unlink(missing_ok=True)
        done = self.cli(words[0], "--json", "answer.json", *words[1:])
        assert Path("answer.json").exists(), done.stderr + self.output
        return Answer(json.loads(Path("answer.json").read_text())["reports"][0], done, self.output)

    def replay(self, *changes, trace="trace", options=()):
        return self.answer("replay", trace, *options, *self.write(*changes))

    def against(self, both, *changes):
        self.record(both)
        return self.replay(both, *changes)


class Answer:
    def __init__(self, report, done, output):
        self.report, self.text, self.status = report, done.stdout, done.returncode
        self._shown = done.stdout + output

    def is_(self, verdict, *words):
        assert self.report["verdict"] == verdict, self._shown
        assert self.status == {"diverged": 1, "inconclusive": 3}.get(verdict, 0)
        assert all(text in self.text for text in words), self._shown
        return self

    def blames(self, step, phase, where, ranks, *words):
        """Of the first finding."""
        first = self.is_("diverged", *words).report["findings"][0]
        found = first["step"], first["phase"], first["where"], first["ranks"], first["rank"]
        assert found == (step, phase, where, ranks, min(ranks, default=None)), self._shown
        return self

    def agrees(self, *words):
        return self.is_(
            "identical" if self.report["verdict"] == "identical" else "rounding", *words
        )

    def finds(self, *expected, words=()):
        found = [(f["step"], f["phase"], f["where"]) for f in self.report["findings"]]
        assert found == list(expected), self._shown
        return self.is_("diverged", *([words] if isinstance(words, str) else words))


# For one process or several. A test redefines some of its names where it says CHANGES.
RANKS_SCRIPT = """\
import contextlib, os, signal, sys, time
import torch
from torch import distributed as dist, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if "RANK" in os.environ:
    dist.init_process_group("gloo", os.environ.get("GROUP"), rank=rank, world_size=ranks)
torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(8, 15), nn.LayerNorm(15), nn.Dropout(0.1), nn.Tanh(), nn.Linear(15, 4)
)
optimizer_of = lambda weights: torch.optim.AdamW(weights, lr=1e-2)
loss_of, steps = F.cross_entropy, range(2)
ddp = lambda model, **options: DDP(model, **options) if ranks > 1 else model
wrap = ddp

def fsdp(model, **options):
    mesh = init_device_mesh("cpu", (ranks,))
    for unit in (model[0], model):
        fully_shard(unit, mesh=mesh, **options)
    return model

def batch(step):
    own = torch.Generator().manual_seed(step)
    return torch.randn(12, 8, generator=own), torch.randint(4, (12,), generator=own)

def share(whole):
    return whole[rank::ranks]

def backward(x, y):
    loss_of(forward(x), y).backward()

def train(step, x, y):
    optimizer.zero_grad()
    backward(share(x), share(y))
    before_update(step)
    optimizer.step()
    after_update(step)

before = after = lambda: None
before_update = after_update = lambda step: None

CHANGES
forward = wrap(model)
optimizer = optimizer_of(list(model.parameters()))
torch.manual_seed(1 + rank)
before()
for step in steps:
    train(step, *batch(step))
after()
if ranks > 1:
    dist.barrier()
"""


class RankScripts(Scripts):
    """Its commands run on twinrun's workers, which start far sooner than torchrun's."""

    script = RANKS_SCRIPT

    def __init__(self, cli, monkeypatch):
        super().__init__(cli)
        self._ranks = 0

        def run(command, mailbox, reaped=None):
            monkeypatch.setenv("GROUP", f"file://{mailbox.folder}/group")
            return workers.Ranks(self._ranks, most=2)(command, mailbox, "output.txt")

        monkeypatch.setattr(launch, "run", run)

    def on(self, ranks):
        self._ranks = 0 if ranks == 1 else ranks
        return self

    def against(self, both, *changes, ranks=(1, 2), options=()):
        self.on(ranks[0]).record(both)
        return self.on(ranks[1]).replay(both, *changes, options=options)

"""A replay cannot harm a file, and leaves no process behind."""

import errno
import os
import pickle
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from scripting import Scripts

from twinrun._check.scripts import reaper
from twinrun._check.scripts.mailbox import Mailbox
from twinrun._check.scripts.sandbox import copies, landlock
from twinrun._check.scripts.sandbox.folder import Sandbox

MOUNTS, LANDLOCK = 0, 1
SAMPLE = Path(__file__).with_name("samples") / "trace_format_1"
# How twinrun is started: as it is, by a user with no privilege, and as in a container.
SHUT = 'for n in user mnt; do echo 0 > /proc/sys/user/max_${n}_namespaces; done; exec "$@"'
SYSTEMS = {
    "plain": [],
    "unprivileged": ["unshare", "--map-user=1000", "--map-group=1000"],
    "no namespaces": ["unshare", "--map-root-user", "sh", "-c", SHUT, "-"],
}
needs_landlock = pytest.mark.skipif(not landlock.version(), reason="needs Landlock")


def contents(folder="."):
    own = ("script", "output", "answer", "trace")
    found = (
        p for p in Path(folder).rglob("*") if not p.relative_to(folder).parts[0].startswith(own)
    )
    return {
        str(p.relative_to(folder)): os.readlink(p)
        if p.is_symlink()
        else p.is_file() and p.read_bytes()
        for p in found
    }


@pytest.fixture
def work(tmp_path, monkeypatch):
    for name in ("work", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return tmp_path / "work"


@pytest.fixture(params=[MOUNTS, pytest.param(LANDLOCK, marks=needs_landlock)])
def way(request, monkeypatch):
    monkeypatch.setattr(Scripts, "way", request.param)
    return request.param


def replay(system, *words):
    if SYSTEMS[system] and subprocess.call([*SYSTEMS[system], "true"]):
        pytest.skip("needs user namespaces")
    trace = shutil.copytree(SAMPLE, "../trace", dirs_exist_ok=True)
    command = [*SYSTEMS[system], sys.executable, "-m", "twinrun", "replay", trace, *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def in_a_fork(function):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, pickle.dumps(function()))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        result = pipe.read()
    os.waitpid(child, 0)
    return pickle.loads(result)


WRITES = """
    import pathlib, shutil, tempfile, safetensors.torch
    log = open("log", "w")
    def after():
        torch.save(model.state_dict(), "last.pt")
        safetensors.torch.save_file(model.state_dict(), "last.safetensors")
        for saved in (torch.load("last.pt"), safetensors.torch.load_file("last.safetensors")):
            assert torch.equal(saved["0.bias"], model[0].bias)
        with open("metrics.txt", "a") as metrics, log:
            print(NAME, file=metrics), print(NAME, file=log)
        pathlib.Path(folder := tempfile.mkdtemp(), "state").write_text(NAME)
        shutil.move(folder, NAME)
        if NAME == "new":
            shutil.rmtree("old")
            print(open("metrics.txt").read().split(), sorted(os.listdir())[:5])
            END
"""


@pytest.mark.parametrize("end", ["pass", "os.kill(os.getpid(), 9)"])
def test_the_script_sees_its_own_files_and_the_real_ones_stay(scripts, work, way, end):
    scripts.record("NAME = 'old'", WRITES.replace("END", "pass"))
    before = contents()
    more = "NAME = 'new'; plain = after; after = lambda: [model[0].bias.data.add_(1), plain()]"
    answer = scripts.replay(WRITES.replace("END", end), more)
    assert contents() == before
    assert "['old', 'new'] ['last.pt', 'last.safetensors', 'log', 'metrics.txt', 'new']" in (
        scripts.output
    )
    assert "kept from the real ones (last.pt, last.safetensors, log, metrics.txt" in answer.text
    (kept,) = work.parent.glob("twinrun-replay-*/**/work/new/state")
    assert kept.read_text() == "new"


NATIVE = """
    import h5py, sqlite3, subprocess, numpy
    def write(step):
        subprocess.run(f"echo {NAME} > by-shell", shell=True, check=True)
        with h5py.File("weights.h5", "w") as file:
            file["name"] = NAME
        with sqlite3.connect("runs.db") as runs:
            runs.execute(f"create table if not exists {NAME}{step}(loss)")
        numpy.memmap("mapped", "S3", "r+" if os.path.exists("mapped") else "w+", shape=1)[0] = NAME
    plain = train
    train = lambda step, x, y: [plain(step, x, y), write(step)]
"""


def test_native_writers(scripts, work, way):
    scripts.record("NAME = 'old'", NATIVE)
    before = contents()
    answer = scripts.replay("NAME = 'new'", NATIVE)
    assert contents() == before
    if way == MOUNTS:
        answer.is_("identical", "by-shell, mapped, runs.db, weights.h5")
    else:
        answer.is_("inconclusive", "--allow-writes")
    scripts.replay("NAME = 'new'", NATIVE, options=("--allow-writes", ".")).is_("identical")
    assert Path("by-shell").read_text() == "new\n"


def test_a_full_disk_is_no_divergence(scripts):
    full = "plain = batch; batch = lambda step: plain(step) if step < 2 else os.write(FULL, b'.')"
    answer = scripts.against("", "FULL = os.open('/dev/full', os.O_WRONLY)", full)
    answer.is_("inconclusive", "has no room", "Set TMPDIR")


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_whole_tree_is_held_on_each_system(work, system):
    if system == "no namespaces" and not landlock.version():
        pytest.skip("needs Landlock")
    for name in ("best", "linked", "early"):
        Path(name).write_text("real")
    os.link("linked", "../twin")
    python = "import os; print('steered', file=open('early', 'w')); os.rename('early', 'late')"
    script = f"""
        echo steered > best; echo steered > ../twin; truncate -s 0 linked; rm -rf ../trace
        {sys.executable} -c "{python}; print(open('late').read())"
        setsid sleep 300 & echo "orphan $!"
    """
    before = contents()
    output = replay(system, "--", "sh", "-c", script).communicate()[0]
    assert contents() == before and contents("../trace") == contents(SAMPLE)
    assert "\nsteered\n" in output and "late" in output.partition("note: ")[2], output
    assert not psutil.pid_exists(int(output.partition("\norphan ")[2].split()[0]))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_the_tree_ends_with_twinrun(work, how):
    Path("best").write_text("real")
    script = "echo steered > best; (trap '' TERM; setsid sleep 300 & echo began; wait); true"
    twinrun = replay("plain", "--", "sh", "-c", script)
    assert any("began" in line for line in twinrun.stdout)
    Path("meanwhile").write_text("by another process")
    tree = psutil.Process(twinrun.pid).children(recursive=True)
    twinrun.send_signal(how)
    twinrun.communicate(timeout=60)
    while any(own.is_running() and own.status() != psutil.STATUS_ZOMBIE for own in tree):
        time.sleep(0.05)
    assert contents() == {"best": b"real", "meanwhile": b"by another process"}
    assert not os.listdir("../tmp") and contents("../trace") == contents(SAMPLE)


def test_a_servers_socket_can_be_reached(work, tmp_path):
    (folder := tmp_path / "sandbox").mkdir()

    def connect():
        Sandbox(folder).ways()[MOUNTS]()
        return socket.socket(socket.AF_UNIX).connect_ex("s")

    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(work / "s"))
        server.listen()
        assert in_a_fork(connect) == 0


def test_where_nothing_can_be_promised_the_script_does_not_start(work, monkeypatch):
    def refuse():
        raise OSError

    monkeypatch.setattr(Sandbox, "ways", lambda self: [refuse])
    (mailbox := Mailbox(work)).put("order", {"sandbox": str(work), "spared": []})
    assert reaper._start(["touch", "began"], mailbox, os.getpgrp()) is None
    assert "--allow-writes /" in mailbox.get("refusal") and not Path("began").exists()


@needs_landlock
@pytest.mark.parametrize("version", [1, 3])
def test_no_kernel_lets_a_file_be_truncated(work, monkeypatch, version):
    def truncate():
        landlock.restrict([])
        with pytest.raises(OSError) as refused:
            os.truncate("best", 0)
        return refused.value.errno

    Path("best").write_text("real")
    monkeypatch.setattr(landlock, "version", min(landlock.version(), version).__int__)
    assert in_a_fork(truncate) == errno.EACCES and Path("best").read_text() == "real"


def shuffle_files(seed):
    """What each of many random file operations gives, and then the whole folder."""
    draw = random.Random(seed)
    names = ["a", "b", "d", "e", "d/a", "d/b", "d/e", "d/e/a", "e/a", "link", "link/a"]

    def write(mode):
        with open(first, mode) as file:
            return file.write(second)

    operations = [
        *(lambda mode=mode: write(mode) for mode in ("w", "a", "x", "r+")),
        lambda: Path(first).read_text(),
        lambda: sorted(os.listdir(first)),
        lambda: os.mkdir(first),
        lambda: os.makedirs(first, exist_ok=True),
        lambda: os.remove(first),
        lambda: os.rmdir(first),
        lambda: shutil.rmtree(first),
        lambda: os.replace(first, second),
        lambda: shutil.copy2(first, second),
        lambda: os.truncate(first, 1),
        lambda: os.symlink("d", "link"),
        lambda: Path(first).touch(),
    ]
    results = []
    for _ in range(60):
        first, second = draw.sample(names, 2)
        try:
            results.append((number := draw.randrange(len(operations)), first, second))
            results.append(operations[number]())
        except OSError:
            results.append("fails")
    return results, contents()


@pytest.mark.parametrize("seed", range(12))
def test_the_view_behaves_as_a_file_system_does(work, way, seed):
    os.makedirs("d/e")
    for name in ("a", "d/a", "d/e/a"):
        Path(name).write_text(name)
    (folder := work.parent / "sandbox").mkdir()

    def inside():
        Sandbox(folder).ways()[way]()
        copies.of_this_process().install()
        return shuffle_files(seed)

    before, seen = contents(), in_a_fork(inside)
    assert contents() == before
    assert seen == shuffle_files(seed)

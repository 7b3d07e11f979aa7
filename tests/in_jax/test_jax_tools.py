"""The rest of twinrun with JAX: `diff` of Orbax checkpoints, pytest, the page, and `record`."""

import shutil
import subprocess
import sys
import textwrap

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from nets import case

import twinrun
from twinrun._check.weight_files import diff_files


class Outcomes(list):
    __hash__, __eq__ = object.__hash__, object.__eq__

    def __bool__(self):
        return True

    def pytest_runtest_logreport(self, report):
        self += [report] * (report.when == "call")


def diff(first, second):
    return diff_files(first, second, (), lambda share, doing: None)


def state(**changes):
    weights = nnx.state(nnx.Linear(3, 4, rngs=nnx.Rngs(0)))
    return {
        "params": weights,
        "step": 3,
        "scale": jnp.ones(2, jnp.bfloat16),
        "none": None,
    } | changes


def managed(folder, tree):
    with ocp.CheckpointManager(folder) as manager:
        manager.save(1, args=ocp.args.StandardSave(tree))
    return folder / "1"


def plain(folder, tree, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder, tree)
    return folder


def test_diff_reads_each_layout_of_orbax(tmp_path):
    first = managed(tmp_path / "a", state())
    for name, options in {"b": {}, "c": {"use_ocdbt": False}, "d": {"use_zarr3": True}}.items():
        report = diff(first, plain(tmp_path / name, state(), **options))
        assert (report.verdict, report.coverage.tensors) == ("identical", 4), str(report)
    (moved := state())["params"]["bias"][...] += 0.5
    report = diff(first, managed(tmp_path / "e", moved))
    assert [finding.tensor for finding in report.findings] == ["params.bias"]
    assert diff(first, managed(tmp_path / "f", state(step=4))).verdict == "diverged"
    texts = (plain(tmp_path / text, state(run=text)) for text in ("one", "two"))
    assert diff(*texts).verdict == "diverged"


def test_a_lost_chunk_is_no_block_of_zeros(tmp_path):
    first = plain(tmp_path / "a", {"w": np.zeros(3)}, use_ocdbt=False)
    (shutil.copytree(first, tmp_path / "b") / "w" / "0").unlink()
    with pytest.raises(twinrun.UsageError, match="damaged"):
        diff(first, tmp_path / "b")


def test_the_marker_and_golden_traces(tmp_path):
    def run(eps, *options):
        test = f"""
            import pytest, twinrun
            from nets import case

            @pytest.mark.twinrun
            def test_each(variant):
                twinrun.assert_same(case("linen"), variant, steps=1)

            def test_golden(assert_golden):
                assert_golden(case("linen", eps={eps}), steps=1)
        """
        (path := tmp_path / "test_net.py").write_text("import jax" + textwrap.dedent(test))
        outcomes = Outcomes()
        plain = f"--rootdir={tmp_path}", "-p", "no:cacheprovider", "--import-mode=importlib", "-k"
        pytest.main([str(path), *plain, *options], [outcomes])
        sys.modules.pop("test_net", None)
        return outcomes

    assert [r.outcome for r in run(1e-5, "remat or test_golden", "--twinrun-update")] == [
        "passed"
    ] * 2
    assert [r.outcome for r in run(1e-5, "test_golden")] == ["passed"]
    assert "LinenBlock_1.norm" in run(1.1e-5, "test_golden")[0].longreprtext


def test_the_page_shows_the_modules():
    report = twinrun.compare(case(), case(eps=1e-6), steps=1)
    assert "blocks.1.norm" in report._repr_html_() and len(report.detail.modules) > 10


def test_record_refuses_a_jax_script(tmp_path):
    (tmp_path / "train.py").write_text("import jax\nopen('ran', 'w')\n")
    command = [sys.executable, "-m", "twinrun", "record", "-o", "trace", "--", "python", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "twinrun check" in done.stderr and "JAX" in done.stderr
    assert not (tmp_path / "ran").exists()

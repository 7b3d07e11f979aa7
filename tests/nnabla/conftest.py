"""These tests run in the Python 3.10 environment: `make test-nnabla`."""

import subprocess
import sys

import pytest

from twinrun._cli import main


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process."""

    def cli(*words):
        monkeypatch.setattr(sys, "argv", ["twinrun", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return subprocess.CompletedProcess(words, stop.value.code, *capsys.readouterr())

    return cli

import os
import sys
from unittest import mock

import pytest

from mmadapt._cli import main
from tests.cli import toy


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A current folder that holds toy.py, with the process put back as it was afterwards."""
    (tmp_path / 'toy.py').write_text(toy.CONFIG)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, 'path', list(sys.path))
    with mock.patch.dict(os.environ):
        for variable in ('MMADAPT_TRACEBACK', 'RANK', 'SLURM_PROCID'):
            os.environ.pop(variable, None)
        yield tmp_path


@pytest.fixture
def refusal(capsys):
    """Run a command that must fail with one line, and return that line."""

    def run(*argv):
        try:
            status = main(argv)
        except SystemExit as stop:
            status = stop.code
        assert status in (1, 2)
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith('mmadapt: error: ')
        return line

    return run

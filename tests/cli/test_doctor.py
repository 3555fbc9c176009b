import re
import sys

import mmengine
import pytest
import torch

from mmadapt import compat
from mmadapt._cli import doctor, main


def test_doctor_reports_versions_device_memory_and_repairs(capsys):
    assert main(['doctor']) == 0
    report = capsys.readouterr().out
    assert re.search(rf'torch +{re.escape(torch.__version__)}', report)
    assert re.search(rf'mmengine +{mmengine.__version__}', report)
    assert re.search(r'type +(cpu|cuda)', report)
    assert re.search(r'memory +[\d.]+ [MGT]iB', report)
    assert all(repair in report for repair in compat.APPLIED)


def test_doctor_tells_a_missing_package_from_a_broken_one(project, monkeypatch, capsys):
    (project / 'damaged.py').write_text("raise OSError('libGL.so.1 is missing')")
    monkeypatch.syspath_prepend(project)
    monkeypatch.setitem(doctor._PACKAGES, 'damaged', ())
    monkeypatch.setitem(doctor._PACKAGES, 'absent', ())
    assert main(['doctor']) == 1
    report = capsys.readouterr().out
    assert re.search(r'damaged +broken: OSError: libGL.so.1 is missing', report)
    assert re.search(r'absent +not installed', report)


@pytest.mark.parametrize('part', ['models', 'datasets', 'engine'])
def test_doctor_fails_when_a_part_of_a_toolbox_does_not_import(monkeypatch, capsys, part):
    pytest.importorskip('mmdet')
    monkeypatch.setitem(sys.modules, f'mmdet.{part}', None)
    assert main(['doctor']) == 1
    assert re.search(rf'mmdet +broken: .*\(importing mmdet.{part}\)', capsys.readouterr().out)

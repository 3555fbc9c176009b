"""Run the tests marked ``gpu``, and measure what mmadapt costs, and write a short report.

It needs torch, mmengine and pytest, so it also runs in your own environment:
``python tools/gpu_report.py [REPORT] [pytest options]``. The costs need mmpretrain too.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parents[1]


class Collector:
    """A pytest plugin that keeps one table row for each test."""

    def __init__(self) -> None:
        self.rows: list[str] = []
        self.failures: list[str] = []

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == 'call' or not report.passed:
            name = report.nodeid.rpartition('::')[2].removeprefix('test_')
            figures = '; '.join(f'{key}: {value}' for key, value in report.user_properties)
            self.rows.append(f'| {name} | {report.outcome} | {figures} |')
        if report.failed:
            ending = '\n'.join(report.longreprtext.splitlines()[-25:])
            self.failures.append(f'## {report.nodeid}\n\n```text\n{ending}\n```\n')


def run_python(*arguments: str) -> str:
    """The output of another process, which has the card to itself."""
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    return done.stdout + (f'\n```text\n{done.stderr[-2000:]}```\n' if done.returncode else '')


def main() -> int:
    arguments = sys.argv[1:]
    named = arguments and not arguments[0].startswith('-')
    path = Path(arguments.pop(0) if named else 'work_dirs/gpu-report.md').resolve()
    os.chdir(ROOT)
    sys.path.insert(0, str(ROOT))
    # cuBLAS refuses deterministic mode without it.
    os.environ.setdefault('CUBLAS_WORKSPACE_CONFIG', ':4096:8')
    doctor = run_python('-m', 'mmadapt', 'doctor')
    costs = run_python('-W', 'ignore', '-m', 'tools.gpu_costs')
    collector = Collector()
    # Only these files: others import toolboxes that a GPU machine may lack.
    tests = sorted(Path('tests').rglob('test_*.py'))
    files = [str(path) for path in tests if 'pytest.mark.gpu' in path.read_text()]
    status = pytest.main(['-m', 'gpu', *files, *arguments], plugins=[collector])
    lines = [
        f'# mmadapt on a GPU\n\n```text\n{doctor}```\n',
        costs,
        '| Test | Outcome | Figures |\n| --- | --- | --- |',
        *collector.rows,
        '',
        *collector.failures,
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('\n'.join(lines))
    print(f'Wrote {path}')
    return status


if __name__ == '__main__':
    sys.exit(main())

"""Install one of the OpenMMLab stacks into .envs/, with no conda and no compiler.

PyPI has mmcv's compiled ops only as source, so py-rattler takes Python, torch and mmcv from
conda-forge, and pip adds the rest. Every step leaves a stamp of its inputs when it succeeds: an
interrupted or outdated step runs again on the next call, and a finished one is skipped.

Usage: python3 tools/setup_env.py {modern,classic,latest,cuda}
"""

from __future__ import annotations

import argparse
import asyncio
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REQUIREMENTS = ROOT / 'requirements'
STACKS = REQUIREMENTS / 'stacks'


def run_step(stamp: Path, inputs: Iterable[Path], action: Callable[[], None]) -> None:
    """Run ``action`` unless it has already finished for these input files in this checkout."""
    digest = hashlib.sha256(str(ROOT).encode())
    for path in inputs:
        digest.update(path.read_bytes())
    if stamp.exists() and stamp.read_text() == digest.hexdigest():
        return
    stamp.unlink(missing_ok=True)
    action()
    stamp.write_text(digest.hexdigest())


def pip_install(python: Path | str, *arguments: Path | str) -> None:
    options = ['--quiet', '--disable-pip-version-check', '--no-warn-script-location']
    options.append('--no-compile')  # Most modules are never imported.
    env = {**os.environ, 'PIP_ROOT_USER_ACTION': 'ignore'}
    if python != sys.executable:
        # Packages in ~/.local would count as installed, and shadow the stack's own.
        env['PYTHONNOUSERSITE'] = '1'
    command = [python, '-m', 'pip', 'install', *options, *arguments]
    subprocess.run([str(part) for part in command], check=True, env=env)


def install_conda_packages(spec_file: Path, prefix: Path) -> None:
    print(f"Installing conda-forge's packages into {prefix}", flush=True)
    solver = prefix.with_name(f'{prefix.name}-solver')
    for folder in (prefix, solver):
        shutil.rmtree(folder, ignore_errors=True)
    pip_install(sys.executable, '--target', solver, '-r', STACKS / 'solver.txt')
    # py-rattler's threads can crash an interpreter that is shutting down, so it gets its own.
    command = [sys.executable, __file__, '--solve', str(spec_file), str(prefix)]
    subprocess.run(command, check=True, env={**os.environ, 'PYTHONPATH': str(solver)})
    shutil.rmtree(solver)


async def solve_and_install(spec_file: Path, prefix: Path) -> None:
    import rattler

    lines = [line.strip() for line in spec_file.read_text().splitlines()]
    specs = [line for line in lines if line and not line.startswith(('#', '-'))]
    # The detected driver is what lets the solver take CUDA builds.
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(['conda-forge'], specs, virtual_packages=machine)
    records = [each for each in records if f'-{each.name.normalized}' not in lines]
    await rattler.install(records, prefix, show_progress=False)


def install_pypi_packages(stack: str, prefix: Path) -> None:
    print(f"Installing PyPI's packages into {prefix}", flush=True)
    python = prefix / 'bin' / 'python'
    pip_install(python, '--only-binary', ':all:', '-r', STACKS / f'{stack}.txt')
    pip_install(python, '--no-deps', '-r', STACKS / f'{stack}.toolboxes.txt')
    pip_install(python, '--no-deps', '--editable', ROOT)
    # `mim train mmadapt` looks for the package in site-packages, where an editable one is not.
    link = next(prefix.glob('lib/python3*/site-packages')) / 'mmadapt'
    link.unlink(missing_ok=True)
    link.symlink_to(ROOT / 'mmadapt')


def set_up(stack: str, prefix: Path) -> None:
    conda_specs = STACKS / f'{stack}.conda.txt'
    conda_stamp, pypi_stamp = prefix / '.conda-stamp', prefix / '.pypi-stamp'
    if not pypi_stamp.exists():
        # A killed pip can leave a package that looks installed and is not; start afresh.
        conda_stamp.unlink(missing_ok=True)
    run_step(conda_stamp, [conda_specs], lambda: install_conda_packages(conda_specs, prefix))
    pypi_inputs = [*sorted(REQUIREMENTS.rglob('*.txt')), ROOT / 'setup.py']
    run_step(pypi_stamp, pypi_inputs, lambda: install_pypi_packages(stack, prefix))


def main() -> None:
    if sys.argv[1:2] == ['--solve']:
        asyncio.run(solve_and_install(Path(sys.argv[2]), Path(sys.argv[3])))
        os._exit(0)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('stack', choices=['modern', 'classic', 'latest', 'cuda'])
    args = parser.parse_args()
    prefix = ROOT / '.envs' / args.stack
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with open(prefix.with_name(f'{prefix.name}.lock'), 'w') as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            set_up(args.stack, prefix)
        except subprocess.CalledProcessError as error:
            sys.exit(f'Set-up stopped, and goes on from here on the next call: {error}')


if __name__ == '__main__':
    main()

"""Installing the package, offline, into a fresh environment on top of the one under test."""

import importlib.util
import json
import re
import shutil
import sys
import zipfile

import pytest

from tests.cli import toy

OFFLINE = ['--no-index', '--no-build-isolation', '--no-cache-dir', '--disable-pip-version-check']
LIST_PACKAGES = """
import importlib.metadata, json
print(json.dumps([[d.metadata['Name'], d.version] for d in importlib.metadata.distributions()]))
"""
IMPORT_ALONE = """
import importlib, sys

toolboxes = 'mmpretrain', 'mmdet', 'mmseg', 'mmaction', 'mmpose', 'mmyolo'
for name in ('mmcv', *toolboxes, 'av', 'decord', 'safetensors'):
    sys.modules[name] = None  # as if it were not installed
import mmengine.hub, mmengine.runner

def bindings():
    found = {'finders': list(sys.meta_path)}
    for name, module in list(sys.modules.items()):
        if name.startswith(('mmengine', 'torch.utils.data')) or name in ('torch', 'numpy'):
            for key, value in list(vars(module).items()):
                if callable(value):
                    members = dict(vars(value)) if isinstance(value, type) else {}
                    methods = {member: id(v) for member, v in members.items() if callable(v)}
                    found[name, key] = id(value), methods
    return found

before = bindings()
import mmadapt
after = bindings()
changed = [key for key in before if before[key] != after[key]]
assert not changed, changed
assert 'mmadapt.compat' not in sys.modules
for name in mmadapt.__all__:
    registry = mmengine.HOOKS if name.endswith('Hook') else mmengine.PARAM_SCHEDULERS
    assert registry.get(name) is getattr(mmadapt, name), name

from mmadapt._cli import main
sys.exit(main(['doctor']))
"""


@pytest.fixture(scope='module')
def source(tmp_path_factory):
    """A copy of the project, so that building leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp('source')
    for name in ('mmadapt', 'requirements'):
        shutil.copytree(toy.ROOT / name, folder / name, ignore=shutil.ignore_patterns('*.pyc'))
    for name in ('setup.py', 'pyproject.toml', 'MANIFEST.in', 'README.md', 'LICENSE', '.gitignore'):
        shutil.copy(toy.ROOT / name, folder)
    return folder


@pytest.fixture(scope='module')
def wheel(source, tmp_path_factory):
    """Built from the source distribution, which must therefore be complete too."""
    folder = tmp_path_factory.mktemp('dist')
    build = f'from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})'
    toy.python('-c', build, cwd=source, path=())
    toy.python('-m', 'pip', 'wheel', *OFFLINE, *folder.glob('*.tar.gz'), cwd=folder, path=())
    return next(folder.glob('mmadapt-*.whl'))


@pytest.fixture(scope='module')
def installed(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp('environment')
    install_alone(wheel, folder)
    return folder


def install_alone(requirement, folder):
    """Install into a new environment in ``folder``, and check that only mmadapt arrives."""
    toy.python('-m', 'venv', '--without-pip', folder)
    # Unlike --system-site-packages, this also works when the tests themselves run in a venv.
    (site_packages,) = folder.glob('lib/python*.*/site-packages')
    (site_packages / 'outer.pth').write_text(
        '\n'.join(p for p in sys.path if p.endswith('-packages'))
    )

    def python(*arguments):
        return toy.run(folder / 'bin/python', *arguments, cwd=folder, path=())

    before = json.loads(python('-c', LIST_PACKAGES))
    python('-m', 'pip', 'install', *OFFLINE, '--no-compile', '--force-reinstall', requirement)
    after = json.loads(python('-c', LIST_PACKAGES))
    assert after[0][0] == 'mmadapt'
    assert after[1:] == before
    assert (site_packages / 'mmadapt/.mim/tools/train.py').is_file()


def test_the_wheel_holds_every_module_and_requires_nothing_but_extras(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if '.dist-info/' not in name}
        metadata = archive.read(f'{wheel.name.partition("-py3")[0]}.dist-info/METADATA').decode()
    modules = {str(path.relative_to(toy.ROOT)) for path in (toy.ROOT / 'mmadapt').rglob('*.py')}
    assert names == modules | {'mmadapt/py.typed', 'mmadapt/_core/recipes.json.gz'}
    assert all('extra ==' in line for line in re.findall('Requires-Dist: .*', metadata))
    assert {'engine', 'plot', 'video'} <= set(re.findall('Provides-Extra: (.*)', metadata))


def test_a_wheel_installs_alone_and_its_command_trains(installed, tmp_path):
    (tmp_path / 'toy.py').write_text(toy.CONFIG.replace('tests.cli.toy', 'plugin'))
    shutil.copy(toy.__file__, tmp_path / 'plugin.py')
    command = ['train', 'toy.py', '--cfg-options', 'custom_imports.imports=plugin']
    toy.run(installed / 'bin/mmadapt', *command, cwd=tmp_path, path=())
    assert len(toy.witnessed(tmp_path / 'work_dirs/toy')['batches']) == 16


@pytest.mark.skipif(shutil.which('git') is None, reason='needs git')
def test_a_git_url_installs_alone(source, tmp_path):
    identity = ['-c', 'user.name=test', '-c', 'user.email=test@example.com']
    for command in (['init'], ['add', '.'], [*identity, 'commit', '--no-gpg-sign', '-m', 'test']):
        toy.run('git', *command, cwd=source)
    install_alone(f'git+{source.as_uri()}', tmp_path)


@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ('mim', 'pkg_resources'))),
    reason='needs mim, which needs pkg_resources',
)
def test_mim_train_runs_the_hook(installed, tmp_path):
    (tmp_path / 'toy.py').write_text(toy.CONFIG.replace('tests.cli.toy', 'plugin'))
    shutil.copy(toy.__file__, tmp_path / 'plugin.py')
    command = ['train', 'mmadapt', 'toy.py', '--auto-adapt-batch-size', 'Full']
    toy.run(installed / 'bin/python', '-m', 'mim', *command, cwd=tmp_path, path=[tmp_path])
    assert len(toy.witnessed(tmp_path / 'work_dirs/toy')['batches'][0]) == 32


def test_the_package_needs_no_toolbox_and_importing_it_patches_nothing():
    report = toy.python('-c', IMPORT_ALONE)
    assert re.search('mmcv +not installed', report)
    assert 'DRN' not in report

import json
import sys

import pytest

from mmadapt._cli import main
from tests.cli import toy

ECHO = """
import json, sys
import beside_the_script
if __name__ == '__main__':
    print(json.dumps(sys.argv))
"""
SPAWNS = """
import multiprocessing, sys
assert 'mmadapt.compat' in sys.modules
if __name__ == '__main__':
    child = multiprocessing.get_context('spawn').Process(target=print)
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""


@pytest.fixture
def echo(project, capsys):
    (project / 'tools').mkdir()
    (project / 'tools/echo.py').write_text(ECHO)
    (project / 'tools/beside_the_script.py').touch()

    def run(*arguments):
        assert main(['run', 'tools/echo.py', *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    yield run
    sys.modules.pop('beside_the_script', None)


def test_a_script_gets_its_arguments_as_typed(echo):
    arguments = ['--help', '--version', '-x', 'a b', '--', '~', '$HOME', 'fe80::1']
    assert echo(*arguments) == ['tools/echo.py', *arguments]


def test_a_toolbox_config_among_the_arguments_becomes_its_path(echo):
    pytest.importorskip('mmdet')
    _, path = echo('mmdet::_base_/default_runtime.py')
    assert path.endswith('/mmdet/.mim/configs/_base_/default_runtime.py')


def test_the_exit_status_is_the_scripts(project):
    (project / 'fails.py').write_text('raise SystemExit(7)')
    with pytest.raises(SystemExit, match='7'):
        main(['run', 'fails.py'])


def test_a_spawned_process_has_the_repairs_before_it_imports_the_script(project):
    (project / 'spawns.py').write_text(SPAWNS)
    assert 'AssertionError' not in toy.python('-m', 'mmadapt', 'run', 'spawns.py')


def test_a_missing_script_gets_a_suggestion(refusal):
    pytest.importorskip('mmdet')
    assert 'Did you mean mmdet::tools/test.py?' in refusal('run', 'mmdet::tools/tset.py')

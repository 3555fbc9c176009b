"""The tutorial's commands, as they stand on its page, on a tiny version of its data."""

import os
import re
import shlex
import signal
import subprocess

from tests.test_docs import ROOT

PAGE = (ROOT / 'docs/tutorial.md').read_text()


def run(line, folder):
    command = shlex.split(line, comments=True) + ['--tiny'] * ('make_demo_data' in line)
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=folder)
    # A job in the background passes on that it ignores SIGINT, which a terminal does not.
    options.update(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    output = ''
    with subprocess.Popen(
        command, env=dict(os.environ, PYTHONUNBUFFERED='1'), **options
    ) as process:
        for text in process.stdout:
            output += text
            if 'Ctrl-C' in line and 'has set up this run' in text:
                process.send_signal(signal.SIGINT)
    assert process.returncode == (130 if 'Ctrl-C' in line else 0), output[-4000:]
    return output


def test_the_tutorial(tmp_path):
    (tmp_path / 'tools').symlink_to(ROOT / 'tools')
    (config,) = re.findall(r'```py\n(.*?)```', PAGE, re.S)
    (tmp_path / 'my_digits.py').write_text(config)
    lines = ''.join(re.findall(r'```sh\n(.*?)```', PAGE, re.S)).splitlines()
    _, probed, stopped, resumed, tested, _ = (run(line, tmp_path) for line in lines)
    assert len(probed.splitlines()) <= 40 and "mode='finetune' fits the recipe" in probed
    assert 'Received SIGINT' in stopped and 'The run resumes' in resumed
    validated, scored = (re.findall(r'top1: [\d.]+', each)[-1] for each in (resumed, tested))
    assert validated == scored
    assert (tmp_path / 'lr.png').stat().st_size

"""Train the digit classifier with AutoBatchSizeHook, and show the lines that matter.

It runs ``mmadapt train``, whose full log is in the work directory.
"""

from __future__ import annotations

import re
import subprocess
import sys

CONFIG = 'configs/mmpretrain/resnet_digits.py'
WORK_DIR = 'work_dirs/demo'
LOG_PREFIX = re.compile(r'^\S+ \S+ - mmengine - \S+ - ')


def main() -> int:
    arguments = ['train', CONFIG, '--work-dir', WORK_DIR]
    print('$ mmadapt', *arguments, flush=True)
    command = [sys.executable, '-u', '-m', 'mmadapt', *arguments]
    deciding = False
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as training:
        for line in training.stdout or ():
            message = LOG_PREFIX.sub('', line.rstrip())
            deciding = deciding or 'the ceiling is' in message
            if deciding:
                print(message, flush=True)
                deciding = not message.startswith('Limited by')
            elif score := re.search(r'Epoch\(val\) +\[(\d+)\].*top1: ([\d.]+)', message):
                print(f'Epoch {score[1]}: top-1 {float(score[2]):.1f}%', flush=True)
    print(f'The log, the adapted config and the plot of the trials are in {WORK_DIR}/.')
    return training.returncode


if __name__ == '__main__':
    sys.exit(main())

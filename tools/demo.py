"""Train a digit classifier with AutoBatchSizeHook, and show the lines that matter.

It runs ``mmadapt train``, whose full log is in the work directory.

Usage: python tools/demo.py [auto|exact|finetune|full|safe]
"""

from __future__ import annotations

import re
import subprocess
import sys

FOR_EIGHT_GPUS = 'configs/mmpretrain/resnet_8xb8_digits.py'
FOR_ONE = 'configs/mmpretrain/resnet_digits.py'
SHORTENED = 'configs/mmpretrain/convnext_finetune_digits.py'
WORK_DIR = 'work_dirs/demo'
LOG_PREFIX = re.compile(r'^\S+ \S+ - mmengine - \S+ - ')


def main() -> int:
    mode = sys.argv[1].capitalize() if sys.argv[1:] else 'Auto'
    config = dict(Full=FOR_ONE, Safe=FOR_ONE, Finetune=SHORTENED).get(mode, FOR_EIGHT_GPUS)
    arguments = ['train', config, '--auto-adapt-batch-size', mode, '--work-dir', WORK_DIR]
    print('$ mmadapt', *arguments, flush=True)
    command = [sys.executable, '-u', '-m', 'mmadapt', *arguments]
    deciding = False
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as training:
        for line in training.stdout or ():
            message = LOG_PREFIX.sub('', line.rstrip())
            is_entry = bool(LOG_PREFIX.match(line))
            deciding = message.startswith('AutoBatchSizeHook has set up') if is_entry else deciding
            if deciding:
                print(message, flush=True)
            elif score := re.search(r'Epoch\(val\) +\[(\d+)\].*top1: ([\d.]+)', message):
                print(f'Epoch {score[1]}: top-1 {float(score[2]):.1f}%', flush=True)
    print(f'The log, the adapted config and the plot of the trials are in {WORK_DIR}/.')
    return training.returncode


if __name__ == '__main__':
    sys.exit(main())

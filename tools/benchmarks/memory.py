"""Does a whole run stay under a real memory_limit on the CPU, and how much of it does it use?

Each case trains in a process of its own. The peak is the kernel's high-water mark of resident
memory, read before every reset, so it covers the probe too.

Usage: python tools/benchmarks/memory.py [CASE ...]
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import workloads
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmadapt._core.sizes import format_bytes, parse_bytes
from mmadapt._memory.meters import CpuMeter

# The workload, its number of images, the configured batch size, the mode and the limit.
CASES = {
    'resnet-shrink': (workloads.resnet, 200, 128, 'safe', '2GiB'),
    'resnet-grow': (workloads.resnet, 200, 4, 'full', '2GiB'),
    'mask-rcnn': (workloads.mask_rcnn, 160, 4, 'full', '2GiB'),
    'yolox': (workloads.yolox, 120, 4, 'full', '2GiB'),
}


class Peaks(Hook):
    priority = 'LOWEST'

    def __init__(self) -> None:
        self.meter, self.probe, self.training = CpuMeter(), 0, 0
        reset = CpuMeter.reset_peak

        def read_and_reset(meter: CpuMeter) -> None:
            self.probe = max(self.probe, meter.peak_bytes())
            reset(meter)

        CpuMeter.reset_peak = read_and_reset  # type: ignore[method-assign,assignment]

    def before_train(self, runner: Any) -> None:
        self.meter.reset_peak()

    def after_train(self, runner: Any) -> None:
        self.training = self.meter.peak_bytes()


def run_case(name: str, folder: Path) -> str:
    workload, count, configured, mode, limit_text = CASES[name]
    cfg = workload(folder, count, configured)
    hook = dict(type='mmadapt.AutoBatchSizeHook', mode=mode, memory_limit=limit_text)
    cfg.update(work_dir=str(folder), custom_hooks=[*cfg.get('custom_hooks', []), hook])
    runner, peaks = Runner.from_cfg(cfg), Peaks()
    runner.register_hook(peaks)
    runner.train()

    record = json.loads((folder / 'auto_batch_size.json').read_text())
    limit = parse_bytes(limit_text, 'limit')
    readings = [(t['batch_size'], t['peak_bytes']) for t in record['trials'] if t['peak_bytes']]
    need = np.polyval(np.polyfit(*zip(*readings), 1), configured)
    cells = (
        name,
        format_bytes(limit),
        f'{configured} ({need / limit:.1f}x the limit)',
        f'{record["batch_size"]} ({record["limited_by"]})',
        ', '.join(str(trial['batch_size']) for trial in record['trials']),
        f'{peaks.probe / limit:.0%}',
        f'{peaks.training / limit:.0%}',
    )
    return f'| {" | ".join(cells)} |'


def main() -> None:
    names = sys.argv[1:] or list(CASES)
    if len(names) == 1:
        with tempfile.TemporaryDirectory() as folder:
            print(run_case(names[0], Path(folder)))
        return
    print(
        '| Case | Limit | Configured (by the fit) | Chosen | Tried | Probe peak | Training peak |'
    )
    print('| --- ' * 7 + '|', flush=True)
    for name in names:
        done = subprocess.run([sys.executable, __file__, name], check=True, stdout=subprocess.PIPE)
        print(done.stdout.decode().splitlines()[-1], flush=True)


if __name__ == '__main__':
    main()

"""Train the same runs with a commit's code and with the working tree's, and compare the weights.

Both sides train the working tree's examples, shortened, on tiny data. Batch sizes are forced, so
nothing depends on timing or free memory. The exit status is 1 if any run differs or fails.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESNET, RESNET_8XB8 = 'mmpretrain/resnet_digits.py', 'mmpretrain/resnet_8xb8_digits.py'
MASK_RCNN, FCN, TSN = 'mmdet/mask-rcnn_digits.py', 'mmseg/fcn_digits.py', 'mmaction2/tsn_digits.py'
TWO_EPOCHS = {'train_cfg.max_epochs': 2}
ITERATIONS = {
    'train_cfg': dict(_delete_=True, by_epoch=False, max_iters=6),
    'train_dataloader.sampler.type': 'InfiniteSampler',
    'param_scheduler': [dict(type='mmadapt.WarmupCosineLR', warmup=2, by_epoch=False)],
}
SHRUNK = {'train_dataloader.batch_size': 8, 'train_cfg.max_iters': 4, 'param_scheduler.0.warmup': 2}
DROPOUT = {**TWO_EPOCHS, 'model.cls_head.dropout_ratio': 0.5}
CROPPED = {
    'train_cfg.max_epochs': 3,
    'train_dataloader.dataset.pipeline': [
        dict(type='DecordInit'),
        dict(type='SampleFrames', clip_len=1, frame_interval=1, num_clips=2),
        dict(type='DecordDecode'),
        dict(type='Resize', scale=(-1, 40)),
        dict(type='RandomCrop', size=32),
        dict(type='Flip', flip_ratio=0.5),
        dict(type='FormatShape', input_format='NCHW'),
        dict(type='PackActionInputs'),
    ],
}


def batch_hook(mode: str, size: int, **options: Any) -> dict[str, Any]:
    sizes = dict(min_batch_size=size, max_batch_size=size)
    return dict(type='mmadapt.AutoBatchSizeHook', mode=mode, **sizes, **options)


EXACT = batch_hook('exact', 4, base_batch_size=16)
RECOVERY = dict(type='mmadapt.OOMRecoveryHook')
CACHE = dict(type='mmadapt.FrameCacheHook', cache_dir='cache', max_size='64MiB')
# Its hash is not that of 'exact': all virtual ranks resume with the first one's BatchNorm buffers.
MID_EPOCH = {**DROPOUT, 'resume': True, 'load_from': 'exact/iter_3.pth'}
# Each run's example, hook and edits, and what its log must say for the run to be what it is for.
RUNS: dict[str, tuple[str, dict[str, Any], dict[str, Any], list[str]]] = {
    'full': (RESNET, batch_hook('full', 16), TWO_EPOCHS, []),
    'full, mmdet': (MASK_RCNN, batch_hook('full', 8), TWO_EPOCHS, []),
    'safe': (FCN, batch_hook('safe', 4), SHRUNK, []),
    'auto': (RESNET_8XB8, batch_hook('auto', 16), ITERATIONS, ['4 pieces of 16']),
    'exact': (TSN, EXACT, DROPOUT, ['4 pieces of 4']),
    'resumed': (TSN, EXACT, MID_EPOCH, ['resumed epoch']),
    'recovery': (RESNET, RECOVERY, TWO_EPOCHS, ['recompute 30%', 'offload', 'micro-batches']),
    'frame cache': (TSN, CACHE, CROPPED, ['hit rate 100.0%']),
}


def inject_ooms(runner: Any) -> None:
    """Step through the four exact remedies, one an iteration, and then force a split."""
    import torch

    pending = {1, 2, 3, 4}

    def fail_late_in_backward(_: torch.Tensor) -> None:
        if runner.iter in pending:
            pending.remove(runner.iter)
            raise torch.cuda.OutOfMemoryError('simulated')

    def fail_unless_split(_: Any, inputs: tuple[Any, ...]) -> None:
        if runner.iter == 5 and len(inputs[0][0]) > 4:
            raise torch.cuda.OutOfMemoryError('simulated')

    next(runner.model.parameters()).register_hook(fail_late_in_backward)
    runner.model.neck.register_forward_pre_hook(fail_unless_split)


def train(name: str) -> str:
    """Train one run in the current folder, and hash its parameters and buffers."""
    from mmengine import Config
    from mmengine.runner import Runner

    example, hook, edits, expected = RUNS[name]
    cfg = Config.fromfile(ROOT / 'configs' / example)
    cfg.merge_from_dict(edits)
    cfg.update(custom_hooks=[hook], work_dir=name, experiment_name=name)
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.visualizer.name = name  # Visualizers are global, and shared by name.
    cfg.train_dataloader.persistent_workers = False  # They would keep a resumed run from its bits.
    cfg.default_hooks.checkpoint.update(by_epoch=False, interval=3, max_keep_ckpts=-1)
    runner = Runner.from_cfg(cfg)
    if hook is RECOVERY:
        inject_ooms(runner)
    runner.train()
    log = Path(runner.logger.log_file).read_text().partition('Hooks will be executed')[2]
    if missing := [words for words in expected if words not in log]:
        raise RuntimeError(f'The log of {name!r} does not say {missing}.')
    digest = hashlib.sha256()
    for key, tensor in runner.model.state_dict().items():
        if not tensor.isfinite().all():
            raise RuntimeError(f'{key} of {name!r} is not finite, which would hide a difference.')
        digest.update(key.encode() + tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def train_all(code: Path) -> None:
    from mmengine.utils.dl_utils import mmcv_full_available

    import mmadapt.compat

    if not Path(mmadapt.__file__).resolve().is_relative_to(code):
        raise RuntimeError(f'mmadapt was imported from {mmadapt.__file__}, and not from {code}.')
    names = [name for name, run in RUNS.items() if run[0] != MASK_RCNN or mmcv_full_available()]
    Path('hashes.json').write_text(json.dumps({name: train(name) for name in names}))


def hashes_of(code: Path, folder: Path, data: Path) -> dict[str, str]:
    """Train all runs in one process that imports mmadapt from ``code``."""
    folder.mkdir()
    (folder / 'data').symlink_to(data)
    env = dict(os.environ, PYTHONPATH=str(code), OMP_NUM_THREADS='1', CUDA_VISIBLE_DEVICES='')
    command = [sys.executable, str(Path(__file__).resolve()), '--train', str(code)]
    done = subprocess.run(
        command, cwd=folder, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode:
        sys.exit(f'{done.stdout[-4000:]}\nTraining failed with the code of the {folder.name}.')
    return json.loads((folder / 'hashes.json').read_text())


def compare(commit: str, folder: Path) -> bool:
    code, data, archive = folder / 'code', folder / 'data', folder / 'code.tar'
    code.mkdir()
    for command in (
        ['git', '-C', ROOT, 'archive', '--output', archive, commit, 'mmadapt'],
        ['tar', '-xf', archive, '-C', code],
        [sys.executable, ROOT / 'tools/make_demo_data.py', data / 'digits', '--tiny'],
    ):
        if status := subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
            sys.exit(status)
    with ThreadPoolExecutor() as pool:
        old = pool.submit(hashes_of, code, folder / 'commit', data)
        new = pool.submit(hashes_of, ROOT, folder / 'working tree', data)
    then, now = old.result(), new.result()
    print(f'{"run":<14}{commit[:16]:<18}working tree')
    for name in RUNS:
        if name in then:
            verdict = 'same' if then[name] == now[name] else 'DIFFERENT'
            print(f'{name:<14}{then[name]:<18}{now[name]:<18}{verdict}')
        else:
            print(f"{name:<14}skipped: it needs mmcv's compiled ops")
    return then == now


def main() -> None:
    if sys.argv[1:2] == ['--train']:
        train_all(Path(sys.argv[2]))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('commit', help='the commit or tag to compare with')
    commit = parser.parse_args().commit
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if compare(commit, Path(folder).resolve()) else 1)


if __name__ == '__main__':
    main()

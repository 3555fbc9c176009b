"""The runs of test_ranks.py. Usage, on each rank: python -m tests.cuda.two_ranks FOLDER"""

import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from mmengine.dist import get_rank, init_dist

from tests.batch.toys import Run
from tests.conftest import isolate_mmengine_globals
from tests.cuda import examples
from tests.cuda.examples import EXAMPLES, MODES, PRECISIONS, RECOVERY, recipe, weights_of
from tests.cuda.watch import Neighbour

# Each mode on one toolbox, and each toolbox and precision at least once.
MODE_CASES = [*zip([*EXAMPLES, 'mmseg'], MODES, [*PRECISIONS] * 2)]
SQUEEZED = [('mmpretrain', 'float16'), ('mmseg', 'float32')]


def train(cfg, folder, **settings):
    with contextmanager(isolate_mmengine_globals)():
        run = Run(cfg, folder, launcher='pytorch', **settings)
    return dict(weights=weights_of(run), lines=run.log if get_rank() == 0 else '')


def train_all(folder):
    results = {}
    for toolbox, mode, precision in MODE_CASES:
        cfg, whole = examples.with_mode(toolbox, mode, precision, world_size=2), folder / mode
        again = dict(resume=True, load_from=str(whole / 'iter_2.pth'))
        results[mode] = train(cfg, whole), train(cfg, folder / f'{mode}-resumed', **again)
    for toolbox, precision in SQUEEZED:
        results[toolbox] = []
        for hooks in ([], [RECOVERY, dict(type=Neighbour, share=0.9)]):
            cfg = recipe(toolbox, precision, *hooks, batch_size=8, is_large=True)
            cfg.train_cfg.max_iters, cfg.default_hooks.checkpoint = 3, None
            results[toolbox].append(train(cfg, folder / toolbox))
    results['stock'] = train(recipe('mmseg', 'float32'), folder / 'stock')
    return results


if __name__ == '__main__':
    init_dist('pytorch')
    torch.save(train_all(Path(sys.argv[1])), f'{sys.argv[1]}/rank{get_rank()}.pt')
    torch.distributed.destroy_process_group()

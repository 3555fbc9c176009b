"""Models that talk within a step, on two gloo ranks, with simulated OOMs at seeded random points.

One pair of processes runs all cases. Usage: python -m tests.recovery.replay_ranks FOLDER [SEEDS]
"""

import gc
import hashlib
import json
import multiprocessing
import os
import random
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # each rank's optimizer would import it
import torch.distributed as dist
from mmengine.config import Config
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from torch import nn

from mmadapt import OOMRecoveryHook
from mmadapt._batch.probe.ranks import on_every_rank
from mmadapt._core.errors import AdaptError
from mmadapt._engine.patch import Patch
from mmadapt._step import collectives, offload, recompute, remedies
from tests.recovery import toy
from tests.recovery.test_exact import InPieces
from tests.stack import HAS_OPS
from tools.benchmarks.step_models import Workload, detected


class Centre(torch.autograd.Function):
    """Subtracts the mean over all ranks. Like SyncBN, it gathers forward and reduces backward."""

    @staticmethod
    def forward(ctx, x):
        means = [torch.empty(x.shape[1]) for _ in range(2)]
        dist.all_gather(means, x.mean(0))
        return x - sum(means) / 2

    @staticmethod
    def backward(ctx, gradient):
        mean = gradient.mean(0)
        dist.all_reduce(mean, async_op=True).wait()
        return gradient - mean / 2


class Synced(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)

    def forward(self, x):
        return x + nn.functional.dropout(Centre.apply(self.norm(self.linear(x)).exp()).tanh(), 0.1)


class Talker(toy.Toy):
    def __init__(self, has_unused=False):
        super().__init__()
        self.body = nn.Sequential(Synced(), Synced(), Synced())
        self.unused = nn.Linear(2, 2) if has_unused else None

    def forward(self, inputs, data_samples, mode):
        weight = torch.tensor(float(data_samples[0].index + 1))
        pending = dist.all_reduce(weight, async_op=True)  # still on its way at most faults
        losses = super().forward(inputs, data_samples, mode)
        pending.wait()
        offset = sum(all_gather_object(data_samples[0].index))
        return dict(loss=losses['loss_fit'] * weight / (offset + 10))


class RandomFaults(Hook):
    """Fails after a random layer, in forward or in backward, in most attempts at a step."""

    def __init__(self, seed):
        self.generator, self.raised = random.Random(seed), Counter()
        self.countdown = self.visits = self.span = 0

    def before_train(self, runner):
        self.handle = nn.modules.module.register_module_forward_hook(self.after_layer)

    def after_train(self, runner):
        self.handle.remove()

    def before_train_iter(self, runner, **_):
        (recovery,) = (hook for hook in runner.hooks if isinstance(hook, OOMRecoveryHook))
        recovery._backoffs.clear()
        # The first step shows how many points there are. The next, DDP rebuilds its buckets in.
        self.span, self.faults_left = self.span or self.visits, 3
        self.arm(0.9)

    def arm(self, probability):
        is_armed = self.span and self.faults_left and self.generator.random() < probability
        self.countdown = self.generator.randint(1, self.span) if is_armed else 0

    def after_layer(self, module, inputs, output):
        if isinstance(output, torch.Tensor) and output.grad_fn is not None:
            output.grad_fn.register_prehook(lambda _: self.visit('backward'))
            self.visit('forward')

    def visit(self, phase):
        self.visits += 1
        self.countdown -= 1
        if self.countdown == 0:
            self.raised[phase] += 1
            self.raised['under a remedy'] += bool(remedies._in_force.get()[0])
            self.faults_left -= 1
            self.arm(0.7)
            raise torch.cuda.OutOfMemoryError('simulated')


def distributed(**options):
    # Tiny buckets, so that DDP's own collectives fall between the model's.
    wrapper = {'broadcast_buffers': False, 'bucket_cap_mb': 1e-5, **options}
    return dict(launcher='pytorch', cfg=Config(dict(model_wrapper_cfg=wrapper)))


def talker(accumulation=1, hooks=(), **ddp):
    def make(folder):
        return toy.make_runner(
            folder,
            Talker(has_unused=ddp.get('find_unused_parameters', False)),
            recover=False,
            hooks=hooks,
            train_dataloader=toy.loader(42),
            train_cfg=dict(by_epoch=True, max_epochs=2),
            optim_wrapper=toy.wrapper(accumulative_counts=accumulation),
            **distributed(**ddp),
        )

    return make


def fcos(folder):
    changes = {
        'model.backbone': dict(depth=18, base_channels=8, norm_eval=False),
        'model.neck': dict(in_channels=[8, 16, 32, 64], out_channels=32),
        'model.bbox_head': dict(in_channels=32, feat_channels=32, stacked_convs=1),
    }
    workload = Workload(
        'mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py', detected, 64, 2, changes
    )
    return workload.runner(str(folder), iterations=10, **distributed(bucket_cap_mb=0.05))


CASES = {
    'both passes': talker(),
    'accumulation': talker(accumulation=2),
    'broadcast buffers': talker(broadcast_buffers=True),
    'unused parameters': talker(find_unused_parameters=True),
    'bucket views': talker(accumulation=3, gradient_as_bucket_view=True),
    'pieces': talker(hooks=[InPieces()]),
    **({'fcos': fcos} if HAS_OPS else {}),
}


def train(make, folder, faults=None):
    runner = make(folder)
    if faults is not None:
        runner.register_hook(OOMRecoveryHook(), 'LOW')
        runner.register_hook(faults)
    runner.train()
    state = b''.join(each.numpy().tobytes() for each in runner.model.state_dict().values())
    is_finite = all(bool(each.isfinite().all()) for each in runner.model.parameters())
    return dict(state=hashlib.sha256(state).hexdigest(), is_finite=is_finite)


def probe_with_an_unknown_collective(rank):
    """Rank 0 makes one in its trial. Returns each rank's error, and a sum taken afterwards."""

    def trial():
        dist.all_gather_into_tensor(torch.empty(2), torch.ones(1))
        if rank == 0:
            with Patch(collectives, '_KINDS', {}):
                dist.all_reduce(torch.ones(1))

    try:
        on_every_rank(trial)
    except (AdaptError, RuntimeError) as error:
        total = torch.tensor(rank + 5)
        dist.all_reduce(total)
        return str(error), int(total)
    return None


def run_rank(rank, folder, seeds):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME='lo')
    dist.init_process_group('gloo', f'file://{folder}/store', timedelta(seconds=60), 2, rank)
    recompute.SMALLEST_BYTES = offload.SMALLEST_BYTES = 0
    results = dict(probe=probe_with_an_unknown_collective(rank))
    for name, make in CASES.items():
        runs = results[name] = [train(make, folder)]
        gc.freeze()
        for seed in range(0 if name in ('both passes', 'fcos') else 2, seeds):
            faults = RandomFaults(f'{name} {seed} {rank}')
            if seed % 3 == rank:  # on rank 1, on rank 0, and then on both
                faults.arm = lambda probability: None
            runs.append(dict(train(make, folder, faults), raised=faults.raised))
    (folder / f'{rank}.json').write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == '__main__':
    import matplotlib.pyplot  # noqa: F401

    if HAS_OPS:
        import mmdet.models  # noqa: F401

    arguments = (Path(sys.argv[1]).resolve(), int(sys.argv[2]) if sys.argv[2:] else 3)
    fork = multiprocessing.get_context('fork')
    processes = [fork.Process(target=run_rank, args=(rank, *arguments)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))

"""Runs each scenario on two gloo ranks, and writes down how the ranks ended.

No launcher watches over them, so a rank that ends has ended by itself. The ranks are forked, to
pay for the imports once. Usage: python -m tests.recovery.two_ranks FOLDER
"""

import gc
import json
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # each rank's optimizer would import it
from mmengine.visualization import Visualizer

import mmadapt.compat  # noqa: F401
from mmadapt._recovery import stop_signal
from mmadapt._recovery.errors import OOMRecoveryError
from tests.recovery import toy

DEADLINE_SECONDS = 60


class Talkative(toy.Toy):
    """Averages a number over the ranks inside the step, as mmdet's heads and SyncBN do."""

    def __init__(self, faults, before_failing):
        super().__init__(faults)
        self.before_failing = before_failing

    def forward(self, *args, **kwargs):
        if self.before_failing:
            torch.distributed.all_reduce(torch.ones(1))
        losses = super().forward(*args, **kwargs)
        if not self.before_failing:
            torch.distributed.all_reduce(torch.ones(1))
        return losses


class Fickle(toy.Toy):
    """Sends a tensor of another size in a retry."""

    def forward(self, *args, **kwargs):
        torch.distributed.all_reduce(torch.ones(1 + len(self.faults.raised)))
        return super().forward(*args, **kwargs)


class Futuristic(toy.Toy):
    def forward(self, *args, **kwargs):
        torch.distributed.all_reduce(torch.ones(1), async_op=True).get_future().wait()
        return super().forward(*args, **kwargs)


class Spare(toy.Toy):
    def __init__(self, faults):
        super().__init__(faults)
        self.unused = torch.nn.Linear(2, 2)


def ddp(**options):
    # Tiny buckets, so that some are already on their way when backward fails.
    wrapper_cfg = {'broadcast_buffers': False, 'bucket_cap_mb': 1e-5, **options}
    return dict(cfg=dict(model_wrapper_cfg=wrapper_cfg))


def accumulating():
    return dict(ddp(), optim_wrapper=toy.wrapper(accumulative_counts=3, clip_grad=dict(max_norm=1)))


def auto(**options):
    return dict(ddp(**options), remedy='auto')


def with_buffer(faults):
    model = toy.Toy(faults)
    model.register_buffer('constant', torch.ones(3))
    return model


FORWARD_THEN_BACKWARD = {1: ('forward', 4), 13: ('backward', 2)}
SPLIT_THEN_BACKWARD = {3: ('forward', 4), 4: ('backward', 2)}
# name: (model, Runner options, for each rank {iteration: (phase, the most samples that fit)})
SCENARIOS = {
    'undisturbed': (toy.Toy, ddp, {}, {}),
    'forward then backward': (toy.Toy, ddp, {}, FORWARD_THEN_BACKWARD),
    'both ranks': (toy.Toy, ddp, {0: ('backward', 1)}, {0: ('forward', 3), 12: ('backward', 4)}),
    'broadcast buffers': (
        with_buffer,
        lambda: ddp(broadcast_buffers=True),
        {},
        FORWARD_THEN_BACKWARD,
    ),
    'unused parameters': (Spare, lambda: ddp(find_unused_parameters=True), {}, SPLIT_THEN_BACKWARD),
    'bucket views': (toy.Toy, lambda: ddp(gradient_as_bucket_view=True), {}, SPLIT_THEN_BACKWARD),
    'undisturbed accumulation': (toy.Toy, accumulating, {}, {}),
    'accumulation': (toy.Toy, accumulating, {4: ('backward', 2)}, {5: ('backward', 4)}),
    'lone sample': (toy.Toy, ddp, {}, {4: ('backward', 0)}),
    'lone samples on both': (toy.Toy, ddp, {4: ('forward', 0)}, {4: ('forward', 0)}),
    'failed rank lingers': (toy.Toy, ddp, {4: ('forward', 0)}, {}),
    'collective first': (lambda faults: Talkative(faults, True), ddp, {}, {4: ('forward', 4)}),
    'collective last': (lambda faults: Talkative(faults, False), ddp, {}, {4: ('forward', 4)}),
    'unused parameters in backward': (
        Spare,
        lambda: ddp(find_unused_parameters=True),
        {},
        {4: ('backward', 4)},
    ),
    'auto splits': (Spare, lambda: auto(find_unused_parameters=True), {}, FORWARD_THEN_BACKWARD),
    'no remedy fits': (lambda faults: Talkative(faults, False), auto, {}, {4: ('backward', 4)}),
    'another collective': (Fickle, auto, {}, {4: ('forward', 4)}),
    'future': (Futuristic, auto, {}, {4: ('forward', 4)}),
    'resumed': (toy.Toy, lambda: dict(ddp(), resume=True), {}, {}),
}


def run_rank(name, rank, port, folder):
    os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(port), GLOO_SOCKET_IFNAME='lo')
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE='2')
    with open(folder / f'{rank}.out', 'w') as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    stop_signal.POLL_SECONDS, stop_signal.GRACE_SECONDS = 0.2, 2.0
    make_model, options, *shortages = SCENARIOS[name]

    def when(phase, indices):
        failing_phase, fits = shortages[rank].get(runner.iter, (None, 0))
        return phase == failing_phase and len(indices) > fits

    faults = toy.Faults(when)
    runner = toy.make_runner(
        folder.with_name('lone sample') if name == 'resumed' else folder,
        make_model(faults),
        launcher='pytorch',
        env_cfg=dict(dist_cfg=dict(backend='gloo')),
        train_dataloader=toy.loader(56),
        **options(),
    )
    try:
        runner.train()
    except OOMRecoveryError:
        if name != 'failed rank lingers':
            raise
        # Its sockets stay open, so the other rank stays in its collective, as under NCCL.
        while not (folder / '1.ended').exists():
            time.sleep(0.05)
        raise
    layers = (runner.model.module.stem, runner.model.module.body, runner.model.module.head)
    weights = torch.cat([p.detach().flatten() for layer in layers for p in layer.parameters()])
    result = dict(weights=weights.tolist(), failed_in=[phase for phase, _ in faults.raised])
    (folder / f'{rank}.json').write_text(json.dumps(result))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def run_scenario(name, folder):
    folder.mkdir()
    with socket.socket() as free:
        free.bind(('127.0.0.1', 0))
        port = free.getsockname()[1]
    fork = multiprocessing.get_context('fork')
    processes = [fork.Process(target=run_rank, args=(name, r, port, folder)) for r in range(2)]
    start = time.monotonic()
    for process in processes:
        process.start()
    for rank in (1, 0):
        processes[rank].join(max(0, start + DEADLINE_SECONDS - time.monotonic()))
        (folder / f'{rank}.ended').touch()
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return dict(exit_codes=codes, seconds=time.monotonic() - start)


if __name__ == '__main__':
    root = Path(sys.argv[1])
    Visualizer()  # imports matplotlib
    gc.freeze()
    endings = {name: run_scenario(name, root / name) for name in SCENARIOS}
    (root / 'endings.json').write_text(json.dumps(endings))

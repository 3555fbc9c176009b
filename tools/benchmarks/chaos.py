"""Train a shrunk recipe of each toolbox under seeded faults, and compare with an undisturbed run.

Usage: python tools/benchmarks/chaos.py [--faults 200] [--toolboxes NAME ...] [--ranks 1 2]
                                        [--leave-out KIND ...] [--out FILE] [--overhead]

The faults are shared out over the toolboxes and rank counts, in rounds of one run each. A run is
started again with the same config until it ends. Each round is appended to FILE, and rounds that
are there already are left out, so the benchmark can run in parts. The exit status is 1 if a run
hung, was lost or ended with other weights, or if a signal cost a finished step.

Signals, kills, stopped workers and file size limits are real, and hit only the processes that this
script forks. NaN, an unreadable sample and short host memory are simulated, and pass with the next
start. A sample's augmentation is seeded by its index, which makes the pipelines deterministic.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import random
import resource
import signal
import socket
import statistics
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import mmengine.runner.runner
import numpy as np
import torch
from mmengine import Config
from mmengine.dataset import BaseDataset
from mmengine.dist import get_rank
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.utils import import_modules_from_strings

import mmadapt.compat  # noqa: F401
from mmadapt._faults.host_memory import HostMemory, Shortage
from mmadapt._state.rng import preserve_rng

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.faults import jobs
from tests.integration import recipes
from tools.make_demo_data import make_demo_data

RECIPES = dict(
    mmpretrain=recipes.resnet,
    mmdet=recipes.mask_rcnn,
    mmseg=recipes.segformer,
    mmaction=recipes.tsn,
)
SIGNALS = ('SIGTERM', 'SIGUSR1', 'SIGINT', 'SIGTERM to the group', 'SIGINT to the group')
KINDS = (*SIGNALS, 'kill', 'dead worker', 'hung worker', 'full disk', 'NaN', 'bad sample', 'memory')
FAULTS_A_ROUND, ITERATIONS, HANG_SECONDS = 5, 24, 300
HOOK = dict(type='mmadapt.FaultToleranceHook', worker_timeout=5)


def note(folder: Path, **event: Any) -> None:
    with (folder / 'events').open('a') as file:
        file.write(json.dumps(dict(event, time=time.monotonic())) + '\n')


class Chaos(Hook):
    """Causes one fault, at a random moment in or after a given iteration."""

    priority = 'HIGHEST'

    def __init__(self, folder: Path, fault: dict[str, Any] | None) -> None:
        self.folder, self.fault = folder, fault
        self.last_start, self.step_seconds = time.monotonic(), 0.02

    def before_train_iter(self, runner: Runner, **_: Any) -> None:
        fault = self.fault
        if fault and runner.iter >= fault['iteration'] and get_rank() == fault['rank']:
            self.fault = None
            delay = fault['delay'] * self.step_seconds
            threading.Timer(delay, self.cause, (runner, fault['kind'])).start()
        self.last_start = time.monotonic()

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        self.step_seconds = time.monotonic() - self.last_start
        if get_rank() == 0:
            note(self.folder, step=runner.iter)

    def cause(self, runner: Runner, kind: str) -> None:
        workers = [child.pid for child in multiprocessing.active_children()]
        note(self.folder, fault=kind)
        if kind in SIGNALS:
            send = os.killpg if 'group' in kind else os.kill
            send(os.getpid(), getattr(signal, kind.split()[0]))
        elif kind == 'kill':
            os.kill(os.getpid(), signal.SIGKILL)
        elif kind.endswith('worker') and workers:
            os.kill(workers[0], signal.SIGKILL if kind == 'dead worker' else signal.SIGSTOP)
        elif kind == 'full disk':
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        elif kind == 'NaN':
            model = getattr(runner.model, 'module', runner.model)
            parse = model.parse_losses
            model.parse_losses = lambda losses: parse({**losses, **spoilt(losses)})
        elif kind == 'bad sample':
            (self.folder / 'damaged').touch()
        elif kind == 'memory':
            HostMemory.shortage = lambda _: Shortage('Simulated.', is_of_workers=False)


def spoilt(losses: dict[str, Any]) -> dict[str, Any]:
    tensors = {name: each for name, each in losses.items() if isinstance(each, torch.Tensor)}
    return {name: each * math.nan for name, each in tensors.items()}


def seed_each_sample(folder: Path) -> None:
    read = BaseDataset.__getitem__

    def seeded(dataset: BaseDataset, index: int) -> Any:
        if index % 5 == 0 and (folder / 'damaged').exists():
            raise OSError('simulated')
        with preserve_rng():
            for seed in (random.seed, np.random.seed, torch.manual_seed):
                seed(index)
            return read(dataset, index)

    BaseDataset.__getitem__ = seeded


def configure(toolbox: str, data: Path) -> Config:
    cfg = RECIPES[toolbox](data)
    cfg.train_dataloader.update(batch_size=2, num_workers=1, persistent_workers=True)
    cfg.train_dataloader.dataset.indices = 16 if toolbox != 'mmseg' else None
    cfg.default_hooks.checkpoint.update(interval=1, max_keep_ckpts=1)
    if 'max_iters' in cfg.train_cfg:
        cfg.train_cfg.max_iters, cfg.default_hooks.checkpoint.interval = ITERATIONS, 5
    cfg.update(resume=True, load_from=None, log_level='WARNING')
    return cfg


def train(cfg: Config, folder: Path, rank: int, ranks: int, port: int, fault: Any) -> None:
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    output = os.open(folder / 'output', os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    seed_each_sample(folder)
    if 'max_epochs' in cfg.train_cfg:
        cfg.train_cfg.max_epochs = ITERATIONS * ranks // 8
    if ranks > 1:
        os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(port), WORLD_SIZE=str(ranks))
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        cfg.launcher = 'pytorch'
    cfg.update(work_dir=str(folder), experiment_name=uuid.uuid4().hex)
    runner = Runner.from_cfg(cfg)
    runner.register_hook(Chaos(folder, fault))
    runner.train()
    if rank == 0:
        torch.save(runner.model.state_dict(), folder / 'weights')


def start(cfg: Config, folder: Path, ranks: int, fault: Any = None) -> tuple[list, list[dict]]:
    """One start of the job. Returns the exit statuses (None for a hang), and the events."""
    folder.mkdir(exist_ok=True)
    for name in ('damaged', 'weights', 'output'):
        (folder / name).unlink(missing_ok=True)
    (folder / 'events').write_text('')
    with socket.socket() as free:
        free.bind(('127.0.0.1', 0))
        port = free.getsockname()[1]
    fork = multiprocessing.get_context('fork').Process
    job = [fork(target=train, args=(cfg, folder, r, ranks, port, fault)) for r in range(ranks)]
    for process in job:
        process.start()
    deadline = time.monotonic() + HANG_SECONDS
    while any(process.is_alive() for process in job) and time.monotonic() < deadline:
        time.sleep(0.01)
    note(folder, exit=True)
    codes = [process.exitcode for process in job]
    for process in job:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return codes, list(map(json.loads, (folder / 'events').read_text().splitlines()))


def draw_faults(seed: str, ranks: int) -> list[dict[str, Any]]:
    draw = random.Random(seed)
    return [
        dict(kind=draw.choice(KINDS), rank=draw.randrange(ranks), delay=2 * draw.random())
        | dict(iteration=iteration)
        for iteration in sorted(draw.sample(range(ITERATIONS - 4), FAULTS_A_ROUND))
    ]


def run_round(cfg: Config, folder: Path, ranks: int, faults: list, whole: Path) -> dict[str, Any]:
    cfg = Config({**cfg.to_dict(), 'custom_hooks': [*cfg.get('custom_hooks', []), HOOK]})
    result: dict[str, Any] = dict(faults=[], problems=[], exit_seconds=[])
    expected = None
    for fault in [*faults, None]:
        codes, events = start(cfg, folder, ranks, fault)
        steps = [event['step'] for event in events if 'step' in event]
        caused = next((event for event in events if 'fault' in event), None)
        result['faults'] += [caused['fault']] if caused else []
        if None in codes:
            result['problems'].append(f'hung after {caused}')
        if steps and expected not in (None, steps[0]):
            result['problems'].append(f'went on at step {steps[0]}, not {expected}')
        expected = None
        if caused and caused['fault'] in SIGNALS and any(codes):
            expected = steps[-1] + 1 if steps else None
            result['exit_seconds'].append(round(events[-1]['time'] - caused['time'], 3))
            if set(codes) != {128 + getattr(signal, caused['fault'].split()[0])}:
                result['problems'].append(f'exited with {codes} after {caused["fault"]}')
        if fault and codes == [0] * ranks:
            # It has ended in spite of the fault. The remaining ones get a run of their own.
            result['problems'] += differences(folder, whole)
            folder = folder.with_name(f'{folder.name}+')
    if codes != [0] * ranks:
        result['problems'].append(f'lost: {(folder / "output").read_text()[-1000:]}')
    else:
        result['problems'] += differences(folder, whole)
    return result


def differences(folder: Path, whole: Path) -> list[str]:
    ours, theirs = (torch.load(each / 'weights') for each in (folder, whole))
    return [] if all(ours[name].equal(theirs[name]) for name in theirs) else ['other weights']


def print_overhead(folder: Path) -> None:
    """The time from one step to the next, with a model that does nothing."""

    def idle_step(data: Any, optim_wrapper: Any) -> dict[str, Any]:
        starts.append(time.perf_counter())
        return dict(loss=torch.ones(()), loss_fit=torch.ones(()))

    class Report(Hook):
        def before_train(self, runner: Runner) -> None:
            runner.model.train_step = idle_step

        def after_train(self, runner: Runner) -> None:
            if get_rank() == 0:
                # Means of 20 steps take in the ranks' meetings, and their median drops the noise.
                print('>>', statistics.median(np.diff(starts[::20])) / 20 * 1000)

    starts: list[float] = []
    for ranks in (1, 2):
        times: dict[bool, list[float]] = {False: [], True: []}
        for has_hook in (False, True) * 3:
            options = dict(ranks=ranks, resume=False, param_scheduler=None)
            options.update(train_dataloader=jobs.loader(jobs.Samples(1000 * ranks)))
            job = jobs.Job(folder / 'idle', Report(), *[jobs.HOOK] * has_hook, **options)
            times[has_hook].append(float(job.log.partition('>>')[2].split()[0]))
        plain, hooked = min(times[False]), min(times[True])
        print(f'{ranks} rank(s): the hook adds {hooked - plain:.3f} ms to a step of {plain:.3f} ms')


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('--faults', type=int, default=200)
    parser.add_argument('--toolboxes', nargs='+', choices=RECIPES, default=list(RECIPES))
    parser.add_argument('--ranks', nargs='+', type=int, choices=[1, 2], default=[1, 2])
    parser.add_argument('--leave-out', nargs='+', choices=KINDS, default=[], metavar='KIND')
    parser.add_argument('--out', type=Path, default=Path('work_dirs/benchmarks/chaos.jsonl'))
    parser.add_argument('--overhead', action='store_true', help='time the idle hook instead')
    args = parser.parse_args()
    torch.set_num_threads(1)
    mmengine.runner.runner.collect_env = dict  # It takes longer than these runs.
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        if args.overhead:
            print_overhead(root)
            return 0
        make_demo_data(root / 'data', tiny=True)
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.touch()
        rounds = {r['name']: r for r in map(json.loads, args.out.read_text().splitlines())}
        cases = [(toolbox, ranks) for toolbox in args.toolboxes for ranks in args.ranks]
        for number in range(math.ceil(args.faults / FAULTS_A_ROUND / len(cases))):
            for toolbox, ranks in cases:
                if (seed := f'{toolbox}-{ranks}-{number}') in rounds:
                    continue
                # Here, so that no fork has to import them.
                import_modules_from_strings([f'{toolbox}.{p}' for p in ('models', 'datasets')])
                cfg, whole = configure(toolbox, root / 'data'), root / f'{toolbox}-{ranks}'
                if not whole.exists() and any(start(cfg, whole, ranks)[0]):
                    raise RuntimeError((whole / 'output').read_text())
                faults = [f for f in draw_faults(seed, ranks) if f['kind'] not in args.leave_out]
                rounds[seed] = dict(name=seed, **run_round(cfg, root / seed, ranks, faults, whole))
                with args.out.open('a') as file:
                    print(json.dumps(rounds[seed]), file=file)
                print(rounds[seed], flush=True)
    failed = [name for name, each in rounds.items() if each['problems']]
    count = sum(len(each['faults']) for each in rounds.values())
    slowest = max((s for each in rounds.values() for s in each['exit_seconds']), default=0)
    print(f'{count} faults in {len(rounds)} rounds. Failed: {", ".join(failed) or "none"}.')
    print(f'The slowest exit after a signal took {slowest:.2f} s.')
    return int(bool(failed))


if __name__ == '__main__':
    sys.exit(main())

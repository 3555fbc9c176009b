"""Train a shrunk recipe of each toolbox under seeded faults, and compare with an undisturbed run.

Usage: python tools/benchmarks/chaos.py [--faults 200] [--toolboxes NAME ...] [--ranks 1 2]
                                        [--leave-out KIND ...] [--out FILE] [--overhead]

The faults are shared out over the toolboxes and rank counts, in rounds of one run each. A run is
started again with the same config until it ends; each start is forked from this process, which has
done the imports. Each round is appended to FILE, and rounds that are there already are left out, so
the benchmark can run in parts. The exit status is 1 if a run hung, was lost or ended with other
weights, or if a signal cost a finished step or more than one step, one save and 2 s.

Signals, kills, stopped workers and file size limits are real, and hit only the processes that this
script forks. NaN, an unreadable sample and short host memory are simulated, and pass with the next
start. A sample's augmentation is seeded by its index, which makes the pipelines deterministic.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import json
import math
import multiprocessing
import os
import random
import resource
import shutil
import signal
import socket
import statistics
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from pathlib import Path
from typing import Any

import mmengine.hooks.runtime_info_hook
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
from mmadapt._resume.hook import ResumeHook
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
METRICS = dict(mmpretrain='Accuracy', mmaction='AccMetric')  # The others do not validate.
SIGNALS = ('SIGTERM', 'SIGUSR1', 'SIGINT', 'SIGTERM to the group', 'SIGINT to the group')
OF_WORKERS = ('dead worker', 'hung worker')
KINDS = (*SIGNALS, *OF_WORKERS, 'kill', 'full disk', 'NaN', 'bad sample', 'memory')
FAULTS_A_ROUND, ITERATIONS, HANG_SECONDS = 5, 24, 300
HOOK = dict(type='mmadapt.FaultToleranceHook', worker_timeout=10)


def note(folder: Path, **event: Any) -> None:
    with (folder / 'events').open('a') as file:
        file.write(json.dumps(dict(event, time=time.monotonic())) + '\n')


class Chaos(Hook):
    """Causes each fault at a random moment in or after its iteration."""

    priority = 'HIGHEST'
    keeps_state_on_resume = False

    def __init__(self, folder: Path, faults: list[dict[str, Any]]) -> None:
        self.folder, self.faults = folder, [each for each in faults if each['rank'] == get_rank()]
        self.last_start, self.step_seconds = time.monotonic(), 0.02

    def before_train_iter(self, runner: Runner, **_: Any) -> None:
        if self.faults and runner.iter >= self.faults[0]['iteration']:
            fault = self.faults.pop(0)
            threading.Timer(fault['delay'] * self.step_seconds, self.cause, (runner, fault)).start()
        self.last_start = time.monotonic()

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        self.step_seconds = time.monotonic() - self.last_start
        if get_rank() == 0:
            note(self.folder, step=runner.iter, seconds=self.step_seconds)

    def cause(self, runner: Runner, fault: dict[str, Any]) -> None:
        kind, workers = fault['kind'], [child.pid for child in multiprocessing.active_children()]
        if kind in OF_WORKERS and not workers:  # They are being replaced.
            self.faults.insert(0, fault)
            return
        note(self.folder, fault=fault)
        if kind in SIGNALS:
            send = os.killpg if 'group' in kind else os.kill
            send(os.getpid(), getattr(signal, kind.split()[0]))
        elif kind == 'kill':
            os.kill(os.getpid(), signal.SIGKILL)
        elif kind in OF_WORKERS:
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


@functools.cache
def configure(toolbox: str, data: Path) -> Config:
    # Here, so that no fork has to import them.
    parts = ('models', 'datasets', 'engine', 'evaluation', 'visualization')
    import_modules_from_strings([f'{toolbox}.{part}' for part in parts])
    gc.freeze()  # or each fork's collector would copy all of their pages
    cfg = RECIPES[toolbox](data)
    cfg.train_dataloader.update(batch_size=2, num_workers=1, persistent_workers=True)
    cfg.train_dataloader.dataset.indices = 16 if toolbox != 'mmseg' else None
    cfg.default_hooks.checkpoint.update(interval=1, max_keep_ckpts=1)
    if 'max_iters' in cfg.train_cfg:
        cfg.train_cfg.max_iters, cfg.default_hooks.checkpoint.interval = ITERATIONS, 5
    if toolbox in METRICS:
        samples = dict(cfg.train_dataloader.dataset, indices=6)
        sampler = dict(type='DefaultSampler', shuffle=False)
        cfg.val_dataloader = dict(cfg.train_dataloader, dataset=samples, sampler=sampler)
        cfg.update(val_cfg={}, val_evaluator=dict(type=METRICS[toolbox]))
        cfg.train_cfg.update(val_begin=1, val_interval=1)
    cfg.update(resume=True, load_from=None, log_level='WARNING')
    return cfg


def train(cfg: Config, folder: Path, rank: int, ranks: int, port: int, faults: Any) -> None:
    """One rank. With None for ``faults``, it has no hook of ours either."""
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
    cfg.custom_hooks = [*cfg.get('custom_hooks', []), *[HOOK] * (faults is not None)]
    runner = Runner.from_cfg(cfg)
    runner.register_hook(Chaos(folder, faults or []))
    try:
        runner.train()
    except SystemExit:
        note(folder, save_seconds=ResumeHook.of(runner).writer.longest_seconds)
        raise
    if rank == 0:
        torch.save(runner.model.state_dict(), folder / 'weights')


def start(cfg: Config, folder: Path, ranks: int, faults: Any) -> tuple[list, list[dict]]:
    """One start of the job. Returns the exit statuses (None for a hang), and the events."""
    folder.mkdir(exist_ok=True)
    for name in ('damaged', 'weights', 'output'):
        (folder / name).unlink(missing_ok=True)
    (folder / 'events').write_text('')
    with socket.socket() as free:
        free.bind(('127.0.0.1', 0))
        port = free.getsockname()[1]
    fork = multiprocessing.get_context('fork').Process
    job = [fork(target=train, args=(cfg, folder, r, ranks, port, faults)) for r in range(ranks)]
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


def draw_faults(seed: str, ranks: int, kinds: list[str]) -> list[dict[str, Any]]:
    draw, faults = random.Random(seed), []
    for iteration in sorted(draw.sample(range(ITERATIONS - 4), FAULTS_A_ROUND)):
        kind, delay = draw.choice(kinds), 2 * draw.random()
        rank = 0 if kind == 'full disk' else draw.randrange(ranks)  # Only that one writes.
        faults.append(dict(kind=kind, rank=rank, delay=delay, iteration=iteration))
    return faults


def run_round(cfg: Config, folder: Path, ranks: int, faults: list, whole: Path) -> dict[str, Any]:
    result: dict[str, Any] = dict(faults=[], problems=[], exits=[], starts=0)
    expected = None
    while not result['problems']:
        # A run outlives its workers, so one start takes all faults up to the first other one.
        count = next(
            (at for at, f in enumerate(faults) if f['kind'] not in OF_WORKERS), len(faults)
        )
        codes, events = start(cfg, folder, ranks, faults[: count + 1])
        result['starts'] += 1
        steps = [event['step'] for event in events if 'step' in event]
        caused = [event for event in events if 'fault' in event]
        result['faults'] += [event['fault']['kind'] for event in caused]
        faults = [fault for fault in faults if fault not in [event['fault'] for event in caused]]
        ends = [event for event in caused if event['fault']['kind'] not in OF_WORKERS]
        if None in codes:
            result['problems'].append(f'hung after {caused}')
        elif any(codes) and not ends:
            result['problems'].append(f'lost: {(folder / "output").read_text()[-1000:]}')
        if steps and expected not in (None, steps[0]):
            result['problems'].append(f'went on at step {steps[0]}, not {expected}')
        expected = None
        if ends and (kind := ends[0]['fault']['kind']) in SIGNALS and any(codes):
            expected = steps[-1] + 1 if steps else None
            result['exits'].append(describe_exit(ends[0]['time'], events))
            if set(codes) != {128 + getattr(signal, kind.split()[0])}:
                result['problems'].append(f'exited with {codes} after {kind}')
        if codes == [0] * ranks:
            result['problems'] += differences(folder, whole)
            if not faults or not caused:
                break
            # It has ended in spite of a fault. The remaining ones get a run of their own.
            folder = folder.with_name(f'{folder.name}+')
    return result


def describe_exit(signalled: float, events: list[dict]) -> dict[str, float]:
    """The seconds from a signal to the exit, and those beyond the longest step and save."""
    steps = [event for event in events if 'step' in event]
    step = max((event['seconds'] for event in steps), default=0)
    save = max(event.get('save_seconds', 0) for event in events)
    seconds = events[-1]['time'] - signalled
    return dict(
        seconds=round(seconds, 3),
        beyond=round(seconds - step - save, 3),
        steps=sum(event['time'] > signalled for event in steps),
    )


def differences(folder: Path, whole: Path) -> list[str]:
    ours, theirs = (torch.load(each / 'weights') for each in (folder, whole))
    return [] if all(ours[name].equal(theirs[name]) for name in theirs) else ['other weights']


def print_overhead(folder: Path) -> None:
    """The time from one step to the next, with a model that does nothing."""

    def idle_step(data: Any, optim_wrapper: Any) -> dict[str, Any]:
        starts.append(time.perf_counter())
        return dict(loss=torch.ones(()), loss_fit=torch.ones(()))

    class Report(Hook):
        keeps_state_on_resume = False

        def before_train(self, runner: Runner) -> None:
            runner.model.train_step = idle_step

        def after_train(self, runner: Runner) -> None:
            if get_rank() == 0:
                # Means of 20 steps take in the hook's threads, and their median drops the noise.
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
    # These take longer than the runs.
    mmengine.runner.runner.collect_env = dict
    mmengine.runner.runner.get_git_hash = mmengine.hooks.runtime_info_hook.get_git_hash = str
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
        kinds = [kind for kind in KINDS if kind not in args.leave_out]
        for number in range(math.ceil(args.faults / FAULTS_A_ROUND / len(cases))):
            for toolbox, ranks in cases:
                if (seed := f'{toolbox}-{ranks}-{number}') in rounds:
                    continue
                cfg, whole = configure(toolbox, root / 'data'), root / f'{toolbox}-{ranks}'
                if not whole.exists() and any(start(cfg, whole, ranks, None)[0]):
                    raise RuntimeError((whole / 'output').read_text())
                faults = draw_faults(seed, ranks, kinds)
                rounds[seed] = dict(name=seed, **run_round(cfg, root / seed, ranks, faults, whole))
                with args.out.open('a') as file:
                    print(json.dumps(rounds[seed]), file=file)
                print(rounds[seed], flush=True)
                for folder in root.glob(f'{seed}*'):
                    if rounds[seed]['problems']:  # Its log and checkpoints say why.
                        shutil.copytree(folder, args.out.parent / folder.name, dirs_exist_ok=True)
                    shutil.rmtree(folder)
    return summarize(list(rounds.values()))


def summarize(rounds: list[dict[str, Any]]) -> int:
    failed = [each['name'] for each in rounds if each['problems']]
    kinds = Counter(kind for each in rounds for kind in each['faults'])
    print(f'{kinds.total()} faults in {len(rounds)} rounds. Failed: {", ".join(failed) or "none"}.')
    print(', '.join(f'{kind}: {count}' for kind, count in sorted(kinds.items())))
    exits = [stop for each in rounds for stop in each['exits']]
    most = {key: max((stop[key] for stop in exits), default=0) for key in ('seconds', 'beyond')}
    print(
        f'{len(exits)} exits after a signal took at most {most["seconds"]:.2f} s, and at most '
        f'{most["beyond"]:.2f} s beyond one step and one save. The target for that is 2 s.'
    )
    return int(bool(failed) or most['beyond'] > 2)


if __name__ == '__main__':
    sys.exit(main())

"""A signal or max_time saves the run between two steps, and it then ends as it would have."""

import ctypes
import math
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
from mmengine.dist import get_rank

from mmadapt import FaultToleranceHook
from mmadapt._core.errors import AdaptError
from mmadapt._faults.options import parse_max_time
from mmadapt._resume.mailbox import Mailbox
from tests.faults import jobs
from tests.faults.jobs import HOOK, At, Job, Samples, assert_same_weights, loader, send

TERM = send(signal.SIGTERM)
WORKERS = dict(num_workers=2, persistent_workers=True)
SETUPS = {
    'workers': lambda: dict(
        train_dataloader=loader(**WORKERS), val_dataloader=loader(shuffle=False, **WORKERS)
    ),
    'iterations': lambda: jobs.by_iteration(num_workers=2),
    'accumulation': lambda: dict(accumulation=4),
}


def assert_resumes(first, second, whole, status):
    assert set(first.codes) == {status}, first.log
    assert first.steps + second.steps == whole.steps
    assert_same_weights(second, whole)


@pytest.mark.parametrize(
    ('number', 'iteration'), [(signal.SIGTERM, 0), (signal.SIGUSR1, 11), (signal.SIGINT, 17)]
)
def test_a_signal_finishes_the_step_and_saves(tmp_path, whole, number, iteration):
    first = Job(tmp_path, HOOK, At(iteration, send(number)))
    assert first.steps[-1] == iteration
    assert_resumes(first, Job(tmp_path, HOOK), whole, 128 + number)


@pytest.mark.parametrize('setup', SETUPS)
def test_signals_to_the_whole_group(tmp_path, setup):
    whole = Job(tmp_path / 'whole', **SETUPS[setup]())
    steps = []
    for number, iteration, event in [
        (signal.SIGINT, 1, 'before_train_iter'),
        (signal.SIGUSR1, 5, 'before_train_iter'),
        (signal.SIGTERM, 8, 'before_train_iter'),
        (signal.SIGTERM, 12, 'after_val_iter'),
    ]:
        job = Job(tmp_path, HOOK, At(iteration, send(number, True), event), **SETUPS[setup]())
        assert job.codes == [128 + number], job.log
        steps += job.steps
    last = Job(tmp_path, HOOK, **SETUPS[setup]())
    assert steps + last.steps == whole.steps
    assert_same_weights(last, whole)
    assert ('workers cannot be restored' in last.log) == (setup != 'accumulation')


@pytest.mark.parametrize('accumulation', [1, 4])
def test_a_signal_to_one_of_two_ranks(tmp_path, accumulation):
    options = dict(ranks=2, accumulation=accumulation, train_dataloader=loader(Samples(104)))
    options.update(val_dataloader=loader(Samples(200), shuffle=False))
    whole = Job(tmp_path / 'whole', **options)
    first = Job(tmp_path, HOOK, At(0, TERM, rank=1), **options)
    second = Job(tmp_path, HOOK, At(26, TERM, 'before_val', rank=1), **options)
    assert (first.codes, second.codes) == ([143, 143], [143, 143]), first.log + second.log
    assert 'in validation' in second.log
    last = Job(tmp_path, HOOK, **options)
    assert first.steps + second.steps + last.steps == whole.steps
    assert_same_weights(last, whole)


def test_an_ordinary_step_neither_meets_the_other_ranks_nor_asks_the_store(tmp_path):
    def forbid(_):
        def in_threads_only(original):
            def call(*args):
                assert threading.current_thread() is not threading.main_thread()
                return original(*args)

            return call

        for name in ('count', 'get', 'put'):
            setattr(Mailbox, name, in_threads_only(getattr(Mailbox, name)))
        torch.distributed.all_reduce = torch.distributed.barrier = None

    options = dict(ranks=2, train_cfg=dict(by_epoch=True, max_epochs=2, val_begin=9))
    options.update(val_dataloader=None, val_cfg=None, val_evaluator=None)
    assert Job(tmp_path, HOOK, At(0, forbid), **options).codes == [0, 0]


def test_a_signal_inside_a_long_call_costs_no_further_step(tmp_path):
    """Python's handler runs only after that call, when the other rank is in the next step."""

    def compute(_):
        threading.Timer(0.2, TERM).start()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # so that the sleep goes on
        time.sleep(1.5)

    def dawdle(_):
        time.sleep(0.05)

    hooks = At(1, compute, rank=1), At(1, dawdle, 'after_train_iter', rank=1)
    job = Job(tmp_path, HOOK, *hooks, ranks=2)
    assert (job.codes, job.steps) == ([143, 143], [0, 1])


def test_a_vote_that_a_rank_misses_is_called_again(tmp_path):
    def keep_the_interpreter(_):
        ctypes.PyDLL(None).sleep(2)

    options = dict(ranks=2, train_dataloader=loader(Samples(104)))
    first = Job(tmp_path, HOOK, At(2, TERM), At(2, keep_the_interpreter, rank=1), **options)
    assert_resumes(first, Job(tmp_path, HOOK, **options), Job(tmp_path / 'whole', **options), 143)


def test_a_rank_that_lags_in_validation_does_not_catch_up_first(tmp_path):
    slow = Samples(4000, on_read=lambda _: time.sleep(get_rank()))
    stop = At(3, TERM, 'after_val_iter', rank=1)
    job = Job(tmp_path, HOOK, stop, ranks=2, val_dataloader=dict(loader(slow), batch_size=1))
    assert job.codes == [143, 143] and 'in validation' in job.log


def test_ranks_with_unequal_shares_of_validation_do_not_hang(tmp_path):
    uneven = loader(Samples(9))
    uneven['sampler'].update(round_up=False)
    assert Job(tmp_path, HOOK, ranks=2, val_dataloader=uneven).codes == [0, 0]


def test_neither_a_metric_nor_a_batch_is_waited_for(tmp_path, whole):
    class Slow(jobs.Error):
        def compute_metrics(self, results):
            TERM()
            time.sleep(600)

    def hang():
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(600)

    first = Job(tmp_path, HOOK, val_evaluator=dict(type=Slow))
    slow = loader(Samples(on_read=jobs.once(tmp_path, hang, 3)), num_workers=1)
    second = Job(tmp_path, HOOK, train_dataloader=slow)
    assert (first.codes, second.codes) == ([143], [143])
    assert_same_weights(Job(tmp_path, HOOK), whole)


def test_a_signal_to_another_rank_breaks_the_metric_off(tmp_path):
    class Slow(jobs.Error):
        def compute_metrics(self, results):
            time.sleep(600)

    def later(_):
        threading.Timer(0.5, TERM).start()

    options = dict(ranks=2, checkpoint=dict(save_best='toy/error', rule='less'))
    stop = At(3, later, 'before_val', rank=1)
    first = Job(tmp_path, HOOK, stop, val_evaluator=dict(type=Slow), **options)
    assert 'in validation' in first.log
    assert_resumes(first, Job(tmp_path, HOOK, **options), Job(tmp_path / 'whole', **options), 143)


def test_a_signal_while_trained_batches_are_passed_over(tmp_path, whole):
    first = Job(tmp_path, HOOK, At(9, TERM))
    second = Job(tmp_path, HOOK, train_dataloader=loader(Samples(on_read=TERM)))
    assert (second.codes, second.steps) == ([143], [])
    assert_resumes(first, Job(tmp_path, HOOK), whole, 143)


def test_a_hook_that_loads_batches_inside_a_step_is_not_broken_off(tmp_path):
    """As PreciseBNHook does."""

    def read(runner):
        for _ in runner.train_dataloader:
            pass

    def run(folder, *hooks, on_read=None):
        data = loader(Samples(on_read=on_read), num_workers=1)
        return Job(folder, At(1, read, 'after_train_iter'), *hooks, train_dataloader=data)

    first = run(tmp_path, HOOK, At(1, TERM), on_read=lambda _: time.sleep(0.02))
    assert_resumes(first, run(tmp_path, HOOK), run(tmp_path / 'whole'), 143)


def test_a_signal_in_mmpretrains_second_validation_keeps_the_ema_apart(tmp_path):
    hooks = pytest.importorskip('mmpretrain.engine.hooks')

    def run(folder, *more):
        ema = hooks.EMAHook(momentum=0.1, evaluate_on_origin=True)
        return Job(folder, custom_hooks=[*more, ema])

    first = run(tmp_path, HOOK, At(6, TERM, 'after_val_epoch'))
    assert_resumes(first, run(tmp_path, HOOK), run(tmp_path / 'whole'), 143)


def test_a_users_handler_runs_even_one_that_exits(tmp_path):
    def build(folder, **options):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        return jobs.make_runner(folder, **options)

    job = Job(tmp_path, HOOK, At(2, TERM), build=build)
    assert (job.codes, job.checkpoints) == ([7], ['interrupted.pth'])


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    def press(_):
        for _ in range(600):
            send(signal.SIGINT)()
            time.sleep(0.2)

    job = Job(tmp_path, HOOK, At(2, press))
    assert (job.codes, job.checkpoints) == ([1], [])


def test_max_time(tmp_path, whole):
    def pass_time(_):  # simulated
        clock = time.monotonic
        time.monotonic = lambda: clock() + 3500

    first = Job(tmp_path, dict(HOOK, max_time='1h'), At(8, pass_time))
    assert first.steps[-1] == 8
    assert_resumes(first, Job(tmp_path, dict(HOOK, max_time='1h')), whole, 142)


def test_nothing_is_left_behind(tmp_path):
    numbers = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1
    before = list(map(signal.getsignal, numbers))
    runner = jobs.make_runner(tmp_path, [dict(HOOK)])
    runner.train()
    assert list(map(signal.getsignal, numbers)) == before
    assert not {'run', 'run_iter'} & {*vars(runner.train_loop), *vars(runner.val_loop)}
    assert 'toy/error' in runner.val()


@pytest.mark.parametrize(
    'text',
    [
        *('11h30m', '11:30:00', 41400, '41400', 4.14e4, '4.14e4', '11.5h', '11H 30M', '690min'),
        *('11 hours, 30 minutes', '0-11:30:00', '0-11:30', '00:11:30:00', timedelta(hours=11.5)),
    ],
)
def test_lengths_of_time(text):
    assert parse_max_time(text, 'max_time') == 41400


def test_days_and_no_limit():
    for text in ('2d', '2 days', '2-0', '2-00:00:00', '48:00:00', timedelta(days=2)):
        assert parse_max_time(text, 'max_time') == 2 * 86400
    for text in (None, 'None', 'UNLIMITED', math.inf):
        assert parse_max_time(text, 'max_time') == math.inf


@pytest.mark.parametrize(
    'option',
    [
        *(dict(max_time=value) for value in ('11:30', 0, -1, '', True, 12, '0.5')),
        dict(on_nan=None),
        *(dict(max_bad_samples=value) for value in (-1, 0.01, '1%', None)),
        dict(worker_timeout='soon'),
    ],
)
def test_bad_options_are_named(option):
    with pytest.raises(AdaptError, match=next(iter(option))):
        FaultToleranceHook(**option)

"""The hook beside AutoBatchSizeHook's modes, which replace the loader and the step."""

import multiprocessing
import signal
import uuid

import pytest
from mmengine.runner import Runner

from mmadapt._faults.hook import add_fault_tolerance
from tests.batch import toys
from tests.faults.jobs import (
    HOOK,
    At,
    Job,
    Samples,
    assert_same_weights,
    by_iteration,
    loader,
    once,
    send,
)
from tests.resume.conftest import device, quick_runs  # noqa: F401
from tests.resume.runs import MODEL
from tests.video import harness
from tests.video.conftest import clips  # noqa: F401


@pytest.mark.usefixtures('device', 'quick_runs')
@pytest.mark.parametrize(
    ('mode', 'recipe', 'is_late'),
    [('exact', toys.iteration_recipe, False), ('auto', toys.epoch_recipe, True)],
)
def test_a_planned_run_is_stopped_and_resumed(tmp_path, mode, recipe, is_late):
    class Adds(At):
        def after_load_checkpoint(self, runner, checkpoint):
            add_fault_tolerance(runner, is_late=True)

    def build(folder, hooks):
        plan = dict(type='mmadapt.AutoBatchSizeHook', mode=mode, base_batch_size=8)
        plan['max_batch_size'] = 4  # Or auto would choose by timing, and two runs could differ.
        cfg = recipe(model=MODEL, work_dir=str(folder), resume=True)
        cfg.custom_hooks = [plan, *(hook for hook in hooks if isinstance(hook, dict))]
        cfg.experiment_name = uuid.uuid4().hex
        runner = Runner.from_cfg(cfg)
        for hook in hooks:
            if not isinstance(hook, dict):
                runner.register_hook(hook)
        return runner

    whole = Job(tmp_path / 'whole', build=build)
    first = Job(tmp_path, HOOK, At(1, send(signal.SIGTERM)), build=build)
    added = Adds(-1, None) if is_late else HOOK
    second = Job(tmp_path, added, At(2, send(signal.SIGTERM)), build=build)
    assert first.codes == second.codes == [143], first.log + second.log
    last = Job(tmp_path, HOOK, build=build)
    assert first.steps + second.steps + last.steps == whole.steps
    assert_same_weights(last, whole)
    assert 'hook FaultToleranceHook' not in first.log and 'hook NanGuard' not in first.log


@pytest.mark.parametrize('by_epoch', [True, False])
def test_the_frame_caches_samples_outlive_a_dead_worker(tmp_path, clips, monkeypatch, by_epoch):  # noqa: F811
    harness.leave_out_slow_logging(monkeypatch.setattr)

    def kill_worker(runner):
        if runner.iter == 3:
            (worker,) = set(multiprocessing.active_children()) - others
            worker.kill()

    def run(name, *hooks):
        hooks = [*hooks, harness.cache_hook(tmp_path / name)]
        options = dict(loading=dict(workers=1, persistent_workers=True))
        if not by_epoch:
            options['loading'].update(sampler=dict(type='InfiniteSampler'))
            options.update(train_cfg=dict(by_epoch=False, max_iters=12))
        return harness.train(tmp_path, harness.video_dataset(clips), hooks, **options)

    others = set(multiprocessing.active_children())
    disturbed = run('first', dict(HOOK), harness.AfterEachIteration(kill_worker))
    assert 'the workers were replaced' in harness.log_of(disturbed)
    assert harness.seen(disturbed) == harness.seen(run('second'))


@pytest.mark.parametrize('by_epoch', [True, False])
def test_workers_that_make_parts_of_a_batch_die_and_are_resumed(tmp_path, by_epoch):
    def job(folder, *hooks, on_read=None):
        samples, workers = Samples(48, on_read), dict(num_workers=2, persistent_workers=True)
        options = by_iteration(samples, **workers)
        if by_epoch:
            options = dict(train_dataloader=loader(samples, **workers) | dict(batch_size=12))
        plan = dict(type='mmadapt.StepPlanHook', global_batch_size=12, piece_size=4)
        return Job(folder, plan, HOOK, *hooks, **options)

    whole = job(tmp_path / 'whole')
    dies = once(tmp_path, send(signal.SIGKILL), 5, skip=1)
    first = job(tmp_path, At(9, send(signal.SIGTERM)), on_read=dies)
    assert first.codes == [143] and 'the workers were replaced' in first.log, first.log
    last = job(tmp_path)
    assert first.steps + last.steps == whole.steps
    assert_same_weights(last, whole)

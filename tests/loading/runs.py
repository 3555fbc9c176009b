"""Real Runners, over real toolbox pipelines, with a model whose weights depend on every pixel."""

import json
import traceback
import uuid
from pathlib import Path

import torch
from mmengine import Config
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS, TRANSFORMS
from mmengine.runner import Runner

import mmadapt.compat  # noqa: F401
from mmadapt._engine.loader import stop_train_workers
from mmadapt._loading.fast import pipeline
from mmadapt._torch import stop_workers
from tools.image_data import Records

FAST = dict(type='mmadapt.FastPipelineHook')


@DATASETS.register_module()
class LoadingRecords(Records):
    """A config would turn the records into its own kind of dict."""

    def __init__(self, text, pipeline, **options):
        super().__init__(json.loads(text), pipeline, **options)


@MODELS.register_module()
class LoadingModel(BaseModel):
    def __init__(self):
        super().__init__()
        self.bbox_head = torch.nn.Conv2d(3, 2, 3, padding=1)  # YOLOX's hook wants that name.

    def forward(self, inputs, data_samples, mode):
        losses = []
        for image, sample in zip(inputs, data_samples):
            output = self.bbox_head(image / 255 + 0.01 * torch.rand(()))
            if 'gt_sem_seg' in sample:
                target = sample.gt_sem_seg.data / 255
            else:
                target = sample.gt_instances.bboxes.tensor.sum() / 1000
                if 'masks' in sample.gt_instances:
                    target = target + torch.from_numpy(sample.gt_instances.masks.masks).sum(0) / 9
            losses.append((output - target).square().mean())
        return dict(loss=torch.stack(losses).mean())


@TRANSFORMS.register_module()
class NoteRunner:
    """Writes down, for each sample, whether the fast pipeline or the stock one has called it."""

    def __init__(self, path):
        self.path = path

    def __call__(self, results):
        is_fast = any(frame.f_globals is vars(pipeline) for frame, _ in traceback.walk_stack(None))
        with open(self.path, 'a') as file:
            file.write('F' if is_fast else 'S')
        return results


def noted(steps, folder):
    return [*steps, dict(type='NoteRunner', path=str(folder / 'notes'))]


def data_set(records, steps):
    return dict(type='LoadingRecords', text=json.dumps(records), pipeline=steps)


class Run:
    """Trains ``dataset(folder)`` with ``hooks(folder)``, or with a list of hooks."""

    def __init__(self, folder, scope, dataset, hooks, *, iters=0, loader=(), **settings):
        folder.mkdir(exist_ok=True)
        sampler = dict(type='InfiniteSampler' if iters else 'DefaultSampler')
        cfg = dict(
            default_scope=scope,
            model=dict(type='LoadingModel'),
            train_dataloader=dict(batch_size=3, dataset=dataset(folder), sampler=sampler)
            | dict(loader),
            train_cfg=dict(by_epoch=False, max_iters=iters)
            if iters
            else dict(by_epoch=True, max_epochs=2),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.02, momentum=0.9)),
            default_hooks=dict(
                checkpoint=dict(type='CheckpointHook', interval=4, by_epoch=not iters)
            ),
            log_processor=dict(by_epoch=not iters),
            custom_hooks=hooks(folder) if callable(hooks) else hooks,
            randomness=dict(seed=3),
            work_dir=str(folder),
            experiment_name=uuid.uuid4().hex,
        )
        runner = Runner.from_cfg(Config(cfg | settings, format_python_code=False))
        self.weights = runner.train().state_dict()
        self.runner, self.log = runner, Path(runner.logger.log_file).read_text()
        notes = folder / 'notes'
        self.notes = notes.read_text() if notes.exists() else ''
        stop_train_workers(runner)
        stop_workers(runner.train_dataloader._iterator)


def assert_same_weights(first, second):
    for name, value in first.weights.items():
        assert value.isfinite().all() and torch.equal(value, second.weights[name]), name

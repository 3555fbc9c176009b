"""A toy recipe in a toolbox's clone, and runs of the files that users make of it."""

import uuid
from pathlib import Path

from mmengine import Config
from mmengine.runner import Runner

from mmadapt._engine.config import config_text
from tests.batch import toys


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def publish(folder, recipe, name='net_8xb4.py'):
    write(folder / 'configs/net/metafile.yml', f'Config: configs/net/{name}\n')
    return write(folder / 'configs/net' / name, config_text(recipe.to_dict(), formats=False))


def child(base, text, name='mine.py'):
    return write(base.parents[2] / name, f'_base_ = {str(base)!r}\n{text}')


class FileRun(toys.Run):
    """As a toolbox's train.py runs a file. ``hook`` are options for AutoBatchSizeHook."""

    def __init__(self, path, work_dir, options=(), **hook):
        cfg = Config.fromfile(path)
        vars(cfg)['_format_python_code'] = False
        cfg.merge_from_dict(dict(options, work_dir=str(work_dir), experiment_name=uuid.uuid4().hex))
        if hook:
            cfg.merge_from_dict({'default_hooks.fit': dict(hook, type='mmadapt.AutoBatchSizeHook')})
        self.folder, self.runner, self.trace = Path(work_dir), Runner.from_cfg(cfg), toys.Trace()
        self.runner.register_hook(self.trace)
        self.runner.train()

    @property
    def lrs(self):
        return [each['lr'][0] for each in self.trace.lrs]

    @property
    def batch_and_lr(self):
        return self.trace.sizes[0], round(max(self.lrs), 9)

    @property
    def warnings(self):
        entries = self.log.split(' - mmengine - ')
        return '\n'.join(each for each in entries if each.startswith('WARNING'))

"""The files in a run's work folder: the copy of its config, and the hook's decision."""

from __future__ import annotations

import json
from pathlib import Path

from mmengine import Config
from mmengine.dist import master_only
from mmengine.runner import Runner

from mmadapt._batch.decision import Decision
from mmadapt._batch.plan.inheritance import texts_of
from mmadapt._batch.plan.target import origin_of
from mmadapt._batch.plot import plot_trials
from mmadapt._core.origin import ORIGIN_KEY
from mmadapt._engine.config import config_text, read_recipe


@master_only
def write_decision(runner: Runner, decision: Decision, adapted_config: str | None) -> None:
    folder = Path(runner.work_dir)
    if adapted_config is not None:
        (folder / 'adapted_config.py').write_text(adapted_config, encoding='utf-8')
    (folder / 'auto_batch_size.json').write_text(json.dumps(decision.to_plain(), indent=2) + '\n')
    if decision.trials:
        try:
            plot_trials(decision, folder / 'auto_batch_size.png')
        except ImportError as error:
            runner.logger.warning(f'auto_batch_size.png needs matplotlib: {error}')


@master_only
def dump_config(runner: Runner) -> None:
    """Replaces mmengine's, whose copy loses what the user had set, and may overwrite their file."""
    cfg = runner.cfg
    path = Path(runner.work_dir, Path(cfg.filename or f'{runner.timestamp}.py').name)
    while _is_loaded(path, cfg):
        path = path.with_stem(f'{path.stem}_as_run')
    recipe = {**read_recipe(cfg), ORIGIN_KEY: origin_of(runner, required=False).to_record()}
    if path.suffix == '.py':
        path.write_text(config_text(recipe, vars(cfg)['_format_python_code']), encoding='utf-8')
    else:
        Config(recipe).dump(path)


def _is_loaded(path: Path, cfg: Config) -> bool:
    """Whether the config was read from this file, or inherits from it."""
    files = map(Path, texts_of(cfg) if cfg.filename and path.exists() else ())
    return any(each.exists() and each.samefile(path) for each in files)

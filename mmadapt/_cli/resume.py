"""Making every run of ``mmadapt train`` one that resumes as itself, whatever hooks it has."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any

from mmengine.runner import Runner

from mmadapt import AutoBatchSizeHook
from mmadapt._engine.view import RunnerView
from mmadapt._resume.hook import ResumeHook

_SETTINGS_OF_FLAGS = {
    'amp': ('optim_wrapper.type', 'optim_wrapper.loss_scale'),
    'auto_scale_lr': ('auto_scale_lr.enable',),
}


def overridden_settings(args: argparse.Namespace) -> dict[str, str]:
    """The option behind each setting that the command line has changed."""
    options = {key: f'--cfg-options {key}={v!r}' for key, v in (args.cfg_options or {}).items()}
    for flag, settings in _SETTINGS_OF_FLAGS.items():
        if getattr(args, flag):
            options.update(dict.fromkeys(settings, f'--{flag.replace("_", "-")}'))
    return options


def make_resumable(runner: Any, overridden: Mapping[str, str]) -> None:
    if not isinstance(runner, Runner):
        return
    if runner.cfg.get('resume') and not RunnerView(runner).hooks(AutoBatchSizeHook):
        # Turned off, it does nothing but follow a decision that it finds in the checkpoint.
        runner.register_hook(AutoBatchSizeHook(mode='none'))
    ResumeHook.of(runner).command_line = dict(overridden)

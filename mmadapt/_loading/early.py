"""Reaching the loader of an iteration-based loop, whose workers start before any hook is called.

Starting them again would change the run: they have drawn a seed, and batches from the sampler.
"""

from __future__ import annotations

import functools
from typing import Any

from mmengine.runner import BaseLoop, IterBasedTrainLoop, Runner


@functools.cache
def join_loops_with(hook_class: Any) -> None:
    """Have such a loop show its loader to the hook. Runners without it are left as they are."""
    stock = BaseLoop.__init__

    @functools.wraps(stock)
    def build(loop: BaseLoop, runner: Runner, *arguments: Any, **options: Any) -> None:
        stock(loop, runner, *arguments, **options)
        if isinstance(loop, IterBasedTrainLoop):
            for hook in getattr(runner, 'hooks', ()):
                if isinstance(hook, hook_class):
                    hook.before_loop_starts(runner, loop.dataloader)

    BaseLoop.__init__ = build

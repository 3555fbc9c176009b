"""One iteration of virtual ranks that talk to each other, and so must all be under way at once.

Each runs the model's own ``train_step``, with a backward pass of its own, as a real rank does. All
pieces' activations are alive together. From outside it is one step, which recovery can repeat.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from mmengine.runner import Runner
from torch import nn

from mmadapt import _torch
from mmadapt._engine.accumulation import iteration_counts, set_iteration_counts
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._state.rng import RngState
from mmadapt._step.remedies import remedy_of_this_thread
from mmadapt._step.virtual_ranks.ddp_options import DdpOptions
from mmadapt._step.virtual_ranks.job import VirtualJob
from mmadapt._step.virtual_ranks.state import DeviceStates
from mmadapt._step.virtual_ranks.sync_norm import converts_to_sync_norm, synced_norms, synchronised
from mmadapt._step.virtual_ranks.turns import Turns
from mmadapt._step.virtual_ranks.updates import refuse_own_update
from mmadapt._step.virtual_ranks.watch import built_for_the_ranks


def lockstep_obstacle(runner: Runner) -> str:
    """Why this run's pieces cannot run in lockstep, if they cannot."""
    run = RunnerView(runner)
    if run.is_wrapped and DdpOptions.of(runner).wrapper is None:
        return f'the model is wrapped in {type(runner.model).__name__}'
    if kinds := built_for_the_ranks(run.bare_model):
        return f'{", ".join(kinds)} asked for the number of devices or its rank when it was built'
    return ''


class Lockstep:
    """Runs the pieces of a model from collective to collective.

    Args:
        runner: The run.
        states: The virtual ranks' own state. Call this between its ``begin_iteration`` and
            ``end_iteration``.
    """

    def __init__(self, runner: Runner, states: DeviceStates) -> None:
        self._run, self._states = RunnerView(runner), states
        self._converts = converts_to_sync_norm(runner.cfg, self._run.bare_model)
        self._seeds_differ = bool((runner.cfg.get('randomness') or {}).get('diff_rank_seed'))

    def synced_norms(self) -> list[nn.Module]:
        return synced_norms(self._run.bare_model, self._converts)

    def __call__(self, step: Callable[[Any, Any], Any], pieces: Sequence, wrapper: Any) -> list:
        """What ``step`` returns for each piece. The first one takes the update."""
        device, waiting = self._run.device, dict(enumerate(pieces))
        ranks = _Ranks(self._states, wrapper, len(waiting))
        turns = Turns(len(waiting), ranks.switch)
        job, like_this_thread = VirtualJob(turns, device), _context_of_this_thread(device)
        step, counts = _torch.uncompiled(step), iteration_counts(wrapper)

        def run(rank: int) -> Any:
            # Autograd's one thread for a device would wait in one rank's meeting for all of them.
            with ExitStack() as stack, torch.autograd.set_multithreading_enabled(False):
                if rank:
                    stack.enter_context(like_this_thread())
                    if self._seeds_differ:
                        _seed(job.rank, counts[0])
                return step(waiting.pop(rank), wrapper)

        with (
            job.joined(),
            synchronised(self.synced_norms(), job),
            _one_update(wrapper, turns, job),
            self._states.in_turns(len(waiting)),
        ):
            return turns.run(run)


class _Ranks:
    """What each rank has of its own beside the model's state. All begin with the first one's."""

    def __init__(self, states: DeviceStates, wrapper: Any, count: int) -> None:
        self._states, self._wrapper = states, wrapper
        # One rank's write to a tensor must not void what another has saved for its backward pass.
        self._tensors = states.shared_tensors()
        self._kept = [self._present()] * count

    def _present(self) -> tuple[RngState, list[int], list[int]]:
        versions = [*map(_torch.version_of, self._tensors)]
        return RngState(), iteration_counts(self._wrapper), versions

    def switch(self, old: int, new: int) -> None:
        self._kept[old] = *_, present = self._present()
        self._states.switch(old, new)
        generators, counts, versions = self._kept[new]
        generators.restore()
        set_iteration_counts(self._wrapper, counts)
        for tensor, version, now in zip(self._tensors, versions, present):
            if version != now:
                _torch.set_version(tensor, version)


def _seed(rank: int, iteration: int) -> None:
    """From what a checkpoint holds, so that a resumed run draws the same."""
    seed = int(np.random.SeedSequence([torch.initial_seed(), rank, iteration]).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def _context_of_this_thread(device: torch.device) -> Callable[[], AbstractContextManager[None]]:
    """What a new thread lacks: torch starts each with its defaults."""
    has_gradients, threads = torch.is_grad_enabled(), torch.get_num_threads()
    library = None if device.type == 'cpu' else getattr(torch, device.type, None)
    stream = library.current_stream() if hasattr(library, 'current_stream') else None  # type: ignore[union-attr]
    dtypes = {kind: _torch.autocast_dtype(kind) for kind in {'cpu', device.type} & {'cpu', 'cuda'}}
    modes, remedy = _torch.function_modes(), remedy_of_this_thread()

    @contextmanager
    def context() -> Iterator[None]:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with ExitStack() as stack:
            if library is not None and stream is not None:
                library.set_device(device)
                stack.enter_context(library.stream(stream))
            stack.enter_context(torch.set_grad_enabled(has_gradients))
            for kind, dtype in dtypes.items():
                if dtype is not None:
                    stack.enter_context(torch.autocast(kind, dtype))
            stack.enter_context(_torch.under_function_modes(modes))
            stack.enter_context(remedy())
            yield

    return context


@contextmanager
def _one_update(wrapper: Any, turns: Turns, job: VirtualJob) -> Iterator[None]:
    """The ranks meet after their backward passes, as under DDP, and the first one updates."""
    should_update = wrapper.should_update

    def after_all_ranks() -> bool:
        turns.meet('the update', None, list)
        return not turns.rank and should_update()

    def by_first_rank(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if turns.rank:
                refuse_own_update()
            with job.left():
                return method(*args, **kwargs)

        return call

    with (
        Patch(wrapper, 'should_update', after_all_ranks),
        # The ranks would enter and leave DDP's no_sync out of order, and DDP has no part in this.
        Patch(wrapper, 'should_sync', lambda: True),
        Patch(wrapper, 'step', by_first_rank(wrapper.step)),
        Patch(wrapper, 'zero_grad', by_first_rank(wrapper.zero_grad)),
    ):
        yield

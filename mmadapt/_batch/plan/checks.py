"""Checking all through a run that its plan still stands for the recipe's devices.

The probe saw a few batches at the first weights. A term of the loss, a threshold or a collective
may begin to act at any later step.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from mmengine.dist import barrier, get_world_size, is_main_process
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from mmadapt._batch.plan.comparison import Comparison, Cut
from mmadapt._batch.probe.losses import logged_terms
from mmadapt._batch.probe.ranks import on_every_rank
from mmadapt._batch.probe.traits import converts_to_sync_norm, is_synced, training_norms
from mmadapt._core.errors import AdaptError
from mmadapt._engine.view import RunnerView
from mmadapt._faults.supervisor import CHECKPOINT_NAME
from mmadapt._memory.oom import is_out_of_memory
from mmadapt._recovery.hook import OOMRecoveryHook
from mmadapt._resume.edits import MARK_KEY
from mmadapt._resume.hook import ResumeHook
from mmadapt._step.errors import CannotRecoverError
from mmadapt._step.micro_batches import count_samples, stacks_samples, take
from mmadapt._step.virtual_ranks.collate import SmallerPieces
from mmadapt._step.virtual_ranks.step import Step, VirtualRanksStep
from mmadapt._step.virtual_ranks.watch import ASKS_FOR_RANKS, RankWatch

# A comparison takes about as long as one to four pieces do.
_INTERVAL = 512
# The iterations in which a second difference confirms a first one.
_SUSPICION = 8
# In the message hub, which checkpoints keep.
_WENT_BACK = 'mmadapt_takes_recipe_pieces'


class _LateCallError(Exception):
    """Carries the name of a collective out of the model, before the step has any effect."""


class CheckedStep:
    """Wraps a step in pieces. ``exact`` stops at a difference, and ``auto`` mends it or warns.

    Args:
        runner: The run.
        step: The step.
        piece: How the plan cuts a batch.
        recipe_size: The batch of each of the recipe's devices.
        counts_ranks: Whether the plan allows for the model's asking how many ranks there are.
    """

    def __init__(
        self,
        runner: Runner,
        step: VirtualRanksStep,
        piece: Cut,
        recipe_size: int,
        counts_ranks: bool,
    ) -> None:
        self._run, self._step = RunnerView(runner), step
        self._piece, self._size = piece, recipe_size
        expected = set(ASKS_FOR_RANKS if counts_ranks else ())
        if step.pieces.shared_normalizers or step.pieces.collate is None:
            expected.add('reduce_mean')
        self._watch = RankWatch(self._run.bare_model, self._note_call, expected)
        self._needs_normalizers = False
        self._compares = piece.size != recipe_size
        self._is_due, self._suspected_until = False, -1
        self._agreed_at: int | None = None
        self._terms: set[str] | None = None

    def __call__(self, step: Step, data: Any, optim_wrapper: Any) -> dict:
        if self._needs_normalizers:
            self._step.pieces = replace(self._step.pieces, shared_normalizers=True)
        how = self._step.pieces
        try:
            with self._watch.watching() if how.collate or how.devices != 1 else nullcontext():
                log = self._step(step, data, optim_wrapper)
        except _LateCallError as error:
            name = str(error)
            raise self._stop(self._describe_call(name), name not in ASKS_FOR_RANKS) from None
        if self._compares and get_world_size() == 1:  # Ranks would have to agree on it.
            self._note_terms(log)
        return log

    def _note_call(self, name: str) -> None:
        if self._is_exact():
            raise _LateCallError(name)
        self._watch.expected.add(name)
        mended = ''
        if name == 'reduce_mean':
            self._needs_normalizers = True
            mended = ' From the next iteration on, it is averaged over the pieces.'
        self._warn(self._describe_call(name), mended)

    def _describe_call(self, name: str) -> str:
        return f'the model calls {name}, and gets the answer for {get_world_size()} of its devices'

    def _note_terms(self, log: Any) -> None:
        """A term that was absent or zero has never been compared."""
        terms = {name for name, value in logged_terms(log).items() if value}
        self._is_due |= self._terms is not None and not terms <= self._terms
        self._terms = terms | (self._terms or set())

    def check_pieces(self, data: Any) -> None:
        """Before a step on ``data``: if it is time, compare its pieces with the recipe's."""
        if not self._compares:
            return
        runner = self._run.runner
        optim_wrapper = runner.optim_wrapper
        if state := runner.message_hub.get_info(_WENT_BACK):
            self._go_back(**state)
            return
        is_suspected = runner.iter <= self._suspected_until
        if not (self._is_due or is_suspected or _is_scheduled(runner.iter, runner.max_iters)):
            return
        comparison = Comparison(self._run.bare_model, optim_wrapper, self._piece, Cut(self._size))
        outcomes = on_every_rank(lambda: self._compare(comparison, data, optim_wrapper))
        differences, obstacles, uses_normalizers = zip(*filter(None, outcomes), (None,) * 3)
        self._is_due = False
        if obstacle := next(filter(None, obstacles), None):
            self._compares = False
            runner.logger.warning(
                f"Pieces of {self._piece.size} cannot be compared with the recipe's {self._size} "
                f'as the run goes on, because {obstacle}. Only the probe speaks for them.'
            )
        elif difference := next(filter(None, differences), None):
            self._act_on(difference, is_suspected, any(uses_normalizers))
        elif all(outcomes) and not is_suspected:
            self._agreed_at = runner.iter + 1

    def _compare(
        self, comparison: Comparison, data: Any, optim_wrapper: Any
    ) -> tuple[str, str, bool] | None:
        """A difference, an obstacle, and the use of ``reduce_mean``; ``None`` if not this time."""
        small, large = sorted((self._piece.size, self._size))
        try:
            if isinstance(optim_wrapper, OptimWrapperDict):
                raise CannotRecoverError('the model has several optimizers')
            if large % small:
                raise CannotRecoverError('neither is a multiple of the other')
            if (stacked := stacks_samples(self._run.loader())) is None:
                raise CannotRecoverError('the loader has a collate function of its own')
            if (count := count_samples(data, stacked)) < large:
                return None
            difference = comparison.difference(take(data, range(large), count, stacked), stacked)
        except CannotRecoverError as error:
            return '', str(error), False
        except Exception as error:  # The run itself has no need of these passes.
            return None if is_out_of_memory(error) else ('', f'that raised {error!r}', False)
        return difference, '', comparison.uses_normalizers

    def _act_on(self, difference: str, was_suspected: bool, uses_normalizers: bool) -> None:
        runner, model = self._run.runner, self._run.bare_model
        problem = f'{difference} differs between pieces of {self._piece.size} and of {self._size}'
        if self._agreed_at is not None:
            problem += f', which last agreed at iteration {self._agreed_at}'
        converts = converts_to_sync_norm(runner.cfg, model)
        needs_whole = any(is_synced(norm, converts) for norm in training_norms(model))
        if self._piece.size > self._size and not needs_whole:
            runner.message_hub.update_info(_WENT_BACK, dict(uses_normalizers=uses_normalizers))
            self._go_back(uses_normalizers)
            runner.logger.warning(
                f'At iteration {runner.iter + 1}, {problem}. From here on, the run takes the '
                f"recipe's pieces of {self._size}."
            )
        elif not was_suspected:  # Once, it may be a tie that rounding broke the other way.
            self._suspected_until = runner.iter + _SUSPICION
            runner.logger.warning(
                f'At iteration {runner.iter + 1}, {problem}. The next {_SUSPICION} iterations are '
                'compared too.'
            )
        elif self._is_exact():
            raise self._stop(problem, is_unanimous=True)
        else:
            self._compares = False
            self._warn(problem)

    def _go_back(self, uses_normalizers: bool) -> None:
        self._compares, how = False, self._step.pieces
        if self._piece.size < self._size:  # The run has resumed under another plan.
            return
        stacked = stacks_samples(self._run.loader())
        self._step.pieces = replace(
            how,
            collate=SmallerPieces(how.collate, self._piece.size // self._size, stacked),
            loss_weight=how.loss_weight / self._piece.loss_weight,
            shared_normalizers=how.shared_normalizers or uses_normalizers,
            normalizer_scale=1.0,
        )
        if not self._step.pieces.shared_normalizers:
            self._watch.expected.discard('reduce_mean')

    def _is_exact(self) -> bool:
        if mark := self._run.runner.cfg.get(MARK_KEY):
            return mark.get('mode') == 'exact'
        return any(hook.remedy == 'exact' for hook in self._run.hooks(OOMRecoveryHook))

    def _warn(self, problem: str, sequel: str = '') -> None:
        place = f'at iteration {self._run.runner.iter + 1}'
        self._run.logger.warning(f"Unlike on the recipe's devices, {place} {problem}.{sequel}")

    def _stop(self, problem: str, is_unanimous: bool) -> AdaptError:
        """Save a checkpoint, and give the error to raise."""
        runner = self._run.runner
        saved = ''
        if is_main_process():
            saved = ResumeHook.of(runner).save_now(runner, CHECKPOINT_NAME, 'train')
        if is_unanimous:
            barrier()  # A launcher ends all ranks when the first one exits.
        return AdaptError(
            f"mode='exact' cannot reproduce this recipe from iteration {runner.iter + 1} on: "
            f"{problem}. Run it on the recipe's devices, or begin a new run from its weights with "
            f"load_from and mode='auto'. {saved}".strip()
        )


def _is_scheduled(iteration: int, iterations: int) -> bool:
    """Often at first, when a model changes fastest, and near the end, so that no run escapes."""
    is_power_of_two = not iteration & (iteration - 1)
    is_near_end = iterations - iteration in (2, _SUSPICION)
    return is_power_of_two or is_near_end or iteration % _INTERVAL == 0

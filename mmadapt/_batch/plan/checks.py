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
from mmadapt._core.errors import AdaptError
from mmadapt._engine.config import class_names
from mmadapt._engine.view import RunnerView
from mmadapt._faults.supervisor import CHECKPOINT_NAME
from mmadapt._memory.oom import is_out_of_memory
from mmadapt._recovery.hook import OOMRecoveryHook
from mmadapt._resume.edits import MARK_KEY
from mmadapt._resume.hook import ResumeHook
from mmadapt._step.errors import CannotRecoverError, StartOverError
from mmadapt._step.micro_batches import count_samples, stacks_samples, take
from mmadapt._step.virtual_ranks.collate import SmallerPieces
from mmadapt._step.virtual_ranks.lockstep import lockstep_obstacle
from mmadapt._step.virtual_ranks.step import NoRoomForLockstepError, Step, VirtualRanksStep
from mmadapt._step.virtual_ranks.sync_norm import lost_sync_norms
from mmadapt._step.virtual_ranks.watch import ASKS_FOR_RANKS, QUESTIONS, RankWatch

# A comparison takes about as long as one to four pieces do.
_INTERVAL = 512
# The iterations in which a second difference confirms a first one.
_SUSPICION = 8
# In the message hub, which checkpoints keep.
_WENT_BACK = 'mmadapt_takes_recipe_pieces'
_MEETS = 'mmadapt_pieces_meet'
_OTHER_WAYS = (
    "Run it on the recipe's devices, or begin a new run from its weights with load_from and "
    "mode='auto'."
)
_FIRST_PASS, _LOCKSTEP = 'in a first pass', 'in lockstep'


class _LateCallError(StartOverError):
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
        self._compares, self._has_recipe_pieces = piece.size != recipe_size, False
        self._is_due, self._suspected_until = False, -1
        self._agreed_at: int | None = None
        self._terms: set[str] | None = None
        self._has_room_for_lockstep, self._can_start_over = True, False
        self._without_lockstep = replace(step.pieces, lockstep=False)
        if step.pieces.devices != 1:
            self._check_start()

    def _check_start(self) -> None:
        runner = self._run.runner
        problems = [
            f'mmengine has replaced {name} with a plain BatchNorm, as it does on one device'
            for name in lost_sync_norms(runner.cfg, self._run.bare_model)
        ]
        if any('PreciseBNHook' in class_names(type(hook)) for hook in runner.hooks):
            problems.append(
                "PreciseBNHook takes BatchNorm's statistics from a rank's whole batch, and not "
                f'from {self._size} samples at a time'
            )
        if not (problem := '; '.join(problems)):
            return
        if self._is_exact():
            raise AdaptError(
                f"mode='exact' cannot reproduce this recipe here: {problem}. Run it on the "
                "recipe's devices, or accept that with mode='auto'."
            )
        self._run.logger.warning(f"Unlike on the recipe's devices, {problem}.")

    def __call__(self, step: Step, data: Any, optim_wrapper: Any) -> dict:
        self._follow_findings()
        how = self._step.pieces
        is_watched = not how.lockstep and (how.collate or how.devices != 1)
        try:
            with self._watch.watching() if is_watched else nullcontext():
                log = self._step(step, data, optim_wrapper)
        except _LateCallError as error:
            self._take_up_call(str(error), error.is_undone)
        except NoRoomForLockstepError as error:
            self._leave_lockstep(error.is_undone)
        else:
            while self._watch.resizers:
                self._step.states.give_to_all(self._watch.resizers.pop(), '_input_size')
            if self._compares and get_world_size() == 1:  # Ranks would have to agree on it.
                self._note_terms(log)
            return log
        return self(step, data, optim_wrapper)

    def _follow_findings(self) -> None:
        """They are in the message hub, so a resumed run follows them too."""
        hub = self._run.runner.message_hub
        if self._compares and (state := hub.get_info(_WENT_BACK)):
            self._go_back(**state)
        meets, how = hub.get_info(_MEETS), self._step.pieces
        if meets == _FIRST_PASS and not how.shared_normalizers:
            self._step.pieces = replace(how, shared_normalizers=True)
            self._watch.expected.add('reduce_mean')
        elif meets == _LOCKSTEP and not how.lockstep and self._can_take_lockstep():
            self._without_lockstep = how
            if self._compares:
                self._go_back(uses_normalizers=False)
            self._step.pieces = replace(self._step.pieces, lockstep=True)

    def _can_take_lockstep(self) -> bool:
        # A larger piece that can be compared with the recipe's can be cut into them.
        can_be_cut = self._piece.size > self._size and (self._compares or self._has_recipe_pieces)
        return (
            (can_be_cut or self._piece.size == self._size)
            and self._has_room_for_lockstep
            and not lockstep_obstacle(self._run.runner)
        )

    def _note_call(self, name: str) -> None:
        """Called from inside the model, before it has an answer."""
        way = _FIRST_PASS if name == 'reduce_mean' else _LOCKSTEP
        can_mend = way == _FIRST_PASS or self._can_take_lockstep()
        is_exact = self._is_exact()
        if can_mend and (is_exact or _is_unanimous(name)):
            self._run.runner.message_hub.update_info(_MEETS, way)
        else:
            can_mend = False
        can_undo = self._step.can_start_over and self._run.hooks(OOMRecoveryHook)
        self._can_start_over = bool(can_mend and can_undo and _is_unanimous(name))
        if is_exact or self._can_start_over:
            raise _LateCallError(name)
        self._watch.expected.add(name)
        sequel = (
            f' From the next iteration on, the micro-batches exchange their values {way}.'
            if can_mend
            else ''
        )
        self._warn(_describe_call(name), sequel)

    def _take_up_call(self, name: str, is_undone: bool) -> None:
        runner = self._run.runner
        way = runner.message_hub.get_info(_MEETS)
        if not (self._can_start_over and is_undone):
            advice = (
                f'When the run resumes, its micro-batches exchange their values {way}.'
                if way
                else _OTHER_WAYS
            )
            raise self._stop(_describe_call(name), advice, _is_unanimous(name)) from None
        runner.logger.info(
            f'At iteration {runner.iter + 1}, the model begins to call {name}. From here on, the '
            f'micro-batches exchange their values {way}.'
        )

    def _leave_lockstep(self, is_undone: bool) -> None:
        problem = 'the micro-batches do not fit in memory side by side, even with offloading'
        if self._is_exact() or not is_undone:
            raise self._stop(problem, 'Resume it with more memory.', is_unanimous=True) from None
        self._has_room_for_lockstep, self._step.pieces = False, self._without_lockstep
        self._warn(
            problem,
            ' From here on they run one after another, so SyncBatchNorm and the calls to the other '
            'ranks get the samples of one micro-batch.',
        )

    def _note_terms(self, log: Any) -> None:
        """A term that was absent or zero has never been compared."""
        terms = {name for name, value in logged_terms(log).items() if value}
        self._is_due |= self._terms is not None and not terms <= self._terms
        self._terms = terms | (self._terms or set())

    def check_pieces(self, data: Any) -> None:
        """Before a step on ``data``: if it is time, compare its pieces with the recipe's."""
        self._follow_findings()
        if not self._compares:
            return
        runner = self._run.runner
        optim_wrapper = runner.optim_wrapper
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
                f"Micro-batches of {self._piece.size} cannot be compared with the recipe's "
                f'{self._size} as the run goes on, because {obstacle}. They were compared only '
                "before training. To be sure of the recipe's updates, use mode='exact'."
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
        runner = self._run.runner
        problem = (
            f'{difference} differs between micro-batches of {self._piece.size} and of {self._size}'
        )
        if self._agreed_at is not None:
            problem += f', which last agreed at iteration {self._agreed_at}'
        if self._piece.size > self._size and not self._step.lockstep.synced_norms():
            runner.message_hub.update_info(_WENT_BACK, dict(uses_normalizers=uses_normalizers))
            self._warn_of_going_back(problem)
        elif not was_suspected:  # Once, it may be a tie that rounding broke the other way.
            self._suspected_until = runner.iter + _SUSPICION
            runner.logger.warning(
                f'At iteration {runner.iter + 1}, {problem}. The next {_SUSPICION} iterations are '
                'compared too.'
            )
        elif self._is_exact():
            raise self._stop(problem, _OTHER_WAYS, is_unanimous=True)
        elif self._can_take_lockstep():
            runner.message_hub.update_info(_MEETS, _LOCKSTEP)
            self._warn_of_going_back(problem, f', {_LOCKSTEP}')
        else:
            self._compares = False
            self._warn(problem)

    def _warn_of_going_back(self, problem: str, manner: str = '') -> None:
        self._run.logger.warning(
            f'At iteration {self._run.runner.iter + 1}, {problem}. From here on, the run takes the '
            f"recipe's micro-batches of {self._size}{manner}."
        )

    def _go_back(self, uses_normalizers: bool) -> None:
        self._compares, how = False, self._step.pieces
        if self._piece.size < self._size:  # The run has resumed under another plan.
            return
        self._has_recipe_pieces, stacked = True, stacks_samples(self._run.loader())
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

    def _stop(self, problem: str, advice: str, is_unanimous: bool) -> AdaptError:
        """Save a checkpoint, and give the error to raise."""
        runner = self._run.runner
        saved = ''
        if is_main_process():
            saved = ResumeHook.of(runner).save_now(runner, CHECKPOINT_NAME, 'train')
        if is_unanimous:
            barrier()  # A launcher ends all ranks when the first one exits.
        return AdaptError(
            f'The run cannot reproduce its recipe from iteration {runner.iter + 1} on: {problem}. '
            f'{advice} {saved}'.strip()
        )


def _describe_call(name: str) -> str:
    return f'the model calls {name}, and gets the answer for {get_world_size()} of its devices'


def _is_unanimous(name: str) -> bool:
    """Whether every real rank makes this call now, as it must if that is a collective."""
    return get_world_size() == 1 or name not in QUESTIONS


def _is_scheduled(iteration: int, iterations: int) -> bool:
    """Often at first, when a model changes fastest, and near the end, so that no run escapes."""
    is_power_of_two = not iteration & (iteration - 1)
    is_near_end = iterations - iteration in (2, _SUSPICION)
    return is_power_of_two or is_near_end or iteration % _INTERVAL == 0

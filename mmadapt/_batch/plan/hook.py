"""StepPlanHook."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.dist import get_world_size
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmadapt import _torch
from mmadapt._batch.adapt import rebuild
from mmadapt._batch.options import positive_number, whole_number
from mmadapt._batch.plan.checks import CheckedStep
from mmadapt._batch.plan.comparison import Cut
from mmadapt._batch.plan.saved_states import SavedStates
from mmadapt._core.errors import AdaptError
from mmadapt._core.plan import StepPlan
from mmadapt._core.recipe import loader_batch_size, with_batch_size
from mmadapt._core.sizes import parse_flag
from mmadapt._engine import scripted
from mmadapt._engine.config import buildable_recipe, class_names
from mmadapt._engine.loader import CollateWrapper, batch_size_of, is_stream
from mmadapt._engine.view import RunnerView
from mmadapt._loading.parts import load_in_parts
from mmadapt._resume.hook import Resumable, check_plan, resumed_record
from mmadapt._resume.record import Record
from mmadapt._step.interception import Layer, Wrapper, wrap_next_call
from mmadapt._step.remedies import Offload, parse_remedy
from mmadapt._step.virtual_ranks.collate import PieceCollate
from mmadapt._step.virtual_ranks.loader import build_loader_of_ranks
from mmadapt._step.virtual_ranks.lockstep import lockstep_obstacle
from mmadapt._step.virtual_ranks.state import DeviceStates
from mmadapt._step.virtual_ranks.step import Pieces, VirtualRanksStep
from mmadapt._step.virtual_ranks.sync_norm import lacks_sync_norm

PER_DEVICE = 'per_device'
_STATES = 'virtual_ranks'  # in a checkpoint's record


@HOOKS.register_module()
class StepPlanHook(Resumable):
    """Trains at a fixed global batch on any number of ranks, in micro-batches, with no probe.

    Each micro-batch, or piece, is the batch of one device of a larger job. ``AutoBatchSizeHook``
    writes this hook into ``adapted_config.py`` in ``auto``, ``exact`` and ``finetune``.

    Args:
        global_batch_size: The samples of one iteration, over all ranks.
        piece_size: The samples of one forward pass.
        recipe_batch_size: The samples of each of the recipe's devices. By default, one piece.
        remedies: Ways to take less memory, such as ``'offload'``.
        loss_weight: What the loss is multiplied by. A summed loss needs it for pieces of another
            size than the recipe's.
        loss_counts_ranks: The model multiplies its loss by the number of ranks. It is made up to
            the number of the recipe's devices.
        shared_normalizers: Average mmdet's ``reduce_mean`` over the pieces, in a first pass.
            ``'per_device'`` also scales it, and the loss, to one of the recipe's devices. That
            suits a loss whose every term is a sum over such a mean, whatever floor the mean has.
        per_device_state: Give each piece buffers and attributes of its own, as each device has.
        lockstep: Run the pieces side by side, so that they meet in SyncBatchNorm and in every call
            to the other ranks. All of their activations are in memory at once.
    """

    # Before hooks that read the loader in before_train, or average the ranks' buffers.
    priority = 'VERY_HIGH'

    def __init__(
        self,
        *,
        global_batch_size: int,
        piece_size: int,
        recipe_batch_size: int | None = None,
        remedies: Sequence[str] | str = (),
        loss_weight: float = 1.0,
        loss_counts_ranks: bool = False,
        shared_normalizers: bool | str = False,
        per_device_state: bool = True,
        lockstep: bool = False,
    ) -> None:
        self._global_batch_size = whole_number(global_batch_size, 'global_batch_size')
        self._piece_size = whole_number(piece_size, 'piece_size')
        self._recipe_batch_size = whole_number(recipe_batch_size or piece_size, 'recipe_batch_size')
        names = [remedies] if isinstance(remedies, str) else remedies
        self._plan = StepPlan(
            self._global_batch_size, self._piece_size, tuple(map(parse_remedy, names))
        )
        self._loss_weight = positive_number(loss_weight, 'loss_weight')
        ratio, scale = self._recipe_batch_size / self._piece_size, 1.0
        if shared_normalizers == PER_DEVICE:
            self._loss_weight *= ratio
            shared_normalizers, scale = True, ratio
        # Any other weight is one that the recipe's own pieces would have too.
        is_for_size = scale != 1 or math.isclose(self._loss_weight, ratio)
        self._cut = Cut(self._piece_size, ratio if is_for_size else 1.0, scale)
        self._counts_ranks = parse_flag(loss_counts_ranks, 'loss_counts_ranks')
        self._shared_normalizers = parse_flag(shared_normalizers, 'shared_normalizers')
        self._per_device_state = parse_flag(per_device_state, 'per_device_state')
        self._lockstep = parse_flag(lockstep, 'lockstep')
        if self._lockstep:
            self._check_lockstep()
        self._step: Wrapper | None = None
        self._resumes_inside_epoch = False

    def _check_lockstep(self) -> None:
        if self._piece_size != self._recipe_batch_size or not self._per_device_state:
            raise AdaptError(
                "With lockstep=True each micro-batch is one of the recipe's devices. Leave out "
                'recipe_batch_size and per_device_state.'
            )
        if any(remedy != Offload() for remedy in self._plan.remedies):
            raise AdaptError(
                'Micro-batches in lockstep cannot recompute, because a block that one of them '
                "repeats would wait for all the others. Give remedies='offload'."
            )

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        if self._step is None:
            rebuild.check_runner(runner, rescales=False)
            self.install(runner)

    def install(self, runner: Runner, **loader_options: Any) -> None:
        """Give the run its loader. ``loader_options`` change one that no config describes."""
        run = RunnerView(runner)
        if len(run.hooks(StepPlanHook)) > 1:
            raise AdaptError('StepPlanHook is in the config twice. Keep one.')
        pieces = self._count_pieces(run)
        size, collate = pieces * self._piece_size, None
        if run.is_scripted:
            spec = run.recipe['train_dataloader']
            if is_resized := loader_batch_size(spec) != size:
                has_schedule = bool((record := resumed_record(runner)) and record.has_optimizer)
                scripted.check_new_batch(runner, size, self._piece_size, has_schedule)
            if is_resized or pieces > 1 or loader_options:
                spec = with_batch_size({**spec, **loader_options}, size)
                loader, collate = self._build_loader(run, spec, pieces)
                rebuild.replace_loader(runner, loader, spec)
        else:
            resized = rebuild.rescale_run(runner, size, 1.0, 1.0, keeps_clock=True)
            spec = buildable_recipe(runner.cfg, resized.changes)['train_dataloader']
            loader, collate = self._build_loader(run, spec, pieces)
            rebuild.adapt_runner(runner, resized, loader)
        if collate is not None or run.loader().num_workers:
            runner.register_hook(_NewLoaderHook(run.loader(), collate, self._recipe_batch_size))
        self._states = DeviceStates(run.bare_model, self._per_device_state)
        devices = size / self._recipe_batch_size
        how = Pieces(
            self._plan,
            collate,
            devices=devices,
            loss_weight=self._loss_weight,
            ranks_weight=devices if self._counts_ranks else 1.0,
            shared_normalizers=self._shared_normalizers,
            normalizer_scale=self._cut.normalizer_scale,
            lockstep=self._lockstep and _needs_lockstep(run, pieces),
        )
        self._step = self._ranks = step = VirtualRanksStep(runner, how, self._states)
        if self._per_device_state:  # Otherwise the model is known to need all of its devices.
            self._step = CheckedStep(
                runner, step, self._cut, self._recipe_batch_size, self._counts_ranks
            )
        self._saved_states = SavedStates(run, self._states, self._piece_size, pieces)
        check_plan(runner)
        if (record := resumed_record(runner)) and _STATES in record.parts:
            self._saved_states.expect(record.parts[_STATES])
            self._resumes_inside_epoch = run.counts_iterations or record.batches_done is not None

    def _build_loader(
        self, run: RunnerView, spec: Mapping[str, Any], pieces: int
    ) -> tuple[DataLoader, PieceCollate | None]:
        merged, rest = divmod(self._piece_size, self._recipe_batch_size)
        loader = build_loader_of_ranks(
            run.runner, spec, run.loader(), pieces, self._piece_size, 1 if rest else merged
        )
        if not is_stream(loader) and not len(loader):
            raise AdaptError(
                f'The data set has no whole batch of {self._global_batch_size} samples, and '
                "drop_last drops the rest. Turn that off, or use mode='auto'."
            )
        collate = None
        if pieces > 1:
            # The recipe's own devices never get a lone sample that ours do not. A script's sampler
            # does not pad the last batch for them.
            avoids_lone = self._piece_size < self._recipe_batch_size or 'sampler' not in spec
            fewest = min(2, self._piece_size) if avoids_lone else 1
            loader.collate_fn = collate = PieceCollate(loader.collate_fn, pieces, fewest)
        load_in_parts(loader, self._recipe_batch_size)
        return loader, collate

    def before_train_epoch(self, runner: Runner) -> None:
        if not self._resumes_inside_epoch:  # There the model is restored after the other hooks.
            self._saved_states.restore()

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        assert self._step is not None
        self._saved_states.restore()
        if isinstance(self._step, CheckedStep):
            self._step.check_pieces(data_batch)
        wrap_next_call(runner.model, 'train_step', Layer.PIECES, self._step)
        wrap_next_call(runner.model, 'train_step', Layer.LOCKSTEP, self._ranks.in_lockstep)

    def after_train_epoch(self, runner: Runner) -> None:
        self._average_before(runner, 'SyncBuffersHook')

    def before_val_epoch(self, runner: Runner) -> None:
        self._average_before(runner, 'SyncBuffersHook')
        self._average_before(runner, 'SyncNormHook', _torch.BatchNorm)

    def add_to_record(self, runner: Runner, record: Record) -> None:
        if self._step is not None:
            record.is_planned, record.accumulation = True, RunnerView(runner).accumulation
            record.global_batch_size = self._global_batch_size * record.accumulation
            if _STATES not in record.parts:
                record.parts[_STATES] = self._saved_states.of_this_process()

    def gather_parts(self, runner: Runner) -> dict[str, Any]:
        return {_STATES: self._saved_states.of_all_processes()} if self._step else {}

    def _average_before(self, runner: Runner, hook_name: str, *kind: type) -> None:
        """That hook is about to average buffers over the real ranks."""
        if self._step and any(hook_name in class_names(type(hook)) for hook in runner.hooks):
            self._saved_states.restore()
            self._states.average(*kind)

    def _count_pieces(self, run: RunnerView) -> int:
        pieces, rest = divmod(self._global_batch_size, get_world_size() * self._piece_size)
        if rest or not pieces:
            raise AdaptError(
                f'{get_world_size()} ranks cannot share global_batch_size='
                f'{self._global_batch_size} in micro-batches of {self._piece_size}. Train the '
                'original config with AutoBatchSizeHook, which plans for these ranks.'
            )
        if pieces > 1 and len(run.train_loaders) > 1:
            raise AdaptError(
                'StepPlanHook cannot run a loop with several loaders in micro-batches. Set '
                'piece_size to the whole batch of a rank.'
            )
        return pieces


def _needs_lockstep(run: RunnerView, pieces: int) -> bool:
    """The recipe's own devices do not, unless they are CPUs, which have no SyncBatchNorm."""
    if pieces == 1 and (
        get_world_size() == 1 or not lacks_sync_norm(run.runner.cfg, run.bare_model)
    ):
        return False
    if obstacle := lockstep_obstacle(run.runner):
        raise AdaptError(
            f'The micro-batches cannot run in lockstep, because {obstacle}. Run the config on the '
            "recipe's devices, or use AutoBatchSizeHook with mode='auto'."
        )
    return True


class _NewLoaderHook(Hook):
    """Makes a loader that another hook builds during the run deal out pieces too.

    The mode switches of mmyolo's and mmpose's YOLOX do that, from the config.
    """

    priority = 'LOWEST'

    def __init__(self, loader: DataLoader, collate: PieceCollate | None, device_size: int) -> None:
        self._size, self._collate, self._device_size = batch_size_of(loader), collate, device_size
        self._loader = weakref.ref(loader)

    def before_train_epoch(self, runner: Runner) -> None:
        loader = runner.train_dataloader
        collate = loader.collate_fn
        while isinstance(collate, CollateWrapper) and not isinstance(collate, PieceCollate):
            collate = collate.collate
        if loader is self._loader() or isinstance(collate, PieceCollate):
            return
        if self._collate and batch_size_of(loader) != self._size:
            raise AdaptError(
                f'A hook has replaced the training loader with one of {batch_size_of(loader)} '
                f'samples a batch, and the plan needs {self._size}. Have it build the loader from '
                'runner.cfg.train_dataloader.'
            )
        if self._collate:
            loader.collate_fn = self._collate.around(collate)
        load_in_parts(loader, self._device_size)

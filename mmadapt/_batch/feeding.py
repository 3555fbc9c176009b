"""Keeping the device fed: the number of workers for each loader, and the fast pipeline."""

from __future__ import annotations

import math
import statistics
import sys
from dataclasses import dataclass, replace

from mmengine.dist import all_gather_object

from mmadapt._batch.decision import Decision, Feeding
from mmadapt._batch.options import Options
from mmadapt._batch.probe.host_queue import MOST_WORKERS, Queue, Room
from mmadapt._batch.probe.ranks import on_every_rank
from mmadapt._batch.probe.timing import Loading
from mmadapt._batch.probe.trials import Trials
from mmadapt._core.pace import Cost, Pace
from mmadapt._core.plan import StepPlan
from mmadapt._core.recipe_batch import CONFIGURED
from mmadapt._engine.loader import batch_size_of, index_sampler
from mmadapt._engine.view import RunnerView
from mmadapt._loading.hook import FastPipelineHook
from mmadapt._loading.limits import cores_of_rank


@dataclass(frozen=True)
class Step:
    """The step that was chosen, with what it took for each sample of the heaviest batch."""

    plan: StepPlan
    piece_size: int
    pieces: int
    heaviest: Cost
    first_pass: bool = False
    lockstep: bool = False


class Feeder:
    """Times a run's loaders against its device. Use it inside ``trials_for``, on all ranks."""

    def __init__(self, run: RunnerView, trials: Trials, step: Step) -> None:
        self._run, self._trials, self._step = run, trials, step
        self._timer = trials.timer()
        self._size = step.piece_size * step.pieces
        self._loadings: dict[str, Loading] = {}

    def as_configured(self, validates: bool) -> Feeding:
        """The paces with the workers that the loaders have."""
        if sys.platform != 'linux' or len(self._run.train_loaders) > 1:
            return Feeding()
        self._cores = min(all_gather_object(cores_of_rank()))
        return Feeding(self._pace('train'), self._pace('val') if validates else None)

    def choose(
        self, feeding: Feeding, options: Options, inherited: set[str], earlier: Decision | None
    ) -> Feeding:
        """Take the fewest workers that keep the device busy, and faster transforms if none do.

        Args:
            feeding: What ``as_configured`` gave.
            inherited: The loops whose number of workers is their recipe's, and not the user's.
        """
        if feeding.train is None:
            return feeding
        room = self._trials.room_for_loaders()
        chooser = _Chooser(self._run, options, inherited, earlier, room)
        queue = self._trials.queues.at(self._size)[0]
        pace, limit = chooser.fit('train', feeding.train, queue, self._loadings['train'])
        is_faster = self._speed_up() if pace.is_starved else None
        if is_faster and (load := self._load_cost('train')):
            # The files are in the page cache by now, and in the run they will not be.
            load = Cost(load.cpu_seconds + pace.load.waiting_seconds, load.cpu_seconds)
            faster = replace(feeding.train, load=load)
            pace, limit = chooser.fit('train', faster, queue, self._loadings['train'])
        val = feeding.val
        if val is not None:
            worker_bytes = self._loadings['train'].worker_bytes
            chooser.room = room.without(replace(queue, workers=pace.workers), worker_bytes)
            val, _ = chooser.fit('val', val, self._validation_queue(), self._loadings['val'])
        return Feeding(pace, val, limit, is_faster)

    def _pace(self, loop: str) -> Pace | None:
        if (load := self._load_cost(loop)) is None:
            return None
        step, timer, loading = self._step, self._timer, self._loadings[loop]
        if loop == 'val':
            cost = _slowest(on_every_rank(lambda: timer.validation(loading)))
        elif step.lockstep:
            cost = step.heaviest
        else:
            shape = (step.piece_size, step.plan, step.pieces, step.first_pass)
            cost = _slowest(on_every_rank(lambda: timer.training(loading, *shape))) or step.heaviest
        return Pace(cost, load, self._run.loader(loop).num_workers, self._cores) if cost else None

    def _load_cost(self, loop: str) -> Cost | None:
        run = self._run
        if loop == 'train':
            loader, samples = self._trials.spare_loader, run.runner.max_iters * self._size
        else:
            loader, samples = run.loader('val'), len(index_sampler(run.loader('val')))

        def measure() -> Cost | None:
            if loading := self._timer.loading(loader, samples):
                self._loadings[loop] = loading
            return loading.cost if loading else None

        return _slowest(on_every_rank(measure))

    def _speed_up(self) -> bool:
        """Whether the pipeline has become faster on every rank."""
        if self._run.hooks(FastPipelineHook):
            return False
        hook = FastPipelineHook()
        has_taken_over = all(on_every_rank(lambda: hook.try_on(self._run.runner)))
        if has_taken_over:
            self._run.runner.register_hook(hook)
        return has_taken_over

    def _validation_queue(self) -> Queue:
        loader, samples = self._run.loader('val'), self._loadings['val'].samples
        size = batch_size_of(loader) or 1
        in_tensors = size * statistics.mean(each.tensor_bytes for each in samples)
        in_all = size * statistics.mean(each.total_bytes for each in samples)
        factor = loader.prefetch_factor or 0
        return Queue(loader.num_workers, factor, loader.pin_memory, in_tensors, in_all)


@dataclass
class _Chooser:
    run: RunnerView
    options: Options
    inherited: set[str]
    earlier: Decision | None
    room: Room

    def fit(self, loop: str, pace: Pace, queue: Queue, loading: Loading) -> tuple[Pace, str]:
        """The pace with the workers to take, and what keeps them from being more."""
        asked = self.options.num_workers
        if queue.workers < pace.workers:  # The queue has been cut down already.
            return replace(pace, workers=queue.workers), 'host_memory'
        if isinstance(asked, int):
            return replace(pace, workers=asked), 'num_workers'
        # A data set that has never had workers may not work in one, and other workers draw other
        # augmentations, which a deterministic run must repeat.
        is_fixed = not pace.workers or self.run.runner.deterministic
        if asked == CONFIGURED or loop not in self.inherited or is_fixed:
            return pace, 'num_workers'
        caps = dict(cores=min(pace.workers_for_the_cores, MOST_WORKERS))
        caps.update(self.room.most_workers(queue, loading.worker_bytes))
        every = all_gather_object(caps)
        caps = {name: min(each[name] for each in every) for name in caps}
        limit = min(caps, key=caps.__getitem__)
        before = self._before(loop, pace)
        if before is not None and before <= min(n for name, n in caps.items() if name != 'cores'):
            return replace(pace, workers=before), limit
        return replace(pace, workers=max(min(pace.workers_needed, caps[limit]), 1)), limit

    def _before(self, loop: str, pace: Pace) -> int | None:
        """On a machine like the last, a resumed run keeps its workers, and so their draws."""
        if self.earlier is None:
            return None
        if not self.earlier.loading:
            return pace.workers
        is_alike = math.isclose(self.earlier.loading['cores'], pace.cores)
        return self.earlier.loading['num_workers'].get(loop) if is_alike else None


def _slowest(costs: list[Cost | None]) -> Cost | None:
    found = [*filter(None, costs)]
    return max(found, key=lambda cost: cost.seconds) if len(found) == len(costs) else None
